"""How one checkpoint among many is named: `name`, `name@revision`, or `name@revision:subfolder`."""

import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from interp.errors import InterpError

# As in step1000, stage1-step1000-tokens5B, global_step_1000 and checkpoint-1000; but not step10k.
_STEP = re.compile(r"(?<![a-z])(?:step|checkpoint)[-_=]?(\d{1,15})(?![a-z\d]|\.\d)", re.IGNORECASE)


@dataclass(frozen=True)
class Address:
    name: str
    revision: str | None = None
    subfolder: str | None = None

    @classmethod
    def parse(cls, text: str, revision: object = None, subfolder: object = None) -> "Address":
        """Combine a written address with the arguments of `load`. A path that exists is taken whole, `@` and all."""
        name = text
        if "@" in text and not _is_path(text):
            name, _, suffix = text.partition("@")
            written_revision, colon, written_subfolder = suffix.partition(":")
            revision = _agreed(text, "revision", written_revision, revision)
            if colon:
                subfolder = _agreed(text, "subfolder", written_subfolder, subfolder)
        return cls(name, _checked("revision", revision), _checked("subfolder", subfolder))

    def __str__(self) -> str:
        if self.subfolder:
            return f"{self.name}@{self.revision or 'main'}:{self.subfolder}"
        return f"{self.name}@{self.revision}" if self.revision else self.name


def step_in(*names: str | None) -> int | None:
    """Return the training step in the first of these names of folders or revisions that has one."""
    for name in names:
        steps = _STEP.findall(name or "")
        if steps:
            return int(steps[-1])
    return None


def _is_path(text: str) -> bool:
    return Path(text).expanduser().exists() or text.startswith((".", "/", "~"))


def _agreed(text: str, part: str, written: str, argument: object) -> str:
    """Return the revision or subfolder that is written in an address, unless an argument names another."""
    if argument not in (None, written):
        raise InterpError(f"{text} names one {part}, and {part}={argument!r} another. Give only one.")
    return written


def _checked(part: str, value: object) -> str | None:
    """Return a revision or a subfolder as text, and refuse one that could lead out of the repository."""
    if value is None:
        return None
    path = PurePosixPath(value) if isinstance(value, str | Path) else PurePosixPath()
    if not path.parts or path.is_absolute() or ".." in path.parts:
        raise InterpError(f"{part} must be a name inside the repository, such as 'step1000', not {value!r}.")
    return str(path)
