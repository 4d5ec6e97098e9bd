"""Pairs of models that a study declares comparable."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import pandas as pd

from interp.analyses.pairs import find_pairs
from interp.analyses.routing import default_top
from interp.analyses.stages import PAIR_KINDS
from interp.engine.experiment import Experiment
from interp.errors import NotApplicableError
from interp.studies.joint import patched_together, strongest_heads
from interp.studies.plan import Plan


@dataclass(frozen=True)
class Comparison:
    """A declared pair, with the reason that it cannot be compared, if there is one."""

    baseline: Experiment
    dat: Experiment
    obstacle: str | None

    @classmethod
    def of(cls, first: Experiment, second: Experiment) -> "Comparison":
        baseline, dat = sorted((first, second), key=_is_dat)
        picked = [each.name for each in (baseline, dat) if each.model.origin.training.get("picked_by_accuracy")]
        trained = [
            each.name for each in (baseline, dat) if "identity rules" in each.model.origin.training.get("task", "")
        ]
        obstacle = None
        if _is_dat(baseline) == _is_dat(dat):
            kind = "both have" if _is_dat(dat) else "both lack"
            obstacle = f"{baseline.name} and {dat.name} {kind} relational heads. A pair is one DAT and one baseline."
        elif picked:
            obstacle = f"{picked[0]} is a checkpoint that was picked for its accuracy, so it cannot be compared."
        elif len(trained) == 1:
            other = dat.name if trained[0] == baseline.name else baseline.name
            obstacle = f"{trained[0]} was trained on the task and {other} was not."
        return cls(baseline, dat, obstacle)

    @property
    def name(self) -> str:
        return f"{self.dat.name} against {self.baseline.name}"


def why_unpaired(experiment: Experiment, experiments: Sequence[Experiment]) -> str:
    """What keeps this model from claims 1 to 3: an obstacle, or only that no pair is declared."""
    pairs = [Comparison.of(experiment, other) for other in experiments if _is_dat(other) != _is_dat(experiment)]
    if not pairs:
        return (
            f"The study has no {'baseline without relational heads' if _is_dat(experiment) else 'DAT'} to compare with."
        )
    if possible := next((pair for pair in pairs if not pair.obstacle), None):
        return (
            f"No pair is declared. If {possible.baseline.name} and {possible.dat.name} are alike in size and training, "
            f"add --comparable {possible.baseline.name},{possible.dat.name}."
        )
    # Of the obstacles, the one that is about this model.
    return next(
        (str(pair.obstacle) for pair in pairs if str(pair.obstacle).startswith(experiment.name)), str(pairs[0].obstacle)
    )


def joint_patching(pair: Comparison, stage: str, plan: Plan, stages: pd.DataFrame | None) -> pd.DataFrame:
    """Each model's top heads, patched together on fresh pairs that both get right. Raises NotApplicableError."""
    experiments = (pair.baseline, pair.dat)
    if not plan.unfiltered and pair.baseline.model.tokenizer.get_vocab() != pair.dat.model.tokenizer.get_vocab():
        raise NotApplicableError("The tokenizers differ, so the models share no pairs. Set unfiltered = true.")
    top = plan.top or min(default_top(experiment.model.cfg) for experiment in experiments)
    strongest = [strongest_heads(experiment, stage, stages, top) for experiment in experiments]
    find = partial(find_pairs, pair.baseline, PAIR_KINDS[stage], plan.shots, plan.pairs, split="held_out")
    shared = None if plan.unfiltered else find(others=[pair.dat])
    tables = [
        patched_together(each, stage, plan, heads, shared) for each, heads in zip(experiments, strongest, strict=True)
    ]
    joint = pd.concat(tables, ignore_index=True)
    joint.insert(0, "comparison", pair.name)
    return joint


def _is_dat(experiment: Experiment) -> bool:
    return experiment.model.cfg.relational.n_heads > 0
