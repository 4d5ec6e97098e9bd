"""Reading the arguments that a model was constructed with, so that none of them is passed over unnoticed."""

from typing import Any

from interp.errors import InterpError


class Arguments:
    """Constructor arguments that remember which were read, so that the rest can be refused."""

    def __init__(self, values: object, source: str, prefix: str = "") -> None:
        if not isinstance(values, dict | None):
            raise InterpError(f"In the configuration of {source}, {prefix[:-1]} must be a dictionary.")
        self._unread = dict(values or {})
        self._source = source
        self._prefix = prefix  # of a section's keys in messages, such as "ra_kwargs."
        self._sections: list[Arguments] = []

    def __contains__(self, key: str) -> bool:
        return key in self._unread

    def take(self, key: str, default: Any = None) -> Any:
        """Read an optional argument. One that is None counts as absent."""
        value = self._unread.pop(key, None)
        return default if value is None else value

    def need(self, key: str) -> Any:
        """Read an argument that must be there."""
        value = self.take(key)
        if value is None:
            raise InterpError(f"The configuration of {self._source} lacks {self._prefix}{key}. Add it as trained.")
        return value

    def section(self, key: str) -> "Arguments":
        """Read an argument that is itself a dictionary of arguments."""
        section = Arguments(self.take(key), self._source, f"{self._prefix}{key}.")
        self._sections.append(section)
        return section

    def ignore(self, *keys: str) -> None:
        for key in keys:
            self.take(key)

    def unread(self) -> list[str]:
        """Return the keys that nothing has read, here or in any section."""
        keys = [f"{self._prefix}{key}" for key in self._unread]
        for section in self._sections:
            keys += section.unread()
        return keys
