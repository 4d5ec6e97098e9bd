"""Coloured shapes at positions, and questions such as "what colour is the triangle?"."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from interp.models.config import ModelConfig
from interp.models.model import HookedModel
from interp.models.nn.layers import MLP, Linear
from interp.models.nn.sites import NO_EDITS, Recorder, Tap
from interp.models.nn.stack import Stack
from interp.training.data import Data, Measures

ROLES, VALUES, OBJECTS = 3, 8, 6  # colour, shape and position; the fillers of each; the objects in a scene
_FILLERS = ROLES * VALUES
_MATCH, _TARGET = slice(_FILLERS, _FILLERS + ROLES), slice(_FILLERS + ROLES, None)
_BATCH, _TEST_SCENES = 128, 4000


def is_held_out(objects: Tensor) -> Tensor:
    """A quarter of the combinations of colour and shape: two shapes for each colour."""
    return (objects[..., 0] + objects[..., 1]) % 4 == 0


def draw_scenes(count: int, generator: torch.Generator, held_out: bool = False) -> tuple[Tensor, Tensor]:
    """Vectors [scene, token, feature], and the answers.

    A token is an object, with its three fillers switched on. The last is the question: a filler, the role in which to
    look for it, and the role to report. With `held_out`, the object that is asked about is a new combination.
    """
    objects = torch.empty(0, OBJECTS, ROLES, dtype=torch.long)
    while len(objects) < count:
        drawn = torch.rand(8 * count, VALUES, ROLES, generator=generator).argsort(1)[:, :OBJECTS]
        new = is_held_out(drawn)
        objects = torch.cat([objects, drawn[(new[:, 0] == held_out) & ~new[:, 1:].any(1)]])
    fillers, rows = objects[:count] + VALUES * torch.arange(ROLES), torch.arange(count)
    match, target, _ = torch.rand(count, ROLES, generator=generator).argsort().T
    question = [F.one_hot(fillers[rows, 0, match], _FILLERS), F.one_hot(match, ROLES), F.one_hot(target, ROLES)]
    order = torch.rand(count, OBJECTS, generator=generator).argsort()
    things = F.pad(F.one_hot(fillers[rows[:, None], order], _FILLERS).sum(2), (0, 2 * ROLES))
    return torch.cat([things, torch.cat(question, dim=1)[:, None]], dim=1).float(), fillers[rows, 0, target]


class PooledMLP(HookedModel):
    """One MLP reads each token beside the question, and the results are averaged.

    On the flattened scene, an MLP with the attention models' parameters would have a seventh of their FLOPs. It has two
    hidden layers, because it must first find a match and then pass a filler on.
    """

    def build(self, cfg: ModelConfig, retriever: object = None) -> Stack:
        self.embed, self.blocks = Linear(2 * (cfg.d_input or 0), cfg.d_model), []
        self.first, self.second = MLP(cfg), MLP(cfg)
        return self

    def final(self, inputs: Any, tap: Tap = NO_EDITS) -> Tensor:
        x = self.embed(torch.cat([inputs[0], inputs[0][:, -1:].expand_as(inputs[0])], dim=-1))
        x = x + self.first(x)
        return (x + self.second(x)).mean(1)


class SceneData(Data):
    task = "coloured shapes"

    def complete(self, model: dict[str, Any]) -> dict[str, Any]:
        sizes = {"d_input": _FILLERS + 2 * ROLES, "d_vocab": _FILLERS, "n_ctx": OBJECTS + 1}
        return model | sizes | {"masked": False, "tie_embeddings": False}

    def require_fit(self, model: HookedModel) -> None:
        model.require_fit(OBJECTS + 1)

    def loss(self, model: HookedModel) -> Tensor:
        scenes, answers = draw_scenes(_BATCH, self.generator)
        self.counts["tokens"] += scenes.shape[0] * scenes.shape[1]
        return F.cross_entropy(_logits(model, scenes), answers.to(model.device))

    def validate(self, model: HookedModel) -> Measures:
        return {}

    def test(self, model: HookedModel) -> Measures:
        generator, measures = self.apart("test"), {}
        for name in ("held_out", "seen"):
            scenes, answers = draw_scenes(_TEST_SCENES, generator, name == "held_out")
            measures[f"accuracy_{name}"] = float((_logits(model, scenes).argmax(-1).cpu() == answers).double().mean())
        if model.blocks:
            mismatched = scenes.clone()
            mismatched[..., _MATCH] = scenes[..., _MATCH].roll(1, -1)
            exact, other = _entropy(model, scenes), _entropy(model, mismatched)
            measures |= {"entropy_exact": exact, "entropy_mismatched": other, "entropy_gap": other - exact}
        return measures


def _logits(model: HookedModel, scenes: Tensor, tap: Tap = NO_EDITS) -> Tensor:
    """A role-filler head is told the question's roles at its hooks. The other models read them in the last token."""
    scenes, edits = scenes.to(model.device), dict(tap.edits)
    for attention in model.attentions:
        for site, named in ((attention.hook_role_match, _MATCH), (attention.hook_role_target, _TARGET)):
            if site:
                edits[site] = scenes[:, -1:, None, named].expand_as
    return model.unembed(model.ln_final(model.final([scenes], Tap(edits))))


def _entropy(model: HookedModel, scenes: Tensor) -> float:
    """Of the question's attention, in nats."""
    site = model.attentions[0].hook_pattern
    recorder = Recorder([site], torch.tensor([OBJECTS], device=model.device))
    _logits(model, scenes, recorder)
    return float(torch.special.entr(recorder.seen[site]).sum(-1).mean())
