"""The further analyses that a study file can name: every declared one that the study does not run itself."""

import inspect
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import interp
from interp.analyses.sweeps.axes import name_variants
from interp.data.options import Options
from interp.engine.experiment import Experiment
from interp.errors import InterpError, NotApplicableError, require_choice, suggest
from interp.results.declaration import without_effect
from interp.results.identity import with_paths_in
from interp.results.result import Result
from interp.results.tables import Tables, join_tables, labelled

_OF_THE_STUDY = ("study", "evaluate", "mediate", "route", "intervene")
_INHERITED = ("shots", "prompts", "pairs", "unfiltered")


def parse_entry(entry: str | Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """A name, or a table with a `name` and that function's arguments. Files are relative to `folder`."""
    arguments = {"name": entry} if isinstance(entry, str) else dict(entry)
    require_choice("An analysis's name", arguments.get("name"), _analyses())
    known = _parameters(arguments["name"])
    for key in arguments.keys() - {"name", *known}:
        raise InterpError(f"The analysis {arguments['name']} has no option {key!r}.{suggest(key, known)}")
    if "variants" in arguments:
        name_variants(
            arguments["variants"], arguments.get("axes")
        )  # so that a mistake shows before any model is loaded
    return with_paths_in(folder, arguments)


def run_further(
    experiments: Sequence[Experiment], entries: Sequence[Mapping[str, Any]], plan: Mapping[str, Any]
) -> Tables:
    """Where an analysis is named more than once, its tables gain a column `entry`, with its place in the list."""
    parts, counts = [], Counter(entry["name"] for entry in entries)
    for number, entry in enumerate(entries, 1):
        name, arguments = entry["name"], {key: value for key, value in entry.items() if key != "name"}
        inherited = {key: plan[key] for key in _INHERITED if key in _parameters(name)}
        for key in without_effect(inherited | arguments, _analyses()[name].excludes):  # type: ignore[attr-defined]
            inherited.pop(key, None)
        for experiment in experiments:
            try:
                tables = _analyses()[name](experiment, **inherited | arguments).tables
            except NotApplicableError as error:
                experiment.note(f"{name} is left out. {error}")
                continue
            # The study's own mediation is the one that its tables and figures show.
            tables = {key: table for key, table in tables.items() if not key.startswith("mediation")}
            parts.append(labelled(tables, entry=number) if counts[name] > 1 else tables)
    return join_tables(parts)


def tables_of(entries: Sequence[Mapping[str, Any]]) -> list[str]:
    """Those that a study with these further analyses may save."""
    names = {*_OF_THE_STUDY, "locate", *(entry["name"] for entry in entries)}
    return [table for name in sorted(names) for table in getattr(interp, name).tables]


def _analyses() -> dict[str, Callable[..., Result]]:
    public = {name: getattr(interp, name) for name in interp.__all__ if name not in _OF_THE_STUDY}
    return {name: each for name, each in public.items() if getattr(each, "printed", None)}


def _parameters(name: str) -> list[str]:
    """Its own arguments. The study decides the model and the shared options."""
    taken = {"model", "file", *Options.model_fields}
    return [key for key in inspect.signature(_analyses()[name]).parameters if key not in taken]
