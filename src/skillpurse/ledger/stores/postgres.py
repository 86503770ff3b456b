"""The PostgreSQL store. Any number of servers and commands may share one database.

Nearly every command changes its tenant's account, so a batch takes one lock for each of its tenants, in a fixed order,
and goes by the database's clock. It costs two round trips: lock and load, then write and commit. Queries and scans
take no lock, and read a snapshot. No state outlives a transaction, so a connection pooler may stand in between.
"""

import contextlib
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

import msgspec
import psycopg

from skillpurse.errors import Outage
from skillpurse.ledger.clock import read_remote
from skillpurse.ledger.crash_points import crash_point
from skillpurse.ledger.lines import Line, StoredName
from skillpurse.ledger.machine import MissingRow
from skillpurse.ledger.rows import Account, DailySpend, LabelAccount, Tally, kind_of
from skillpurse.ledger.stores import ctrl_z
from skillpurse.ledger.stores import postgres_schema as schema
from skillpurse.ledger.stores.deadlines import ShorterDeadlines
from skillpurse.ledger.stores.postgres_address import Address
from skillpurse.ledger.stores.postgres_connection import Connection, Pool
from skillpurse.ledger.stores.postgres_schema import as_json
from skillpurse.ledger.stores.scans import TENANTS_WITH_KIND, LapseOnly, scan_rows
from skillpurse.ledger.stores.store import VERSION, Batch, DamagedRow, Dump, Scan, check_version, only_reads
from skillpurse.ledger.stores.transaction import Writes, likely_rows, run_batch

T = TypeVar("T")

PATIENCE_S = schema.LOCK_WAIT_S
BULK_PATIENCE_S = 120.0  # for each step of an export or import
DISK_FULL_S = 5.0  # for how long after a write found no room the store counts as unwritable
DUE_AHEAD_MS = 2000  # how far ahead the first round trip looks for rows that are due
MAX_BUSY_ROWS = 64
BUSY_FOR_BATCHES = 4

_BEGIN_BATCH = schema.begin(idle_s=4)
_BEGIN_BULK = schema.begin(idle_s=0)
_BEGIN_READ = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL idle_in_transaction_session_timeout = 4000;"
_ANY_ROW = "SELECT 1 FROM skillpurse_ledger LIMIT 1"
_LOCK = f"SELECT pg_advisory_xact_lock({schema.LOCKS}, %s);"
_NOW = "SELECT version, (extract(epoch FROM clock_timestamp()) * 1000)::bigint FROM skillpurse_format;"
# With no upper bound, it would walk the dead index entries of every hold that ended before it was due.
_FIRST_DUE = "SELECT due_ms FROM skillpurse_ledger WHERE tenant = %s AND due_ms < %s ORDER BY due_ms LIMIT 1;"
_DUE = "SELECT kind, key, body FROM skillpurse_ledger WHERE tenant = %s AND due_ms < %s ORDER BY due_ms, 1, 2;"
_LOAD = """SELECT (SELECT body FROM skillpurse_ledger WHERE tenant = e->>0 AND kind = e->>1 AND key = e->>2)
    FROM jsonb_array_elements(%s) WITH ORDINALITY AS wanted (e, n) ORDER BY n;"""
# The bodies come apart from the other columns, one to a line, which spares escaping them and parsing that.
# An upsert always finds a row by the index, where an UPDATE with a join might scan the table.
_WRITE = """INSERT INTO skillpurse_ledger
    SELECT e->>0, e->>1, e->>2, e->>3, (e->>4)::bigint, (e->>5)::bigint, body, (e->>6)::bigint
    FROM ROWS FROM (jsonb_array_elements(%s), unnest(string_to_array(%s, chr(10)))) AS lines (e, body)
    ON CONFLICT (tenant, kind, key) DO UPDATE
    SET grp = excluded.grp, rank = excluded.rank, due_ms = excluded.due_ms, body = excluded.body,
    at_ms = excluded.at_ms;"""
_DELETE = """DELETE FROM skillpurse_ledger WHERE (tenant, kind, key) IN
    (SELECT e->>0, e->>1, e->>2 FROM jsonb_array_elements(%s) AS e);"""


class _BusyRows:
    """The totals that the last few batches read though no command named them, as a Cycles commit can't name its task's.

    Only their names are kept. The next batch loads them in its first round trip, where a wrong guess costs little.
    """

    _KINDS = frozenset(map(kind_of, (Account, LabelAccount, Tally, DailySpend)))

    def __init__(self) -> None:
        self._by_batch: tuple[list[StoredName], ...] = ()  # replaced whole, since threads share it

    def of(self, tenants: list[str]) -> list[StoredName]:
        return [name for names in self._by_batch for name in names if name[0] in tenants]

    def note(self, unnamed: set[StoredName]) -> None:
        totals = [name for name in unnamed if name[1] in self._KINDS]
        self._by_batch = (totals[:MAX_BUSY_ROWS], *self._by_batch)[:BUSY_FOR_BATCHES]


class PostgresStore:
    def __init__(self, url: str) -> None:
        self._address = Address(url)
        self.address = self._address.shown
        self._pool = Pool(self._address.settings)
        self._deadlines = ShorterDeadlines()
        self._has_tables = False  # found out only once, so that tables which disappear later are not made afresh
        self._disk_full_until = 0.0
        self._busy_rows = _BusyRows()

    def apply(self, batch: Batch) -> list[Any]:
        return self._pooled(partial(self._read if only_reads(batch) else self._write, batch), PATIENCE_S)

    def apply_if_quick(self, batch: Batch) -> None:
        return None

    def scan(self, tenant: str, scan: Scan) -> list[str]:
        def select(db: Connection, query: str, values: list[object]) -> list[Any]:
            return db.run(f"{query.replace('?', '%s')}; COMMIT", *values)[-1]

        def read(db: Connection) -> list[str]:
            _, lapsed = self._begin_and_run(db, [(tenant, LapseOnly())])
            return scan_rows(tenant, scan, lapsed, partial(select, db))

        texts = (tenant, scan.kind, scan.key, scan.group, scan.prefix, scan.contains, scan.after and scan.after[1])
        if any("\0" in text for text in texts if text):
            return []  # no key has one, and PostgreSQL's text can't
        return self._pooled(read, PATIENCE_S)

    def tenants(self, kind: str) -> list[str]:
        query = TENANTS_WITH_KIND.replace("?", "%s")
        return self._pooled(lambda db: [name for (name,) in db.run(query, kind)[-1]], PATIENCE_S)

    def own_tenant(self) -> None:
        return None

    def close(self) -> None:
        self._pool.close()

    def scrub(self) -> str:
        return "PostgreSQL's files keep old rows until it reuses their space, or VACUUM FULL skillpurse_ledger is run."

    def check_writable(self, patience_s: float) -> None:
        if time.monotonic() < self._disk_full_until:  # only a real write shows that
            raise Outage(f"The store {self.address} has no room.", "Free some disk space on the database's machine.")
        # It changes nothing, and yet a standby or a read-only database refuses it.
        probe = f"UPDATE skillpurse_format SET version = version WHERE false; {schema.READ_VERSION}"
        [(version,)] = self._pooled(lambda db: db.run(probe)[-1], patience_s)
        check_version(self.address, version)

    @contextlib.contextmanager
    def dump(self, tenant: str | None, size: int) -> Iterator[Dump]:
        where, values = ("", ()) if tenant is None else ("WHERE tenant = %s", (tenant,))
        query = f"SELECT * FROM skillpurse_ledger {where} ORDER BY 1, 2, 3"
        with self._own_connection() as db:
            self._find_tables(db)
            [(version,)] = db.run(_BEGIN_BULK + schema.READ_VERSION)[-1]
            if version > VERSION:
                check_version(self.address, version)
            yield Dump(version, schema.fetch_pages(db, query, values, size, BULK_PATIENCE_S))

    def fill(self, lines: Iterable[Line]) -> bool:
        if not self._has_tables:
            self.check_writable(PATIENCE_S)  # which makes or upgrades them
        with self._own_connection() as db:
            [(version,)] = db.run(_BEGIN_BULK + schema.READ_VERSION)[-1]
            check_version(self.address, version)
            # A store that is in use is never locked. An empty one may have got a row before the lock.
            if db.run(_ANY_ROW)[-1] or db.run(f"LOCK skillpurse_ledger IN EXCLUSIVE MODE; {_ANY_ROW}")[-1]:
                return False
            schema.insert_all(db, lines, BULK_PATIENCE_S)
            db.within(BULK_PATIENCE_S).run("ANALYZE skillpurse_ledger; COMMIT")
            return True

    def _pooled(self, work: Callable[[Connection], T], patience_s: float) -> T:
        """If a connection breaks, nobody knows whether its commit was made. The pool's second try is harmless."""
        with self._reported(), self._deadlines.deadline(patience_s) as deadline:
            if self._has_tables or self._pool.run(self._find_tables, deadline):
                return self._pool.run(work, deadline)
        self._upgrade()
        return self._pooled(work, patience_s)

    @contextlib.contextmanager
    def _own_connection(self) -> Iterator[Connection]:
        """For a transaction that may take any time. It is not the pool's, so it starves nobody."""
        with self._reported(), contextlib.closing(Connection.connect(**self._address.settings)) as db:
            yield db.within(PATIENCE_S)

    def _read(self, batch: Batch, db: Connection) -> list[Any]:
        outcomes, _ = self._begin_and_run(db, batch)
        db.run("COMMIT")
        return outcomes

    def _write(self, batch: Batch, db: Connection) -> list[Any]:
        def transaction() -> list[Any]:
            outcomes, writes = self._begin_and_run(db, batch)
            statements, values = _statements_for(writes)
            db.run(statements + "COMMIT", *values)
            return outcomes

        outcomes = ctrl_z.after(transaction)
        crash_point("after", batch)
        return outcomes

    def _begin_and_run(self, db: Connection, batch: Batch) -> tuple[list[Any], Writes]:
        tenants = list(dict.fromkeys(tenant for tenant, _ in batch))
        locks = [] if only_reads(batch) else sorted({zlib.crc32(tenant.encode()) >> 1 for tenant in tenants})
        named = likely_rows(batch)
        busy = self._busy_rows.of(tenants) if locks else []
        names = [name for name in dict.fromkeys(named + busy) if "\0" not in name[2]]
        begin = _BEGIN_BATCH + _LOCK * len(locks) if locks else _BEGIN_READ
        asked_at, horizon_ms = time.monotonic(), int(time.time() * 1000) + DUE_AHEAD_MS
        due_values = [value for tenant in tenants for value in (tenant, horizon_ms)]
        try:
            results = db.run(begin + _NOW + _FIRST_DUE * len(tenants) + _LOAD, *locks, *due_values, as_json(names))
        except (psycopg.errors.UndefinedTable, psycopg.errors.UndefinedColumn):
            db.run("ROLLBACK")
            schema.stored_version(db, self.address)  # a newer release may have renamed it
            raise
        [(version, now)], *lapsing, bodies = results[-len(tenants) - 2 :]
        reading = read_remote(now, asked_at)
        check_version(self.address, version)
        loaded: dict[StoredName, str | None] = {name: body for name, (body,) in zip(names, bodies, strict=True)}
        none_due_before = {
            tenant: first[0][0] if first else horizon_ms for tenant, first in zip(tenants, lapsing, strict=True)
        }
        read: set[StoredName] = set()

        def fetch(names: list[StoredName]) -> None:
            if wanted := [name for name in names if name not in loaded and "\0" not in name[2]]:
                bodies = db.run(_LOAD, as_json(wanted))[-1]
                loaded.update((name, body) for name, (body,) in zip(wanted, bodies, strict=True))

        def load(name: StoredName) -> str | None:
            if name not in loaded:
                fetch([name])
            read.add(name)
            return loaded.get(name)

        def due(tenant: str, steady_ms: int) -> list[tuple[str, str]]:
            if steady_ms <= none_due_before[tenant]:
                return []
            found = db.run(_DUE, tenant, steady_ms)[-1]
            loaded.update(((tenant, kind, key), body) for kind, key, body in found)
            return [(kind, key) for kind, key, _ in found]

        outcomes, writes = run_batch(batch, reading, load, due, fetch)
        if locks:
            self._busy_rows.note(read.difference(named))
        return outcomes, writes

    def _find_tables(self, db: Connection) -> bool:
        """Make them if there are none. Returns False if they need an upgrade, or are getting one."""
        if not self._has_tables:
            self._has_tables = ctrl_z.after(partial(schema.make_tables_if_absent, db, self.address)) == VERSION
        return self._has_tables

    def _upgrade(self) -> None:
        from skillpurse.ledger.stores.postgres_upgrade import upgrade_postgres  # needed once in a store's life

        with self._own_connection() as db:
            upgrade_postgres(db, self._address)
        self._has_tables = True

    @contextlib.contextmanager
    def _reported(self) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            if isinstance(error, psycopg.errors.DiskFull):
                self._disk_full_until = time.monotonic() + DISK_FULL_S
            raise self._address.failure(error) from None
        except TimeoutError:
            fix = "Check the database and the network, and that no other session holds skillpurse's tables."
            raise Outage(f"The store {self.address} did not answer in time.", fix) from None
        except (msgspec.DecodeError, MissingRow):
            raise DamagedRow(self.address) from None


def _statements_for(writes: Writes) -> tuple[str, list[str]]:
    """With their values. A body is compact JSON, so it has no line break."""
    statements = ""
    values: list[str] = []
    if lines := writes.whole + writes.bodies:
        statements += _WRITE
        values.append(as_json([(*line[:6], line[7]) for line in lines]))
        values.append("\n".join([line[6] for line in lines]))
    if writes.deleted:
        statements += _DELETE
        values.append(as_json(writes.deleted))
    return statements, values
