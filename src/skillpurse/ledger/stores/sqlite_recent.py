"""A connection's view of a SQLite store's rows. It keeps what it has read or written, so a busy task is read once."""

import sqlite3
from typing import Any

from skillpurse.ledger.clock import read_local
from skillpurse.ledger.lines import StoredName
from skillpurse.ledger.stores.sqlite_schema import INSERT
from skillpurse.ledger.stores.sqlite_tail import Tail
from skillpurse.ledger.stores.store import Batch
from skillpurse.ledger.stores.transaction import DecodedRows, Writes, run_batch

MAX_ROWS = 2048
MAX_ROW_CHARACTERS = 4096
SMALL_BATCH = 4  # more commands than this share their pages, and gain nothing from the tail

_LOAD = "SELECT body FROM skillpurse_ledger WHERE tenant = ? AND kind = ? AND key = ?"
_FIRST_DUE = "SELECT min(due_ms) FROM skillpurse_ledger WHERE tenant = ? AND due_ms IS NOT NULL"
_DUE = "SELECT kind, key FROM skillpurse_ledger WHERE tenant = ? AND due_ms < ? ORDER BY due_ms, kind, key"
_DELETE = "DELETE FROM skillpurse_ledger WHERE tenant = ? AND kind = ? AND key = ?"
_WRITE_BODY = "UPDATE skillpurse_ledger SET body = ? WHERE tenant = ? AND kind = ? AND key = ?"
_WRITE = f"""{INSERT} ON CONFLICT (tenant, kind, key) DO UPDATE
    SET grp = excluded.grp, rank = excluded.rank, due_ms = excluded.due_ms, body = excluded.body,
    at_ms = excluded.at_ms"""


class RecentRows:
    """Make it in a transaction. It holds for the connection's later ones, until another commits or one of them fails.

    SQLite tells of another connection's commit by a new ``data_version``.
    """

    def __init__(self, db: sqlite3.Connection, data_version: int) -> None:
        self.db, self.data_version = db, data_version
        self.tail = Tail(db)
        self._bodies: dict[StoredName, str | None] = {}  # as the table has them. None: it has no such row
        self._first_due: dict[str, int | None] = {}  # by tenant
        self._decoded: DecodedRows = {}  # some of the tail's
        self._writes_alone = False  # it made the last commit. Writers that take turns would each read the tail anew.

    def read(self, batch: Batch) -> tuple[list[Any], Writes]:
        """The outcomes, and what the batch would write."""
        return run_batch(batch, read_local(), self._load, self._due)

    def write(self, batch: Batch) -> tuple[list[Any], bool]:
        """The outcomes, and whether anything was written. The caller then commits."""
        may_use_tail = self._writes_alone and len(batch) <= SMALL_BATCH and _is_routine(batch)
        decoded = self._decoded if may_use_tail else None
        outcomes, writes = run_batch(batch, read_local(), self._load, self._due, decoded=decoded)
        lines = writes.whole + writes.bodies
        if not (lines or writes.deleted):
            return outcomes, False
        needs_table = writes.deleted or writes.erases or writes.changes_due
        if needs_table or not may_use_tail or not self.tail.append(lines):
            self._write_to_table(writes)
        self._writes_alone = True
        return outcomes, True

    def _write_to_table(self, writes: Writes) -> None:
        """The tail's rows go first."""
        self._decoded.clear()
        self._first_due.clear()
        whole = self.tail.take_all() + writes.whole
        bodies = [(line[6], *line[:3]) for line in writes.bodies]
        for statement, values in ((_WRITE, whole), (_WRITE_BODY, bodies), (_DELETE, writes.deleted)):
            if values:
                self.db.executemany(statement, values)
        for line in whole + writes.bodies:
            self._keep(line[:3], line[6])
        for name in writes.deleted:
            self._keep(name, None)

    def _load(self, name: StoredName) -> str | None:
        if line := self.tail.lines.get(name):
            return line[6]
        if name in self._bodies:
            return self._bodies[name]
        found = self.db.execute(_LOAD, name).fetchone()
        self._keep(name, body := found[0] if found else None)
        return body

    def _due(self, tenant: str, steady_ms: int) -> list[tuple[str, str]]:
        if tenant not in self._first_due:
            self._first_due[tenant] = self.db.execute(_FIRST_DUE, (tenant,)).fetchone()[0]
        if (first_ms := self._first_due[tenant]) is None or steady_ms <= first_ms:
            return []
        return self.db.execute(_DUE, (tenant, steady_ms)).fetchall()

    def _keep(self, name: StoredName, body: str | None) -> None:
        if len(self._bodies) >= MAX_ROWS:
            self._bodies.clear()
            self._first_due.clear()
        if body is None or len(body) <= MAX_ROW_CHARACTERS:
            self._bodies[name] = body
        else:
            self._bodies.pop(name, None)


def _is_routine(batch: Batch) -> bool:
    return all(command.is_routine for _, command in batch)
