"""A bridged module behind the interface of a hooked model. Its sites are ours, and its arithmetic is its own."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NoReturn, cast

import torch
from torch import Tensor, nn

from interp.errors import InterpError, NotApplicableError
from interp.models.adapter_layers import describe_adapters
from interp.models.bridged.modes import FrozenNorms
from interp.models.bridged.probing import Found, Shortcuts
from interp.models.bridged.runner import Edit, Runner
from interp.models.bridged.wiring import Wire, at_points
from interp.models.config import ModelConfig
from interp.models.matrices import Matrices
from interp.models.model import HookedModel
from interp.models.nn.sites import NO_EDITS, Site, Tap
from interp.models.nn.sixteen_bits import at_least_float32
from interp.models.readout import Attribution

_WRITERS = ("attn.hook_z", "hook_mlp_out", "hook_mixer_out")


class _Part(nn.Module):
    """Holds sites, so that they have their usual names."""


class BridgedModel(HookedModel):
    native = False

    def __init__(
        self, cfg: ModelConfig, runner: Runner, found: Mapping[Wire, Found], shortcuts: Shortcuts, n_parameters: int
    ) -> None:
        self.runner, self.shortcuts, self._found, self._n_parameters = runner, shortcuts, found, n_parameters
        self.inherited: list[str] = []  # alterations that the module came with
        super().__init__(cfg)

    def _build(self, cfg: ModelConfig) -> None:
        self.blocks = cast(Any, nn.ModuleList(_Part() for _ in range(cfg.n_layers)))
        self._wires: dict[Site, Wire] = {}
        for wire, found in self._found.items():
            *path, name = wire.name.split(".")
            owner: nn.Module = self
            for part in path:
                if part not in owner._modules:
                    owner.add_module(part, _Part())
                owner = owner.get_submodule(part)
            owner.add_module(name, site := Site(wire.axes, (found.units, found.width), found.acts))
            self._wires[site] = wire

    @property
    def device(self) -> torch.device:
        return self.runner.device

    @property
    def dtype(self) -> torch.dtype:
        return self.runner.dtype

    @property
    def n_outputs(self) -> int:
        return self._cfg.d_vocab

    @property
    def n_parameters(self) -> int:
        return self._n_parameters

    @property
    def alterations(self) -> list[str]:
        return list(dict.fromkeys([*self.inherited, *super().alterations]))

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        return self.runner.module.parameters()

    def _apply(self, function: Callable[[Tensor], Tensor], recurse: bool = True) -> NoReturn:
        raise InterpError(
            f"{self.origin.name} runs through the bridge, and may share its weights with a module of yours. "
            "Give the device and the dtype to interp.load."
        )

    def stored_tensors(self) -> Iterator[Tensor]:
        for module in self.runner.module.modules():
            offloaded = getattr(getattr(module, "_hf_hook", None), "weights_map", None)
            for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
                if isinstance(tensor, nn.Parameter) or (self.runner.is_quantised and not tensor.is_floating_point()):
                    tensor = offloaded[name] if tensor.is_meta and offloaded is not None else tensor
                    yield tensor.dequantize() if hasattr(tensor, "__tensor_flatten__") else tensor
        if adapters := describe_adapters(self.runner.module):
            yield torch.tensor(list(adapters.encode()), dtype=torch.uint8)

    def require_analysable(self) -> None:
        if self.runner.rounds or self.activation_dtype.itemsize < 4:
            raise InterpError(
                f"The quantised layers of {self.origin.name} compute in 16 bits or fewer, whose rounding is larger "
                'than most heads\' effects. Load its name or folder with dtype="float32", or build the module in '
                "float32 with bnb_4bit_compute_dtype=torch.float32. A quantiser that rounds activations even then, "
                "as 8-bit bitsandbytes does, cannot be analysed: use the unquantised model."
            )
        super().require_analysable()

    def residual(  # type: ignore[override]
        self,
        inputs: Tensor,
        tap: Tap = NO_EDITS,
        stop_at_layer: int | None = None,
        start_at_layer: int | None = None,
        **options: Any,
    ) -> Tensor:
        """`options` are those of `Runner.residual`."""
        layers = range(self._cfg.n_layers)[start_at_layer:stop_at_layer]
        if start_at_layer is not None:
            if not self.shortcuts.restarts:
                raise NotApplicableError(f"The blocks of {self.origin.name} share more than the residual stream.")
            options["start"] = layers.start, at_least_float32(inputs) if self.runner.raises_precision else inputs
            inputs = torch.zeros(inputs.shape[:2], dtype=torch.long, device=inputs.device)
        edits = {wire: partial(self._tapped, tap, site) for site, wire in self._wires.items() if tap.wants(site)}
        return self.runner.residual(
            inputs, at_points(edits, (len(inputs), inputs.shape[1])), stop=layers.stop, **options
        )

    def _tapped(self, tap: Tap, site: Site, x: Tensor) -> Tensor:
        """All edits are made on one device, wherever the layer runs."""
        edited = tap(site, x := x.to(self.device))
        if not site.acts and not torch.equal(edited, x):
            raise site.refuse_edit(self.origin.name)
        return edited

    def read_at(self, residual: Tensor, tap: Tap, positions: int | slice = -1) -> Tensor:
        return residual[:, positions].clone()

    def run_final_hooks(self, residual: Tensor) -> None:
        """It has no site after its last block."""

    def to_logits(self, residual: Tensor) -> Tensor:
        return self.runner.logits(residual.flatten(0, -2)).unflatten(0, residual.shape[:-1])

    def read_logits(self, residual: Tensor) -> Tensor:
        return at_least_float32(self.to_logits(residual))

    def read_margin(self, residual: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
        ids = torch.stack([positive, negative], dim=1).repeat_interleave(residual.shape[1], 0)
        rows = residual.flatten(0, 1)
        both = self.runner.logits(rows, ids) if self.shortcuts.reads_rows else self.runner.logits(rows).gather(1, ids)
        return -at_least_float32(both).diff().view(residual.shape[:2])

    def output_norms(self, layer: int, z: Tensor) -> Tensor:
        project = self.runner.bridge.blocks[layer].attn.o.original_component
        alone = torch.cat([0 * z[..., None, :, :], z[..., None, :, :] * torch.eye(z.shape[-2]).to(z)[..., None]], -3)
        with self.runner.precise():
            written = project(alone.flatten(-2).to(self.activation_dtype)).to(z)
        return (written[..., 1:, :] - written[..., :1, :]).norm(dim=-1)

    @property
    def activation_dtype(self) -> torch.dtype:
        return torch.float32 if self.runner.raises_precision else self.dtype

    def direct_sites(self) -> list[Site]:
        ends = self.sites("hook_resid_pre")[0], self.sites("hook_resid_post")[-1]
        return [*ends, *(site for site, wire in self._wires.items() if wire.hook in _WRITERS)]

    @torch.enable_grad()
    def attribute(self, seen: Mapping[Site, Tensor], positive: Tensor, negative: Tensor) -> Attribution:
        """One token is run with every writer's output given, so that a gradient follows only the direct paths."""
        first, last, *writers = self.direct_sites()
        leaves = {
            site: seen[site][:, None].detach().to(self.activation_dtype).requires_grad_() for site in (first, *writers)
        }
        edits: dict[Wire, Edit] = {self._wires[site]: partial(_instead, leaf) for site, leaf in leaves.items()}
        tokens = torch.zeros(len(positive), 1, dtype=torch.long, device=self.device)
        with FrozenNorms():
            residual = self.runner.residual(tokens, at_points(edits, (len(tokens), 1)))
            margin = self.read_margin(residual, positive, negative)[:, 0]
        if not torch.allclose(residual[:, 0].to(seen[last]), seen[last], atol=0.01 * float(seen[last].abs().max())):
            raise NotApplicableError(
                f"The residual stream of {self.origin.name} has more writers than its heads and MLPs, so direct "
                "contributions are not defined for it. Use interp.mediate or interp.sweep."
            )
        slopes = torch.autograd.grad(margin.sum(), list(leaves.values()))
        parts = {
            site: (g * leaf).detach().float().sum(-1)[:, 0]
            for (site, leaf), g in zip(leaves.items(), slopes, strict=True)
        }
        heads = torch.stack([parts[site] for site in self.sites("attn.hook_z")], dim=1)
        others = heads.new_zeros(len(heads), self._cfg.n_layers)  # a recurrent layer counts among the MLPs
        for site in (site for site in writers if "head" not in site.axes):
            others[:, site.layer()] += parts[site]
        biases = margin.detach() - heads.sum((1, 2)) - others.sum(1) - parts[first]
        return Attribution(heads, 0 * heads, 0 * heads, parts[first], others.sum(1), biases, others)

    @property
    def W_U(self) -> Tensor:
        """[d_model, vocab]."""
        if not self.runner.has_plain_output:
            raise NotApplicableError(f"The output matrix of {self.origin.name} is offloaded, quantised or wrapped.")
        return at_least_float32(self.runner.output_layer.weight.detach()).T

    def files(self, training: dict[str, Any]) -> NoReturn:
        raise InterpError(f"{self.origin.name} runs through the bridge. Save its module with transformers.")


def _instead(value: Tensor, _: Tensor) -> Tensor:
    return value


def _needs_own_block(name: str, model: BridgedModel) -> None:
    model.require_native(name)


# Each family lays its weights out in its own way.
for _name in (name for name in vars(Matrices) if not name.startswith("_") and name not in vars(BridgedModel)):
    setattr(BridgedModel, _name, property(partial(_needs_own_block, _name)))
