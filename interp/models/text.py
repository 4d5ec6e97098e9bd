"""Text to token ids and back, with nothing added unless it is asked for."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from interp.errors import InterpError, first_line

# A `transformers` tokenizer. Their stubs describe every input at once, which checks nothing here.
Tokenizer: TypeAlias = Any
Ids: TypeAlias = tuple[int, ...]

_SPACE = "▁"  # how SentencePiece writes one
_BYTE_SPACE = "Ġ"  # and how byte-level BPE does


def encode(tokenizer: Tokenizer, text: str, bos: bool | None = False) -> Ids:
    """Encode a text after the start that `bos_prefix` gives. A text that already has that start gets no second one."""
    ids = tuple(_tokenize(tokenizer, text).input_ids)
    start = bos_prefix(tokenizer, bos)
    return ids if ids[: len(start)] == start else start + ids


def bos_prefix(tokenizer: Tokenizer, bos: bool | None) -> Ids:
    """Return the ids that go before a text. None gives those that the tokenizer adds, and True falls back on BOS."""
    if bos is not None and not bos:
        return ()
    start = _added_start(tokenizer)
    if bos and not start:
        return (bos_id(tokenizer),)
    return start


def _added_start(tokenizer: Tokenizer) -> Ids:
    """Return the ids that the tokenizer puts before a text, without those that it puts after."""
    added = tuple(tokenizer("", verbose=False).input_ids)
    if not added:
        return ()
    # Only a text shows which side each is on. A token's own text is one that any vocabulary can spell.
    for token in range(tokenizer.vocab_size):
        text = tokenizer.decode([token])
        bare = _tokenize(tokenizer, text).input_ids
        if bare and bare[0] not in added:
            whole = tokenizer(text, verbose=False).input_ids
            return tuple(whole[: whole.index(bare[0])])
    return added


def chat_text(tokenizer: Tokenizer, messages: Sequence[Mapping[str, str]]) -> str:
    """Put messages in the tokenizer's chat template. The assistant's turn is opened or, if it is last, left open."""
    if not getattr(tokenizer, "chat_template", None):
        raise InterpError("This model's tokenizer has no chat template. Give the prompt as plain text.")
    assistant_has_begun = messages[-1].get("role") == "assistant"
    turn = {"add_generation_prompt": not assistant_has_begun, "continue_final_message": assistant_has_begun}
    try:
        return str(tokenizer.apply_chat_template(list(messages), tokenize=False, **turn))
    except Exception as error:  # noqa: BLE001 - a template is a program, and may raise anything
        raise InterpError(f"The chat template refuses these messages ({first_line(error)}).") from None


@functools.lru_cache(maxsize=8)
def spaces_lines(tokenizer: Tokenizer) -> bool:
    """Return whether the tokenizer puts a space after each newline, as Relational BabyLM's does."""
    try:
        ids = encode(tokenizer, "a\na")
    except InterpError:  # a closed vocabulary
        return False
    return "".join(label(tokenizer, token) for token in ids).endswith("\n a")


def encode_unfinished(tokenizer: Tokenizer, text: str) -> Ids:
    """Encode a text that will go on. A space that the tokenizer puts after its last newline belongs to what follows."""
    ids = encode(tokenizer, text)
    if text.endswith("\n") and spaces_lines(tokenizer) and label(tokenizer, ids[-1]) == " ":
        return ids[:-1]
    return ids


def encode_all(tokenizer: Tokenizer, texts: Sequence[str]) -> list[list[int]]:
    return list(_tokenize(tokenizer, list(texts)).input_ids)


def encode_with_ends(tokenizer: Tokenizer, text: str) -> tuple[Ids, list[int]]:
    """Encode a text, and return the ids with the place in the text at which each token ends."""
    encoded = _tokenize(tokenizer, text, return_offsets_mapping=True)
    return tuple(encoded.input_ids), [end for _, end in encoded.offset_mapping]


def _tokenize(tokenizer: Tokenizer, text: str | list[str], **options: bool) -> Any:
    try:
        return tokenizer(text, add_special_tokens=False, verbose=False, **options)
    except Exception as error:  # `tokenizers` raises the base class for a word outside a closed vocabulary
        known = ", ".join(repr(decode(tokenizer, [index])) for index in range(min(8, len(tokenizer))))
        first_text = text if isinstance(text, str) else text[0]
        raise InterpError(
            f"The model's vocabulary cannot spell {first_text[:60]!r}. It has {len(tokenizer)} tokens: {known}, ..."
        ) from error


def decode(tokenizer: Tokenizer, ids: Sequence[int]) -> str:
    if len(ids) > 1 and ids[0] == tokenizer.bos_token_id and spaces_lines(tokenizer):
        # The space after BOS is the tokenizer's own, and would be doubled if this text were encoded again.
        return decode(tokenizer, ids[:1]) + decode(tokenizer, ids[1:])
    # A padded vocabulary has ids with no text.
    size = len(tokenizer)
    if all(index < size for index in ids):
        return str(tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))
    pieces = [decode(tokenizer, [index]) if index < size else f"<unused {index}>" for index in ids]
    return "".join(pieces)


def label(tokenizer: Tokenizer, token: int) -> str:
    """Return a token's text for people to read. Unlike `decode`, it keeps a leading space and tells bytes apart."""
    text = decode(tokenizer, [token])
    piece = tokenizer.convert_ids_to_tokens(token) if token < len(tokenizer) else None
    if piece is None or piece == text:
        return text
    if re.fullmatch("<0x[0-9A-F]{2}>", piece):  # SentencePiece's token for a byte, which is often its only newline
        is_only_spelling = tokenizer.convert_tokens_to_ids(text) in (None, tokenizer.unk_token_id)
        return text if text in ("\n", "\t") and is_only_spelling else str(piece)
    if _SPACE in piece:
        return str(piece.replace(_SPACE, " "))
    lost_a_space = piece.count(_BYTE_SPACE) > text.count(" ")
    if lost_a_space or "\N{REPLACEMENT CHARACTER}" in text:
        return _from_bytes(piece)
    return text


@functools.cache
def _byte_characters() -> dict[int, str]:
    """Return the character by which byte-level BPE writes each byte."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode  # slow to import, and seldom needed

    return dict(bytes_to_unicode())


def _from_bytes(piece: str) -> str:
    """Return a byte-level token's text. Part of a character shows as its bytes, such as `\\xe7\\x8c`."""
    byte_of = {character: byte for byte, character in _byte_characters().items()}
    if not set(piece) <= byte_of.keys():
        return piece
    return bytes(byte_of[character] for character in piece).decode(errors="backslashreplace")


def single_token(tokenizer: Tokenizer, text: str) -> int:
    """Return the token whose label is `text`."""
    ids = encode(tokenizer, text)
    labels = [label(tokenizer, token) for token in ids]
    if text in labels:
        return ids[labels.index(text)]
    # Some tokenizers put a space before any text that they encode, so the vocabulary is asked as well.
    as_bytes = "".join(_byte_characters()[byte] for byte in text.encode())
    for token in tokenizer.convert_tokens_to_ids([text.replace(" ", _SPACE), as_bytes]):
        if token is not None and label(tokenizer, token) == text:
            return int(token)
    raise InterpError(f"{text!r} is not a single token: it becomes {labels}.")


def is_word(tokenizer: Tokenizer, token: int) -> bool:
    """Say whether a token is letters or digits, and not a separator."""
    return decode(tokenizer, [token]).strip().isalnum()


def bos_id(tokenizer: Tokenizer) -> int:
    if tokenizer.bos_token_id is None:
        raise InterpError("This tokenizer has no beginning-of-sequence token. Run without bos.")
    return int(tokenizer.bos_token_id)
