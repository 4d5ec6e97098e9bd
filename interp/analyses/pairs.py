"""The pairs that patching runs on: a user's own, or those of a task that the model gets right."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import pandas as pd
import torch

from interp.data.columns import ANSWERS
from interp.data.counterfactuals import COUNTERFACTUAL, Counterfactuals
from interp.data.dataset import Dataset
from interp.data.positions import SAVED_POSITIONS
from interp.data.prompts import POOLED, Positions, PositionsLike, Prompt, parse_positions
from interp.data.sampler import STAGES, Sampler
from interp.data.tables import ANY_DONORS
from interp.edits import At, Edit, Mean, Patch
from interp.engine import scoring
from interp.engine.core import Engine
from interp.engine.experiment import Experiment
from interp.engine.targets import positions_in
from interp.errors import NotApplicableError
from interp.metrics import MARGIN, Metric
from interp.models.heads import Head

FEWEST_PAIRS = 12  # if the filter leaves fewer, they say too little about the model
PAIRS_OR_PROMPTS = {"stage": "prompts", "no stage": "pairs unfiltered"}  # the arguments that exclude each other
_CANDIDATES_PER_PAIR = 20
_CLUSTERS_PER_SHARD = 16


def find_pairs(
    experiment: Experiment,
    stage: str | None,
    shots: int,
    count: int,
    unfiltered: bool = False,
    needs: Sequence[str] = ("donor", *ANSWERS),
    *,
    split: str = "test",
    others: Sequence[Experiment] = (),
    check: Callable[[Dataset], object] | None = None,
) -> Dataset:
    """Give the user's table, or else the task's first `count` pairs whose two prompts the model gets right.

    Each of a task's pairs comes in both directions, and both are counted.

    Args:
        needs: The columns that a table must have.
        others: Further models that must get both prompts right.
        check: Raises for pairs that will not do. It is shown unfiltered ones first, since the search is slow.
    """
    if experiment.table is not None:
        return experiment.dataset(shots, count, needs, uses=["donor"])
    if stage is not None:
        experiment.model.require_text(f"The stage {stage}")
    if check:
        check(find_pairs(experiment, stage, shots, count, True, split=split))
    sampler = experiment.source(shots)
    stage = stage or ("induction" if experiment.model.reads_text else COUNTERFACTUAL)
    judges = [] if unfiltered else [experiment, *others]
    # A retrieval pair stays within one rule, so each rule is searched on its own to keep them balanced.
    rules = sampler.rules if stage == "retrieval" else sampler.rules[:1]
    quota = math.ceil(count / (2 * len(rules)))
    limit = max(256, _CANDIDATES_PER_PAIR * count // len(rules))

    accepted_by_rule = []
    search = []
    for rule in rules:
        accepted, tried = _search(judges, sampler, stage, split, rule, quota, limit)
        accepted_by_rule.append(accepted)
        label = rule if stage == "retrieval" else POOLED
        search.append(
            {"rule": label, "sets_tried": tried, "sets_accepted": len(accepted), "accepted": len(accepted) / tried}
        )
    pairs = _in_turn(accepted_by_rule)[:count]

    if len(pairs) < count:
        among = f" at {shots} shots, among {limit} draws" if sampler.shots else f", among {limit} draws"
        shortfall = f"only {len(pairs)} of {count} {stage} pairs have both prompts right{among}."
        if len(pairs) < FEWEST_PAIRS:
            names = " and ".join(judge.name for judge in judges)
            advice = f"{'Use more shots, or keep' if sampler.shots else 'Keep'} all pairs with --unfiltered."
            raise NotApplicableError(f"Too few usable pairs for {names}: {shortfall} {advice}")
        experiment.note(f"{shortfall} Those are used.")
    return experiment.clustered(Dataset(pairs, sampler.shots, stage, pd.DataFrame(search)))


def _in_turn(accepted_by_rule: Sequence[Sequence[tuple[Prompt, Prompt]]]) -> list[Prompt]:
    """Take a pair, in both directions, from each rule in turn, until one rule has none left."""
    pairs: list[Prompt] = []
    for one_of_each_rule in zip(*accepted_by_rule, strict=False):
        for both_directions in one_of_each_rule:
            pairs += both_directions
    return pairs


def pairs_to_patch(
    experiment: Experiment,
    stage: str | None,
    shots: int,
    count: int,
    unfiltered: bool = False,
    positions: PositionsLike | None = None,
    metric: Metric = MARGIN,
) -> tuple[Dataset, Positions]:
    """Give pairs whose `correct` answer is the patch's target, and where to patch them.

    By default that is at the stage's own positions, or at those that a saved table of pairs names.
    """

    def positions_for(pairs: Dataset) -> Positions:
        parsed = parse_positions(_usual_positions(experiment, pairs) if positions is None else positions)
        pairs[0].resolve(positions_in(experiment.model, parsed))  # which refuses positions that the pairs lack
        return parsed

    pairs = find_pairs(experiment, stage, shots, count, unfiltered, columns_for_target(metric), check=positions_for)
    return pairs.toward_donor(), positions_for(pairs)


def _usual_positions(experiment: Experiment, pairs: Dataset) -> str:
    if SAVED_POSITIONS in dict(pairs[0].named):
        return SAVED_POSITIONS
    if experiment.model.reads_text:
        return STAGES.get(pairs.stage, "final")
    return "all"


def columns_for_target(metric: Metric) -> list[str]:
    """List the columns that a table needs if the metric scores the donor's target, which is the `wrong` answer."""
    exchanged = {"correct": "wrong", "wrong": "correct"}
    return ["donor", *(exchanged[column] for column in metric.reads)]


def pairs_or_prompts(
    experiment: Experiment,
    stage: str | None,
    shots: int,
    prompts: int,
    pairs: int,
    unfiltered: bool,
    needs: Sequence[str],
    check: Callable[[Dataset], object],
    uses: Sequence[str],
) -> Dataset:
    """Give the prompts for a user's own edits: their table, a stage's pairs, or else the task's prompts."""
    if stage is None:
        return experiment.dataset(shots, prompts, needs, uses)
    return find_pairs(experiment, stage, shots, pairs, unfiltered, check=check)


def donor_columns(edits: Sequence[Edit]) -> list[str]:
    """Say, as `read_table` takes it, how these edits use a table's donors."""
    if any(map(reads_donors, edits)):
        return ["donor"]
    return [ANY_DONORS] if any(isinstance(edit, Patch) for edit in edits) else []


def reads_donors(edit: Edit) -> bool:
    """Say whether an edit reads the same place in the donors, so that either every row or none must have one."""
    if isinstance(edit, Patch):
        return edit.needs_donor
    return isinstance(edit, Mean) and edit.reference is None


def patch_of(heads: Iterable[Head], positions: Positions, to: Sequence[At] | str | None = None) -> list[Patch]:
    """Make the variant that patches these heads together, along all their paths or only those `to` some receivers."""
    return [Patch(At("z", head.layer, head.index, positions), to=to) for head in heads]


def _search(
    judges: Sequence[Experiment],
    sampler: Sampler | Counterfactuals,
    stage: str,
    split: str,
    rule: str,
    quota: int,
    limit: int,
) -> tuple[list[tuple[Prompt, Prompt]], int]:
    """Return the accepted clusters, and how many were tried. Neither depends on how many are tried at once."""
    # Each rule of retrieval takes its own items, since sharing them would halve the independent evidence.
    n_rules = len(sampler.rules)
    numbers = range(sampler.rules.index(rule), n_rules * limit, n_rules) if stage == "retrieval" else range(limit)
    accepted: list[tuple[Prompt, Prompt]] = []
    step = _CLUSTERS_PER_SHARD * _shards_at_once(judges)
    for start in range(0, limit, step):
        candidates = [sampler.pairs(stage, number, split, rule) for number in numbers[start : start + step]]
        for judge in judges:
            candidates = _those_it_gets_right(judge, candidates, stage)
        accepted += candidates
        if len(accepted) >= quota:
            last_needed, _ = accepted[quota - 1]
            return accepted[:quota], numbers.index(last_needed.cluster) + 1
    return accepted, limit


def _shards_at_once(judges: Sequence[Experiment]) -> int:
    """Count enough shards to keep every worker busy, and to give each draw of similar items a few pairs."""
    if not judges:
        return 1
    draws = judges[0].similar.count if judges[0].similar else 0
    return max(judges[0].executor.width, draws // 4)


def _those_it_gets_right(
    judge: Experiment, candidates: list[tuple[Prompt, Prompt]], stage: str
) -> list[tuple[Prompt, Prompt]]:
    if not candidates:
        return []
    in_small_shards = replace(judge, shard_size=_CLUSTERS_PER_SHARD)
    are_right = in_small_shards.rows(_both_right, [forward for forward, _ in candidates], f"finding {stage} pairs")
    return list(itertools.compress(candidates, are_right.tolist()))


def _both_right(engine: Engine, pairs: Sequence[Prompt]) -> torch.Tensor:
    """Say for each pair whether the model's top token is correct in both the recipient and its donor."""
    prompts = [prompt for pair in pairs for prompt in (pair, pair.donor) if prompt]
    top_tokens = engine.measure(prompts, scoring.top_token(engine))[:, 0]
    is_right = top_tokens == torch.tensor([prompt.correct_id for prompt in prompts])
    return is_right.view(-1, 2).all(1)
