"""Text from outside: decoding it, showing it safely, and suggesting what was meant."""

import io
import unicodedata
from collections.abc import Iterable
from itertools import groupby
from typing import Literal

# Controls, line separators, and the marks that reorder or hide text on a terminal.
_UNSAFE = (
    *range(0x20),
    *range(0x7F, 0xA0),
    0x061C,
    0x200B,
    0x200E,
    0x200F,
    *range(0x2028, 0x202F),
    *range(0x2060, 0x206A),
    0xFEFF,
    *range(0xE0000, 0xE0080),
)
_ASCII_LOWER = {capital: capital + 32 for capital in range(ord("A"), ord("Z") + 1)}
_ESCAPES = {code: ascii(chr(code))[1:-1] for code in _UNSAFE}
_ESCAPES_BUT_LAYOUT = {code: escape for code, escape in _ESCAPES.items() if chr(code) not in "\n\t"}
_SLICE = 128  # characters that are quick to normalise, whatever they are


def decode(data: bytes, errors: str = "strict") -> str:
    """Read a text file as editors save it: UTF-8 or, with a BOM, UTF-16; any line ending. May raise UnicodeError."""
    import webencodings

    text, _ = webencodings.decode(data, "utf-8", errors)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def text_stream(file: io.BufferedReader) -> io.TextIOWrapper:
    """The same for a file that is too large to read at once. Bytes that are not text become replacement marks."""
    import webencodings

    _, encoding = webencodings.decode(file.peek(3)[:3], "utf-8")
    # Python's own names for the codecs that skip a BOM.
    return io.TextIOWrapper(file, "utf-8-sig" if encoding.name == "utf-8" else "utf-16", errors="replace")


def normalize(form: Literal["NFC", "NFKC"], text: str) -> str:
    """The result of ``unicodedata.normalize``, without its quadratic time on a long run of combining marks.

    That function sorts each run by insertion, and no other thread runs meanwhile. So it is given them in order.
    """
    if len(text) > _SLICE and not unicodedata.is_normalized(form, text):
        decomposed: Literal["NFD", "NFKD"] = "NFD" if form == "NFC" else "NFKD"
        text = "".join(unicodedata.normalize(decomposed, text[at : at + _SLICE]) for at in range(0, len(text), _SLICE))
        if not unicodedata.is_normalized(decomposed, text):
            runs = groupby(text, key=lambda character: unicodedata.combining(character) > 0)
            text = "".join("".join(sorted(run, key=unicodedata.combining)) for _, run in runs)
    return unicodedata.normalize(form, text)


def printable(text: str, *, lines: bool = False) -> str:
    """Escape what a terminal would act on. With ``lines``, line breaks and tabs stay."""
    if text.isprintable():
        return text
    return text.translate(_ESCAPES_BUT_LAYOUT if lines else _ESCAPES).encode("utf-8", "backslashreplace").decode()


def ascii_lower(text: str) -> str:
    """Other letters keep their case."""
    return text.translate(_ASCII_LOWER)


def shorten(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 1] + "…"


def both_ends(text: str, width: int) -> str:
    """A tool's output, cut in the middle: its verdict is often its last line."""
    if len(text) <= width:
        return text
    return f"{text[: width // 2]}\n[{len(text) - width // 2 * 2:,} characters left out]\n{text[-(width // 2) :]}"


def nearest(word: str, known: Iterable[str], likeness: float = 0.6) -> str | None:
    """The known word that was most likely meant, whatever the letter case."""
    import difflib

    folded = {name.casefold(): name for name in known}
    matches = difflib.get_close_matches(word.casefold()[:200], folded, n=1, cutoff=likeness)
    return folded[matches[0]] if matches else None


def with_article(role: str) -> str:
    return f"an {role}" if role.startswith("a") else f"a {role}"
