"""`interp study`: the analyses of each model, the seven claims, and a report."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

import pandas as pd

from interp.arguments import Similarity
from interp.data.options import Options, PromptOptions, Shared
from interp.engine.experiment import Experiment
from interp.engine.memory import GIB
from interp.engine.sweep import Method
from interp.errors import UnavailableError, warn
from interp.io.files import PathLike, as_path
from interp.models.loading.load import ModelSource
from interp.results.declaration import analysis, place_in_grid
from interp.results.overview import Printed
from interp.results.result import Result
from interp.results.run import REPORT
from interp.results.session import Models, Session, as_sources, name_of, of_experiment
from interp.results.tables import Tables, join_tables
from interp.results.workplace import InGrid
from interp.studies.identity_rules.behaviour import behaviour_by_similarity
from interp.studies.identity_rules.declared import Comparison
from interp.studies.identity_rules.evidence import run_model
from interp.studies.identity_rules.findings import conclusions
from interp.studies.identity_rules.further import run_further, tables_of
from interp.studies.identity_rules.judging import findings_of_model, findings_of_pair, findings_of_unpaired
from interp.studies.identity_rules.plan import Plan, Reading, Robustness, read_plan
from interp.studies.identity_rules.report import render_report
from interp.studies.identity_rules.robustness import KEPT_TABLES, RobustnessGrid
from interp.studies.identity_rules.verdicts import RULES_VERSION, judge

REUSE = 4 * GIB  # of clean runs, which each analysis of a model takes over from the one before
SIMILARITIES = (0, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9)  # at which behaviour is measured, if a study makes items alike
_OWN_TABLES = [
    "verdicts",
    "verdicts_evidence",
    "joint_patching",
    "separation",
    "peers",
    "amplification",
    "similarity",
    *(f"robustness_{name}" for name in KEPT_TABLES),
]
# What these tables hold when no model could fill them.
_EMPTY = {
    "mediation": "model stage shots layer head stream n clusters effect effect_low effect_high effect_normalised p "
    "p_fwer significant method",
    "interventions": "model rule condition heads mode scale n accuracy forced_choice margin",
}


@analysis(printed=Printed("claim model part verdict", in_words=conclusions))
def study(
    file: PathLike | None = None,
    *,
    model: Models | None = None,
    preset: str | None = None,
    shots: int | None = None,
    prompts: int | None = None,
    pairs: int | None = None,
    controls: int | None = None,
    method: Method | None = None,
    unfiltered: bool | None = None,
    similarity: Similarity | None = None,
    draws: int | None = None,
    comparable: Sequence[Sequence[str]] | None = None,
    **options: Unpack[Shared],
) -> Result:
    """Run the identity-rule study, and write a report on its seven claims.

    Arguments override the study file, which overrides the preset.

    Args:
        file: A study file in TOML.
        preset: `quick` (the default), or `paper` for 10 shots and 200 pairs on a published DAT.
        pairs: How many pairs of prompts to patch for each stage, both directions together.
        controls: How many matched control sets to ablate and amplify.
        method: For the mediation and the stages. See `interp.mediate`.
        similarity: Judge the claims with the items' embeddings made this alike, from 0 to below 1, so that a model
            that never errs does. The model's name in the tables then ends in it, as `(ρ = 0.7)`.
        draws: With similar items, among how many random directions the prompts are dealt. Each direction is one
            cluster of every interval and test. By default 20.
        comparable: Pairs of model names, each a DAT and a baseline, on which claims 1 to 3 are judged. On the
            command line, two names with a comma between them.

    Returns:
        `verdicts`: each claim's verdict for each model or pair. `verdicts_evidence`: the statistics behind them.
        `joint_patching` and `separation`: the measurements for claim 2. `peers` and `amplification`: those for claims
        6 and 7. Also the tables of `interp.evaluate`, `interp.mediate`, `interp.locate`, `interp.route` and
        `interp.intervene`. With `out`, `report.html` is written too.

    Example:
        >>> import interp
        >>> result = interp.study(model="dat-tiny", shots=2, prompts=10, pairs=12, controls=2)
        >>> result.table.claim.tolist()
        [1, 2, 3, 4, 5, 6, 7]
    """
    labelled_sources = [] if model is None else as_sources(model)
    run_options = dict(options)
    prompt_options = {name: run_options.pop(name, None) for name in PromptOptions.model_fields}
    arguments = {
        "shots": shots,
        "prompts": prompts,
        "pairs": pairs,
        "controls": controls,
        "method": method,
        **prompt_options,
        "models": [label or name_of(source) for label, source in labelled_sources] or None,
        "comparable": comparable,
        "unfiltered": unfiltered,
        "similarity": similarity,
        "draws": draws,
    }
    reading = read_plan(as_path(file) if file else None, preset, arguments)
    plan = reading.plan
    session = study_session(plan, Options.parse(run_options | plan.for_prompts(), "study"), place_in_grid())
    labels = _add_models(session, reading, [source for _, source in labelled_sources])
    stored = session.run.stored(render_report)
    if stored is not None:
        return stored
    with session.experiments(REUSE) as experiments:
        return session.finish(_run_study(session, experiments, plan, labels), render_report)


def _add_models(session: Session, reading: Reading, sources: Sequence[ModelSource]) -> dict[str, str]:
    """Load the models, and map each one's name in the plan to its label in the tables.

    A preset's model that cannot be downloaded is left out, so long as another one remains.
    """
    plan = reading.plan
    sources = sources or [reading.sources.get(name, name) for name in plan.models]
    labels: dict[str, str] = {}
    for name, source in zip(plan.models, sources, strict=True):
        similarity = plan.similarity_of(name)
        label = f"{name} (ρ = {similarity:g})" if similarity else name
        try:
            labels[name] = session.add(source, label)
        except UnavailableError:
            none_remains = not labels and name == plan.models[-1]
            if not reading.models_are_defaults or none_remains:
                raise
            note = f"{name} is left out: it could not be downloaded."
            session.notes.append(note)
            warn(note)
    return labels


def _run_study(session: Session, experiments: Sequence[Experiment], plan: Plan, labels: dict[str, str]) -> Tables:
    """Make all the tables: the curves by similarity, the further analyses, the claims and the robustness grid."""
    for experiment in experiments:
        experiment.model.require_text("The study")
        experiment.sampler(plan.shots)  # fail now, and not after the first model's hour
    robustness = RobustnessGrid(session, experiments, plan, partial(_study_of_cell, session, plan, labels))

    curves = []
    studied = []  # the experiments, with their items made alike where the plan asks for that
    for name, experiment in zip(labels, experiments, strict=True):
        sized_plan = plan.sized_for(name)
        similarity = plan.similarity_of(name)
        if similarity:
            curves.append(similarity_curve(replace(experiment, name=name), sized_plan, similarity))
        studied.append(experiment.with_similar_items(similarity, sized_plan.draws))

    # These go first, so that a mistake in one shows early.
    further = run_further([experiment.with_one_draw() for experiment in studied], plan.further_entries, dict(plan))

    tables = _judged(studied, plan, labels)
    return tables | join_tables(curves) | further | robustness.tables(tables)


def _judged(studied: Sequence[Experiment], plan: Plan, labels: Mapping[str, str]) -> Tables:
    """Run a plan whose models have other `labels` in the tables than their names in the plan."""
    sizes = {label: plan.sizes[name] for name, label in labels.items() if name in plan.sizes}
    pairs = [(labels[first], labels[second]) for first, second in plan.comparable if {first, second} <= labels.keys()]
    return run_plan(studied, plan.model_copy(update={"sizes": sizes}), pairs)


def _study_of_cell(
    main: Session,
    main_plan: Plan,
    main_labels: Mapping[str, str],
    usable: Sequence[str],
    of_cell: Mapping[str, Any],
    in_grid: InGrid,
) -> Result:
    """Judge the claims again in one cell of the robustness grid, on the models whose labels are `usable` there."""
    labels = {name: label for name, label in main_labels.items() if label in usable}
    keys = {key: value for key, value in of_cell.items() if key in Plan.model_fields}
    options = {key: value for key, value in of_cell.items() if key in Options.model_fields}
    plan = main_plan.model_copy(update=keys | {"models": tuple(labels), "analyses": (), "robustness": Robustness()})
    session = study_session(plan, main.options.model_copy(update=options), in_grid)
    for label in labels.values():
        session.add(main.sources[label], label)
    stored = session.run.stored()
    if stored is not None:
        return stored
    with session.experiments(REUSE) as experiments:
        studied = [
            experiment.with_similar_items(plan.similarity_of(name), plan.sized_for(name).draws)
            for name, experiment in zip(labels, experiments, strict=True)
        ]
        return session.finish(_judged(studied, plan, labels))


def similarity_curve(experiment: Experiment, plan: Plan, judged_at: float) -> Tables:
    """Measure behaviour at the usual similarities, and at the one at which the claims are judged."""
    levels = sorted({*SIMILARITIES, judged_at})
    tables = behaviour_by_similarity(experiment, plan.shots, plan.prompts, levels, plan.draws)
    return of_experiment(experiment, tables)


def study_session(plan: Plan, options: Options, in_grid: InGrid | None = None) -> Session:
    """Open a study's session, and record in its manifest which version of the rules judges it."""
    tables = [*tables_of(plan.further_entries), *_OWN_TABLES]
    writes = [REPORT, *(f"{name}.csv" for name in tables)]
    session = Session("study", plan.model_dump() | plan.for_prompts(), options, writes, in_grid)
    session.run.manifest["verdict_rules"] = RULES_VERSION
    return session


def run_plan(experiments: Sequence[Experiment], plan: Plan, pairs: Sequence[tuple[str, str]]) -> Tables:
    """Analyse every model, and judge the seven claims. `pairs` names the models that are declared comparable."""
    by_name = {experiment.name: experiment for experiment in experiments}
    comparisons = [
        Comparison.of(by_name[first], by_name[second]) for first, second in pairs if {first, second} <= by_name.keys()
    ]
    tables = join_tables(run_model(experiment, plan.sized_for(experiment.name)) for experiment in experiments)

    findings = []
    for experiment in experiments:
        findings += findings_of_model(experiment.name, tables)
    tables_of_pairs = []
    for comparison in comparisons:
        new_findings, new_tables = findings_of_pair(comparison, plan.sized_for(comparison.dat.name), tables)
        findings += new_findings
        tables_of_pairs += new_tables
    findings += findings_of_unpaired(experiments, comparisons)

    empty = {name: pd.DataFrame(columns=columns.split()) for name, columns in _EMPTY.items() if name not in tables}
    return judge(findings) | tables | join_tables(tables_of_pairs) | empty
