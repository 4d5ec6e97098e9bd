"""The optimisers that a recipe can choose."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from interp.training.recipe import Optimiser

# The Newton-Schulz iteration of Jordan et al., which torch.optim.Muon uses too.
_POLYNOMIAL = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_ADAM_RMS = 0.2  # Liu et al., arXiv 2502.16982: updates of this size let one learning rate serve both optimisers


def make_optimisers(trained: Mapping[str, nn.Parameter], settings: Optimiser) -> list[torch.optim.Optimizer]:
    """Return optimisers that together update every trained parameter once.

    If the recipe chooses Muon, that takes the blocks' matrices. AdamW takes the rest.
    """
    for_muon = []
    for_adam = []
    for name, parameter in trained.items():
        is_block_matrix = parameter.ndim == 2 and name.endswith("weight") and "blocks." in name
        if settings.kind == "muon" and is_block_matrix:
            for_muon.append(parameter)
        else:
            for_adam.append(parameter)

    rate = settings.learning_rate
    adam = torch.optim.AdamW(for_adam, rate, settings.betas, weight_decay=settings.weight_decay, fused=True)
    if not for_muon:
        return [adam]
    return [adam, Muon(for_muon, rate, momentum=settings.betas[0], weight_decay=settings.weight_decay)]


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
            gradients = torch.stack([matrix.grad for matrix in matrices])
            state = self.state[matrices[0]]  # the first matrix of a shape holds the momentum of all
            averages = state.setdefault("momentum", torch.zeros_like(gradients))
            averages.lerp_(gradients, 1 - group["momentum"])
            updates = _orthogonalised(gradients.lerp(averages, group["momentum"]))
            for matrix, update in zip(matrices, updates, strict=True):
                matrix.mul_(1 - group["lr"] * group["weight_decay"])
                matrix.sub_(update, alpha=group["lr"] * _ADAM_RMS * max(shape) ** 0.5)


def _orthogonalised(matrices: Tensor) -> Tensor:
    """Move every singular value of `matrices`, [matrix, row, column], near to one, by a Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalised(matrices.mT).mT
    linear, cubic, quintic = _POLYNOMIAL
    estimate = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        # With G = X Xᵀ, X becomes linear X + (cubic G + quintic G²) X.
        gram = estimate @ estimate.mT
        higher_terms = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        estimate = torch.baddbmm(estimate, higher_terms, estimate, beta=linear)
    return estimate
