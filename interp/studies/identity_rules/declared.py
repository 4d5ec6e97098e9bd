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
        return cls(baseline, dat, _obstacle(baseline, dat))

    @property
    def name(self) -> str:
        return f"{self.dat.name} against {self.baseline.name}"


def _obstacle(baseline: Experiment, dat: Experiment) -> str | None:
    """Say why two models cannot be compared, or give None if they can."""
    both = f"{baseline.name} and {dat.name}"
    if _is_dat(baseline) == _is_dat(dat):
        verb = "both have" if _is_dat(dat) else "both lack"
        return f"{both} {verb} relational heads. A pair is one DAT and one baseline."
    if _similarity(baseline) != _similarity(dat):
        return f"{both} have items of different similarity, so not the same task."
    if baseline.similar and dat.similar and baseline.similar.count != dat.similar.count:
        return f"{both} have different numbers of draws, so those cannot be paired."
    for experiment in (baseline, dat):
        if experiment.model.origin.training.get("picked_by_accuracy"):
            return f"{experiment.name} is a checkpoint that was picked for its accuracy, so it cannot be compared."
    if _was_trained_on_task(baseline) != _was_trained_on_task(dat):
        untrained, trained = sorted((baseline, dat), key=_was_trained_on_task)
        return f"{trained.name} was trained on the task and {untrained.name} was not."
    return None


def why_unpaired(experiment: Experiment, experiments: Sequence[Experiment]) -> str:
    """Say what keeps this model from claims 1 to 3: an obstacle, or only that no pair is declared."""
    pairs = [Comparison.of(experiment, other) for other in experiments if _is_dat(other) != _is_dat(experiment)]
    if not pairs:
        missing = "baseline without relational heads" if _is_dat(experiment) else "DAT"
        return f"The study has no {missing} to compare with."
    for pair in pairs:
        if not pair.obstacle:
            return (
                f"No pair is declared. If {pair.baseline.name} and {pair.dat.name} are alike in size and training, "
                f"add --comparable {pair.baseline.name},{pair.dat.name}."
            )
    obstacles = [str(pair.obstacle) for pair in pairs]
    about_this_model = [obstacle for obstacle in obstacles if obstacle.startswith(experiment.name)]
    return about_this_model[0] if about_this_model else obstacles[0]


def measure_both(pair: Comparison, stage: str, plan: Plan) -> list[StageMeasures]:
    """Measure a stage in the baseline and then in the DAT, on held-out pairs that both get right.

    Raises:
        NotApplicableError: If there are too few such pairs.
    """
    experiments = (pair.baseline, pair.dat)
    if plan.unfiltered:
        return [
            measure_stage(experiment, stage, plan, held_out_pairs(experiment, stage, plan))
            for experiment in experiments
        ]
    if pair.baseline.model.tokenizer.get_vocab() != pair.dat.model.tokenizer.get_vocab():
        raise NotApplicableError("The tokenizers differ, so the models share no pairs. Set unfiltered = true.")
    shared_pairs = held_out_pairs(pair.baseline, stage, plan, [pair.dat])
    return [measure_stage(experiment, stage, plan, shared_pairs) for experiment in experiments]


def _was_trained_on_task(experiment: Experiment) -> bool:
    return "identity rules" in experiment.model.origin.training.get("task", "")


def _is_dat(experiment: Experiment) -> bool:
    return experiment.model.cfg.relational.n_heads > 0


def _similarity(experiment: Experiment) -> float:
    return experiment.similar.similarity if experiment.similar else 0
