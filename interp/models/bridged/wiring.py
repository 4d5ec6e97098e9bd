"""Which of the bridge's hook points stands for each of our sites, and how their layouts become ours."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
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

    def in_our_layout(self, x: Tensor, shape: tuple[int, int]) -> Tensor:
        """Reshape the bridge's activation to this site's axes. `shape` is the pass's [batch, pos].

        Some modules keep heads side by side, or all prompts' tokens in one list.
        """
        if "query" in self.axes:
            return x
        if "head" in self.axes:
            return x.reshape(*shape, self.n_heads, -1)
        return x.reshape(*shape, -1)

    def through(self, edit: Edit, shape: tuple[int, int], x: Tensor) -> Tensor:
        """Apply an edit that expects our layout to an activation in the bridge's."""
        edited = edit(self.in_our_layout(x, shape))
        return edited.reshape(x.shape).to(x)


def candidates(runner: Runner) -> Iterator[Wire]:
    """Yield every site that the bridge seems to have. Only a probe tells which of them act."""
    if "embed.hook_out" in runner.points:
        yield Wire(0, EMBED, "embed.hook_out")
    for layer in range(runner.n_layers):
        yield from _candidates_in_layer(runner, layer)


def _candidates_in_layer(runner: Runner, layer: int) -> Iterator[Wire]:
    cfg = runner.bridge.cfg
    points = runner.points
    n_groups = cfg.n_key_value_heads or cfg.n_heads
    block = f"blocks.{layer}."
    mlp_ends = [points.get(f"{block}mlp.hook_in"), points.get(f"{block}mlp.hook_out")]
    for hook, names in _POINTS.items():
        point = next((block + name for name in names if block + name in points), None)
        if point is None:
            continue
        # A mixture of experts has no neurons of its own, and the bridge gives its input and output their names.
        if hook.startswith("mlp.") and any(points[point] is end for end in mlp_ends):
            continue
        if hook in ("attn.hook_k", "attn.hook_v") and n_groups != cfg.n_heads:
            yield Wire(layer, f"{hook}_group", point, n_groups)
        else:
            yield Wire(layer, hook, point, cfg.n_heads)
    if cfg.num_experts and all(mlp_ends):
        yield Wire(layer, f"mlp.hook_{ROUTER}", f"{block}mlp.{ROUTER}")
    if f"{block}hook_attn_out" in points:
        yield Wire(layer, MIDDLE, f"{block}hook_attn_out")


def at_points(edits: Mapping[Wire, Edit], shape: tuple[int, int]) -> dict[str, Edit]:
    """Turn edits of our sites into edits of the bridge's hook points, for `Runner`. `shape` is [batch, pos].

    The stream after attention is no tensor of the bridge's, so it is edited through what attention adds to it.
    """
    chains: dict[str, list[Edit]] = defaultdict(list)
    block_inputs: dict[int, Tensor] = {}

    def keep_input(layer: int, x: Tensor) -> Tensor:
        return block_inputs.setdefault(layer, x)

    def edit_middle(layer: int, edit: Edit, written: Tensor) -> Tensor:
        middle = block_inputs[layer].to(written.device) + written
        return written + (edit(middle) - middle)

    # An edit of the middle comes last, so that it sees the edits of the block's input and of attention's output.
    for wire in sorted(edits, key=lambda wire: wire.hook == MIDDLE):
        edit = edits[wire]
        if wire.hook == MIDDLE:
            chains[f"blocks.{wire.layer}.hook_in"].append(partial(keep_input, wire.layer))
            edit = partial(edit_middle, wire.layer, edit)
        chains[wire.point].append(partial(wire.through, edit, shape))
    return {point: partial(_in_turn, chain) for point, chain in chains.items()}


def _in_turn(edits: list[Edit], x: Tensor) -> Tensor:
    for edit in edits:
        x = edit(x)
    return x
