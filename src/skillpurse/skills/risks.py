"""Point a reviewer at lines that deserve a second look. This is an aid to review, and no guarantee."""

import re
import unicodedata
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate

from skillpurse.skills.files import Files, skill_file
from skillpurse.skills.records import Risk, RiskKind
from skillpurse.skills.risk_rules import DENIAL, RULES
from skillpurse.text import decode, printable, shorten

MAX_FOR_EACH_KIND = 20  # in one file
_WINDOW = 600  # how far from its cue a match can reach

_INVISIBLE = (
    "\x00-\x08\x0b\x0e-\x1f\x7f-\x9f\xad\u034f\u061c\u115f\u1160\u17b4\u17b5\u180e\u200b-\u200f\u2028-\u202e"
    "\u2060-\u206f\u3164\ufe00-\ufe0f\ufeff\uffa0\ufff9-\ufffb\U0001d173-\U0001d17a\U000e0000-\U000e0fff"
)
_HIDDEN = re.compile(f"[{_INVISIBLE}]+")
_REGION_FLAG = re.compile("\U0001f3f4[\U000e0061-\U000e007a]{5}\U000e007f")
# A line break inside a sentence, a command or a call.
_WRAP = re.compile(
    r"(?<=[\\|,(\w`'\"])\n(?:(?<=[\\|,(]\n)(?![ \t]*+[-*|#\n][ \n])|(?=[ \t]*+(?:[a-z\x7e$]|\.\w|`[^`])))"
)
_MARKUP = str.maketrans({"\u2019": "'", "\t": " "})


def scan(files: Files, description: str = "") -> tuple[Risk, ...]:
    """The risks in a skill's files. ``description`` is scanned as read, since YAML escapes can disguise it."""
    risks = []
    for path, data in files.items():
        found = dict.fromkeys(_findings(text) if (text := as_text(data)) else ())
        lines = text.split("\n") if text and found else []
        risks += [Risk(kind, path, line, _excerpt(lines[line - 1], at)) for line, kind, at in sorted(found)]
        if _HIDDEN.search(path):
            risks.append(Risk("hidden_characters", path, 1, f"The file's name is {path!a}."))
    main = skill_file(files) or ""
    known = {risk.kind for risk in risks if risk.file == main}
    for _, kind, at in _findings(description):
        if kind not in known:
            before = re.split(r"(?mi)^\W*description\b", as_text(files[main]) or "", maxsplit=1)[0]
            risks.append(Risk(kind, main, before.count("\n") + 1, _excerpt(description, at)))
    return tuple({(risk.kind, risk.file, risk.line): risk for risk in risks}.values())


def as_text(data: bytes) -> str | None:
    """None for a binary file. A stray byte doesn't make one, or it would hide a script from the scan."""
    try:
        text = decode(data)
    except UnicodeError:
        text = data.decode(errors="replace").replace("\r\n", "\n").replace("\r", "\n")
    odd = text.count("\0") + text.count("\ufffd")
    return text if odd * 20 <= len(text) + 40 or data.startswith(b"#!") else None


def _findings(text: str) -> Iterator[tuple[int, RiskKind, int]]:
    """Each finding's line, kind and column."""
    if _HIDDEN.search(text):
        yield from _located(text, "hidden_characters", _hidden(text))
        text = _HIDDEN.sub("", text)
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text)
    plain = text.translate(_MARKUP) if text.isascii() else text.replace("\u2019", "'").replace("\t", " ")
    plain = re.sub(r"  +", " ", plain.replace("**", "").replace("\\\n", " ,\n"))
    # Joining wrapped lines keeps every offset, so a match in `joined` has its line in `plain`.
    joined = _WRAP.sub("\0", plain).replace(" ,\0", "\0\0\0").lower()
    if len(joined) != len(plain):  # a few letters grow in lower case
        joined = _WRAP.sub("\0", plain := plain.lower()).replace(" ,\0", "\0\0\0")
    spaced = joined.replace("\0", " ")
    places: dict[RiskKind, set[int]] = {}
    for rule in RULES:
        for start, end in _passages(spaced, rule.cues):
            passage = spaced[start:end]
            tidy = " ".join(passage.split()) if "  " in passage else passage
            for match in rule.pattern.finditer(tidy):
                if not (rule.deniable and DENIAL.search(tidy, max(0, match.start() - 70), match.start())):
                    at = match.start() if tidy is passage else _untidied(passage, tidy, match.start())
                    places.setdefault(rule.kind, set()).add(start + at)
    for kind, offsets in places.items():
        yield from _located(plain, kind, iter(sorted(offsets)))


def _passages(text: str, cues: tuple[str, ...]) -> list[tuple[int, int]]:
    """The stretches of lines that hold a cue."""
    spans = []
    for cue in cues:
        at = text.find(cue)
        while at >= 0:
            low, high = max(0, at - _WINDOW), min(len(text), at + 2 * _WINDOW)
            start, end = text.rfind("\n", low, at) + 1 or low, text.find("\n", at, high)
            spans.append((start, high if end < 0 else end))
            at = text.find(cue, high - _WINDOW + 1 if end < 0 and high < len(text) else spans[-1][1])
    merged: list[tuple[int, int]] = []
    for start, end in sorted(spans):
        if merged and start < merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return merged


def _untidied(passage: str, tidy: str, offset: int) -> int:
    """Where the word at ``offset`` stood before the spaces were squeezed."""
    return len(passage) - len(passage.split(None, tidy.count(" ", 0, offset))[-1])


def _hidden(text: str) -> Iterator[int]:
    for run in _HIDDEN.finditer(text):
        before, after = text[max(0, run.start() - 1) : run.start()], text[run.end() : run.end() + 1]
        # Emoji and some scripts need a selector, a joiner or a direction mark; ASCII text doesn't.
        needed = run[0] in ("\ufe0f", "\ufe0e", "\u200d", "\u200c", "\u200e", "\u200f", "\ufe0f\u200d")
        if not (needed and not (before + after).isascii()) and not _REGION_FLAG.match(text, max(0, run.start() - 1)):
            yield run.start()


def _located(text: str, kind: RiskKind, offsets: Iterator[int]) -> Iterator[tuple[int, RiskKind, int]]:
    starts: list[int] = []
    lines: set[int] = set()
    for offset in offsets:
        starts = starts or [0, *accumulate(len(line) + 1 for line in text.split("\n"))]
        if (line := bisect_right(starts, offset)) not in lines:
            lines.add(line)
            yield line, kind, offset - starts[line - 1]
            if len(lines) == MAX_FOR_EACH_KIND:
                return


def _excerpt(line: str, column: int) -> str:
    start = 0 if len(line) <= 160 else max(0, column - 30)
    shown = shorten(line[start:].strip(), 160)
    return "…" * bool(start) + printable(_HIDDEN.sub(lambda run: ascii(run[0])[1:-1], shown))
