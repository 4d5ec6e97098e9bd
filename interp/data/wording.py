"""A prompt as its user wrote it, which is a text or a chat, and where their words stand in the text that is run."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from interp.errors import InterpError
from interp.models.text import Tokenizer, chat_text

Span: TypeAlias = tuple[int, int]  # the start and the end of some characters
_MASK = "\ue000"  # a character for private use, which no chat template has


@dataclass(frozen=True)
class Wording:
    """A text, or chat messages with the tokenizer whose template lays them out."""

    written: str | Sequence[Mapping[str, Any]]
    tokenizer: Tokenizer | None = None
    slots: Mapping[str, Span] = field(default_factory=dict)  # where each field was filled into a template

    @property
    def is_chat(self) -> bool:
        return not isinstance(self.written, str)

    @functools.cached_property
    def text(self) -> str:
        """Return the text that is run."""
        return self.written if isinstance(self.written, str) else chat_text(self.tokenizer, self.written)

    def changed(self, change: Callable[[str], str]) -> "Wording":
        """Apply `change` to the user's own words: to the text, or to each message's content."""
        if isinstance(self.written, str):
            return replace(self, written=change(self.written))
        messages = [{**message, "content": _changed_content(message["content"], change)} for message in self.written]
        return replace(self, written=messages)

    def matches(self, pattern: str) -> list[Span]:
        """Return where the pattern matches `text`. A chat template's words count only if no message has a match."""
        spans = [match.span() for match in re.finditer(pattern, self.text)]
        if not self.is_chat or not spans:
            return spans

        def mask_matches(words: str) -> str:
            return re.sub(pattern, lambda match: masked(match[0]), words)

        users_places = set(self.masked_places(self.changed(mask_matches)))
        in_messages = [span for span in spans if users_places.intersection(range(*span))]
        return in_messages or spans

    @property
    def reply(self) -> Span | None:
        """Where the last message of the assistant stands in `text`, if it is a chat that has one with words."""
        if isinstance(self.written, str):
            return None
        replies = [number for number, message in enumerate(self.written) if message.get("role") == "assistant"]
        if not replies:
            return None
        messages = list(self.written)
        reply = messages[replies[-1]]
        messages[replies[-1]] = {**reply, "content": _changed_content(reply["content"], masked)}
        try:
            places = self.masked_places(replace(self, written=messages))
        except InterpError:  # the template rewrites it, which matters only if an edit names it
            return None
        return (places[0], places[-1] + 1) if places else None

    def masked_places(self, hidden: "Wording") -> list[int]:
        """Return the characters of `text` that are `masked` in `hidden`, which is otherwise the same wording."""
        if len(hidden.text) != len(self.text):
            raise InterpError("the chat template rewrites the words that name a position. Give indices instead.")
        return [place for place, character in enumerate(hidden.text) if character != self.text[place]]


def masked(words: str) -> str:
    """Return a stand-in of the same length. White space stays, since chat templates trim it."""
    return re.sub(r"\S", _MASK, words)


def _changed_content(content: Any, change: Callable[[str], str]) -> Any:
    """Change a message's content, which is a text or a list of parts such as `{"type": "text", "text": "Hi"}`."""
    if isinstance(content, str):
        return change(content)
    if isinstance(content, list):
        return [_changed_content(part, change) for part in content]
    if isinstance(content, dict) and isinstance(content.get("text"), str):
        return {**content, "text": change(content["text"])}
    return content
