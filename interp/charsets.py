"""Finding the encoding of a user's text file."""

import codecs
import re

from interp.errors import InterpError, warn

_MARKED = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_WINDOWS = [f"cp{page}" for page in (1252, 1250, 1251, 1253, 1254, 1255, 1256, 1257, 1258, 874, 932, 936, 949, 950)]


def detect_encoding(raw: bytes, source: object, whole: bool = True) -> str:
    """From a file's bytes or, unless `whole`, its first ones. Only a guess at a Windows code page warns."""
    marked = [encoding for mark, encoding in _MARKED.items() if raw.startswith(mark)]
    zeros = raw[1:4096:2].count(0) - raw[0:4096:2].count(0)
    unmarked = ["utf-16-le" if zeros > 0 else "utf-16-be"] if abs(zeros) > len(raw[:4096]) / 8 else ["utf-8-sig"]
    for encoding in marked[:1] or unmarked:
        if _is_text(raw, encoding, whole):
            return encoding
    guess = None if marked or b"\0" in raw else _code_page(raw, source, whole)
    if guess is None:
        raise InterpError(f"{source} is not text in a known encoding. Save it in UTF-8.")
    example = re.search(r"\w*[^\x00-\x7f]\w*", raw.decode(guess, "ignore"))
    word = example[0][:30] if example else ""
    warn(f"{source} is not UTF-8, and was read as {guess}, giving {word!r}. If that is wrong, save it in UTF-8.")
    return guess


def _is_text(raw: bytes, encoding: str, whole: bool) -> bool:
    try:
        return "\0" not in codecs.getincrementaldecoder(encoding)().decode(raw, final=whole)
    except UnicodeError:
        return False


def _code_page(raw: bytes, source: object, whole: bool) -> str | None:
    lines = [line for line in raw.splitlines() if not line.isascii()]
    valid = [_is_text(line, "utf-8", True) for line in lines[:10_000]]
    if sum(valid) > len(valid) / 2:
        number = raw.splitlines().index(lines[valid.index(False)]) + 1 if not all(valid) else "past 10,000"
        raise InterpError(f"{source} is UTF-8 but for line {number}. Mend that line, and save it in UTF-8.")
    # A few accents give a detector too little to go on. Other alphabets put their bytes in runs.
    sample = b"\n".join(lines)[:100_000]
    runs = list(map(len, re.findall(rb"[\x80-\xff]+", sample)))
    if sum(runs) < 2 * len(runs) and _is_text(raw, "cp1252", whole):
        return "cp1252"
    from charset_normalizer import from_bytes

    best = from_bytes(sample, cp_isolation=_WINDOWS).best()
    return best.encoding if best and _is_text(raw, best.encoding, whole) else None
