"""`interp compare`: search, train, study, and judge."""

import tempfile
from contextlib import ExitStack, closing

import torch

from interp.arguments import checked
from interp.data.options import Options
from interp.engine.cluster import Cluster
from interp.engine.progress import Progress
from interp.errors import DivergedError, warn
from interp.io.files import PathLike, as_path
from interp.results.result import Result
from interp.results.run import REPORT, Run
from interp.results.tables import Tables, join_tables
from interp.studies.identity_rules.verdicts import RULES_VERSION
from interp.studies.matched.design import Design, Entry, match_entries
from interp.studies.matched.development import judge_studies
from interp.studies.matched.differences import judge_models, means
from interp.studies.matched.jobs import Place
from interp.studies.matched.kept import Kept
from interp.studies.matched.report import render_comparison
from interp.studies.matched.search import search_jobs, search_table
from interp.studies.matched.seeds import Runner, run_seeds
from interp.studies.matched.strengths import STRENGTHS, WITH_SIMILAR_ITEMS

_TABLES = ["", "_summary", "_differences", "_predictions", "_curves", "_training", "_search", "_strengths"]
_TABLES += ["_strengths_summary", "_mechanisms", "_onsets", "_verdicts", "_verdicts_seeds", "_similarity"]


@checked
def compare(
    file: PathLike,
    *,
    out: PathLike | None = None,
    seeds: int | None = None,
    steps: int | None = None,
    seed: int | None = None,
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
        similar items also `comparison_similarity`.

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
    design = Design.read(as_path(file), seeds=seeds, steps=steps, seed=seed)
    with ExitStack() as held:
        folder = as_path(out or held.enter_context(tempfile.TemporaryDirectory()))
        run = Run(
            "compare",
            design.model_dump(by_alias=True),
            folder,
            overwrite,
            design.files,
            [REPORT, *(f"comparison{end}.csv" for end in _TABLES)],
        )
        if (stored := run.stored(render_comparison)) is not None:
            return stored
        entries = [entry for condition in design.conditions for entry in match_entries(design, condition, file)]
        held.enter_context(run)
        cluster = (
            held.enter_context(closing(Cluster(scheduler, workers, options.device))) if workers or scheduler else None
        )
        run.claim()
        runner = Runner(cluster, Progress(progress))
        tables, failures = _run(design, entries, Place(folder.absolute(), options.device, overwrite), runner)
        notes = [f"{each} Its seed is left out of the differences." for each in failures] + _limits(design, tables)
        facts = {"cluster": scheduler or workers, "notes": notes, "verdict_rules": RULES_VERSION}
        if failures:  # the same call tries those models again
            facts["incomplete"] = True
        result = run.finish(tables, facts, report=render_comparison)
    for note in notes[len(failures) :]:
        warn(note)
    if failures:
        kept = f"The finished seeds, and their tables, are in {out}." if out else "Give out to keep the finished seeds."
        raise DivergedError(f"{failures[0]} {len(failures)} of {len(result.table)} models diverged. {kept}")
    return result


def _run(design: Design, entries: list[Entry], place: Place, run: Runner) -> tuple[Tables, list[str]]:
    """The tables, and a sentence for each model that diverged."""
    searched, settings = {}, design.settings * len(entries)
    if trials := search_jobs(design, entries, place):
        keeper = Kept(design, place, "search", {})
        found = keeper.read() or keeper.write({"search": search_table(design, trials, run(trials, "search"))})
        searched["comparison_search"] = table = found["search"]
        winners = table.chosen[table.seed == design.search.seed]
        settings = [setting for setting, chosen in zip(settings, winners, strict=True) if chosen]

    kept = {
        seed: Kept(design, place, f"seed-{seed}", {"seed": seed, "settings": settings}) for seed in design.seed_list
    }
    done = {seed: tables for seed, keeper in kept.items() if (tables := keeper.read())}
    missing, failures = [seed for seed in kept if seed not in done], []
    at_once = run.cluster.width if run.cluster else 1  # few enough to finish soon, and enough to keep every worker busy
    for start in range(0, len(missing), at_once):
        chosen = list(zip(entries, settings, strict=True))
        finished, diverged = run_seeds(design, chosen, missing[start : start + at_once], place, run)
        failures += diverged
        done |= {
            seed: each if each["models"].diverged.any() else kept[seed].write(each) for seed, each in finished.items()
        }

    seeds = join_tables(done[seed] for seed in design.seed_list)
    if seeds["models"].diverged.all():
        raise DivergedError(f"{failures[0]} No model finished.")
    models, log, studied = seeds["models"].astype({"reached_target": "boolean"}), seeds["log"], {}
    if "strengths" in seeds:
        studied, keys = judge_studies(design, seeds), [*design.vary, "architecture", "seed"]
        final = seeds["strengths"][seeds["strengths"].step == design.steps]
        models = models.merge(final.filter([*keys, *STRENGTHS, *WITH_SIMILAR_ITEMS]), how="left", on=keys)
    curves = means(log, [*design.vary, "architecture", "step"], [*log.filter(["perplexity", "accuracy"])])
    tables = {"comparison": models, **judge_models(design, models), "comparison_curves": curves}
    return tables | studied | searched | {"comparison_training": log}, failures


def _limits(design: Design, tables: Tables) -> list[str]:
    models, notes = tables["comparison"], []
    short = models.reached_target.eq(False).sum()
    if short and "steps_to_target" in design.measures:
        notes.append(f"{short} of {len(models)} models never reach the target. Steps to it end at {design.steps}.")
    return notes
