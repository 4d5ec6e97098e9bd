"""The pairs that patching runs on: a user's own, or those of a task that the model gets right."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import pandas as pd
import torch
from torch import Tensor

from interp.data.counterfactuals import COUNTERFACTUAL, Counterfactuals
from interp.data.prompts import POOLED, Positions, PositionsLike, Prompt, format_positions, parse_positions
from interp.data.sampler import STAGES, Sampler
from interp.data.tables import SAVED_POSITIONS, read_pairs
from interp.engine import metrics, shards
from interp.engine.core import Engine, Readout
from interp.engine.experiment import Experiment
from interp.engine.metrics import MARGIN, Measure
from interp.engine.sweep import numbered
from interp.engine.variants import positions_in
from interp.errors import InterpError, NotApplicableError
from interp.io.records import Table

CUSTOM = "custom"  # the stage of a user's own pairs
FEWEST_PAIRS = 12  # six token sets allow p = 1/64; five barely reach 0.05
_CANDIDATES_PER_PAIR = 20
_SETS_PER_SHARD = 16


@dataclass(frozen=True)
class PairChoice:
    """Which pairs an analysis was asked to use: a stage of the task, or a user's file."""

    stage: str
    shots: int | None
    pairs: int | None
    unfiltered: bool
    pairs_file: Table | None = None

    @classmethod
    def of(cls, stage: str | None, shots: int, pairs: int, unfiltered: bool, pairs_file: Table | None) -> "PairChoice":
        if pairs_file is None and stage != CUSTOM:
            return cls(stage or "induction", shots, pairs, unfiltered)
        if pairs_file is None or stage not in (None, CUSTOM):
            raise InterpError(f"Give a stage ({', '.join(STAGES)}) or a pairs file, but not both.")
        return cls(CUSTOM, None, None, True, pairs_file)

    def suited_to(self, experiment: Experiment, stage_was_named: bool) -> "PairChoice":
        """A model that reads no text has one kind of pair."""
        if experiment.model.reads_text or self.stage == CUSTOM:
            return self
        if stage_was_named:
            experiment.model.require_text(f"The stage {self.stage}")
        return replace(self, stage=COUNTERFACTUAL, shots=None)


@dataclass(frozen=True)
class Patching:
    """Pairs that are ready to be patched, where to patch them, and what is measured.

    The measure is taken toward the donor: in these `pairs`, `correct` is the target of the patch, and `wrong` is the
    recipient's own answer. So a patch that carries the donor's information has a positive effect.
    """

    choice: PairChoice
    pairs: list[Prompt]
    positions: Positions
    place: str  # the positions, as they were asked for
    measure: Measure
    unedited: Tensor  # each pair's measure with nothing patched
    swings: Tensor  # its change when the whole prompt becomes one that the target answers
    search: pd.DataFrame | None  # for a task: how many token sets were tried and accepted


def prepare_patching(
    experiment: Experiment,
    choice: PairChoice,
    positions: PositionsLike | None = None,
    measure: Measure = MARGIN,
    split: str = "test",
) -> Patching:
    """By default the positions are the stage's own, or those that a saved table of pairs names."""
    model, search = experiment.model, None
    usual = STAGES.get(choice.stage, "final") if model.reads_text else "all"
    if choice.pairs:
        asked = parse_positions(usual if positions is None else positions)
        experiment.source(choice.shots).prompts(1)[0].resolve(asked)  # a mistake shows before the search, which is slow
        pairs, search = find_pairs([experiment], choice.stage, choice.shots, choice.pairs, split, not choice.unfiltered)
    else:
        needs = [{"correct": "wrong", "wrong": "correct"}[column] for column in measure.reads]
        pairs = read_pairs(choice.pairs_file, model, experiment.options.bos, needs)
        usual = SAVED_POSITIONS if any(SAVED_POSITIONS in dict(pair.named) for pair in pairs) else usual
        asked = parse_positions(usual if positions is None else positions)
    return patching_of(experiment, choice, pairs, asked, measure, search)


def patching_of(
    experiment: Experiment,
    choice: PairChoice,
    pairs: Sequence[Prompt],
    positions: Positions,
    measure: Measure = MARGIN,
    search: pd.DataFrame | None = None,
) -> Patching:
    turned = toward_donor(pairs)
    places = positions_in(experiment.model, positions)
    for pair in turned:
        pair.resolve(places)
    unedited, swung = experiment.rows(partial(_both_ends, measure=measure), turned, "whole swings").unbind(1)
    return Patching(choice, turned, places, format_positions(positions), measure, unedited, swung - unedited, search)


def toward_donor(pairs: Sequence[Prompt]) -> list[Prompt]:
    """Numbered, and with their answers exchanged, so that a metric rises as a patch moves the model to its target."""
    return numbered([replace(pair, correct=pair.wrong, wrong=pair.correct) for pair in pairs])


def find_pairs(
    experiments: Sequence[Experiment],
    stage: str,
    shots: int | None,
    wanted: int,
    split: str = "test",
    filtered: bool = True,
) -> tuple[list[Prompt], pd.DataFrame]:
    """The first `wanted` pairs, in both directions, on which every experiment gets both prompts right.

    Also returns how many token sets were tried and accepted.
    """
    sampler = experiments[0].source(shots)
    # A retrieval pair stays within one rule, so each rule is searched on its own to keep them balanced.
    rules = sampler.rules if stage == "retrieval" else sampler.rules[:1]
    quota = -(-wanted // (2 * len(rules)))
    limit = max(256, _CANDIDATES_PER_PAIR * wanted // len(rules))
    lanes, search = [], []
    for rule in rules:
        accepted, tried = _search(experiments if filtered else (), sampler, stage, split, rule, quota, limit)
        lanes.append(accepted)
        label = rule if stage == "retrieval" else POOLED
        search.append(
            {"rule": label, "sets_tried": tried, "sets_accepted": len(accepted), "accepted": len(accepted) / tried}
        )
    pairs = [pair for sets in zip(*lanes, strict=False) for both in sets for pair in both][:wanted]

    if len(pairs) < wanted:
        among = f" at {shots} shots, among {limit} token sets" if shots else f", among {limit} sets"
        shortfall = f"only {len(pairs)} of {wanted} {stage} pairs have both prompts right{among}."
        if len(pairs) < FEWEST_PAIRS:
            names = " and ".join(experiment.name for experiment in experiments)
            advice = f"{'Use more shots, or keep' if shots else 'Keep'} all pairs with --unfiltered."
            raise NotApplicableError(f"Too few usable pairs for {names}: {shortfall} {advice}")
        experiments[0].note(f"{shortfall} Those are used.")
    return pairs, pd.DataFrame(search)


def _search(
    judges: Sequence[Experiment],
    sampler: Sampler | Counterfactuals,
    stage: str,
    split: str,
    rule: str,
    quota: int,
    limit: int,
) -> tuple[list[tuple[Prompt, Prompt]], int]:
    """The accepted token sets, and how many were tried. Neither depends on how many are tried at once."""
    # Each rule of retrieval takes its own token sets, since sharing them would halve the independent evidence.
    lanes = len(sampler.rules)
    numbers = range(sampler.rules.index(rule), lanes * limit, lanes) if stage == "retrieval" else range(limit)
    accepted: list[tuple[Prompt, Prompt]] = []
    step = _SETS_PER_SHARD * (judges[0].executor.width if judges else 1)
    for start in range(0, limit, step):
        candidates = [sampler.pairs(stage, number, split, rule) for number in numbers[start : start + step]]
        for judge in judges:
            parts = shards.split([forward for forward, _ in candidates], _SETS_PER_SHARD)
            verdicts = itertools.chain.from_iterable(judge.map(_both_right, parts, f"finding {stage} pairs"))
            candidates = list(itertools.compress(candidates, list(verdicts)))
        accepted += candidates
        if len(accepted) >= quota:
            return accepted[:quota], numbers.index(accepted[quota - 1][0].cluster) + 1
    return accepted, limit


def _both_right(engine: Engine, pairs: Sequence[Prompt]) -> list[bool]:
    prompts = [prompt for pair in pairs for prompt in (pair, pair.donor) if prompt]
    tops = engine.measure(prompts, metrics.top_token(engine.model))[:, 0]
    return (tops == torch.tensor([prompt.correct_id for prompt in prompts])).view(-1, 2).all(1).tolist()


def _both_ends(engine: Engine, pairs: Sequence[Prompt], measure: Measure) -> Tensor:
    """The measure of the recipient, and of the prompt that the target answers, [pair, 2]."""

    @torch.no_grad()
    def run(sequences: Sequence[Prompt], readout: Readout) -> Tensor:
        both = [prompt for each in sequences for prompt in (each, each.swing or each.donor) if prompt]
        finals = engine.measure(both, lambda residual, *_: residual).unflatten(0, (-1, 2)).to(engine.model.device)
        return readout(finals, finals[:, 0], torch.arange(len(finals), device=finals.device)).cpu()

    return metrics.score(engine.model, pairs, [measure], run)[..., 0]
