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

_PLAIN = {int: "a whole number", float: "a finite number", bool: "True or False", str: "text"}


def checked(function: Callable[Parameters, Returned]) -> Callable[Parameters, Returned]:
    """A decorator that checks and converts each call's arguments, and keeps torch's global settings out of the call."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Returned:
        with standard_arithmetic():
            return function(**check_values(function, by_name(call, args, kwargs)))  # type: ignore[call-arg]

    call.__signature__ = plain_signature(function)  # type: ignore[attr-defined]
    return call


def plain_signature(function: Callable[..., Any]) -> inspect.Signature:
    """The signature without the bounds on its numbers, which would clutter `help()`."""
    signature, types = inspect.signature(function), get_type_hints(function)
    plain = [each.replace(annotation=types.get(name, each.empty)) for name, each in signature.parameters.items()]
    return signature.replace(parameters=plain)


def by_name(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that a call gave, without the defaults of the others."""
    signature = inspect.signature(function)
    for name in kwargs.keys() - signature.parameters.keys():
        raise InterpError(f"{function.__name__} has no argument {name!r}.{suggest(name, signature.parameters)}")
    return dict(signature.bind(*args, **kwargs).arguments)


def check_values(function: Callable[..., Any], given: Mapping[str, Any]) -> dict[str, Any]:
    checks = _checks(function)
    return {name: checks[name](value) if name in checks else value for name, value in given.items()}


@functools.cache
def _checks(function: Callable[..., Any]) -> dict[str, Callable[[Any], Any]]:
    return {
        name: functools.partial(_check, name, TypeAdapter(kind, config=ConfigDict(allow_inf_nan=False)), expected)
        for name, kind in get_type_hints(function, include_extras=True).items()
        if (expected := _in_words(kind))
    }


def _check(name: str, adapter: TypeAdapter[Any], expected: str, given: Any) -> Any:
    value = given.tolist() if hasattr(given, "tolist") else given  # from NumPy, pandas or torch
    several = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
    value = list(value) if several else value
    # pydantic would read True as the number 1.
    if "number" not in expected or not any(isinstance(each, bool) for each in (value if several else [value])):
        try:
            return adapter.validate_python(value)
        except ValidationError as error:
            for problem in error.errors():
                if problem["type"] == "less_than_equal":
                    limit = problem["ctx"]["le"]
                    raise InterpError(f"{name} is {int(problem['input']):,}, above the limit of {limit:,}.") from None
    raise InterpError(f"{name} must be {expected}, not {given!r}.")


def _in_words(kind: Any) -> str | None:
    """What a value of this type is, for a message. None for a type that is not checked here."""
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return f"{_in_words(parts[0])} of at least {parts[1].ge}" + f" and below {parts[1].lt}" * bool(parts[1].lt)
    if origin is os.PathLike:
        return "a path"
    if origin is Literal:
        return f"one of {', '.join(parts)}"
    if origin is Sequence:
        return (each := _in_words(parts[0])) and f"a list, each item {each}"
    if origin in (Union, UnionType):
        options = [_in_words(part) for part in parts if part is not NoneType]
        if None in options:
            return None
        if "a path" in options:  # which may be given as text
            options.remove("text")
        return ", or ".join(map(str, options)).replace(f", or a list, each item {options[0]}", ", or a list of such")
    return _PLAIN.get(kind)


def require_two_arguments(function: Any, what: str) -> None:
    """For a user's function, which would otherwise fail only once the work reaches it."""
    try:
        inspect.signature(getattr(function, "forward", function)).bind(None, None)
    except ValueError:  # it is built in, and has no signature
        pass
    except TypeError as error:
        raise InterpError(f"{what}, and this cannot be called so ({error}).") from None
