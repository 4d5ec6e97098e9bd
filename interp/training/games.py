"""A fixed training set of one relational game."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from interp.data import games
from interp.models.model import HookedModel
from interp.training.data import Data, Measures
from interp.training.recipe import Game, Validation

_TEST_IMAGES = 2000
_IMAGES_AT_ONCE = 512
_TRAINING, _VALIDATION, _TEST = range(10, 13)  # random streams, apart from those of the analyses' splits


class GameData(Data):
    """Images of one game. A larger training set begins with a smaller one.

    Validation uses the shapes of training, and the test uses others too.
    """

    def __init__(self, source: Game, check: Validation, seed: int) -> None:
        super().__init__(seed)
        self._source = source
        self.task = source.game
        self._images, self._answers = self._draw(_TRAINING, source.examples)
        self._held_out = self._draw(_VALIDATION, 2 * check.prompts)

    def complete(self, model: dict[str, Any]) -> dict[str, Any]:
        return game_model(model)

    def record(self) -> dict[str, Any]:
        return {"task": self.task, "classes": games.CLASSES, "examples": self._source.examples}

    def require_fit(self, model: HookedModel) -> None:
        model.prepare(self._images[:1])

    def loss(self, model: HookedModel) -> Tensor:
        chosen = torch.randint(len(self._images), (self._source.images,), generator=self.generator)
        self.counts["tokens"] += len(chosen) * model.cfg.n_ctx
        logits = model(self._images[chosen])
        return F.cross_entropy(logits, self._answers[chosen].to(model.device))

    def validate(self, model: HookedModel) -> Measures:
        accuracy = _accuracy(model, *self._held_out)
        return {"accuracy": accuracy, "lowest_accuracy": accuracy}

    def test(self, model: HookedModel) -> Measures:
        return {
            "accuracy": _accuracy(model, *self._draw(_TEST, _TEST_IMAGES, held_out=True)),
            "accuracy_seen_shapes": _accuracy(model, *self._draw(_TEST, _TEST_IMAGES)),
            "accuracy_training_set": _accuracy(model, self._images, self._answers),
        }

    def _draw(self, split: int, count: int, held_out: bool = False) -> tuple[Tensor, Tensor]:
        """Draw images [image, channel, height, width] and their answers, which are no and yes in turn.

        Each image comes from a pair of its own, so that the examples are independent.
        """
        rng = np.random.default_rng([self.seed, split])
        answers = np.arange(count) % 2
        images = []
        for answer in answers:
            scenes = games.draw_pair(self.task, rng, held_out)
            images.append(games.render(scenes[answer]))
        return torch.from_numpy(np.stack(images)), torch.from_numpy(answers)


def game_model(model: dict[str, Any]) -> dict[str, Any]:
    """Return a recipe's `[model]`, with the sizes that the games decide."""
    image = {"height": games.SIDE, "width": games.SIDE, "patch_height": games.CELL, "patch_width": games.CELL}
    decided = {"d_vocab": len(games.CLASSES), "masked": False, "tie_embeddings": False}
    defaults = {"n_ctx": 10, "unembed_bias": True}
    return defaults | model | decided | {"image": image | model.get("image", {})}


def _accuracy(model: HookedModel, images: Tensor, answers: Tensor) -> float:
    """Return the share of `images`, [image, channel, height, width], that get their answer."""
    predicted = torch.cat([model(batch).argmax(-1).cpu() for batch in images.split(_IMAGES_AT_ONCE)])
    return float((predicted == answers).double().mean())
