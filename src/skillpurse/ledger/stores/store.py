"""What a store does."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Annotated, Any, NamedTuple, Protocol, runtime_checkable

from msgspec import Meta, Struct

from skillpurse.errors import Unavailable
from skillpurse.ledger.lines import Line
from skillpurse.ledger.machine import MAX_LIMIT, Command, Query

Batch = Sequence[tuple[str, Command[Any]]]  # each command with its tenant

VERSION = 2  # of the stored format: a store's, and its export's
MAX_SCAN = 1000
PAGE = 500  # rows that are read or written together, in bulk
PAGE_CHARACTERS = 4 << 20


class Scan(Struct, frozen=True, omit_defaults=True):
    """Rows of one kind: a group's in order of rank, or else those whose key starts with ``prefix``, by key.

    With ``before_ms`` it finds the journal's entries from before that time instead, of all kinds and oldest first.
    """

    kind: str
    key: str | None = None
    group: str | None = None
    prefix: str = ""
    contains: str = ""  # in the key after the prefix, whatever the letter case
    after: tuple[int, str] | None = None  # the rank and key of the last row of the page before
    descending: bool = False
    before_ms: Annotated[int, Meta(ge=0, le=MAX_LIMIT)] | None = None
    limit: Annotated[int, Meta(ge=1, le=MAX_SCAN)] = MAX_SCAN

    def position(self, rank: int, key: str) -> tuple[int, str]:
        """Where a row comes in this scan's ascending order."""
        return (0, key) if self.group is None else (rank, key)


class DamagedRow(Unavailable):
    """It fails the commands that read that row, and no others. All of them read SQLite's tail."""

    def __init__(self, address: str) -> None:
        super().__init__(f"The store {address} has a damaged row.", "Restore it from a backup.")


class Store(Protocol):
    """Safe to use from any thread. Every failure is ``Unavailable``, and an ``Outage`` if it may pass."""

    address: str  # with no password, so that it can be shown

    def apply(self, batch: Batch) -> list[Any]:
        """Apply the commands in order, in one synced transaction, and return their outcomes.

        A batch of queries alone takes no lock and writes nothing.
        """

    def apply_if_quick(self, batch: Batch) -> list[Any] | None:
        """The same, or None at once if that would hold up an event loop."""

    def scan(self, tenant: str, scan: Scan) -> list[str]:
        """The rows' JSON, with what is due shown as lapsed. It takes no lock."""

    def own_tenant(self) -> str | None:
        """The tenant that a served store's key belongs to."""

    def close(self) -> None: ...


class Dump(NamedTuple):
    version: int
    pages: Iterator[list[Any]]  # of lines in that version, by tenant, kind and key


@runtime_checkable
class Database(Store, Protocol):
    """A store that this process opens itself: SQLite or PostgreSQL. Its first use upgrades an older one."""

    def check_writable(self, patience_s: float) -> None:
        """Raises ``Unavailable`` if a write would fail now."""

    def tenants(self, kind: str) -> list[str]:
        """Those that have a row of this kind."""

    def dump(self, tenant: str | None, size: int) -> AbstractContextManager[Dump]:
        """Every row as it stood at one moment, ``size`` at a time. It upgrades nothing, and holds up no other use."""

    def scrub(self) -> str | None:
        """Clear what was deleted out of the database's own files. Returns what is left to do by hand, if anything."""

    def fill(self, lines: Iterable[Line]) -> bool:
        """Write all of these rows or none. Returns False if the store is not empty."""


def only_reads(batch: Batch) -> bool:
    return all(isinstance(command, Query) for _, command in batch)


def paged(lines: Iterable[Line]) -> Iterator[list[Line]]:
    page: list[Line] = []
    characters = 0
    for line in lines:
        page.append(line)
        characters += len(line[6])
        if len(page) == PAGE or characters >= PAGE_CHARACTERS:
            yield page
            page, characters = [], 0
    if page:
        yield page


def check_version(address: str, found: int) -> None:
    """Every transaction calls this, since another process may upgrade a store that this one has open."""
    if found > VERSION:
        message = f"The store {address} has version {found}, which is newer than this skillpurse."
        raise Unavailable(message, "Upgrade skillpurse.")
    if found < VERSION:
        message = f"The store {address} went back to version {found} while this skillpurse had it open."
        raise Unavailable(message, "Start skillpurse again, which upgrades the store.")
