"""Which of the bridge's hook points stands for each of our sites, and between their layouts and ours."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from interp.models.bridged.runner import ROUTER, Edit, Runner
from interp.models.nn.sites import AXES, EMBED

MIDDLE = "hook_resid_mid"
# For a site within a block, the bridge's names for it, the best first.
_POINTS = {
    "hook_resid_pre": ("hook_in",),
    **{f"attn.hook_{name}": (f"attn.hook_{name}",) for name in ("q", "k", "v", "attn_scores", "pattern", "z")},
    "hook_attn_out": ("hook_attn_out",),
    "hook_mixer_out": ("hook_mixer_out", "linear_attn.hook_out", "mixer.hook_out", "mamba.hook_out", "conv.hook_out"),
    "hook_mlp_in": (MIDDLE,),  # the bridge's reaches the MLP alone, and not the stream that passes it by
    "hook_mlp_normed": ("mlp.hook_in",),
    **{f"mlp.hook_{name}": (f"mlp.hook_{name}",) for name in ("pre", "pre_linear", "post")},
    "hook_mlp_out": ("hook_mlp_out",),
    "hook_resid_post": ("hook_out",),
}


@dataclass(frozen=True)
class Wire:
    """One site of one layer, and where the bridge has it."""

    layer: int
    hook: str
    point: str
    n_heads: int = 0  # into which its last axis divides

    @property
    def name(self) -> str:
        return EMBED if self.hook == EMBED else f"blocks.{self.layer}.{self.hook}"

    @property
    def axes(self) -> tuple[str, ...]:
        return AXES[self.hook.rpartition(".")[2]]

    def through(self, edit: Edit, shape: tuple[int, int], x: Tensor) -> Tensor:
        """Some modules keep heads side by side, or all prompts' tokens in one list. `shape` is [batch, pos]."""
        ours = x if "query" in self.axes else x.reshape(*shape, *[self.n_heads] * ("head" in self.axes), -1)
        return edit(ours).reshape(x.shape).to(x)


def candidates(runner: Runner) -> Iterator[Wire]:
    """Every site that the bridge seems to have. Only a probe tells which of them act."""
    cfg, points = runner.bridge.cfg, runner.points
    groups = cfg.n_key_value_heads or cfg.n_heads
    if "embed.hook_out" in points:
        yield Wire(0, EMBED, "embed.hook_out")
    for layer in range(runner.n_layers):
        block = f"blocks.{layer}."
        whole_mlp = [points.get(f"{block}mlp.hook_{end}") for end in ("in", "out")]
        for hook, names in _POINTS.items():
            point = next((block + name for name in names if block + name in points), None)
            # A mixture of experts has no neurons of its own, and the bridge gives its input and output their names.
            if point is None or (hook.startswith("mlp.") and any(points[point] is each for each in whole_mlp)):
                continue
            if hook in ("attn.hook_k", "attn.hook_v") and groups != cfg.n_heads:
                yield Wire(layer, f"{hook}_group", point, groups)
            else:
                yield Wire(layer, hook, point, cfg.n_heads)
        if cfg.num_experts and all(whole_mlp):
            yield Wire(layer, f"mlp.hook_{ROUTER}", f"{block}mlp.{ROUTER}")
        if f"{block}hook_attn_out" in points:
            yield Wire(layer, MIDDLE, f"{block}hook_attn_out")


def at_points(edits: Mapping[Wire, Edit], shape: tuple[int, int]) -> dict[str, Edit]:
    """For `Runner`. The stream after attention is no tensor of the bridge's, so it is edited through what is added."""
    chains: dict[str, list[Edit]] = {}
    inputs: dict[int, Tensor] = {}

    def middle(layer: int, edit: Edit, written: Tensor) -> Tensor:
        before = inputs[layer].to(written.device) + written
        return written + (edit(before) - before)

    for wire in sorted(edits, key=lambda wire: wire.hook == MIDDLE):
        edit = edits[wire]
        if wire.hook == MIDDLE:
            chains.setdefault(f"blocks.{wire.layer}.hook_in", []).append(partial(inputs.setdefault, wire.layer))
            edit = partial(middle, wire.layer, edit)
        chains.setdefault(wire.point, []).append(partial(wire.through, edit, shape))
    return {point: partial(_in_turn, chain) for point, chain in chains.items()}


def _in_turn(edits: list[Callable[[Tensor], Tensor]], x: Tensor) -> Tensor:
    for edit in edits:
        x = edit(x)
    return x
