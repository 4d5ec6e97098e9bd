"""Identity-rule sequences, over a small made-up vocabulary or over a tokenizer's words."""

import itertools
import math
from collections.abc import Sequence
from contextlib import nullcontext
from string import ascii_uppercase
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from interp.data.patterns import is_ruleless
from interp.errors import InterpError
from interp.models.model import HookedModel
from interp.models.text import Tokenizer, bos_id, decode, encode
from interp.training import embeddings, lines
from interp.training.data import Data, Measures
from interp.training.items import made_up_tokenizer, words_of
from interp.training.recipe import Batch, Rules, Schedule, Start

FURTHER_MEASURES = (
    *(
        f"{measure}_new_{kind}"
        for kind in ("initial", "like_trained", "in_examples")
        for measure in ("accuracy", "forced_choice")
    ),
    "query_probability",
    "query_probability_ruleless",
    "wrong_copy_new_length",
)
_TEST_PROMPTS = 1000
_TEST_TABLES = 10  # draws of new embeddings, among which a test's prompts are divided


class RuleData(Data):
    task = "identity rules"

    def __init__(self, source: Rules, plan: Schedule, tokenizer: Tokenizer | None = None) -> None:
        super().__init__(plan.seed)
        check = plan.validation
        self._source, self._plan, self.cycle = source, plan, len(source.batches)
        self.tokenizer = tokenizer or made_up_tokenizer(source.items, source.new_items)
        count = source.items + source.new_items
        ids = torch.arange(count) if tokenizer is None else words_of(tokenizer, count)
        self.items, self._new_items = ids[: source.items], ids[source.items :]
        # Made-up new items are never a wrong answer either, or training would learn never to predict them.
        self._untrained = self._new_items if tokenizer is None else ids[:0]
        self._marks = [encode(self.tokenizer, f"{self.words[0]}{mark}")[-1] for mark in "^\n"]
        self._rules = tuple(dict.fromkeys(each for each in source.patterns if not is_ruleless(each)))
        self._start, self._starting = source.start or Start(steps=0), False

        _require_items("items", source.items, source.patterns, _most_shots(source.batches))
        _require_items("items", source.items, self._rules, max(check.shots))
        if source.new_items:
            _require_items("new_items", source.new_items, self._rules, max(check.shots))
        early = _most_shots(self._start.batches or source.batches)
        _require_items("start.items", self._start.items or source.items, source.patterns, early)
        self._longest = max(*check.shots, _most_shots(source.batches), early)
        prompts = len(self._rules) * check.prompts
        self._held_out = [self.draw(self._rules, shots, prompts, self.generator, self.items) for shots in check.shots]

    @property
    def words(self) -> list[str]:
        return [decode(self.tokenizer, [item]) for item in self.items.tolist()]

    def complete(self, model: dict[str, Any]) -> dict[str, Any]:
        return model | {"d_vocab": len(self.tokenizer or ())}

    def require_fit(self, model: HookedModel) -> None:
        needed = lines.length(self._source.patterns, self._longest) + 1
        if needed > model.cfg.max_length:
            raise InterpError(
                f"A prompt of identity rules with {self._longest} shots is too long: it has {needed} tokens, and the "
                f"model takes at most {model.cfg.max_length}. Raise model.n_ctx, or use fewer shots in "
                "validation.shots and data.batches."
            )
        if self._source.redraw and not model.cfg.tie_embeddings:
            raise InterpError("data.redraw needs model.tie_embeddings, or the model could not name a redrawn item.")

    def record(self) -> dict[str, Any]:
        return super().record() | self._source.model_dump(include={"patterns", "redraw"})

    def draw(
        self, patterns: tuple[str, ...], shots: int, prompts: int, generator: torch.Generator, items: Tensor
    ) -> lines.Drawn:
        chosen = lines.choose(items, prompts, lines.items_in_a_line(patterns) * (shots + 1), generator)
        return lines.fill(patterns, chosen, *self._marks)

    def begin_step(self, model: HookedModel, step: int) -> None:
        if not self._source.redraw:
            return
        start, rows = self._start, self._directions(model, self.generator)
        self._starting = step <= start.steps + start.fade
        if self._starting:
            angle = math.pi / 2 * max(0, step - start.steps) / (start.fade + 1)
            turned = math.cos(angle) * self._directions(model, self.apart("fixed items")) + math.sin(angle) * rows
            rows[: start.items] = self._source.item_norm * F.normalize(turned[: start.items], dim=-1)
        embeddings.set_rows(model, self.items, rows)

    def loss(self, model: HookedModel) -> Tensor:
        """Where the item is a new one, the target is all items equally: the same on average, and far less noisy."""
        source, start = self._source, self._start if self._starting else Start(steps=0)
        sizes = start.batches or source.batches
        size = sizes[self.counts["rule_batches"] % len(sizes)]
        bos = bool(torch.rand((), generator=self.generator) < source.bos_share)
        drawn = self.draw(source.patterns, size.shots, size.prompts, self.generator, self.items[: start.items])
        tokens = F.pad(drawn.tokens, (1, 0), value=bos_id(self.tokenizer)) if bos else drawn.tokens
        self.counts.update(rule_batches=1, rule_tokens=tokens.numel(), tokens=tokens.numel())

        rows, places = drawn.scored.nonzero().unbind(1)
        logits = model(tokens[:, :-1])[rows, places + bos - 1]
        if len(self._untrained):
            logits = logits.index_fill(1, self._untrained.to(model.device), -torch.inf)
        targets, unpredictable = drawn.tokens[rows, places].to(model.device), drawn.unpredictable[rows, places]
        if not unpredictable.any():
            return F.cross_entropy(logits, targets)
        spread = -logits.log_softmax(-1)[:, self.items].mean(1)
        exact = F.cross_entropy(logits, targets, reduction="none")
        return torch.where(unpredictable.to(model.device), spread, exact).mean()

    def validate(self, model: HookedModel) -> Measures:
        """Redrawn items get held-out embeddings, and keep them until the next step, so a saved model has those."""
        if self._source.redraw:
            embeddings.set_rows(model, self.items, self._directions(model, self.apart("held-out items")))
        accuracies = {
            f"{rule.lower()}_{drawn.shots}_shots": float(lines.score(model, drawn.question(index))[0].mean())
            for drawn in self._held_out
            for index, rule in enumerate(self._rules)
        }
        values = list(accuracies.values())
        return accuracies | {"accuracy": float(np.mean(values)), "lowest_accuracy": min(values)}

    def test(self, model: HookedModel) -> Measures:
        """On fresh prompts, longer ones and new items, and after examples that follow no rule."""
        generator, shots, longer = self.apart("test"), self._plan.validation.shots, 2 * self._longest
        redrawn = embeddings.directions(self._source.item_norm) if self._source.redraw else None

        def usual(
            patterns: tuple[str, ...], shots: Sequence[int], items: Tensor, draw: embeddings.Draw | None = redrawn
        ) -> Tensor:
            """A model of redrawn items meets new embeddings for all of them."""
            scores, tables = [], _TEST_TABLES if draw else 1
            for each, _ in itertools.product(shots, range(tables)):
                with embeddings.renewed(model, items, items, draw, generator) if draw else nullcontext():
                    scores.append(lines.score_all(model, self.draw(patterns, each, _prompts(tables), generator, items)))
            return torch.cat(scores, dim=1)

        cases = {"": usual(self._rules, shots, self.items)}
        if len(self._new_items):
            cases["_new_items"] = usual(self._rules, shots, self._new_items)
        if self._has_room(model, self._rules, longer):
            cases["_new_length"] = usual(self._rules, [longer], self.items)
        for name, draw, in_query in (
            ("_new_initial", embeddings.at_scale(self._plan.init_std), True),
            ("_new_like_trained", redrawn or embeddings.like, True),
            ("_new_in_examples", redrawn or embeddings.like, False),
        ):
            rounds = [self._on_new_items(model, each, draw, in_query, generator) for each in shots * _TEST_TABLES]
            cases[name] = torch.cat(rounds, dim=1)
        measures = {
            f"{measure}{name}": float(scores[row].mean())
            for name, scores in cases.items()
            for row, measure in enumerate(("accuracy", "forced_choice"))
        }
        measures["query_probability"] = float(cases[""][2].mean())
        ruleless = (ascii_uppercase[: len(self._rules[0])],)
        if self._has_room(model, ruleless, max(shots)):
            measures["query_probability_ruleless"] = float(usual(ruleless, shots, self.items)[2].mean())
        if "_new_length" in cases:
            measures["wrong_copy_new_length"] = float(cases["_new_length"][3].mean())
        for level in self._plan.validation.similarity or ():
            scores = usual(self._rules, shots, self.items, embeddings.similar(level, redrawn)).mean(1).tolist()
            measures |= {f"accuracy_at_{level:g}": scores[0], f"wrong_copy_at_{level:g}": scores[3]}
        return measures

    def _on_new_items(
        self, model: HookedModel, shots: int, draw: embeddings.Draw, in_query: bool, generator: torch.Generator
    ) -> Tensor:
        """Only as many items are renewed as one prompt needs. The others stay, as rivals for the top token."""
        width, prompts = lines.items_in_a_line(self._rules), _prompts(_TEST_TABLES)
        shuffled, count = lines.choose(self.items, 1, len(self.items), generator)[0], width * (shots + in_query)
        chosen = lines.choose(shuffled[:count], prompts, count, generator)
        if not in_query:
            chosen = torch.cat([chosen, lines.choose(shuffled[count:], prompts, width, generator)], dim=1)
        with embeddings.renewed(model, self.items, shuffled[:count], draw, generator):
            return lines.score_all(model, lines.fill(self._rules, chosen, *self._marks))

    def _has_room(self, model: HookedModel, patterns: tuple[str, ...], shots: int) -> bool:
        fits = lines.length(patterns, shots) - 2 <= model.cfg.max_length
        return fits and lines.items_in_a_line(patterns) * (shots + 1) <= len(self.items)

    def _directions(self, model: HookedModel, generator: torch.Generator) -> Tensor:
        rows = torch.empty(len(self.items), model.whole_cfg.d_model)
        return embeddings.directions(self._source.item_norm)(rows, generator)


def _prompts(tables: int) -> int:
    return _TEST_PROMPTS // tables


def _most_shots(batches: Sequence[Batch]) -> int:
    return max(batch.shots for batch in batches)


def _require_items(key: str, count: int, patterns: tuple[str, ...], shots: int) -> None:
    if (needed := lines.items_in_a_line(patterns) * (shots + 1)) > count:
        raise InterpError(f"{shots} shots need {needed} distinct items. Raise data.{key} from {count}.")
