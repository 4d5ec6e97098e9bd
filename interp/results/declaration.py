"""Declaring an analysis. Its checks, its manifest, its command and its key in a study file all follow."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, get_args, get_type_hints

from interp.arguments import by_name, check_values, plain_signature
from interp.data.columns import as_table
from interp.data.options import Options
from interp.descriptions import completed
from interp.engine.experiment import Experiment
from interp.errors import InterpError
from interp.io.files import as_path
from interp.precision import standard_arithmetic
from interp.results.overview import Printed
from interp.results.result import Result
from interp.results.session import Session, as_list, as_sources, name_of, of_experiment, those_that_apply
from interp.results.tables import DECLARED_KEYS, Tables, join_tables

Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")
# For an argument, the others that have no effect when it is given. After `no`, when it is not.
Excludes = Mapping[str, str]

_OF_THE_TASK = "stage shots prompts pairs unfiltered task separator items tokens similarity"
_EXCLUDES = {
    "data": _OF_THE_TASK,
    "no data": "columns",
    "text": f"data {_OF_THE_TASK}",
    "heads": "stream top",
    "stream": "top",
}


@dataclass(frozen=True)
class _Call:
    command: str
    tables: Mapping[str, str]
    given: Mapping[str, Any]
    arguments: Mapping[str, Any]  # its own, with their defaults


_call: ContextVar[_Call] = ContextVar("call")


def analysis(
    *,
    tables: Mapping[str, str] | None = None,
    printed: Printed | None = None,
    excludes: Excludes | None = None,
    read_file: Callable[[Path], dict[str, Any]] | None = None,
) -> Callable[[Callable[Parameters, Returned]], Callable[Parameters, Returned]]:
    """A decorator for a public function that ends in `**options: Unpack[Shared]`, and calls `run_analysis`.

    The function gets a signature that spells those options out, and the descriptions of all shared arguments.

    Args:
        tables: For each table that it may return, the columns that tell a model's rows apart.
        printed: What its command prints.
        excludes: Its own arguments that cannot go together.
        read_file: Reads the argument `file` into other arguments. Those that a call gives take precedence.
    """
    DECLARED_KEYS.update({table: tuple(columns.split()) for table, columns in (tables or {}).items()})

    def declare(function: Callable[Parameters, Returned]) -> Callable[Parameters, Returned]:
        signature = plain_signature(function)
        *own, options = signature.parameters.values()

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Returned:
            given = {
                name: list(each) if isinstance(each, Iterator) else each
                for name, each in by_name(call, args, kwargs).items()
            }
            if read_file and (file := given.pop("file", None)) is not None:
                given = by_name(call, (), read_file(as_path(file)) | given)
            given = check_values(function, given)
            given |= {"data": as_table(given["data"])} if given.get("data") is not None else {}
            for name, unused in without_effect(given, call.excludes).items():  # type: ignore[attr-defined]
                raise InterpError(f"{name} has no effect {unused}. Leave it out.")
            arguments = {each.name: given.get(each.name, each.default) for each in own if each.name != "file"}
            token = _call.set(_Call(function.__name__, tables or {}, given, arguments))
            try:
                with standard_arithmetic():
                    return function(**given)  # type: ignore[call-arg]
            finally:
                _call.reset(token)

        shared = [
            inspect.Parameter(name, options.KEYWORD_ONLY, default=Options.model_fields[name].default, annotation=kind)
            for name, kind in get_type_hints(get_args(options.annotation)[0]).items()
        ]
        call.__doc__ = completed(inspect.getdoc(function) or "", (each.name for each in (*own, *shared)))
        vars(call).update(__signature__=signature.replace(parameters=[*own, *shared]), tables=tables or {})
        vars(call).update(printed=printed, excludes=_EXCLUDES | dict(excludes or {}))
        return call

    return declare


def without_effect(given: Mapping[str, Any], excludes: Excludes) -> dict[str, str]:
    """Those of these arguments that would be dropped, each with the reason."""
    named = {name for name, value in given.items() if value is not None and value is not False}
    named -= {"unfiltered"} if "data" in named else set()  # which is just how a table is used
    return {
        name: f"without {cause.removeprefix('no ')}" if cause.startswith("no ") else f"when {cause} is given"
        for cause, names in excludes.items()
        if (cause.removeprefix("no ") in named) != cause.startswith("no ")
        for name in names.split()
        if name in named
    }


def run_analysis(analyse: Callable[[Experiment], Tables]) -> Result:
    """For the declared function that is being called: `analyse` each model, join the tables, and save them if asked."""
    arguments = _call.get().arguments
    if isinstance(within := arguments["model"], Experiment):  # a study has the options, the workers and the folder
        experiment = replace(within, **_data_of(arguments))
        return Result(of_experiment(experiment, analyse(experiment)), {})
    session = open_session()
    if (stored := session.run.stored()) is not None:
        return stored
    with session.experiments() as experiments:
        steps = [(each, "this model", partial(analyse, each)) for each in experiments]
        return session.finish(join_tables(of_experiment(*each) for each in those_that_apply(steps)))


def open_session(files: Sequence[str] = ()) -> Session:
    """For the declared function that is being called, with its models loaded. It saves `files` beside its tables."""
    call = _call.get()
    model = call.arguments["model"]
    options = {key: value for key, value in call.given.items() if key not in call.arguments}
    sources = as_sources(model)
    names = [name_of(source) for _, source in sources]
    named = dict(zip(map(str, model), names, strict=True)) if isinstance(model, Mapping) else names
    writes = [*files, *(f"{name}.csv" for name in call.tables)]
    session = Session(call.command, {**call.arguments, "model": named}, Options.parse(options, call.command), writes)
    session.data = _data_of(call.arguments)
    for label, source in sources:
        session.add(source, label)
    if "shots" in call.given and not any(each.reads_text for each in session.models.values()):
        next(iter(session.models.values())).require_text("shots")
    return session


def _data_of(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """`text` is the command line's way to give a list of texts, wherever there is `data` too."""
    texts = arguments.get("text") if "data" in arguments else None
    table = arguments.get("data") if texts is None else as_table(list(dict.fromkeys(as_list(texts))))
    return {"table": table, "columns": arguments.get("columns")}
