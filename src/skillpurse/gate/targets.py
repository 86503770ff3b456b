"""What a tool call is aimed at, and whether the policy allows that."""

import hashlib
import json
import re
import unicodedata
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from skillpurse.ledger.rules.attempts import Spelling
from skillpurse.policy import ToolSettings
from skillpurse.text import ascii_lower, normalize, printable

MAX_SHORT_TEXT = 256
MAX_ALLOWED_TARGET = 2048

# The names whose letter case means nothing: a mail address, alone or in a list, and a UUID.
_MAIL_ADDRESS = re.compile(
    r"""(?<![^\s"'<\[(,;:])
        [\w.+'=~%&!#$*^-]{1,64}
        @(?:[\w.-]{1,255}\.)?(?:[^\W\d_]{1,63}|xn--[\w-]{1,59})\.?  # a domain, and not a version as in "ch_3aB@v2"
        (?![^\s"'>\]),;])""",
    re.IGNORECASE | re.VERBOSE,
)
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)

# What a wildcard may stand for. Nothing here can end one address and start another.
_IN_A_NAME = r"\w.+'=~\-"
_IN_A_PATH = _IN_A_NAME + "/?&#%:@"

_PARENT_FOLDER = re.compile(r"(^|/|%2f|%5c)(\.|%2e){2}($|[/?#]|%2f|%5c)")  # "..", also percent-encoded
_ENCODED_CONTROL = re.compile("%0[0ad]")  # a null or a line break

_sorted_and_compact = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


def canonical(value: Any) -> str:
    """The same text for JSON values that are equal, on every machine."""
    return _sorted_and_compact(_plain_numbers(value))


def _plain_numbers(value: Any) -> Any:
    if isinstance(value, str):
        return value
    if isinstance(value, dict):
        return {key: _plain_numbers(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain_numbers(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def digest(text: str) -> str:
    return hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()


def short_text(text: str) -> str:
    """Text that any store can hold and any terminal can show. Long texts that differ still differ."""
    shown = printable(text)
    return shown if len(shown) <= MAX_SHORT_TEXT else f"{shown[: MAX_SHORT_TEXT - 17]}…{digest(text)[:16]}"


def counted_as(value: Any) -> str:
    """The name that a target is counted under. Case, padding and invisible marks don't start a fresh count."""
    text = normalize("NFKC", _text_of(value))
    return short_text(" ".join(_visible(text).casefold().split())) or '""'


def identified_as(value: Any) -> str:
    """The name that tells one side effect's target from another's. Case counts here, as it does in many IDs."""
    text = normalize("NFC", _visible(_text_of(value))).strip()
    if _UUID.fullmatch(text) or _MAIL_ADDRESS.fullmatch(text):
        return counted_as(text)
    return short_text(_MAIL_ADDRESS.sub(lambda address: address[0].casefold(), text)) or '""'


def spelling_of(target: str) -> Spelling:
    return Spelling(identified_as(target))


def has_no_case(value: Any) -> bool:
    """Whether every spelling of this target is the same target."""
    text = _text_of(value)
    return identified_as(text.upper()) == identified_as(text.lower()) == counted_as(text)


def _text_of(value: Any) -> str:
    while isinstance(value, list) and len(value) == 1:
        value = value[0]
    return value if isinstance(value, str) else canonical(value)


def _visible(text: str) -> str:
    return text if text.isascii() else "".join(mark for mark in text if unicodedata.category(mark) != "Cf")


def as_written(value: Any) -> str:
    """For a denial: folded, a list or a look-alike letter would read as a target that is allowed."""
    return short_text(value if isinstance(value, str) and value else canonical(value))


def target_of(name: str, tool: ToolSettings | None, arguments: object, named: Callable[[Any], str] = counted_as) -> str:
    """The target argument, or else the whole call: as a digest, since the ledger keeps no prompts or replies."""
    if tool is not None and tool.target is not None and isinstance(arguments, dict) and tool.target in arguments:
        return named(arguments[tool.target])
    try:
        return short_text(f"{name}#{digest(canonical(arguments))[:12]}")
    except (RecursionError, ValueError):
        return short_text(f"{name}#unreadable")


def why_denied(tool: ToolSettings | None, arguments: object) -> str | None:
    if tool is None or tool.allow is None:
        return None
    if not tool.allow:
        return "the policy allows it no target"
    value = arguments.get(tool.target) if isinstance(arguments, dict) else None
    if isinstance(value, str | int) and not isinstance(value, bool):
        # Only ASCII changes case here: a wider folding would let one domain pass for another.
        text = ascii_lower(str(value).strip(" \t"))
        if len(text) <= MAX_ALLOWED_TARGET and any(_matches(pattern, text) for pattern in tool.allow):
            return None
    return f"its {tool.target!r} must be one target that matches {' or '.join(tool.allow)}"


def _matches(pattern: str, text: str) -> bool:
    pattern = ascii_lower(pattern.strip())
    if text == pattern:
        return "*" not in pattern
    for mark in ("@", "://"):
        if text.count(mark) > max(1, pattern.count(mark)):  # a second address
            return False
    if _PARENT_FOLDER.search(text) or _ENCODED_CONTROL.search(text):
        return False
    return _compiled(pattern).fullmatch(text) is not None


@lru_cache(maxsize=1024)
def _compiled(pattern: str) -> re.Pattern[str]:
    """``*`` is any run of characters and ``?`` any one. Only in a path do they cross ``/``."""
    parts = []
    for piece in re.finditer(r"\*+|\?|[^*?]+", pattern):
        if piece[0] == "?":
            parts.append(f"[{_wildcard_marks(pattern, piece)}]")
        elif piece[0].startswith("*"):
            parts.append(f"[{_wildcard_marks(pattern, piece)}]*")
        else:
            parts.append(re.escape(piece[0]))
    return re.compile("".join(parts))


def _wildcard_marks(pattern: str, wildcard: re.Match[str]) -> str:
    is_in_path = "/" in pattern[: wildcard.start()].replace("://", "", 1)
    if is_in_path or wildcard[0] == pattern:
        return _IN_A_PATH
    if "@" in pattern or "://" in pattern:
        return _IN_A_NAME
    return _IN_A_NAME + "@"  # as in "*.example.com", where it may stand for the start of a mail address
