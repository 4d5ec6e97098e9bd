"""Validated, versioned documents: model configurations, recipes and study files."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from interp.errors import InterpError, first_line, suggest


class Schema(BaseModel):
    """Frozen, and strict about unknown keys, so that a typing mistake cannot pass as a default."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def parse(cls, values: Mapping[str, Any], source: object) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problems = " ".join(dict.fromkeys(cls._describe(problem) for problem in error.errors()))
            raise InterpError(f"{source}: {problems}") from None

    @classmethod
    def _describe(cls, problem: Mapping[str, Any]) -> str:
        key = ".".join(str(part) for part in problem["loc"] if not str(part).startswith("<"))  # <tags> name no key
        if problem["type"] == "extra_forbidden":
            schema = cls.model_json_schema()
            known = {
                name for part in (schema, *schema.get("$defs", {}).values()) for name in part.get("properties", ())
            }
            return f"Unknown key {key!r}.{suggest(str(problem['loc'][-1]), known)}"
        if problem["type"] == "missing":
            return f"The key {key!r} is missing."
        message = problem["msg"].removeprefix("Value error, ").rstrip(".")
        return f"{key}: {message}." if key else f"{message}."


def read_toml(path: Path) -> dict[str, Any]:
    try:
        raw = path.read_bytes()
        return tomllib.loads(raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"))
    except OSError as error:
        raise InterpError(f"Cannot read {path}: {error.strerror}.") from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InterpError(f"{path} is not valid TOML in UTF-8: {first_line(error)}.") from None


def require_format(found: object, newest: int, source: object) -> None:
    if not isinstance(found, int) or found < 1:
        raise InterpError(f"{source} has an invalid format version, {found!r}.")
    if found > newest:
        raise InterpError(f"{source} has format version {found}; this release reads up to {newest}. Upgrade interp.")
