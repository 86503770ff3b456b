"""A store in memory whose clock its user sets, for writing a sample history by the ledger's own rules."""

from typing import Any

from skillpurse.ledger.clock import ClockReading
from skillpurse.ledger.lines import Line, StoredName
from skillpurse.ledger.stores.store import Batch
from skillpurse.ledger.stores.transaction import run_batch


class BackdatedStore:
    """No lease lapses here. A database that is filled with ``lines`` lapses those that are due."""

    def __init__(self, now_ms: int) -> None:
        self.now_ms = now_ms
        self._lines: dict[StoredName, Line] = {}

    def apply(self, batch: Batch) -> list[Any]:
        reading = ClockReading(self.now_ms, "backdated", self.now_ms)
        outcomes, writes = run_batch(batch, reading, self._load, lambda tenant, steady_ms: ())
        for line in writes.whole + writes.bodies:
            self._lines[line[:3]] = line
        for name in writes.deleted:
            self._lines.pop(name, None)
        return outcomes

    def own_tenant(self) -> None:
        return None

    def lines(self) -> list[Line]:
        return [self._lines[name] for name in sorted(self._lines)]

    def _load(self, name: StoredName) -> str | None:
        line = self._lines.get(name)
        return line[6] if line else None
