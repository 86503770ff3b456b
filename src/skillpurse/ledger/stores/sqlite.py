"""The SQLite store: one file, safe for many processes.

Writers take turns. Readers have a connection of their own and read a snapshot, so they never wait for a writer.
"""

import contextlib
import heapq
import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from skillpurse.ledger import format1
from skillpurse.ledger.crash_points import crash_point
from skillpurse.ledger.lines import Line
from skillpurse.ledger.stores import sqlite_connection
from skillpurse.ledger.stores.scans import TENANTS_WITH_KIND, LapseOnly, scan_rows
from skillpurse.ledger.stores.sqlite_connection import (
    LOCK_WAIT_S,
    NeedsUpgrade,
    SharedConnection,
    StoreFile,
    when_unlocked,
)
from skillpurse.ledger.stores.sqlite_recent import RecentRows
from skillpurse.ledger.stores.sqlite_schema import INSERT
from skillpurse.ledger.stores.sqlite_tail import Tail
from skillpurse.ledger.stores.store import VERSION, Batch, Dump, Scan, only_reads

T = TypeVar("T")

QUICK_COMMIT_S = 0.002
MAX_VACUUM_BYTES = 64 << 20  # rewriting the file holds up calls, for about a second at this size
SHORT_LOG_BYTES = 512 << 10
COMMIT_BYTES = 64 << 10  # about what one commit adds to the log


class SqliteStore:
    def __init__(self, path: Path, *, create: bool = False) -> None:
        self.address = str(path)
        self._file = StoreFile(path, create=create)
        self._writer, self._reader = SharedConnection(self._file), SharedConnection(self._file)
        self._last_written: RecentRows | None = None
        self._last_read: RecentRows | None = None
        self._log_bytes = 0  # at the last look
        self._has_used_tail = False  # since then
        self._commit_s = 0.0  # a moving average

    def apply(self, batch: Batch) -> list[Any]:
        if only_reads(batch):
            return self._run_on(self._reader, partial(self._read, batch), LOCK_WAIT_S)
        return self._run_on(self._writer, partial(self._write, batch), LOCK_WAIT_S)

    def apply_if_quick(self, batch: Batch) -> list[Any] | None:
        if only_reads(batch):
            return self._reader.run_if_free(partial(self._read, batch))
        if self._commit_s > QUICK_COMMIT_S:
            return None
        return self._writer.run_if_free(partial(self._write, batch))

    def scan(self, tenant: str, scan: Scan) -> list[str]:
        def read(db: sqlite3.Connection) -> list[str]:
            def select(query: str, values: list[object]) -> list[Any]:
                return db.execute(query, values).fetchall()

            recent = self._begin_reading(db)
            _, lapsed = recent.read([(tenant, LapseOnly())])
            return scan_rows(tenant, scan, lapsed, select, recent.tail.lines.values())

        return self._run_on(self._reader, read, LOCK_WAIT_S)

    def tenants(self, kind: str) -> list[str]:
        def read(db: sqlite3.Connection) -> list[str]:
            in_tail = {name[0] for name in self._begin_reading(db).tail.lines if name[1] == kind}
            return sorted(in_tail.union(name for (name,) in db.execute(TENANTS_WITH_KIND, [kind])))

        return self._run_on(self._reader, read, LOCK_WAIT_S)

    def own_tenant(self) -> None:
        return None

    def close(self) -> None:
        self._reader.close()
        self._writer.close()

    def scrub(self) -> str | None:
        """Deleted rows are zeroed, but the log has their old pages, and a page that was split may have stale copies."""
        deadline = time.monotonic() + LOCK_WAIT_S
        with self.connection() as db:
            [(size,)] = db.execute("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size")
            if size <= MAX_VACUUM_BYTES:
                when_unlocked(lambda: db.execute("VACUUM"), deadline)
            db.execute("PRAGMA journal_size_limit = 0")
            while not when_unlocked(partial(self._empty_log, db), deadline):
                if time.monotonic() > deadline:
                    return f"A long read keeps old pages in {self._file.log_path}. Repeat this when it has ended."
                time.sleep(0.01)
        if size > MAX_VACUUM_BYTES:
            return f"Fragments may remain in unused space. To clear that, when idle:  sqlite3 {self.address} VACUUM"
        return None

    def _empty_log(self, db: sqlite3.Connection) -> bool:
        """The first commit after a whole checkpoint starts the log afresh, and this one writes a single page."""
        self._checkpoint(db)
        self._file.begin_writing(db)
        db.execute(f"PRAGMA user_version = {VERSION}")
        db.execute("COMMIT")
        [(page_bytes,)] = db.execute("PRAGMA page_size")
        return bool(os.path.getsize(self._file.log_path) < 2 * page_bytes)

    def _checkpoint(self, db: sqlite3.Connection) -> None:
        self._file.begin_writing(db)
        self._file.checkpoint_while_locked()
        db.rollback()

    def check_writable(self, patience_s: float) -> None:
        import tempfile  # slow to load, and only a server asks

        self._run_on(self._writer, self._file.begin_writing, patience_s)
        with self._file.reported(), tempfile.TemporaryFile(dir=os.path.dirname(self._file.log_path)) as probe:
            probe.write(bytes(COMMIT_BYTES))

    @contextlib.contextmanager
    def dump(self, tenant: str | None, size: int) -> Iterator[Dump]:
        where, values = ("", ()) if tenant is None else ("WHERE tenant = ?", (tenant,))
        with self._file.connection(allow_old=True) as db:
            db.execute("BEGIN")
            version = self._file.version(db)
            table = "skillpurse_ledger" if version == VERSION else format1.SQLITE_TABLE
            rows: Iterator[Any] = db.execute(f"SELECT * FROM {table} {where} ORDER BY 1, 2, 3", values)
            if version == VERSION and (tail := Tail(db).lines):
                newer = sorted(line for line in tail.values() if tenant in (None, line[0]))
                rows = heapq.merge((line for line in rows if line[:3] not in tail), newer)
            yield Dump(version, iter(lambda: list(islice(rows, size)), []))

    def fill(self, lines: Iterable[Line]) -> bool:
        with self.connection() as db:

            def lock_if_empty() -> bool:
                self._file.begin_writing(db)
                if db.execute("SELECT 1 FROM skillpurse_ledger LIMIT 1").fetchall():
                    db.rollback()
                return db.in_transaction

            if not when_unlocked(lock_if_empty, time.monotonic() + LOCK_WAIT_S):
                return False
            db.executemany(INSERT, lines)
            db.commit()
            return True

    def connection(self) -> contextlib.AbstractContextManager[sqlite3.Connection]:
        """A connection of the caller's own, for long work."""
        self._run_on(self._reader, lambda _: None, LOCK_WAIT_S)  # which upgrades an old store
        return self._file.connection()

    def _run_on(self, connection: SharedConnection, work: Callable[[sqlite3.Connection], T], patience_s: float) -> T:
        """An upgrade takes as long as it takes, so it has a connection of its own and is outside every deadline."""
        try:
            return connection.run(work, patience_s)
        except NeedsUpgrade:
            from skillpurse.ledger.stores.sqlite_upgrade import upgrade_sqlite  # needed once in a store's life
        upgrade_sqlite(self._file)
        return connection.run(work, patience_s)

    def _read(self, batch: Batch, db: sqlite3.Connection) -> list[Any]:
        outcomes, _ = self._begin_reading(db).read(batch)
        return outcomes

    def _begin_reading(self, db: sqlite3.Connection) -> RecentRows:
        db.execute("BEGIN")
        self._last_read = self._still_true(self._last_read, db)
        return self._last_read

    def _write(self, batch: Batch, db: sqlite3.Connection) -> list[Any]:
        if self._is_time_for_checkpoint():
            self._checkpoint(db)
        db.execute("BEGIN IMMEDIATE")
        # If this is interrupted, nobody knows what the store has, so the next transaction starts afresh.
        recent, self._last_written = self._still_true(self._last_written, db), None
        outcomes, has_written = recent.write(batch)
        started = time.perf_counter()
        db.execute("COMMIT")
        self._last_written = recent
        if has_written:
            self._commit_s += (min(time.perf_counter() - started, QUICK_COMMIT_S * 4) - self._commit_s) / 16
        crash_point("after", batch)
        return outcomes

    def _still_true(self, recent: RecentRows | None, db: sqlite3.Connection) -> RecentRows:
        """These rows, or fresh ones if another connection has committed. That may also have upgraded the store."""
        data_version = db.execute("PRAGMA data_version").fetchone()[0]
        if recent and recent.db is db and recent.data_version == data_version:
            return recent
        self._file.check_version(db)
        return RecentRows(db, data_version)

    def _is_time_for_checkpoint(self) -> bool:
        """The first commit after a checkpoint starts the log afresh, and cuts its file back to ``LOG_BYTES``.

        A small commit takes twice as long if it makes the file grow, so a writer of those goes back early.
        """
        if self._last_written and self._last_written.tail.lines:
            self._has_used_tail = True
            return False  # the tail has few slots, so we will look soon enough
        has_used_tail, self._has_used_tail = self._has_used_tail, False
        try:
            size = os.path.getsize(self._file.log_path)
        except FileNotFoundError:
            return False
        has_grown, self._log_bytes = size > self._log_bytes, size
        return size > (SHORT_LOG_BYTES if has_used_tail and has_grown else sqlite_connection.LOG_BYTES)
