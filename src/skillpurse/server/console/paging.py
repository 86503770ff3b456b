"""Pages by cursor, so that a page costs the same wherever it is in a long list."""

import re
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import Generic, NamedTuple, TypeVar
from urllib.parse import urlencode

from skillpurse.ledger.rows import Row

R = TypeVar("R", bound=Row)

_CURSOR = re.compile(r"(after|before):([0-9]{1,18}):([ -~]{1,400})")


class Page(NamedTuple, Generic[R]):
    rows: list[R]
    previous: str | None  # the address of the page before, as a query
    next: str | None


def page_of(scan: Callable[..., Iterable[R]], query: Mapping[str, str], name: str, size: int) -> Page[R]:
    """Highest rank first. ``scan`` takes ``Scan``'s filters, and ``query[name]`` is the cursor, if it is one."""
    cursor = _CURSOR.fullmatch(query.get(name, ""))
    backwards = cursor is not None and cursor[1] == "before"
    after = (int(cursor[2]), cursor[3]) if cursor else None
    rows = list(islice(scan(after=after, descending=not backwards, limit=size + 1), size + 1))
    more, rows = len(rows) > size, rows[:size]
    others = {key: value for key, value in query.items() if key not in (name, "done")}
    if cursor and (not rows or (backwards and not more)):
        return page_of(scan, others, name, size)
    if backwards:
        rows.reverse()

    def address(side: str, row: R) -> str:
        return "?" + urlencode({**others, name: f"{side}:{row.index()[1]}:{row.key}"})

    return Page(rows, address("before", rows[0]) if cursor else None, address("after", rows[-1]) if more else None)
