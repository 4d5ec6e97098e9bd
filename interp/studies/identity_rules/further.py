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
    """Check an entry of `analyses`: a name, or a table with a `name` and that function's arguments.

    The files that it names are taken as relative to `folder`.
    """
    arguments = {"name": entry} if isinstance(entry, str) else dict(entry)
    require_choice("An analysis's name", arguments.get("name"), _analyses())
    known = _parameters(arguments["name"])
    unknown = [key for key in arguments if key != "name" and key not in known]
    if unknown:
        key = unknown[0]
        raise InterpError(f"The analysis {arguments['name']} has no option {key!r}.{suggest(key, known)}")
    if "variants" in arguments:
        # They are parsed now so that a mistake shows before any model is loaded.
        name_variants(arguments["variants"], arguments.get("axes"))
    return with_paths_in(folder, arguments)


def run_further(
    experiments: Sequence[Experiment], entries: Sequence[Mapping[str, Any]], plan: Mapping[str, Any]
) -> Tables:
    """Run each further analysis on each model.

    Where an analysis is named more than once, its tables gain a column `entry`, with its place in the list.
    """
    times_named = Counter(entry["name"] for entry in entries)
    parts = []
    for number, entry in enumerate(entries, 1):
        name = entry["name"]
        arguments = _arguments_of(entry, plan)
        for experiment in experiments:
            try:
                tables = _analyses()[name](experiment, **arguments).tables
            except NotApplicableError as error:
                experiment.note(f"{name} is left out. {error}")
                continue
            # The study's own mediation is the one that its tables and figures show.
            tables = {key: table for key, table in tables.items() if not key.startswith("mediation")}
            parts.append(labelled(tables, entry=number) if times_named[name] > 1 else tables)
    return join_tables(parts)


def _arguments_of(entry: Mapping[str, Any], plan: Mapping[str, Any]) -> dict[str, Any]:
    """Give an entry's arguments, together with those of the study's sizes that have an effect on it."""
    name = entry["name"]
    arguments = {key: value for key, value in entry.items() if key != "name"}
    inherited = {key: plan[key] for key in _INHERITED if key in _parameters(name)}
    excludes = _analyses()[name].excludes  # type: ignore[attr-defined]
    for key in without_effect(inherited | arguments, excludes):
        inherited.pop(key, None)
    return inherited | arguments


def tables_of(entries: Sequence[Mapping[str, Any]]) -> list[str]:
    """Name the tables that a study with these further analyses may save."""
    names = {*_OF_THE_STUDY, "locate", *(entry["name"] for entry in entries)}
    return [table for name in sorted(names) for table in getattr(interp, name).tables]


def _analyses() -> dict[str, Callable[..., Result]]:
    public = {name: getattr(interp, name) for name in interp.__all__ if name not in _OF_THE_STUDY}
    return {name: function for name, function in public.items() if getattr(function, "printed", None)}


def _parameters(name: str) -> list[str]:
    """Name the arguments that an entry may give. The study decides the model and the shared options."""
    taken = {"model", "file", *Options.model_fields}
    return [key for key in inspect.signature(_analyses()[name]).parameters if key not in taken]
