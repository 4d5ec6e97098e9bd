"""`interp study`: the analyses of each model, the seven claims, and a report."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Unpack

import pandas as pd

from interp.arguments import Similarity
from interp.data.options import Options, PromptOptions, Shared
from interp.data.sampler import STAGES
from interp.engine.experiment import Experiment
from interp.engine.memory import GIB
from interp.engine.sweep import Method
from interp.errors import InterpError, NotApplicableError, UnavailableError, warn
from interp.io.files import PathLike, as_path
from interp.models.text import bos_prefix
from interp.results.declaration import analysis
from interp.results.overview import Printed
from interp.results.result import Result
from interp.results.run import REPORT
from interp.results.session import Models, Session, as_sources, name_of, of_experiment
from interp.results.tables import Tables, join_tables, labelled
from interp.studies.identity_rules import claims
from interp.studies.identity_rules.behaviour import behaviour_by_similarity
from interp.studies.identity_rules.declared import Comparison, measure_both, why_unpaired
from interp.studies.identity_rules.evidence import run_model
from interp.studies.identity_rules.findings import conclusions
from interp.studies.identity_rules.further import run_further, tables_of
from interp.studies.identity_rules.plan import Plan, read_plan
from interp.studies.identity_rules.report import render_report
from interp.studies.identity_rules.verdicts import RULES_VERSION, Finding, judge

REUSE = 4 * GIB  # of clean runs, which each analysis of a model takes over from the one before
SIMILARITIES = (0, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9)  # at which behaviour is measured, if a study makes items alike
_OF_A_CELL = ("verdicts", "behaviour", "mediation")  # the tables that the robustness grid keeps
_OWN_TABLES = [
    "verdicts",
    "verdicts_evidence",
    "joint_patching",
    "separation",
    "peers",
    "amplification",
    "similarity",
]
_OWN_TABLES += [f"robustness_{name}" for name in _OF_A_CELL]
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
    sources = [source for _, source in labelled_sources]
    shared = dict(options)
    given: dict[str, Any] = {"shots": shots, "prompts": prompts, "pairs": pairs, "controls": controls, "method": method}
    given |= {name: shared.pop(name, None) for name in PromptOptions.model_fields}
    chosen = {
        "models": [label or name_of(source) for label, source in labelled_sources] or None,
        "comparable": comparable,
        "unfiltered": unfiltered,
        "similarity": similarity,
        "draws": draws,
    }
    reading = read_plan(as_path(file) if file else None, preset, given | chosen)
    plan = reading.plan
    session = study_session(plan, Options.parse(shared | plan.for_prompts(), "study"))
    entries = [each for each in plan.analyses if isinstance(each, dict)]

    names = {}
    for name, source in zip(
        plan.models, sources or [reading.sources.get(name, name) for name in plan.models], strict=True
    ):
        try:
            level = plan.similarity_of(name)
            names[name] = session.add(source, f"{name} (ρ = {level:g})" if level else name)
        except UnavailableError:
            if not reading.models_are_defaults or (not names and name == plan.models[-1]):
                raise
            session.notes.append(f"{name} is left out: it could not be downloaded.")
            warn(session.notes[-1])
    pairs_by_name = [
        (names[first], names[second]) for first, second in plan.comparable if {first, second} <= names.keys()
    ]

    if (stored := session.run.stored(render_report)) is not None:
        return stored
    sizes = {label: plan.sizes[name] for name, label in names.items() if name in plan.sizes}
    as_labelled = plan.model_copy(update={"sizes": sizes})

    cells = plan.robustness.cells()
    with session.experiments(REUSE) as experiments:
        for experiment in experiments:
            experiment.model.require_text("The study")
            experiment.sampler(plan.shots)  # fail now, and not after the first model's hour
        curves, alike = [], []
        for name, experiment in zip(names, experiments, strict=True):
            sized = plan.sized_for(name)
            if level := plan.similarity_of(name):
                curves.append(similarity_curve(replace(experiment, name=name), sized, level))
            alike.append(experiment.with_similar_items(level, sized.draws))
        # These go first, so that a mistake in one shows early.
        further = run_further([experiment.with_one_draw() for experiment in alike], entries, dict(plan))
        tables = run_plan(alike, as_labelled, pairs_by_name)
        grid = [_run_cell(alike, as_labelled, pairs_by_name, cell, tables) for cell in cells]
        return session.finish(tables | join_tables(curves) | further | join_tables(grid), render_report)


def similarity_curve(experiment: Experiment, plan: Plan, judged_at: float) -> Tables:
    levels = sorted({*SIMILARITIES, judged_at})
    return of_experiment(experiment, behaviour_by_similarity(experiment, plan.shots, plan.prompts, levels, plan.draws))


def study_session(plan: Plan, options: Options) -> Session:
    """Its manifest says which rules judged it."""
    tables = [*tables_of([each for each in plan.analyses if isinstance(each, dict)]), *_OWN_TABLES]
    writes = [REPORT, *(f"{name}.csv" for name in tables)]
    session = Session("study", plan.model_dump() | plan.for_prompts(), options, writes)
    session.run.manifest["verdict_rules"] = RULES_VERSION
    return session


def run_plan(experiments: Sequence[Experiment], plan: Plan, pairs: Sequence[tuple[str, str]]) -> Tables:
    by_name = {experiment.name: experiment for experiment in experiments}
    comparisons = [
        Comparison.of(by_name[first], by_name[second]) for first, second in pairs if {first, second} <= by_name.keys()
    ]
    tables = join_tables(run_model(experiment, plan.sized_for(experiment.name)) for experiment in experiments)
    findings = [finding for experiment in experiments for finding in _judge_model(experiment.name, tables)]
    joint: list[Tables] = []
    for comparison in comparisons:
        findings += _judge_pair(comparison, plan.sized_for(comparison.dat.name), tables, joint)
    unpaired = [
        name for name in by_name if not any(name in (each.baseline.name, each.dat.name) for each in comparisons)
    ]
    if unpaired:
        reason = " ".join(dict.fromkeys(why_unpaired(by_name[name], experiments) for name in unpaired))
        findings += [Finding(claim, ", ".join(unpaired), reason, applies=False) for claim in (1, 2, 3)]
    empty = {name: pd.DataFrame(columns=columns.split()) for name, columns in _EMPTY.items() if name not in tables}
    return judge(findings) | tables | join_tables(joint) | empty


def _rows(tables: Tables, table: str, **equal: object) -> pd.DataFrame:
    rows = tables.get(table, pd.DataFrame(columns=list(equal)))
    for column, value in equal.items():
        rows = rows[rows[column] == value]
    return rows


def _judge_model(name: str, tables: Tables) -> list[Finding]:
    trials = _rows(tables, "routing_trials", model=name)
    rows, summary = (
        _rows(tables, table, model=name, selection="positive_routing")
        for table in ("interventions_prompts", "interventions")
    )
    scale = _rows(tables, "amplification", model=name, chosen=True)
    peers = _rows(tables, "peers", model=name)
    return [
        claims.attends_right_predicts_wrong(name, trials),
        claims.little_direct_contribution(
            name, trials, _rows(tables, "interventions_prompts", model=name, selection="relational")
        ),
        claims.ablation_hurts(name, rows, summary, peers),
        claims.amplification_helps(name, rows, summary, peers, None if scale.empty else float(scale.scale.iloc[0])),
    ]


def _judge_pair(pair: Comparison, plan: Plan, tables: Tables, joint: list[Tables]) -> list[Finding]:
    if pair.obstacle:
        return [Finding(claim, pair.name, pair.obstacle) for claim in (1, 2, 3)]
    baseline, dat = (
        _rows(tables, "behaviour_prompts", model=each.name, shots=plan.shots) for each in (pair.baseline, pair.dat)
    )
    findings = [claims.accuracy_gap(pair.name, baseline, dat), claims.more_wrong_copies(pair.name, baseline, dat)]
    for stage in STAGES:
        try:
            both = measure_both(pair, stage, plan)
        except NotApplicableError as error:
            findings.append(Finding(2, pair.name, str(error), stage))
            continue
        for each in both:
            kept = {"joint_patching": each.patched, "separation": each.separated}
            joint.append(
                labelled({name: rows for name, rows in kept.items() if rows is not None}, comparison=pair.name)
            )
        findings.append(claims.more_specialised(pair.name, stage, *both))
    return findings


def _run_cell(
    experiments: Sequence[Experiment], plan: Plan, pairs: Sequence[tuple[str, str]], cell: dict[str, Any], main: Tables
) -> Tables:
    """The whole study again with other prompts, keeping its summaries."""
    usable = []
    for experiment in (each.varied(**cell) for each in experiments):
        try:
            experiment.sampler(plan.shots)
            usable.append(experiment)
        except InterpError as error:
            experiment.note(f"left out of this cell of the robustness grid. {error}")
    if not usable:
        return {}
    tables = (
        main
        if all(map(_is_unvaried, usable, experiments)) and len(usable) == len(experiments)
        else run_plan(usable, plan, pairs)
    )
    labels = {name: getattr(usable[0].options, name) for name in ("bos", "separator", "tokens")}
    return labelled({f"robustness_{name}": tables[name] for name in _OF_A_CELL}, **labels)


def _is_unvaried(varied: Experiment, usual: Experiment) -> bool:
    """Whether they give the same prompts. By default, `bos` is one of the values that a grid gives it."""
    starts = [bos_prefix(usual.model.tokenizer, each.options.bos) for each in (varied, usual)]
    return starts[0] == starts[1] and varied.options.model_copy(update={"bos": usual.options.bos}) == usual.options
