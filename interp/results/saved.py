"""Results after the fact: reopening, combining and redrawing them, with no model."""

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path

import pandas as pd

from interp.arguments import checked
from interp.errors import InterpError
from interp.io.files import PathLike, as_path
from interp.io.ownership import FIGURES, require_replaceable, role_of, save_drawing
from interp.plots.figure import FORMATS
from interp.results import storage
from interp.results.catalogue import catalogue
from interp.results.result import Result
from interp.results.selection import Selection, grid_axes
from interp.results.tables import join_tables, with_labels

WriteTable = Callable[[Mapping[str, pd.DataFrame], bool, bool], str]  # from tables, `is_wide` and `captions` to LaTeX

_WIDEST_COLUMN = 4.5  # inches; anything wider spans both columns of a page
_PAPER_TABLES: dict[str, WriteTable] = {}


def paper_table(name: str) -> Callable[[WriteTable], WriteTable]:
    """Make a decorator that declares how `figures` writes the table of this name as LaTeX, for any run that has it."""

    def declare(write: WriteTable) -> WriteTable:
        _PAPER_TABLES[name] = write
        return write

    return declare


def open_run(folder: PathLike) -> Result:
    """Open a saved run. This needs no model.

    Args:
        folder: The folder that `out` named.

    Returns:
        The result, with all its tables and figures.

    Example:
        >>> import interp
        >>> _ = interp.evaluate("dat-tiny", shots=1, prompts=4, out="my-run")
        >>> list(interp.open_run("my-run").tables)
        ['behaviour', 'behaviour_prompts', 'behaviour_ruleless']
    """
    manifest, tables = storage.read_run(as_path(folder))
    return Result(tables, manifest)


def combine(results: Sequence[Result | PathLike] | Mapping[str, Result | PathLike]) -> Result:
    """Join several results or saved runs into one, so that they share figures and colour scales.

    Args:
        results: Results or the folders of saved runs, in a list or in a dictionary by label.

    Returns:
        All their tables, with a column `run`: the dictionary's key, the folder's name, or a number. Where two runs have
        the same table for the same model, that label is added to the model's name. In figures, a dictionary's labels
        are the titles, with the model's name after them only for a run of several models.

    Example:
        >>> import interp
        >>> results = {f"seed {seed}": interp.evaluate("dat-tiny", shots=1, prompts=4, seed=seed) for seed in (0, 1)}
        >>> interp.combine(results).table.run.unique().tolist()
        ['seed 0', 'seed 1']
    """
    if isinstance(results, str) or not isinstance(results, Collection) or not len(results):
        raise InterpError("combine takes a list of results or folders, or a dictionary of them by label.")
    labelled_results = results if isinstance(results, Mapping) else dict(zip(_labels(results), results, strict=True))
    opened = {label: run if isinstance(run, Result) else open_run(run) for label, run in labelled_results.items()}
    clashing = _clashing_models(opened.values())

    parts = []
    models: dict[str, object] = {}
    titles = {}
    keys: dict[str, list[str]] = {}
    varied: dict[str, list[object]] = {}
    for label, result in opened.items():
        described = result.manifest.get("models", {})
        names = {model: f"{model} ({label})" if model in clashing else model for model in _subjects(result)}
        models |= {names[model]: description for model, description in described.items()}
        titles[label] = {
            name: f"{label}: {model}" if len(described) > 1 else str(label) for model, name in names.items()
        }
        keys |= {table: ["run", *columns] for table, columns in result.manifest.get("keys", {}).items()}
        for column, values in result.manifest.get("vary", {}).items():
            earlier = varied.get(column, [])
            varied[column] = earlier + [value for value in values if value not in earlier]
        parts.append({name: with_labels(_renamed(table, names), run=label) for name, table in result.tables.items()})
    manifest = {
        "models": models,
        "keys": keys,
        "runs": {label: result.manifest for label, result in opened.items()},
        "titles": titles if isinstance(results, Mapping) else {},
    }
    return Result(join_tables(parts), manifest | ({"vary": varied} if varied else {}))


def _subjects(result: Result) -> list[str]:
    """List a result's models and, in a study, the pairs of them that its verdicts are about."""
    in_verdicts = result.tables["verdicts"].model if "verdicts" in result.tables else ()
    return list(dict.fromkeys([*result.manifest.get("models", ()), *in_verdicts]))


def _labels(runs: Sequence[Result | PathLike]) -> list[str]:
    """Label each run by its folder's name, or else by its number. If two labels would be the same, all are numbers."""
    numbers = [f"run {number}" for number in range(1, len(runs) + 1)]
    labels = []
    for run, number in zip(runs, numbers, strict=True):
        labels.append(number if isinstance(run, Result) else as_path(run).name)
    return labels if len(set(labels)) == len(labels) else numbers


def _clashing_models(results: Iterable[Result]) -> set[str]:
    """Find the models for which two results have the same table."""
    uses: Counter[tuple[str, str]] = Counter()
    for result in results:
        uses.update(itertools.product(result.tables, _subjects(result)))
    return {model for (_, model), count in uses.items() if count > 1}


def _renamed(table: pd.DataFrame, models: Mapping[str, str]) -> pd.DataFrame:
    if "model" in table and isinstance(table.model.dtype, pd.CategoricalDtype):
        return table.assign(model=table.model.cat.rename_categories(models))
    return table.replace({"model": models})


@checked
def figures(
    run: PathLike | Sequence[PathLike],
    *,
    format: str | None = None,
    width: str | float = "double",
    captions: bool = True,
    out: PathLike | None = None,
) -> list[Path]:
    """Redraw a saved run's figures for print. A study also gets its table of verdicts, as `verdicts.tex`.

    Args:
        run: The folder of a saved run. Several share their figures and colour scales.
        format: `pdf` (the default), `svg` or `png`.
        width: `single` or `double` column, or inches.
        captions: Print each figure's title and caption, and the table's caption.
        out: The folder for the figures. For one run, the default is `figures` inside it.

    Returns:
        The files that were written.

    Example:
        >>> import interp
        >>> _ = interp.evaluate("dat-tiny", shots=1, prompts=4, out="my-run")
        >>> [path.name for path in interp.figures("my-run")]
        ['outcomes.pdf']
    """
    folders = list(run) if isinstance(run, Sequence) and not isinstance(run, str) else [run]
    if len(folders) != 1 and out is None:
        raise InterpError("Several runs share their figures, so name a folder for them with --out.")
    result = open_run(folders[0]) if len(folders) == 1 else combine(folders)
    folder = as_path(out or as_path(folders[0]) / FIGURES)
    names_one_figure = folder.suffix.lower().lstrip(".") in FORMATS
    tables = [] if names_one_figure else _tables_for_paper(result)
    for name in tables:  # before anything is drawn
        require_replaceable(folder / f"{name}.tex")
    files = result.save(folder, format=format, width=width, captions=captions)

    is_wide = width == "double" or (width != "single" and float(width) > _WIDEST_COLUMN)
    of_the_run = role_of(files[0]) == "drawing of the run"
    axes = grid_axes(result.manifest)  # a selection writes these into the models' names
    for name in tables:
        selection = Selection(result.tables, result.manifest, name, result.tables[name], in_names=axes)
        latex = _PAPER_TABLES[name](selection, is_wide, captions)
        files.append(save_drawing(folder / f"{name}.tex", latex, of_the_run=of_the_run))
    return files


def _tables_for_paper(result: Result) -> list[str]:
    catalogue(result.tables, result.manifest)  # which imports the files that declare figures, and these tables
    return [name for name in _PAPER_TABLES if name in result.tables]
