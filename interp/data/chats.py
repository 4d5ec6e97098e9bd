"""Chat messages in a table's cell, which holds them as text."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from interp.data.wording import Wording
from interp.errors import InterpError
from interp.io.rows import is_chat
from interp.models.text import Tokenizer

_STRING = r"""\"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'"""
_KEY = r"""\\*["']{}\\*["']\s*:"""
# Before the first message there may be brackets, a key such as "messages", NumPy's array(, or a second layer of JSON.
_OPENING = re.compile(
    r"""\s*(?:[\[({"'\s]|(?:np\.)?array\(|list\(|\w+["']\s*:)*?\{\s*\\*["'](?:role|content|from|value|name)\\*["']\s*:"""
)
_SPEAKER = re.compile(_KEY.format("(?:role|from)") + r"""\s*\\*["'](?:system|developer|user|assistant|human|gpt)\b""")
_WORDS = re.compile(_KEY.format("(?:content|value)"))


def read_chat(tokenizer: Tokenizer, column: str, text: str, as_it_stands: bool) -> Wording | None:
    """Return the chat that the text spells, or None if it is ordinary text. Refuse a chat that cannot be read."""
    messages = _parsed(text)
    if is_chat(messages):
        return Wording(list(messages), tokenizer)
    if not as_it_stands and _looks_like_chat(text):
        raise InterpError(
            f"{column} looks like a chat, but is not a whole list of messages. Write it as "
            '[{"role": "user", "content": "Hi"}]. To run the text itself, put it in a table with verbatim set to yes.'
        )
    return None


def _looks_like_chat(text: str) -> bool:
    return bool(_OPENING.match(text[:300]) and _SPEAKER.search(text) and _WORDS.search(text))


def _parsed(text: str) -> Any:
    """Return the list of objects that JSON, Python or NumPy wrote, or None."""
    if not re.match(r"\s*[\[(]\s*\{", text):
        return None
    # NumPy, and so pandas with a column from Parquet, writes no comma between an array's objects.
    with_commas = re.sub(rf"({_STRING})|\}}\s*\{{", lambda match: match[1] or "}, {", text.strip())
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
            return parse(with_commas)
    return None
