"""Finding pairs of prompts that a model gets right."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd
import torch
from torch import Tensor

from interp.analyses.session import Subject
from interp.engine import metrics, shards
from interp.engine.sweep import Engine
from interp.errors import NotApplicableError
from interp.tasks.counterfactuals import Counterfactuals
from interp.tasks.prompts import POOLED, Pair
from interp.tasks.sampler import Sampler

FEWEST_PAIRS = 12  # six token sets allow p = 1/64; five barely reach 0.05
_CANDIDATES_PER_PAIR = 20
_SETS_PER_SHARD = 16


@dataclass(frozen=True)
class Found:
    pairs: list[Pair]
    search: pd.DataFrame  # token sets tried and accepted


def find_pairs(
    subjects: Sequence[Subject], stage: str, shots: int | None, wanted: int, split: str = "test", filtered: bool = True
) -> Found:
    """The first `wanted` pairs, in both directions, on which every subject gets both prompts right."""
    sampler = subjects[0].source(shots)
    # A retrieval pair stays within one rule, so each rule is searched on its own to keep them balanced.
    rules = sampler.rules if stage == "retrieval" else sampler.rules[:1]
    quota = -(-wanted // (2 * len(rules)))
    limit = max(256, _CANDIDATES_PER_PAIR * wanted // len(rules))
    lanes, search = [], []
    for rule in rules:
        accepted, tried = _search(subjects if filtered else (), sampler, stage, split, rule, quota, limit)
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
            names = " and ".join(subject.name for subject in subjects)
            advice = f"{'Use more shots, or keep' if shots else 'Keep'} all pairs with --unfiltered."
            raise NotApplicableError(f"Too few usable pairs for {names}: {shortfall} {advice}")
        subjects[0].note(f"{shortfall} Those are used.")
    return Found(pairs, pd.DataFrame(search))


def _search(
    judges: Sequence[Subject],
    sampler: Sampler | Counterfactuals,
    stage: str,
    split: str,
    rule: str,
    quota: int,
    limit: int,
) -> tuple[list[tuple[Pair, Pair]], int]:
    """The accepted token sets, and how many were tried. Neither depends on how many are tried at once."""
    # Each rule of retrieval takes its own token sets, since sharing them would halve the independent evidence.
    lanes = len(sampler.rules)
    numbers = range(sampler.rules.index(rule), lanes * limit, lanes) if stage == "retrieval" else range(limit)
    accepted: list[tuple[Pair, Pair]] = []
    step = _SETS_PER_SHARD * (judges[0].executor.width if judges else 1)
    for start in range(0, limit, step):
        candidates = [sampler.pairs(stage, number, split, rule) for number in numbers[start : start + step]]
        for judge in judges:
            parts = shards.split([forward for forward, _ in candidates], _SETS_PER_SHARD)
            verdicts = itertools.chain.from_iterable(judge.executor.map(judge.model, _both_right, parts))
            candidates = list(itertools.compress(candidates, list(verdicts)))
        accepted += candidates
        if len(accepted) >= quota:
            return accepted[:quota], numbers.index(accepted[quota - 1][0].token_set) + 1
    return accepted, limit


def _both_right(engine: Engine, pairs: Sequence[Pair]) -> list[bool]:
    prompts = [prompt for pair in pairs for prompt in (pair.recipient, pair.donor)]
    tops = engine.measure(prompts, metrics.top_token(engine.model)).view(-1, 2)
    return (tops == torch.tensor([(pair.answer, pair.donor_answer) for pair in pairs])).all(1).tolist()


def full_swings(engine: Engine, pairs: Sequence[Pair]) -> Tensor:
    """The change in logit(target) − logit(answer) when the whole prompt becomes one that the target answers."""
    twice = [pair for pair in pairs for _ in range(2)]
    metric = metrics.margin(engine.model, [pair.target for pair in twice], [pair.answer for pair in twice])
    margins = engine.measure([prompt for pair in pairs for prompt in (pair.swing, pair.recipient)], metric)
    return margins[0::2] - margins[1::2]
