"""Declaring an analysis. Its checks, its manifest, its command and its key in a study file all follow."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ParamSpec, Protocol, TypeVar, get_args, get_type_hints, runtime_checkable

from interp.arguments import by_name, check_values, plain_signature
from interp.data.columns import as_table
from interp.data.options import Options
from interp.descriptions import completed
from interp.engine.experiment import Experiment
from interp.errors import InterpError
from interp.io.files import as_path, read_toml
from interp.models.loading.sources import beside
from interp.precision import standard_arithmetic
from interp.results.cells import run_grid
from interp.results.grid import Grid, parse_vary, require_keys
from interp.results.identity import with_paths_in
from interp.results.overview import Printed
from interp.results.result import Result
from interp.results.session import Session, as_list, as_sources, name_of, of_experiment, those_that_apply
from interp.results.tables import DECLARED_KEYS, Tables, join_tables
from interp.results.workplace import InGrid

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
    in_grid: InGrid | None


@runtime_checkable
class _Store(Protocol):
    """A harvest can stand for a table. It is passed on as it is, to an analysis that reads it."""

    def require_model(self, model: Any) -> None: ...


_call: ContextVar[_Call] = ContextVar("call")


def analysis(
    *,
    tables: Mapping[str, str] | None = None,
    printed: Printed | Mapping[str, Printed] | None = None,
    excludes: Excludes | None = None,
    read_file: Callable[[Path], dict[str, Any]] | None = None,
) -> Callable[[Callable[Parameters, Returned]], Callable[Parameters, Returned]]:
    """Make a decorator for a public function that ends in `**options: Unpack[Shared]`, and calls `run_analysis`.

    The function gets a signature that spells those options out, and the descriptions of all shared arguments. With
    `vary`, it is called once for each cell of the grid, and needs no code for that.

    Args:
        tables: For each table that it may return, the columns that tell a model's rows apart.
        printed: What its command prints or, if its main table varies, what it prints of each.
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

        def call_once(passed: dict[str, Any], in_grid: InGrid | None = None) -> Returned:
            passed = _checked(function, by_name(call, (), passed), all_excludes)
            arguments = {name: passed.get(name, default) for name, default in defaults.items()}
            token = _call.set(_Call(function.__name__, table_keys, passed, arguments, in_grid))
            try:
                with standard_arithmetic():
                    return function(**passed)  # type: ignore[call-arg]
            finally:
                _call.reset(token)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Returned:
            passed = _with_iterators_listed(by_name(call, args, kwargs, may_lack=True))
            passed = by_name(call, (), _with_file(passed, read_file), may_lack=True)
            vary = _take_vary(call, passed)
            if not vary:
                return call_once(passed)
            return _over_grid(function, call_once, passed, vary, table_keys)  # type: ignore[return-value]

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


def _with_file(passed: dict[str, Any], read_file: Callable[[Path], dict[str, Any]] | None) -> dict[str, Any]:
    """Add the arguments in the call's TOML file, where the call does not give or vary them itself.

    A function without `read_file` reads its own file, all but the table `[vary]`.
    """
    if passed.get("file") is None:
        return passed
    file = as_path(passed["file"])
    if read_file:
        in_file = read_file(file)
        passed = {name: value for name, value in passed.items() if name != "file"}
    else:
        in_file = with_paths_in(file.parent, {key: value for key, value in read_toml(file).items() if key == "vary"})

    vary = parse_vary(in_file.pop("vary", None))
    if passed.get("vary") is not None:
        vary = parse_vary(passed["vary"])
        in_file = {name: value for name, value in in_file.items() if name not in vary}
    else:
        vary = {key: values for key, values in vary.items() if passed.get(key) is None}
        if isinstance(vary.get("model"), list):
            vary["model"] = [beside(file, str(name)) for name in vary["model"]]
    return in_file | passed | ({"vary": vary} if vary or "vary" in passed else {})


def _take_vary(function: Callable[..., Any], passed: dict[str, Any]) -> dict[str, Any]:
    """Take `vary` out of a call's arguments, and check its keys. Models that vary become the argument `model`."""
    vary = parse_vary(passed.pop("vary", None))
    require_keys(vary, inspect.signature(function).parameters, function.__name__)
    for key in vary:
        if passed.pop(key, None) is not None:
            raise InterpError(f"{key} is given both on its own and in vary. Leave one out.")
    if "model" in vary:
        passed["model"] = vary.pop("model")
    return vary


def _over_grid(
    function: Callable[..., Any],
    call_once: Callable[[dict[str, Any], InGrid], Any],
    passed: Mapping[str, Any],
    vary: Mapping[str, Any],
    tables: Mapping[str, str],
) -> Result:
    """Call a declared function for each cell of a grid, and join the tables."""
    command = function.__name__
    options = Options.parse({name: passed[name] for name in Options.model_fields if name in passed}, command)
    returned = get_type_hints(function)["return"]
    if options.out is None and not (isinstance(returned, type) and issubclass(returned, Result)):
        raise InterpError(f"With vary, {command} needs out: a table cannot hold what it makes, so each cell is saved.")

    def convert(key: str, value: Any) -> Any:
        if key in Options.model_fields:
            return getattr(Options.parse({key: value}, "vary"), key)
        return check_values(function, _with_iterators_listed({key: value}))[key]

    def call_cell(of_cell: dict[str, Any], in_grid: InGrid) -> Any:
        return call_once({**passed, **of_cell}, in_grid)

    return run_grid(Grid.of(vary, convert), call_cell, options, tables)


def _checked(function: Callable[..., Any], passed: dict[str, Any], excludes: Excludes) -> dict[str, Any]:
    """Convert a call's arguments to their types, and refuse any that would have no effect."""
    passed = check_values(function, passed)
    data = passed.get("data")
    if data is not None and not isinstance(data, _Store):
        passed["data"] = as_table(data)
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


def run_analysis(analyse: Callable[[Experiment], Tables], inputs: Mapping[str, str] | None = None) -> Result:
    """Run `analyse` on each model of the declared function's call, join the tables, and save them if asked.

    `inputs` are the checksums, by name, of whatever decides the tables and is not shown by the arguments.
    """
    arguments = _call.get().arguments
    if isinstance(arguments["model"], Experiment):  # a study has the options, the workers and the folder
        experiment = replace(arguments["model"], **_data_of(arguments))
        return Result(of_experiment(experiment, analyse(experiment)), {})
    session = open_session()
    session.run.manifest["inputs"] |= inputs or {}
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
    session = Session(call.command, arguments, Options.parse(options, call.command), writes, call.in_grid)
    session.data = _data_of(call.arguments)
    for label, source in sources:
        session.add(source, label)
    loaded = list(session.models.values())
    if "shots" in call.passed and not any(hooked.reads_text for hooked in loaded):
        loaded[0].require_text("shots")
    return session


def place_in_grid() -> InGrid | None:
    """Give what a declared function must pass to a `Session` that it makes itself."""
    return _call.get().in_grid


def _data_of(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Give the user's table and its columns. Beside `data`, `text` is the command line's way to give some texts."""
    table = arguments.get("data")
    if "data" in arguments and arguments.get("text") is not None:
        distinct_texts = dict.fromkeys(as_list(arguments["text"]))
        table = as_table(list(distinct_texts))
    return {"table": table, "columns": arguments.get("columns")}
