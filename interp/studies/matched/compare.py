"""`interp compare`: search, train, study, and judge."""

import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, closing

import pandas as pd
import torch

from interp.arguments import Count, checked
from interp.data.options import Options
from interp.engine.cluster import Cluster
from interp.engine.progress import Progress
from interp.errors import DivergedError, InterpError, warn
from interp.io.files import PathLike, as_path, read_toml
from interp.results.result import Result
from interp.results.run import REPORT, Run
from interp.results.tables import Tables, join_tables
from interp.studies.identity_rules.verdicts import RULES_VERSION
from interp.studies.matched.design import Design, Entry, match_entries
from interp.studies.matched.development import judge_studies
from interp.studies.matched.differences import judge_models, means
from interp.studies.matched.jobs import Place, Setting
from interp.studies.matched.kept import Kept
from interp.studies.matched.report import render_comparison
from interp.studies.matched.search import search_jobs, search_table
from interp.studies.matched.seeds import Runner, run_seeds
from interp.studies.matched.strengths import STRENGTHS, WITH_SIMILAR_ITEMS

_TABLES = (
    "comparison",
    "comparison_summary",
    "comparison_differences",
    "comparison_predictions",
    "comparison_curves",
    "comparison_training",
    "comparison_search",
    "comparison_strengths",
    "comparison_strengths_summary",
    "comparison_mechanisms",
    "comparison_onsets",
    "comparison_verdicts",
    "comparison_verdicts_seeds",
    "comparison_similarity",
)


@checked
def compare(
    file: PathLike,
    *,
    out: PathLike | None = None,
    seeds: int | None = None,
    steps: int | None = None,
    seed: int | None = None,
    stop_after: Count | None = None,
    device: str | torch.device = "auto",
    workers: int | None = None,
    scheduler: str | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> Result:
    """Train architectures under control, over paired seeds, study them, and test their differences.

    Args:
        file: A comparison file in TOML.
        out: The folder for the tables, the models and `report.html`. After a stop, the same call goes on there,
            even if only the small folder `kept` is left of it. Without one, the models are not kept.
        seeds: How many paired seeds, in place of the file's.
        steps: Of training, in place of the file's.
        seed: The first seed, in place of the file's.
        stop_after: Run at most this many further seeds into `out`. Nothing is judged until all the seeds have run.
        device: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.
        workers: Spread the models over this many local processes.
        scheduler: Spread them over the Dask cluster at this address, whose machines share the folder.
        overwrite: Do the work again, and replace the run in that folder. Otherwise a finished run is only opened.
        progress: Show a progress bar, with the time left.

    Returns:
        The tables `comparison` (each model), `comparison_summary` (means over seeds), `comparison_differences`,
        `comparison_predictions`, `comparison_curves`, `comparison_training` and `comparison_search`. On the identity
        rules also `comparison_strengths` (each model at each studied step), `comparison_strengths_summary`,
        `comparison_mechanisms`, `comparison_onsets`, `comparison_verdicts` and `comparison_verdicts_seeds`. With
        similar items also `comparison_similarity`. If `stop_after` leaves seeds to run, the only table is
        `comparison_progress`, which says which seeds have run, and is not saved.

    Example:
        >>> import interp, pathlib
        >>> _ = pathlib.Path("sorting.toml").write_text('''
        ... data = {sort = 3, items = 8, sequences = 4}
        ... model = {n_layers = 1, d_model = 16, d_mlp = 96, n_ctx = 8, n_heads = 4}
        ... architectures = ["transformer", "dat"]
        ... ''')
        >>> interp.compare("sorting.toml", seeds=1, steps=2).table.architecture.tolist()
        ['transformer', 'dat']
    """
    options = Options.parse({"device": device, "workers": workers, "scheduler": scheduler}, "compare")
    if stop_after and not out:
        raise InterpError("stop_after needs out, the folder in which the seeds are kept.")
    overrides = {"seeds": seeds, "steps": steps, "seed": seed}
    design = Design.read(as_path(file), **overrides)
    with ExitStack() as stack:
        folder = as_path(out or stack.enter_context(tempfile.TemporaryDirectory()))
        writes = [REPORT, *(f"{name}.csv" for name in _TABLES)]
        run = Run("compare", design.model_dump(by_alias=True), folder, overwrite, design.files, writes)
        stored = run.stored(render_comparison)
        if stored is not None:
            return stored
        entries = [entry for condition in design.conditions for entry in match_entries(design, condition, file)]
        stack.enter_context(run)
        cluster = None
        if workers or scheduler:
            cluster = stack.enter_context(closing(Cluster(scheduler, workers, options.device)))
        run.claim()
        place = Place(folder.absolute(), options.device, overwrite)
        runner = Runner(cluster, Progress(progress))
        settings, search_tables = _search(design, entries, place, runner)
        by_seed, failures = _train_and_study(design, entries, settings, place, runner, stop_after)
        if len(by_seed) < design.seeds:
            return _unfinished(design, by_seed, failures, run)
        tables = _judge(design, by_seed, failures) | search_tables

        limits = _departures(design, file, overrides) + _limits(design, tables)
        result = _finish(run, tables, failures, limits, scheduler or workers)
    for limit in limits:
        warn(limit)
    if failures:
        kept = f"The finished seeds, and their tables, are in {out}." if out else "Give out to keep the finished seeds."
        raise DivergedError(f"{failures[0]} {len(failures)} of {len(result.table)} models diverged. {kept}")
    return result


def _finish(run: Run, tables: Tables, failures: list[str], limits: list[str], cluster: str | int | None) -> Result:
    """Save the tables and the report, with a note for each failure and each limit."""
    notes = [f"{failure} Its seed is left out of the differences." for failure in failures] + limits
    facts = {"cluster": cluster, "notes": notes, "verdict_rules": RULES_VERSION}
    if failures:  # the same call tries those models again
        facts["incomplete"] = True
    return run.finish(tables, facts, report=render_comparison)


def _unfinished(design: Design, by_seed: Mapping[int, Tables], failures: list[str], run: Run) -> Result:
    """Say how far a comparison has come. No difference is shown, so that none can pass for the result."""
    if failures:
        raise DivergedError(f"{failures[0]} Its seed is not kept, and the same call tries it again.")
    warn(f"{len(by_seed)} of {design.seeds} seeds have run, so there is no result yet. The same call goes on.")
    table = pd.DataFrame({"seed": design.seed_list, "has_run": [seed in by_seed for seed in design.seed_list]})
    return Result({"comparison_progress": table}, run.manifest | {"incomplete": True})


def _search(design: Design, entries: list[Entry], place: Place, runner: Runner) -> tuple[list[Setting], Tables]:
    """Choose a setting for each entry. Return those, and the search's table if there was anything to search."""
    candidates = design.settings * len(entries)
    jobs = search_jobs(design, entries, place)
    if not jobs:
        return candidates, {}
    kept = Kept(design, place, "search", {})
    tables = kept.read()
    if not tables:
        outcomes = runner(jobs, "search")
        tables = kept.write({"search": search_table(design, jobs, outcomes)})
    table = tables["search"]
    is_chosen = table.chosen[table.seed == design.search.seed]
    settings = [setting for setting, chosen in zip(candidates, is_chosen, strict=True) if chosen]
    return settings, {"comparison_search": table}


def _train_and_study(
    design: Design, entries: list[Entry], settings: list[Setting], place: Place, runner: Runner, stop_after: int | None
) -> tuple[dict[int, Tables], list[str]]:
    """Run seeds that are not kept yet. Return the tables of all that have run, and a sentence for each failure."""
    kept = {
        seed: Kept(design, place, f"seed-{seed}", {"seed": seed, "settings": settings}) for seed in design.seed_list
    }
    by_seed = {}
    for seed in design.seed_list:
        if tables := kept[seed].read():
            by_seed[seed] = tables
    missing = [seed for seed in design.seed_list if seed not in by_seed][:stop_after]

    chosen = list(zip(entries, settings, strict=True))
    # This is few enough seeds to finish soon, and enough to keep every worker busy.
    at_once = runner.cluster.width if runner.cluster else 1
    failures = []
    for start in range(0, len(missing), at_once):
        finished, new_failures = run_seeds(design, chosen, missing[start : start + at_once], place, runner)
        failures += new_failures
        for seed, tables in finished.items():
            has_diverged = tables["models"].diverged.any()
            by_seed[seed] = tables if has_diverged else kept[seed].write(tables)
    return by_seed, failures


def _judge(design: Design, by_seed: Mapping[int, Tables], failures: list[str]) -> Tables:
    """Turn the seeds' tables into the comparison's: its models, differences, curves and studies."""
    of_seeds = join_tables(by_seed[seed] for seed in design.seed_list)
    if of_seeds["models"].diverged.all():
        raise DivergedError(f"{failures[0]} No model finished.")
    models = of_seeds["models"].astype({"reached_target": "boolean"})
    studies = {}
    if "strengths" in of_seeds:
        studies = judge_studies(design, of_seeds)
        keys = [*design.vary, "architecture", "seed"]
        strengths = of_seeds["strengths"]
        final = strengths[strengths.step == design.steps].filter([*keys, *STRENGTHS, *WITH_SIMILAR_ITEMS])
        models = models.merge(final, how="left", on=keys)
    log = of_seeds["log"]
    logged_measures = [measure for measure in ("perplexity", "accuracy") if measure in log]
    curves = means(log, [*design.vary, "architecture", "step"], logged_measures)
    judged = judge_models(design, models)
    return {"comparison": models, **judged, "comparison_curves": curves, **studies, "comparison_training": log}


def _departures(design: Design, file: PathLike, overrides: Mapping[str, int | None]) -> list[str]:
    """Note it if the call's arguments make this another test than the one that the file's predictions are about."""
    in_file = read_toml(as_path(file))
    changed = [key for key, value in overrides.items() if value is not None and value != in_file.get(key, value)]
    if not changed or not design.predictions:
        return []
    return [f"This run differs from its file in {', '.join(changed)}, so it does not test the file's predictions."]


def _limits(design: Design, tables: Tables) -> list[str]:
    """Note what limits the results, for the manifest and for a warning."""
    models = tables["comparison"]
    short = models.reached_target.eq(False).sum()
    if short and "steps_to_target" in design.measures:
        return [f"{short} of {len(models)} models never reach the target. Steps to it end at {design.steps}."]
    return []
