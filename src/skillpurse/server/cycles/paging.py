"""Pages of a listing. A cursor holds the place of the last row, so rows that come and go don't shift the pages."""

import base64
import heapq
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Annotated, Any, Generic, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from skillpurse.server.cycles.call import Json, digest
from skillpurse.server.cycles.faults import invalid

T = TypeVar("T")

MAX_PAGE = 200

Direction = Literal["asc", "desc"]
Place = tuple[Any, str]  # the value sorted by, and what tells equal ones apart

_Value = str | Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | float
_BAD_CURSOR = "The cursor is not from this listing. Keep the same filters and order, or start again without it."


class Paged(Struct, kw_only=True):
    limit: Annotated[int, Meta(ge=1, le=MAX_PAGE)] = 50
    cursor: str | None = None


class Pager(Generic[T]):
    def __init__(self, query: Paged, place: Callable[[T], Place], direction: Direction = "asc") -> None:
        asked = msgspec.structs.asdict(query)
        self._listing = digest({name: asked[name] for name in asked.keys() - {"limit", "cursor", "include"}})
        self._place, self._limit = place, min(query.limit, MAX_PAGE)
        self.descending = direction == "desc"
        self.after: Place | None = self._read(query.cursor) if query.cursor else None

    def sort(self, name: str, rows: Iterable[T], show: Callable[[T], Json]) -> Json:
        """A page of rows that come in any order. It reads them all, and keeps only a page."""
        best = heapq.nlargest if self.descending else heapq.nsmallest
        return self.take(name, best(self._limit + 1, filter(self._is_ahead, rows), key=self._place), show)

    def take(self, name: str, rows: Iterable[T], show: Callable[[T], Json]) -> Json:
        """A page of rows that come in order."""
        ahead = list(islice(filter(self._is_ahead, rows), self._limit + 1))
        page: Json = {name: [show(row) for row in ahead[: self._limit]], "has_more": len(ahead) > self._limit}
        if page["has_more"]:
            cursor = msgspec.json.encode((self._listing, *self._place(ahead[-2])))
            page["next_cursor"] = base64.urlsafe_b64encode(cursor).decode().rstrip("=")
        return page

    def _is_ahead(self, row: T) -> bool:
        if self.after is None:
            return True
        place = self._place(row)
        if type(place[0]) is not type(self.after[0]):
            raise invalid(_BAD_CURSOR)
        return place < self.after if self.descending else place > self.after

    def _read(self, cursor: str) -> Place:
        try:
            data = base64.urlsafe_b64decode(cursor + "==")
            listing, value, name = msgspec.json.decode(data, type=tuple[str, _Value, str])
        except (ValueError, msgspec.DecodeError, RecursionError):
            raise invalid(_BAD_CURSOR) from None
        if listing != self._listing or not name.isprintable():
            raise invalid(_BAD_CURSOR)
        return value, name
