"""Pairs of models that a study declares comparable."""

from collections.abc import Sequence
from dataclasses import dataclass

from interp.engine.experiment import Experiment
from interp.errors import NotApplicableError
from interp.studies.identity_rules.plan import Plan
from interp.studies.identity_rules.specialisation import StageMeasures, held_out_pairs, measure_stage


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
        elif _similarity(baseline) != _similarity(dat):
            obstacle = f"{baseline.name} and {dat.name} have items of different similarity, so not the same task."
        elif baseline.similar and dat.similar and baseline.similar.count != dat.similar.count:
            obstacle = f"{baseline.name} and {dat.name} have different numbers of draws, so those cannot be paired."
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


def measure_both(pair: Comparison, stage: str, plan: Plan) -> list[StageMeasures]:
    """The baseline's and the DAT's, on fresh pairs that both get right. Raises NotApplicableError."""
    experiments = (pair.baseline, pair.dat)
    if plan.unfiltered:
        return [measure_stage(each, stage, plan, held_out_pairs(each, stage, plan)) for each in experiments]
    if pair.baseline.model.tokenizer.get_vocab() != pair.dat.model.tokenizer.get_vocab():
        raise NotApplicableError("The tokenizers differ, so the models share no pairs. Set unfiltered = true.")
    shared = held_out_pairs(pair.baseline, stage, plan, [pair.dat])
    return [measure_stage(each, stage, plan, shared) for each in experiments]


def _is_dat(experiment: Experiment) -> bool:
    return experiment.model.cfg.relational.n_heads > 0


def _similarity(experiment: Experiment) -> float:
    return experiment.similar.similarity if experiment.similar else 0
