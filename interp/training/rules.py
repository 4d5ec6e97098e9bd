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
    "accuracy_new_initial",
    "forced_choice_new_initial",
    "accuracy_new_like_trained",
    "forced_choice_new_like_trained",
    "accuracy_new_in_examples",
    "forced_choice_new_in_examples",
    "query_probability",
    "query_probability_ruleless",
    "wrong_copy_new_length",
)
_TEST_PROMPTS = 1000
_TEST_TABLES = 10  # draws of new embeddings, among which a test's prompts are divided
_NO_START = Start(steps=0)
_WITH_SIMILAR_ITEMS = {"accuracy": lines.IS_RIGHT, "wrong_copy": lines.COPIES_WRONG, "other": lines.NAMES_NO_ITEM}
_LENGTHS = ("", "_new_length")  # the suffixes of measures on prompts of the usual lengths, and on longer ones


class RuleData(Data):
    """Prompts of identity rules. Without a `tokenizer`, their items are made-up words."""

    task = "identity rules"

    def __init__(self, source: Rules, plan: Schedule, tokenizer: Tokenizer | None = None) -> None:
        super().__init__(plan.seed)
        self._source = source
        self._plan = plan
        self.cycle = len(source.batches)
        self._rules = tuple(pattern for pattern in dict.fromkeys(source.patterns) if not is_ruleless(pattern))
        self._start = source.start or _NO_START
        self._is_starting = False

        self.tokenizer = tokenizer or made_up_tokenizer(source.items, source.new_items)
        count = source.items + source.new_items
        ids = torch.arange(count) if tokenizer is None else words_of(tokenizer, count)
        self.items = ids[: source.items]
        self._new_items = ids[source.items :]
        # Made-up new items are never a wrong answer either, or training would learn never to predict them.
        self._untrained = self._new_items if tokenizer is None else ids[:0]
        first_word = self.words[0]
        self._separator = encode(self.tokenizer, f"{first_word}^")[-1]
        self._newline = encode(self.tokenizer, f"{first_word}\n")[-1]

        self._require_enough_items()
        check = plan.validation
        self._longest = max(*check.shots, _most_shots(source.all_batches))
        prompts = len(self._rules) * check.prompts
        self._held_out = [self.draw(self._rules, shots, prompts, self.generator, self.items) for shots in check.shots]

    def _require_enough_items(self) -> None:
        source = self._source
        validation_shots = max(self._plan.validation.shots)
        _require_items("items", source.items, source.patterns, _most_shots(source.batches))
        _require_items("items", source.items, self._rules, validation_shots)
        if source.new_items:
            _require_items("new_items", source.new_items, self._rules, validation_shots)
        start_shots = _most_shots(self._start.batches or source.batches)
        _require_items("start.items", self._start.items or source.items, source.patterns, start_shots)

    @property
    def words(self) -> list[str]:
        return [decode(self.tokenizer, [token]) for token in self.items.tolist()]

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
        """Draw completed prompts from the ids `items`."""
        count = lines.items_in_a_line(patterns) * (shots + 1)
        chosen = lines.choose(items, prompts, count, generator)
        return lines.fill(patterns, chosen, self._separator, self._newline)

    def begin_step(self, model: HookedModel, step: int) -> None:
        """Redraw the items' embeddings, if the recipe asks for that. During its start, some stay fixed or fade."""
        if not self._source.redraw:
            return
        start = self._start
        rows = self._directions(model, self.generator)
        self._is_starting = step <= start.steps + start.fade
        if self._is_starting:
            fixed = self._directions(model, self.apart("fixed items"))
            angle = math.pi / 2 * max(0, step - start.steps) / (start.fade + 1)
            turned = math.cos(angle) * fixed + math.sin(angle) * rows
            rows[: start.items] = self._source.item_norm * F.normalize(turned[: start.items], dim=-1)
        embeddings.set_rows(model, self.items, rows)

    def loss(self, model: HookedModel) -> Tensor:
        source = self._source
        start = self._start if self._is_starting else _NO_START
        batches = start.batches or source.batches
        batch = batches[self.counts["rule_batches"] % len(batches)]
        has_bos = bool(torch.rand((), generator=self.generator) < source.bos_share)
        drawn = self.draw(source.patterns, batch.shots, batch.prompts, self.generator, self.items[: start.items])
        tokens = F.pad(drawn.tokens, (1, 0), value=bos_id(self.tokenizer)) if has_bos else drawn.tokens
        self.counts.update(rule_batches=1, rule_tokens=tokens.numel(), tokens=tokens.numel())

        rows, places = drawn.scored.nonzero().unbind(1)
        predicting = places if has_bos else places - 1  # the position before each scored token
        logits = model(tokens[:, :-1])[rows, predicting]
        if len(self._untrained):
            logits = logits.index_fill(1, self._untrained.to(model.device), -torch.inf)
        targets = drawn.tokens[rows, places].to(model.device)
        unpredictable = drawn.unpredictable[rows, places]
        if not unpredictable.any():
            return F.cross_entropy(logits, targets)
        # Where the item is a new one, the target is all items equally: the same on average, and far less noisy.
        loss_of_any_item = -logits.log_softmax(-1)[:, self.items].mean(1)
        loss_of_target = F.cross_entropy(logits, targets, reduction="none")
        return torch.where(unpredictable.to(model.device), loss_of_any_item, loss_of_target).mean()

    def validate(self, model: HookedModel) -> Measures:
        """Measure each rule's accuracy at each number of shots.

        Redrawn items get held-out embeddings, and keep them until the next step, so a saved model has those.
        """
        if self._source.redraw:
            rows = self._directions(model, self.apart("held-out items"))
            embeddings.set_rows(model, self.items, rows)
        accuracies = {}
        for drawn in self._held_out:
            for index, rule in enumerate(self._rules):
                scores = lines.score(model, drawn.question(index))
                accuracies[f"{rule.lower()}_{drawn.shots}_shots"] = float(scores[lines.IS_RIGHT].mean())
        values = list(accuracies.values())
        return accuracies | {"accuracy": float(np.mean(values)), "lowest_accuracy": min(values)}

    def test(self, model: HookedModel) -> Measures:
        """Measure the model on fresh prompts, longer ones and new items, and after examples that follow no rule."""
        generator = self.apart("test")  # all cases share it, so each one's prompts depend on the cases before it
        shots = self._plan.validation.shots
        # A model of redrawn items meets new embeddings for all of them.
        redraw = embeddings.directions(self._source.item_norm) if self._source.redraw else None

        cases = self._score_cases(model, redraw, generator)
        measures = {}
        for suffix, scores in cases.items():
            measures[f"accuracy{suffix}"] = float(scores[lines.IS_RIGHT].mean())
            measures[f"forced_choice{suffix}"] = float(scores[lines.BEATS_WRONG].mean())
        measures["query_probability"] = float(cases[""][lines.QUERY_PROBABILITY].mean())

        ruleless = (ascii_uppercase[: len(self._rules[0])],)
        if self._has_room(model, ruleless, max(shots)):
            scores = self._score_fresh(model, ruleless, shots, self.items, redraw, generator)
            measures["query_probability_ruleless"] = float(scores[lines.QUERY_PROBABILITY].mean())
        if "_new_length" in cases:
            measures["wrong_copy_new_length"] = float(cases["_new_length"][lines.COPIES_WRONG].mean())
        return measures | self._test_similar_items(model, redraw, generator)

    def _test_similar_items(
        self, model: HookedModel, redraw: embeddings.Draw | None, generator: torch.Generator
    ) -> Measures:
        """Measure the kinds of answer at each similarity, on the usual prompts and then on longer ones."""
        check = self._plan.validation
        longer = 2 * self._longest
        shots_by_suffix = {"": check.shots}
        if self._has_room(model, self._rules, longer):
            shots_by_suffix["_new_length"] = (longer,)
        measures = {}
        for (suffix, shots), similarity in itertools.product(shots_by_suffix.items(), check.similarity or ()):
            draw = embeddings.similar(similarity, redraw)
            scores = self._score_fresh(model, self._rules, shots, self.items, draw, generator, check.draws)
            for answer, row in _WITH_SIMILAR_ITEMS.items():
                measures[_at_similarity(answer, suffix, similarity)] = float(scores[row].mean())
        return measures

    def _score_cases(
        self, model: HookedModel, redraw: embeddings.Draw | None, generator: torch.Generator
    ) -> dict[str, Tensor]:
        """Return the scores [measure, prompt] of each case of the test, by the suffix of its measures' names."""
        rules = self._rules
        shots = self._plan.validation.shots
        cases = {"": self._score_fresh(model, rules, shots, self.items, redraw, generator)}
        if len(self._new_items):
            cases["_new_items"] = self._score_fresh(model, rules, shots, self._new_items, redraw, generator)
        longer = 2 * self._longest
        if self._has_room(model, rules, longer):
            cases["_new_length"] = self._score_fresh(model, rules, [longer], self.items, redraw, generator)

        initial = embeddings.at_scale(self._plan.init_std)
        like_trained = redraw or embeddings.like
        cases["_new_initial"] = self._score_renewed(model, initial, generator, in_query=True)
        cases["_new_like_trained"] = self._score_renewed(model, like_trained, generator, in_query=True)
        cases["_new_in_examples"] = self._score_renewed(model, like_trained, generator, in_query=False)
        return cases

    def _score_fresh(
        self,
        model: HookedModel,
        patterns: tuple[str, ...],
        shot_counts: Sequence[int],
        items: Tensor,
        draw: embeddings.Draw | None,
        generator: torch.Generator,
        n_draws: int | None = None,
    ) -> Tensor:
        """Score fresh prompts of the ids `items`: [measure, prompt]. With `draw`, all of those get new embeddings."""
        tables = (n_draws or _TEST_TABLES) if draw else 1
        prompts = max(_TEST_PROMPTS // tables, len(patterns))
        scores = []
        for shots in shot_counts:
            for _ in range(tables):
                with embeddings.renewed(model, items, items, draw, generator) if draw else nullcontext():
                    drawn = self.draw(patterns, shots, prompts, generator, items)
                    scores.append(lines.score_all(model, drawn))
        return torch.cat(scores, dim=1)

    def _score_renewed(
        self, model: HookedModel, draw: embeddings.Draw, generator: torch.Generator, in_query: bool
    ) -> Tensor:
        """Score prompts whose examples have new embeddings, as does the query if `in_query`: [measure, prompt].

        Only as many items are renewed as one prompt needs. The others stay, as rivals for the top token.
        """
        per_line = lines.items_in_a_line(self._rules)
        prompts = _TEST_PROMPTS // _TEST_TABLES
        scores = []
        for _ in range(_TEST_TABLES):
            for shots in self._plan.validation.shots:
                renewed_lines = shots + 1 if in_query else shots
                count = per_line * renewed_lines
                shuffled = lines.choose(self.items, 1, len(self.items), generator)[0]
                new, familiar = shuffled[:count], shuffled[count:]
                chosen = lines.choose(new, prompts, count, generator)
                if not in_query:
                    query_items = lines.choose(familiar, prompts, per_line, generator)
                    chosen = torch.cat([chosen, query_items], dim=1)
                drawn = lines.fill(self._rules, chosen, self._separator, self._newline)
                with embeddings.renewed(model, self.items, new, draw, generator):
                    scores.append(lines.score_all(model, drawn))
        return torch.cat(scores, dim=1)

    def _has_room(self, model: HookedModel, patterns: tuple[str, ...], shots: int) -> bool:
        """Return whether the model's context and the items suffice for a test with so many shots."""
        question_length = lines.length(patterns, shots) - 2  # without its last item and its newline
        items_needed = lines.items_in_a_line(patterns) * (shots + 1)
        return question_length <= model.cfg.max_length and items_needed <= len(self.items)

    def _directions(self, model: HookedModel, generator: torch.Generator) -> Tensor:
        """Draw a new embedding for every item: [item, width]."""
        draw = embeddings.directions(self._source.item_norm)
        rows = torch.empty(len(self.items), model.whole_cfg.d_model)  # only its shape is read
        return draw(rows, generator)


def measures_with_similar_items(similarities: Sequence[float]) -> list[str]:
    """Name the columns that the final test has for these values of `validation.similarity`."""
    return [_at_similarity(*parts) for parts in itertools.product(_WITH_SIMILAR_ITEMS, _LENGTHS, similarities)]


def _at_similarity(answer: str, suffix: str, similarity: float) -> str:
    return f"{answer}{suffix}_at_{similarity:g}"


def _most_shots(batches: Sequence[Batch]) -> int:
    return max(batch.shots for batch in batches)


def _require_items(key: str, count: int, patterns: tuple[str, ...], shots: int) -> None:
    needed = lines.items_in_a_line(patterns) * (shots + 1)
    if needed > count:
        raise InterpError(f"{shots} shots need {needed} distinct items. Raise data.{key} from {count}.")
