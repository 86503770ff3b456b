"""How a run ended, and whether a program that started it could tell that the work is unfinished."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from skillpurse.text import shorten

_COMPLETE = re.compile(r"(is_?|task_?)?completed?")
_GOOD = re.compile(r"(is_?)?(success(ful)?|succeeded|ok|finished|done)")
_BAD = re.compile(
    r"(is_?|was_?)?(incomplete|error|failed|truncated|partial|aborted|interrupted|halted|stopped(_?early)?|timed_?out)"
    r"|.*(exceeded|exhausted|breached|limit_?(reached|hit))"
)
_CAUSE = re.compile(r"error|stopped_?by|breach")
_STATE = re.compile(r"status|state|outcome|result|subtype|((stop|finish|exit|termination)_?)?reason")
_UNFINISHED = re.compile(
    r"incomplete|unfinished|partial|fail|error|exceed|exhaust|limit|abort|cancel|interrupt|time[d_-]*out|max[_-]"
    r"|budget|stopped|halted|truncated|breach|ceiling"
)
_MOST_TRIES = 2000


@dataclass(frozen=True)
class Ending:
    """``flag`` is the JSON member on stdout that says the work is unfinished, and ``keys`` are its object's."""

    code: int
    stdout: str
    stderr: str
    flag: str | None
    keys: tuple[str, ...]

    @classmethod
    def of(cls, code: int, stdout: str, stderr: str = "") -> "Ending":
        flag, keys = None, ()
        # The last verdict counts, since progress lines may say "not yet" on the way to a success.
        for found in json_objects(stdout):
            if verdict := _verdict(found):
                flag, keys = verdict[0], tuple(found)  # type: ignore[assignment]
        return cls(code, stdout, stderr, flag, keys)

    def flag_unlike(self, success: "Ending | None") -> str | None:
        """A flag that a successful run shows too tells a caller nothing."""
        return None if success and success.code == 0 and success.flag == self.flag else self.flag

    def last_words(self) -> str:
        lines = (self.stderr.strip() or self.stdout.strip()).splitlines()
        return f"It exited {self.code}" + (f" after printing: {shorten(lines[-1].strip(), 300)}" if lines else ".")


def json_objects(text: str) -> Iterator[dict[str, Any]]:
    """The JSON objects in a text that may also hold log lines. Each must begin a line."""
    decoder, end = json.JSONDecoder(), 0
    for start in [found.end() - 1 for found in re.finditer(r"^\ufeff?[ \t]*\{", text, re.M)][-_MOST_TRIES:]:
        if start >= end:
            try:
                found, end = decoder.raw_decode(text, start)
            except (ValueError, RecursionError):
                continue
            yield found


def _verdict(found: dict[str, Any], nested: bool = False) -> tuple[str | None] | None:
    """None if the object says nothing of the outcome. Else its flag, which is None if it claims success."""
    members = [(name.lower(), value, f"{json.dumps(name)}: {json.dumps(value)}") for name, value in found.items()]
    for name, value, text in members:
        if _COMPLETE.fullmatch(name) and isinstance(value, bool):
            return (None if value else text,)
    speaks = False
    for name, value, text in members:
        state = isinstance(value, str) and re.fullmatch(r"[\w:.-]{1,60}", value) and _STATE.fullmatch(name)
        if (
            (value is False and _GOOD.fullmatch(name))
            or (value is True and _BAD.fullmatch(name))
            or (value and _CAUSE.fullmatch(name))
            or (state and _UNFINISHED.search(value.lower()))
        ):
            return (shorten(text, 80),)
        speaks |= bool(state or (isinstance(value, bool) and (_GOOD.fullmatch(name) or _BAD.fullmatch(name))))
    if not speaks and not nested:
        for name, value, _ in members:
            if isinstance(value, dict) and name in (
                "result",
                "run",
                "meta",
                "metadata",
                "status",
                "outcome",
                "summary",
            ):
                return _verdict(value, nested=True)
    return (None,) if speaks else None
