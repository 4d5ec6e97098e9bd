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
from interp.models.bridged.runner import Edit, Runner, accelerate_hook
from interp.models.bridged.wiring import Wire, at_points
from interp.models.config import ModelConfig
from interp.models.direct import Activations, LinearMargin, total_written
from interp.models.matrices import Matrices
from interp.models.model import HookedModel
from interp.models.nn.kept import Kept
from interp.models.nn.sites import NO_EDITS, Site, Tap
from interp.models.nn.sixteen_bits import at_least_float32

_WRITERS = ("attn.hook_z", "hook_mlp_out", "hook_mixer_out")


class _Part(nn.Module):
    """A part only holds sites, so that they have their usual names."""


class BridgedModel(HookedModel):
    native = False

    def __init__(
        self, cfg: ModelConfig, runner: Runner, found: Mapping[Wire, Found], shortcuts: Shortcuts, n_parameters: int
    ) -> None:
        self.runner = runner
        self.shortcuts = shortcuts
        self._probed_sites = found
        self._n_parameters = n_parameters
        self.inherited: list[str] = []  # alterations that the module came with
        super().__init__(cfg)

    def _build(self, cfg: ModelConfig) -> None:
        self.blocks = cast(Any, nn.ModuleList(_Part() for _ in range(cfg.n_layers)))
        self._wires: dict[Site, Wire] = {}
        for wire, probed in self._probed_sites.items():
            *path, name = wire.name.split(".")
            owner: nn.Module = self
            for part in path:
                if part not in owner._modules:
                    owner.add_module(part, _Part())
                owner = owner.get_submodule(part)
            site = Site(wire.axes, (probed.units, probed.width), probed.acts)
            owner.add_module(name, site)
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
            yield from _weights_of(module, self.runner.is_quantised)
        adapter_settings = describe_adapters(self.runner.module)
        if adapter_settings:
            yield torch.tensor(list(adapter_settings.encode()), dtype=torch.uint8)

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
        """Compute the residual stream as `Stack.residual` does. `options` are those of `Runner.residual`."""
        layers = range(self._cfg.n_layers)[start_at_layer:stop_at_layer]
        if start_at_layer is not None:
            if not self.shortcuts.restarts:
                raise NotApplicableError(f"The blocks of {self.origin.name} share more than the residual stream.")
            residual = at_least_float32(inputs) if self.runner.raises_precision else inputs
            options["start"] = layers.start, residual
            inputs = torch.zeros(inputs.shape[:2], dtype=torch.long, device=inputs.device)
        edits = self._edits_of(tap, (len(inputs), inputs.shape[1]))
        return self.runner.residual(inputs, edits, stop=layers.stop, **options)

    def step(self, tokens: Tensor, padding: Tensor | None, kept: Kept, tap: Tap) -> Tensor:
        return self.runner.step(tokens, padding, kept, self._edits_of(tap, (len(tokens), 1)))

    def _edits_of(self, tap: Tap, shape: tuple[int, int]) -> dict[str, Edit]:
        """Turn a tap into edits of the bridge's hook points, for a pass of this shape, [batch, pos]."""
        edits = {wire: partial(self._tapped, tap, site) for site, wire in self._wires.items() if tap.wants(site)}
        return at_points(edits, shape)

    def _tapped(self, tap: Tap, site: Site, x: Tensor) -> Tensor:
        """Pass an activation through the tap. All edits are made on one device, wherever the layer runs."""
        x = x.to(self.device)
        edited = tap(site, x)
        if not site.acts and not torch.equal(edited, x):
            raise site.refuse_edit(self.origin.name)
        return edited

    def read_at(self, residual: Tensor, tap: Tap, positions: int | slice = -1) -> Tensor:
        return residual[:, positions].clone()

    def run_final_hooks(self, residual: Tensor) -> None:
        """Do nothing, since a bridged model has no site after its last block."""

    def to_logits(self, residual: Tensor) -> Tensor:
        logits = self.runner.logits(residual.flatten(0, -2))
        return logits.unflatten(0, residual.shape[:-1])

    def read_logits(self, residual: Tensor) -> Tensor:
        return at_least_float32(self.to_logits(residual))

    def read_margin(self, residual: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
        n_prompts, n_variants = residual.shape[:2]
        ids = torch.stack([positive, negative], dim=1).repeat_interleave(n_variants, 0)
        rows = residual.flatten(0, 1)
        logits = self.runner.logits(rows, ids) if self.shortcuts.reads_rows else self.runner.logits(rows).gather(1, ids)
        logits = at_least_float32(logits)
        margins = logits[:, 0] - logits[:, 1]
        return margins.view(n_prompts, n_variants)

    def output_norms(self, layer: int, z: Tensor) -> Tensor:
        """Measure what each head writes by projecting its z alone. A projection of zeros gives the bias to subtract."""
        project = self.runner.bridge.blocks[layer].attn.o.original_component
        one_head_each = torch.eye(z.shape[-2]).to(z)[..., None]
        z = z[..., None, :, :]
        cases = torch.cat([0 * z, z * one_head_each], dim=-3)  # [..., 1 + head, head, d_head]
        with self.runner.precise():
            written = project(cases.flatten(-2).to(self.activation_dtype)).to(z)
        bias = written[..., :1, :]
        return (written[..., 1:, :] - bias).norm(dim=-1)

    @property
    def activation_dtype(self) -> torch.dtype:
        return torch.float32 if self.runner.raises_precision else self.dtype

    def direct_sites(self) -> list[Site]:
        first = self.sites("hook_resid_pre")[0]
        last = self.sites("hook_resid_post")[-1]
        writers = [site for site, wire in self._wires.items() if wire.hook in _WRITERS]
        return [first, last, *writers]

    @torch.enable_grad()
    def _linear_margin(self, seen: Activations, positive: Tensor, negative: Tensor) -> LinearMargin:
        """Find the slopes as gradients, since the module's norms are not ours to carry a direction through.

        One token is run with every writer's output given, so that a gradient follows only the direct paths.
        """
        first, last, *writers = self.direct_sites()
        leaves = {}
        edits: dict[Wire, Edit] = {}
        for site in (first, *writers):
            leaves[site] = seen[site].detach().to(self.activation_dtype).requires_grad_()
            edits[self._wires[site]] = partial(_instead, leaves[site][:, None])
        tokens = torch.zeros(len(positive), 1, dtype=torch.long, device=self.device)
        with FrozenNorms():
            residual = self.runner.residual(tokens, at_points(edits, (len(tokens), 1)))
            margin = self.read_margin(residual, positive, negative)[:, 0]
        self._require_no_other_writers(residual[:, 0], seen[last])

        gradients = torch.autograd.grad(margin.sum(), list(leaves.values()))
        slopes = dict(zip(leaves, gradients, strict=True))
        constant = margin - total_written(slopes, seen)
        return LinearMargin(slopes, constant.detach())

    def _require_no_other_writers(self, rebuilt: Tensor, real: Tensor) -> None:
        """Refuse if the writers alone do not rebuild the last residual stream. Both are [prompt, d_model]."""
        tolerance = 0.01 * float(real.abs().max())
        if not torch.allclose(rebuilt.to(real), real, atol=tolerance):
            raise NotApplicableError(
                f"The residual stream of {self.origin.name} has more writers than its heads and MLPs, so direct "
                "contributions are not defined for it. Use interp.mediate or interp.sweep."
            )

    @property
    def W_U(self) -> Tensor:
        """The unembedding, [d_model, vocab]."""
        if not self.runner.has_plain_output:
            raise NotApplicableError(f"The output matrix of {self.origin.name} is offloaded, quantised or wrapped.")
        return at_least_float32(self.runner.output_layer.weight.detach()).T

    def files(self, training: dict[str, Any]) -> NoReturn:
        raise InterpError(f"{self.origin.name} runs through the bridge. Save its module with transformers.")


def _weights_of(module: nn.Module, is_quantised: bool) -> Iterator[Tensor]:
    """Yield the weights that a module holds itself, wherever they are offloaded to and however they are quantised."""
    offloaded = getattr(accelerate_hook(module), "weights_map", None)
    tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    for name, tensor in tensors:
        is_quantised_weight = is_quantised and not tensor.is_floating_point()
        if not isinstance(tensor, nn.Parameter) and not is_quantised_weight:
            continue
        if tensor.is_meta and offloaded is not None:
            tensor = offloaded[name]
        yield tensor.dequantize() if hasattr(tensor, "__tensor_flatten__") else tensor


def _instead(value: Tensor, _: Tensor) -> Tensor:
    return value


def _needs_own_block(name: str, model: BridgedModel) -> None:
    model.require_native(name)


# Each family lays its weights out in its own way, so the matrices that `BridgedModel` does not define are refused.
for _name in vars(Matrices):
    if not _name.startswith("_") and _name not in vars(BridgedModel):
        setattr(BridgedModel, _name, property(partial(_needs_own_block, _name)))
