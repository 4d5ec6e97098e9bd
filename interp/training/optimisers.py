"""The optimisers that a recipe can choose."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from interp.training.recipe import Optimiser

_POLYNOMIAL, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5  # Jordan et al.'s, which torch.optim.Muon uses too
_ADAM_RMS = 0.2  # Liu et al., arXiv 2502.16982: updates of this size let one learning rate serve both optimisers


def make_optimisers(trained: Mapping[str, nn.Parameter], settings: Optimiser) -> list[torch.optim.Optimizer]:
    """Together they update every trained parameter once. Muon takes the blocks' matrices, and AdamW the rest."""
    matrices = {
        name: each
        for name, each in trained.items()
        if settings.kind == "muon" and each.ndim == 2 and name.endswith("weight") and "blocks." in name
    }
    rest, rate = [each for name, each in trained.items() if name not in matrices], settings.learning_rate
    adam = torch.optim.AdamW(rest, rate, settings.betas, weight_decay=settings.weight_decay, fused=True)
    return [adam, Muon(matrices.values(), rate, settings.betas[0], settings.weight_decay)] if matrices else [adam]


class Muon(torch.optim.Optimizer):
    """Nesterov momentum whose update is made nearly orthogonal.

    `torch.optim.Muon` takes one matrix at a time, in bfloat16, which on most CPUs costs more than the rest of a small
    model's step. This one takes all matrices of a shape at once, in their own type.
    """

    def __init__(self, matrices: Iterable[Tensor], rate: float, momentum: float, weight_decay: float) -> None:
        super().__init__(matrices, {"lr": rate, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        by_shape = defaultdict(list)
        for matrix in group["params"]:
            if matrix.grad is not None:
                by_shape[matrix.shape].append(matrix)
        for shape, matrices in by_shape.items():
            gradients, state = torch.stack([matrix.grad for matrix in matrices]), self.state[matrices[0]]
            averages = state.setdefault("momentum", torch.zeros_like(gradients)).lerp_(gradients, 1 - group["momentum"])
            updates = _orthogonalised(gradients.lerp(averages, group["momentum"]))
            for matrix, update in zip(matrices, updates, strict=True):
                matrix.mul_(1 - group["lr"] * group["weight_decay"])
                matrix.sub_(update, alpha=group["lr"] * _ADAM_RMS * max(shape) ** 0.5)


def _orthogonalised(matrices: Tensor) -> Tensor:
    """A Newton-Schulz iteration, which moves every singular value near to one."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalised(matrices.mT).mT
    linear, cubic, quintic = _POLYNOMIAL
    x = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x
