"""Role-filler attention (after arXiv 2608.30124). An object is `Σ role ⊗ filler`, flattened role by role."""

import torch
from torch import Tensor, nn

from interp.models.config import ModelConfig
from interp.models.nn.layers import Linear
from interp.models.nn.sixteen_bits import at_least_float32
from interp.models.nn.streams import Stream


def bind(role: Tensor, filler: Tensor) -> Tensor:
    """Make the object `role ⊗ filler`. Its inner product with another is this filler's match with that role's."""
    return (role[..., :, None] * filler[..., None, :]).flatten(-2)


def unbind(objects: Tensor, role: Tensor) -> Tensor:
    """Extract the filler of `role` [..., role] from objects [..., role × filler]. Orthonormal roles make this exact."""
    fillers = objects.unflatten(-1, (role.shape[-1], -1))
    return (role[..., :, None] * fillers).sum(-2)


class RoleFillerStream(Stream):
    """Heads whose key and value are one object, and whose query is a filler and three choices among the roles."""

    def __init__(self, cfg: ModelConfig) -> None:
        super().__init__(cfg, cfg.sensory)
        assert cfg.role_filler is not None
        self.n_roles = cfg.role_filler.roles
        self.q = Linear(cfg.d_model, self.n_heads * cfg.d_head // self.n_roles, cfg.sensory.query_bias)
        self.v = self.k
        self.choose = Linear(cfg.d_model, 3 * self.n_heads * self.n_roles, cfg.sensory.query_bias)
        learned = cfg.role_filler.learned
        self.rotation = nn.Parameter(torch.zeros(self.n_heads, self.n_roles, self.n_roles)) if learned else None

    def fillers(self, x: Tensor) -> Tensor:
        return self.q(x).unflatten(-1, (self.n_heads, -1))

    def choices(self, x: Tensor) -> tuple[Tensor, ...]:
        """Choose the roles to match, to extract and to write, each as a distribution [batch, pos, head, role]."""
        logits = self.choose(x).unflatten(-1, (self.n_roles, 3, self.n_heads))
        return logits.softmax(-3).movedim(-3, -1).unbind(-3)  # a softmax over a short last axis is slow

    def role(self, choice: Tensor) -> Tensor:
        """Turn a choice into a role vector. Fixed roles are the standard basis, and learned ones a rotation of it."""
        if self.rotation is None:
            return choice
        skew = at_least_float32(self.rotation - self.rotation.mT)
        identity = torch.eye(self.n_roles, dtype=skew.dtype, device=skew.device)
        basis = torch.linalg.solve(identity + skew, identity - skew)  # Cayley's transform is orthonormal for any skew
        return torch.einsum("...hr,hrs->...hs", choice, basis.to(choice.dtype))
