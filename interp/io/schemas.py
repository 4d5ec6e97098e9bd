"""Validated, versioned documents: model configurations, recipes and study files."""

from collections.abc import Iterable, Mapping
from typing import Any, Self, get_args

from pydantic import BaseModel, ConfigDict, ValidationError

from interp.errors import InterpError, suggest


class Schema(BaseModel):
    """A frozen document that refuses unknown keys, so that a typing mistake cannot pass as a default."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def parse(cls, values: Mapping[str, Any], source: object, also: Iterable[str] = ()) -> Self:
        """Validate a document, and report all of its problems in one message.

        Args:
            source: What the message calls the document.
            also: Keys that the caller has taken out, which a mistyped key may have meant.
        """
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            sentences = dict.fromkeys(cls._describe(problem, also) for problem in error.errors())
            raise InterpError(f"{source}: {' '.join(sentences)}") from None

    @classmethod
    def _describe(cls, problem: Mapping[str, Any], also: Iterable[str]) -> str:
        key = ".".join(str(part) for part in problem["loc"] if not str(part).startswith("<"))  # <tags> name no key
        if problem["type"] == "extra_forbidden":
            name = str(problem["loc"][-1])
            known = {*also, *cls._keys(seen=set())}
            advice = " It belongs in another table." if name in known else suggest(name, known)
            return f"Unknown key {key!r}.{advice}"
        if problem["type"] == "missing":
            return f"The key {key!r} is missing."
        message = problem["msg"].removeprefix("Value error, ").rstrip(".")
        return f"{key}: {message}." if key else f"{message}."

    @classmethod
    def _keys(cls, seen: set[type]) -> set[str]:
        """Return the keys of this schema and of the tables inside it, other than the tables already `seen`."""
        keys = {field.alias or name for name, field in cls.model_fields.items()}
        annotations: list[Any] = [field.annotation for field in cls.model_fields.values()]
        while annotations:
            annotation = annotations.pop()
            annotations += get_args(annotation)  # a table may be inside a list or a union
            if isinstance(annotation, type(Schema)) and annotation not in seen:
                keys |= annotation._keys(seen | {annotation})
        return keys


def require_format(found: object, newest: int, source: object) -> None:
    """Refuse a document whose format version, `found`, is invalid or later than this release reads."""
    if type(found) is not int or found < 1:
        raise InterpError(f"{source} has an invalid format version, {found!r}.")
    if found > newest:
        raise InterpError(f"{source} has format version {found}; this release reads up to {newest}. Upgrade interp.")
