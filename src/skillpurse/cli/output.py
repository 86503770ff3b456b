"""Printing. Text from users, models and stores goes through here, so that it stays text on a terminal."""

import sys
from collections.abc import Iterable, Sequence
from typing import TextIO

import msgspec

from skillpurse.text import printable


def say(text: str = "") -> None:
    """The command's answer, on stdout."""
    print(printable(text, lines=True))


def tell(text: str) -> None:
    """Notices, progress and reports, on stderr."""
    print(printable(text, lines=True), file=sys.stderr, flush=True)


def as_json(value: object) -> str:
    import json  # it escapes all but ASCII, so the text is safe on any terminal

    return msgspec.json.format(json.dumps(msgspec.to_builtins(value)), indent=2)


def print_json(value: object, file: TextIO | None = None) -> None:
    print(as_json(value), file=file)


def table(header: Sequence[str], rows: Iterable[Sequence[object]], *, right: Sequence[str] = ()) -> str:
    """Aligned columns. Those named in ``right`` align to the right."""
    lines = [list(header), *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(len(line[column]) for line in lines) for column in range(len(header))]
    return "\n".join(
        "  ".join(
            cell.rjust(width) if name in right else cell.ljust(width)
            for name, cell, width in zip(header, line, widths, strict=True)
        ).rstrip()
        for line in lines
    )
