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
    """The call of a declared function that is under way."""

    command: str
    tables: Mapping[str, str]
    passed: Mapping[str, Any]  # the arguments and options that the caller named
    arguments: Mapping[str, Any]  # the function's own arguments, with their defaults, and without the shared options


_call: ContextVar[_Call] = ContextVar("call")


def analysis(
    *,
    tables: Mapping[str, str] | None = None,
    printed: Printed | None = None,
    excludes: Excludes | None = None,
    read_file: Callable[[Path], dict[str, Any]] | None = None,
) -> Callable[[Callable[Parameters, Returned]], Callable[Parameters, Returned]]:
    """Make a decorator for a public function that ends in `**options: Unpack[Shared]`, and calls `run_analysis`.

    The function gets a signature that spells those options out, and the descriptions of all shared arguments.

    Args:
        tables: For each table that it may return, the columns that tell a model's rows apart.
        printed: What its command prints.
        excludes: Its own arguments that cannot go together.
        read_file: Reads the argument `file` into other arguments. Those that a call gives take precedence.
    """
    table_keys = tables or {}
    DECLARED_KEYS.update({table: tuple(columns.split()) for table, columns in table_keys.items()})
    all_excludes = _EXCLUDES | dict(excludes or {})

    def declare(function: Callable[Parameters, Returned]) -> Callable[Parameters, Returned]:
        signature = plain_signature(function)
        *own_parameters, options = signature.parameters.values()
        defaults = {parameter.name: parameter.default for parameter in own_parameters if parameter.name != "file"}

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Returned:
            passed = _with_iterators_listed(by_name(call, args, kwargs))
            file = passed.pop("file", None) if read_file else None
            if read_file and file is not None:
                passed = by_name(call, (), read_file(as_path(file)) | passed)
            passed = _checked(function, passed, all_excludes)
            arguments = {name: passed.get(name, default) for name, default in defaults.items()}
            token = _call.set(_Call(function.__name__, table_keys, passed, arguments))
            try:
                with standard_arithmetic():
                    return function(**passed)  # type: ignore[call-arg]
            finally:
                _call.reset(token)

        parameters = [*own_parameters, *_spelled_out(options)]
        call.__doc__ = completed(inspect.getdoc(function) or "", (parameter.name for parameter in parameters))
        vars(call).update(
            __signature__=signature.replace(parameters=parameters),
            tables=table_keys,
            printed=printed,
            excludes=all_excludes,
        )
        return call

    return declare


def _with_iterators_listed(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Turn each iterator into a list, since an argument is read more than once."""
    return {name: list(value) if isinstance(value, Iterator) else value for name, value in arguments.items()}


def _checked(function: Callable[..., Any], passed: dict[str, Any], excludes: Excludes) -> dict[str, Any]:
    """Convert a call's arguments to their types, and refuse any that would have no effect."""
    passed = check_values(function, passed)
    if passed.get("data") is not None:
        passed["data"] = as_table(passed["data"])
    unused = without_effect(passed, excludes)
    if unused:
        name, reason = next(iter(unused.items()))
        raise InterpError(f"{name} has no effect {reason}. Leave it out.")
    return passed


def _spelled_out(options: inspect.Parameter) -> list[inspect.Parameter]:
    """Give a keyword parameter for each option that `**options: Unpack[Shared]` stands for."""
    (shared,) = get_args(options.annotation)
    return [
        inspect.Parameter(name, options.KEYWORD_ONLY, default=Options.model_fields[name].default, annotation=kind)
        for name, kind in get_type_hints(shared).items()
    ]


def without_effect(given: Mapping[str, Any], excludes: Excludes) -> dict[str, str]:
    """Find which of these arguments would be dropped, and give the reason for each."""
    named = {name for name, value in given.items() if value is not None and value is not False}
    if "data" in named:
        named.discard("unfiltered")  # which is just how a table is used
    reasons: dict[str, str] = {}
    for condition, excluded in excludes.items():
        if condition.startswith("no "):
            absent = condition.removeprefix("no ")
            holds = absent not in named
            reason = f"without {absent}"
        else:
            holds = condition in named
            reason = f"when {condition} is given"
        if holds:
            reasons |= {name: reason for name in excluded.split() if name in named}
    return reasons


def run_analysis(analyse: Callable[[Experiment], Tables]) -> Result:
    """Run `analyse` on each model of the declared function's call, join the tables, and save them if asked."""
    arguments = _call.get().arguments
    if isinstance(arguments["model"], Experiment):  # a study has the options, the workers and the folder
        experiment = replace(arguments["model"], **_data_of(arguments))
        return Result(of_experiment(experiment, analyse(experiment)), {})
    session = open_session()
    stored = session.run.stored()
    if stored is not None:
        return stored
    with session.experiments() as experiments:
        steps = [(experiment, "this model", partial(analyse, experiment)) for experiment in experiments]
        finished = those_that_apply(steps)
        return session.finish(join_tables(of_experiment(experiment, tables) for experiment, tables in finished))


def open_session(files: Sequence[str] = ()) -> Session:
    """Start the session of the declared function's call, and load its models. It saves `files` beside its tables."""
    call = _call.get()
    model = call.arguments["model"]
    sources = as_sources(model)
    names = [name_of(source) for _, source in sources]
    recorded_models = dict(zip(map(str, model), names, strict=True)) if isinstance(model, Mapping) else names
    options = {key: value for key, value in call.passed.items() if key not in call.arguments}
    writes = [*files, *(f"{name}.csv" for name in call.tables)]

    arguments = {**call.arguments, "model": recorded_models}
    session = Session(call.command, arguments, Options.parse(options, call.command), writes)
    session.data = _data_of(call.arguments)
    for label, source in sources:
        session.add(source, label)
    loaded = list(session.models.values())
    if "shots" in call.passed and not any(hooked.reads_text for hooked in loaded):
        loaded[0].require_text("shots")
    return session


def _data_of(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Give the user's table and its columns. Beside `data`, `text` is the command line's way to give some texts."""
    table = arguments.get("data")
    if "data" in arguments and arguments.get("text") is not None:
        distinct_texts = dict.fromkeys(as_list(arguments["text"]))
        table = as_table(list(distinct_texts))
    return {"table": table, "columns": arguments.get("columns")}
