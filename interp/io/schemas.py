"""Validated, versioned documents: model configurations, recipes and study files."""

from collections.abc import Iterable, Mapping
from typing import Any, Self, get_args

from pydantic import BaseModel, ConfigDict, ValidationError

from interp.errors import InterpError, suggest


class Schema(BaseModel):
    """Frozen, and strict about unknown keys, so that a typing mistake cannot pass as a default."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def parse(cls, values: Mapping[str, Any], source: object, also: Iterable[str] = ()) -> Self:
        """`also` are keys that the caller has taken out, which a mistyped one may have meant."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problems = " ".join(dict.fromkeys(cls._describe(problem, also) for problem in error.errors()))
            raise InterpError(f"{source}: {problems}") from None

    @classmethod
    def _describe(cls, problem: Mapping[str, Any], also: Iterable[str]) -> str:
        key = ".".join(str(part) for part in problem["loc"] if not str(part).startswith("<"))  # <tags> name no key
        if problem["type"] == "extra_forbidden":
            name, known = str(problem["loc"][-1]), {*also, *cls._keys(set())}
            advice = " It belongs in another table." if name in known else suggest(name, known)
            return f"Unknown key {key!r}.{advice}"
        if problem["type"] == "missing":
            return f"The key {key!r} is missing."
        message = problem["msg"].removeprefix("Value error, ").rstrip(".")
        return f"{key}: {message}." if key else f"{message}."

    @classmethod
    def _keys(cls, seen: set[type]) -> set[str]:
        """Its own, and those of the tables inside it."""
        keys, kinds = set(), list[Any]()
        for name, field in cls.model_fields.items():
            keys.add(field.alias or name)
            kinds.append(field.annotation)
        while kinds:
            kinds += get_args(kind := kinds.pop())
            if isinstance(kind, type(Schema)) and kind not in seen:
                keys |= kind._keys(seen | {kind})
        return keys


def require_format(found: object, newest: int, source: object) -> None:
    if type(found) is not int or found < 1:
        raise InterpError(f"{source} has an invalid format version, {found!r}.")
    if found > newest:
        raise InterpError(f"{source} has format version {found}; this release reads up to {newest}. Upgrade interp.")
