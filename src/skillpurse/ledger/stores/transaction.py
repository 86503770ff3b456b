"""What the SQL stores share: one table of rows, and running a batch against it."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, cast

import msgspec

from skillpurse.ledger.clock import RECORD_EVERY_MS, ClockReading, tell_time
from skillpurse.ledger.crash_points import crash_point
from skillpurse.ledger.lines import Line, StoredName, line_of
from skillpurse.ledger.machine import RowName, Rows
from skillpurse.ledger.rows import Index, Row, SteadyClock, kind_of
from skillpurse.ledger.rules import lapse_due
from skillpurse.ledger.rules.keys import OUTSIDE, Key
from skillpurse.ledger.stores.store import Batch

encode = msgspec.json.Encoder().encode

Load = Callable[[StoredName], str | None]
Due = Callable[[str, int], Iterable[tuple[str, str]]]
Prefetch = Callable[[list[StoredName]], object]
DecodedRows = dict[str, dict[RowName, tuple[Row, Index]]]  # by tenant; each row with its index entries

_NOT_FOUND = None, (None, 0, None)


@cache
def decoder(kind: type[Row]) -> Callable[[str | bytes], Any]:
    return msgspec.json.Decoder(kind).decode


class Writes(msgspec.Struct):
    whole: list[Line] = []
    bodies: list[Line] = []  # their index entries are as they were
    deleted: list[StoredName] = []
    erases: bool = False  # some text in one of those rows
    changes_due: bool = False  # when one of `whole` lapses


def likely_rows(batch: Batch) -> list[StoredName]:
    """The rows that a batch will probably read."""
    by_tenant: dict[str, dict[RowName, None]] = {}
    for tenant, command in batch:
        names = by_tenant.get(tenant) or by_tenant.setdefault(tenant, {(SteadyClock, ""): None})
        for name in command.names(tenant):
            names[name] = None
    return [_stored_name(tenant, kind, key) for tenant, names in by_tenant.items() for kind, key in names]


def _stored_name(tenant: str, kind: type[Row], key: str) -> StoredName:
    """Keys are kept outside any tenant, and any tenant's rules may read one."""
    return OUTSIDE if kind is Key else tenant, kind_of(kind), key


def run_batch(
    batch: Batch,
    reading: ClockReading,
    load: Load,
    due: Due,
    prefetch: Prefetch | None = None,
    decoded: DecodedRows | None = None,
) -> tuple[list[Any], Writes]:
    """Lapse what is due, then apply the commands. ``load`` gives a row's JSON; ``due`` gives the kinds and keys
    of the rows that are due before a steady time; ``prefetch`` is told of rows that ``load`` will be asked for.

    ``decoded`` spares decoding what the last batches wrote. A row is taken out as it is read, since a rule may change
    one that it doesn't put, and the rows that this batch writes are added. Discard it unless those are committed.
    """
    now = reading.wall_ms
    tenants: dict[str, _TenantsWork] = {}
    outcomes = []
    for tenant, command in batch:
        if (work := tenants.get(tenant)) is None:
            at_hand = {} if decoded is None else decoded.setdefault(tenant, {})
            work = tenants[tenant] = _TenantsWork(_StoredRows(tenant, load, prefetch, at_hand), reading)
            if overdue := list(due(tenant, work.rows.steady_ms)):
                lapse_due(work.rows, overdue, [one for owner, one in batch if owner == tenant], now)
        rows = work.rows
        rows.in_routine = command.is_routine and len(batch) > 1
        if not rows.in_routine:
            rows.worked_out.clear()
        outcomes.append(command.apply(rows, now))
    writes = Writes()
    for work in tenants.values():
        work.add_changes(writes)
    crash_point("before", batch)
    return outcomes, writes


class _StoredRows:
    """One tenant's rows as the store has them."""

    __slots__ = ("_load", "at_hand", "found", "prefetch", "tenant")

    def __init__(
        self, tenant: str, load: Load, prefetch: Prefetch | None, at_hand: dict[RowName, tuple[Row, Index]]
    ) -> None:
        self.tenant, self.prefetch, self.at_hand = tenant, prefetch, at_hand
        self.found: dict[RowName, tuple[Row, Index]] = {}  # each with its index entries as they were
        self._load = load

    def load(self, kind: type[Row], key: str) -> Row | None:
        if (found := self.at_hand.pop((kind, key), None)) is None:
            if (body := self._load(_stored_name(self.tenant, kind, key))) is None:
                return None
            row: Row = decoder(kind)(body)
            found = row, row.index()
        self.found[kind, key] = found
        return found[0]

    def expect(self, names: list[RowName]) -> None:
        assert self.prefetch is not None
        self.prefetch([_stored_name(self.tenant, *name) for name in names])


class _TenantsWork:
    """One tenant's rows in one batch."""

    __slots__ = ("_clock", "_clock_has_aged", "_stored", "rows")

    def __init__(self, stored: _StoredRows, reading: ClockReading) -> None:
        self._stored = stored
        recorded = cast("SteadyClock | None", stored.load(SteadyClock, ""))
        recorded_ms = recorded.steady_ms if recorded else 0
        self._clock, was_set = tell_time(recorded, reading)
        self._clock_has_aged = self._clock.steady_ms - recorded_ms >= RECORD_EVERY_MS
        self.rows = Rows(stored.tenant, stored.load, self._clock.steady_ms, stored.expect if stored.prefetch else None)
        if was_set:
            self.rows.put(self._clock)

    def add_changes(self, writes: Writes) -> None:
        rows, tenant, found, at_hand = self.rows, self.rows.tenant, self._stored.found, self._stored.at_hand
        if rows.changed and self._clock_has_aged:  # only along with other changes, so that a read stays a read
            rows.put(self._clock)
        for name, row in rows.changed.items():
            loaded, was = found.get(name, _NOT_FOUND)
            index = row.index()
            at_hand[name] = row, index
            if row is loaded and index == was:
                writes.bodies.append(line_of(tenant, row, index))
            else:
                writes.whole.append(line_of(tenant, row, index))
                writes.changes_due |= index[2] != was[2]
        writes.erases |= rows.has_erased
        if rows.deleted:
            writes.deleted.extend((tenant, kind_of(kind), key) for kind, key in rows.deleted - rows.changed.keys())
