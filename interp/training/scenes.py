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

ROLES = 3  # colour, shape and position
VALUES = 8  # the fillers of each role
OBJECTS = 6  # in a scene
_FILLERS = ROLES * VALUES
# A token's features are the fillers, then the role in which to look for a filler, and then the role to report.
_MATCH = slice(_FILLERS, _FILLERS + ROLES)
_TARGET = slice(_FILLERS + ROLES, None)
_BATCH = 128
_TEST_SCENES = 4000


def is_held_out(objects: Tensor) -> Tensor:
    """Return which `objects`, [..., role], training never shows.

    They are a quarter of the combinations of colour and shape: two shapes for each colour.
    """
    colours = objects[..., 0]
    shapes = objects[..., 1]
    return (colours + shapes) % 4 == 0


def draw_scenes(count: int, generator: torch.Generator, held_out: bool = False) -> tuple[Tensor, Tensor]:
    """Draw scenes [scene, token, feature], and their answers [scene].

    A token is an object, with its three fillers switched on. The last is the question: a filler, the role in which to
    look for it, and the role to report. With `held_out`, the object that is asked about is a new combination.
    """
    objects = _draw_objects(count, generator, held_out)
    fillers = objects + VALUES * torch.arange(ROLES)  # numbered across the roles
    rows = torch.arange(count)

    # The question is about the first object, before the objects are shuffled.
    match, target, _ = torch.rand(count, ROLES, generator=generator).argsort().T
    cue = fillers[rows, 0, match]
    answers = fillers[rows, 0, target]
    question = torch.cat([F.one_hot(cue, _FILLERS), F.one_hot(match, ROLES), F.one_hot(target, ROLES)], dim=1)

    order = torch.rand(count, OBJECTS, generator=generator).argsort()
    shuffled = fillers[rows[:, None], order]
    object_tokens = F.pad(F.one_hot(shuffled, _FILLERS).sum(2), (0, 2 * ROLES))
    return torch.cat([object_tokens, question[:, None]], dim=1).float(), answers


def _draw_objects(count: int, generator: torch.Generator, held_out: bool) -> Tensor:
    """Draw values [scene, object, role], with none twice in a role. Only a scene's first object can be held out."""
    objects = torch.empty(0, OBJECTS, ROLES, dtype=torch.long)
    while len(objects) < count:
        candidates = torch.rand(8 * count, VALUES, ROLES, generator=generator).argsort(1)[:, :OBJECTS]
        is_new = is_held_out(candidates)
        is_usable = (is_new[:, 0] == held_out) & ~is_new[:, 1:].any(1)
        objects = torch.cat([objects, candidates[is_usable]])
    return objects[:count]


class PooledMLP(HookedModel):
    """One MLP reads each token beside the question, and the results are averaged.

    On the flattened scene, an MLP with the attention models' parameters would have a seventh of their FLOPs. It has two
    hidden layers, because it must first find a match and then pass a filler on.
    """

    def build(self, cfg: ModelConfig, retriever: object = None) -> Stack:
        self.embed = Linear(2 * (cfg.d_input or 0), cfg.d_model)
        self.blocks = []
        self.first = MLP(cfg)
        self.second = MLP(cfg)
        return self

    def final(self, inputs: Any, tap: Tap = NO_EDITS) -> Tensor:
        scenes = inputs[0]  # [scene, token, feature]
        question = scenes[:, -1:].expand_as(scenes)
        hidden = self.embed(torch.cat([scenes, question], dim=-1))
        hidden = hidden + self.first(hidden)
        hidden = hidden + self.second(hidden)
        return hidden.mean(1)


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
        generator = self.apart("test")
        held_out_accuracy = _accuracy(model, *draw_scenes(_TEST_SCENES, generator, held_out=True))
        scenes, answers = draw_scenes(_TEST_SCENES, generator)
        measures = {"accuracy_held_out": held_out_accuracy, "accuracy_seen": _accuracy(model, scenes, answers)}
        if model.blocks:
            mismatched = scenes.clone()  # the question looks for its filler in a role that never has it
            mismatched[..., _MATCH] = scenes[..., _MATCH].roll(1, -1)
            measures["entropy_exact"] = _entropy(model, scenes)
            measures["entropy_mismatched"] = _entropy(model, mismatched)
            measures["entropy_gap"] = measures["entropy_mismatched"] - measures["entropy_exact"]
        return measures


def _logits(model: HookedModel, scenes: Tensor, tap: Tap = NO_EDITS) -> Tensor:
    """Return the logits [scene, filler] for `scenes`, [scene, token, feature].

    A role-filler head is told the question's roles at its hooks. The other models read them in the last token.
    """
    scenes = scenes.to(model.device)
    edits = dict(tap.edits)
    for attention in model.attentions:
        for site, features in ((attention.hook_role_match, _MATCH), (attention.hook_role_target, _TARGET)):
            if site:
                role = scenes[:, -1:, None, features]
                edits[site] = role.expand_as  # which replaces the activation with the role, in its shape
    final = model.final([scenes], Tap(edits))
    return model.unembed(model.ln_final(final))


def _accuracy(model: HookedModel, scenes: Tensor, answers: Tensor) -> float:
    predicted = _logits(model, scenes).argmax(-1).cpu()
    return float((predicted == answers).double().mean())


def _entropy(model: HookedModel, scenes: Tensor) -> float:
    """Return the mean entropy of the question's attention in the first layer, in nats."""
    site = model.attentions[0].hook_pattern
    recorder = Recorder([site], torch.tensor([OBJECTS], device=model.device))
    _logits(model, scenes, recorder)
    return float(torch.special.entr(recorder.seen[site]).sum(-1).mean())
