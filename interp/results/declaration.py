"""Declaring an analysis. Its checks, its shared options, its command and its key in a study file all follow."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, get_args, get_type_hints

from interp.arguments import by_name, check_values, plain_signature
from interp.data.options import Options, PromptOptions
from interp.engine.experiment import Experiment
from interp.io.files import as_path
from interp.precision import standard_arithmetic
from interp.results.session import noting
from interp.results.tables import DECLARED_KEYS, DECLARED_TABLES

Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")

_OF_THE_TASK = ("shots", "prompts", "pairs", "unfiltered", "task", "separator", "items", "tokens")
# For an argument: those whose place it takes.
_OVERRIDES = {
    **dict.fromkeys(("prompts_file", "pairs_file", "data", "text"), _OF_THE_TASK),
    **dict.fromkeys(("heads", "stream"), ("top",)),
}


@dataclass(frozen=True)
class Printed:
    """What the command prints of the main table."""

    columns: str
    where: str = ""  # which rows, as for `DataFrame.query`
    largest: str = ""  # only the five rows with the largest value of this column, ...
    within: str = "model"  # ... for each value of these


def analysis(
    *,
    keys: Mapping[str, str] | None = None,
    printed: Printed | None = None,
    read_file: Callable[[Path], dict[str, Any]] | None = None,
) -> Callable[[Callable[Parameters, Returned]], Callable[Parameters, Returned]]:
    """A decorator for a public function that ends in `**options: Unpack[Shared]`.

    The function gets a signature and a docstring that spell those options out, and its arguments are checked.

    Args:
        keys: For each table that it returns, the columns that tell a model's rows apart.
        printed: What its command prints.
        read_file: Reads the argument `file` into other arguments. Those that a call gives take precedence.
    """
    DECLARED_KEYS.update({table: tuple(columns.split()) for table, columns in (keys or {}).items()})

    def declare(function: Callable[Parameters, Returned]) -> Callable[Parameters, Returned]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Returned:
            given = by_name(call, args, kwargs)
            if read_file and given.get("file") is not None:
                given = by_name(call, (), read_file(as_path(given["file"])) | given)
            given = check_values(function, given)
            with standard_arithmetic(), noting(_unused(given)):
                return function(**given)  # type: ignore[call-arg]

        DECLARED_TABLES[function.__name__] = tuple(keys or ())
        signature = plain_signature(function)
        *own, options = signature.parameters.values()
        shared = [
            inspect.Parameter(name, options.KEYWORD_ONLY, default=Options.model_fields[name].default, annotation=kind)
            for name, kind in get_type_hints(get_args(options.annotation)[0]).items()
        ]
        described = "".join(_DESCRIPTIONS[each.name] for each in shared)
        call.__doc__ = re.sub(r" *\*\*options:.*\n", lambda _: described, f"{inspect.getdoc(function)}\n")
        vars(call).update(__signature__=signature.replace(parameters=[*own, *shared]), keys=keys or {}, printed=printed)
        return call

    return declare


def _unused(given: Mapping[str, Any]) -> list[str]:
    """A sentence for each argument of a call that leaves others of that call with no effect."""
    if isinstance(given.get("model"), Experiment):  # a study passes its own options to all its analyses
        return []
    named = [name for name, value in given.items() if value is not None]
    if given.get("unfiltered") is True:  # which is just how a file is used
        named.remove("unfiltered")
    return [
        f"{' and '.join(unused)} {'have' if unused[1:] else 'has'} no effect, since {name} is given."
        for name in named
        if (unused := [each for each in named if each in _OVERRIDES.get(name, ())])
    ]


def _described_options(options: type) -> dict[str, str]:
    entries = re.findall(r"^    (\w+):(.*\n(?:        .*\n)*)", f"{inspect.getdoc(options)}\n", re.MULTILINE)
    return {name: f"    {name}:{text}" for name, text in entries}


_DESCRIPTIONS = _described_options(PromptOptions) | _described_options(Options)
