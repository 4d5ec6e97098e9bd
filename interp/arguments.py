"""Checking a public function's arguments against its signature, so that a mistake gives one clear message.

Numbers, switches, text, paths and choices are checked here, and converted from the text that a command line gives.
Arguments of other types, such as a model, heads or positions, are checked by the code that reads them.
"""

import functools
import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, ParamSpec, TypeVar, Union, get_args, get_origin, get_type_hints

from annotated_types import Interval
from pydantic import ConfigDict, TypeAdapter, ValidationError

from interp import limits
from interp.errors import InterpError, suggest
from interp.precision import standard_arithmetic

Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")

Count = Annotated[int, Interval(ge=1, le=limits.ROWS)]
CountOrZero = Annotated[int, Interval(ge=0, le=limits.ROWS)]
Shots = Annotated[int, Interval(ge=1, le=limits.SHOTS)]
Pairs = Annotated[int, Interval(ge=2, le=limits.ROWS)]
Controls = Annotated[int, Interval(ge=0, le=limits.CONTROLS)]
Seed = Annotated[int, Interval(ge=0, le=2**63 - 1)]
Similarity = Annotated[float, Interval(ge=0, lt=1)]  # of items: the cosine between their embeddings

_TYPES_IN_WORDS = {int: "a whole number", float: "a finite number", bool: "True or False", str: "text"}


def checked(function: Callable[Parameters, Returned]) -> Callable[Parameters, Returned]:
    """Make a function check and convert its arguments, and keep torch's global settings out of its calls."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Returned:
        with standard_arithmetic():
            arguments = check_values(function, by_name(call, args, kwargs))
            return function(**arguments)  # type: ignore[call-arg]

    call.__signature__ = plain_signature(function)  # type: ignore[attr-defined]
    return call


def plain_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return a function's signature without the bounds on its numbers, which would clutter `help()`."""
    signature = inspect.signature(function)
    types = get_type_hints(function)
    parameters = [
        parameter.replace(annotation=types.get(name, parameter.empty))
        for name, parameter in signature.parameters.items()
    ]
    return signature.replace(parameters=parameters)


def by_name(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], may_lack: bool = False
) -> dict[str, Any]:
    """Return the arguments that a call gave, by name, without defaults. With `may_lack`, none is required."""
    signature = inspect.signature(function)
    for name in kwargs:
        if name not in signature.parameters:
            raise InterpError(f"{function.__name__} has no argument {name!r}.{suggest(name, signature.parameters)}")
    bind = signature.bind_partial if may_lack else signature.bind
    return dict(bind(*args, **kwargs).arguments)


def check_values(function: Callable[..., Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Check the given arguments against the function's annotations, and return them converted to those types."""
    checks = _checks(function)
    return {name: checks[name](value) if name in checks else value for name, value in given.items()}


@functools.cache
def _checks(function: Callable[..., Any]) -> dict[str, Callable[[Any], Any]]:
    """Build a check for each parameter whose type is checked here."""
    checks: dict[str, Callable[[Any], Any]] = {}
    for name, annotation in get_type_hints(function, include_extras=True).items():
        expected = _in_words(annotation)
        if expected:
            adapter = TypeAdapter(annotation, config=ConfigDict(allow_inf_nan=False))
            checks[name] = functools.partial(_check, name, adapter, expected)
    return checks


def _check(name: str, adapter: TypeAdapter[Any], expected: str, argument: Any) -> Any:
    """Return one argument, converted to its type. `expected` is that type in words."""
    value = argument.tolist() if hasattr(argument, "tolist") else argument  # from NumPy, pandas or torch
    if isinstance(value, Iterable) and not isinstance(value, str | Mapping):
        value = list(value)
    elements = value if isinstance(value, list) else [value]
    # pydantic would read True as the number 1.
    has_bool_for_number = "number" in expected and any(isinstance(element, bool) for element in elements)
    if not has_bool_for_number:
        try:
            return adapter.validate_python(value)
        except ValidationError as error:
            _refuse_if_above_limit(name, error)
    raise InterpError(f"{name} must be {expected}, not {argument!r}.")


def _refuse_if_above_limit(name: str, error: ValidationError) -> None:
    for problem in error.errors():
        if problem["type"] == "less_than_equal":
            limit = problem["ctx"]["le"]
            raise InterpError(f"{name} is {int(problem['input']):,}, above the limit of {limit:,}.") from None


def _in_words(annotation: Any) -> str | None:
    """Describe the values of a type, for a message. Return None for a type that is not checked here."""
    origin = get_origin(annotation)
    parts = get_args(annotation)
    if origin is Annotated:
        return _bounded_in_words(parts[0], parts[1])
    if origin is os.PathLike:
        return "a path"
    if origin is Literal:
        return f"one of {', '.join(parts)}"
    if origin is Sequence:
        element = _in_words(parts[0])
        return f"a list, each item {element}" if element else None
    if origin in (Union, UnionType):
        return _union_in_words(parts)
    return _TYPES_IN_WORDS.get(annotation)


def _bounded_in_words(number_type: type, bounds: Interval) -> str:
    words = f"{_in_words(number_type)} of at least {bounds.ge}"
    if bounds.lt:
        words += f" and below {bounds.lt}"
    return words


def _union_in_words(members: Sequence[Any]) -> str | None:
    options = [_in_words(member) for member in members if member is not NoneType]
    if None in options:
        return None
    if "a path" in options:  # a path may be given as text
        options.remove("text")
    words = ", or ".join(map(str, options))
    return words.replace(f", or a list, each item {options[0]}", ", or a list of such")


def require_two_arguments(function: Any, what: str) -> None:
    """Refuse a user's function that cannot take two arguments. It would otherwise fail only in the midst of work."""
    called = getattr(function, "forward", function)  # a torch module accepts anything, and passes it to `forward`
    try:
        inspect.signature(called).bind(None, None)
    except ValueError:  # it is built in, and has no signature
        pass
    except TypeError as error:
        raise InterpError(f"{what}, and this cannot be called so ({error}).") from None
