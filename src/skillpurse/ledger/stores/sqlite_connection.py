"""Connections to a SQLite store: opening its file, waiting for its lock, and wording its failures."""

import atexit
import contextlib
import errno
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec

from skillpurse.errors import Outage, Unavailable
from skillpurse.ledger.machine import MissingRow
from skillpurse.ledger.stores import ctrl_z, sqlite_schema
from skillpurse.ledger.stores.store import VERSION, DamagedRow, check_version

T = TypeVar("T")

LOCK_WAIT_S = 10.0
CACHE_KIB = 8192  # for the leaves of the key index, which new rows reach at random
LOG_BYTES = 24 << 20  # of the write-ahead log between checkpoints, each of which syncs twice more

_FAULTS = sqlite3.Error, OSError, msgspec.DecodeError, UnicodeDecodeError, MissingRow
_RESTORE = "Restore it from a backup, or correct SKILLPURSE_STORE. A new store would forget what was spent."
_FAILURES: dict[int, tuple[type[Unavailable], str]] = {
    sqlite3.SQLITE_BUSY: (Outage, "Another process holds its lock. End that process, or try again."),
    sqlite3.SQLITE_PROTOCOL: (Outage, "Try again."),
    sqlite3.SQLITE_FULL: (Outage, "Free some disk space."),
    sqlite3.SQLITE_IOERR: (Outage, "Check the disk, and that it has free space."),
    sqlite3.SQLITE_READONLY: (Unavailable, "Make the file and its folder writable."),
    sqlite3.SQLITE_CANTOPEN: (Unavailable, "Check that SKILLPURSE_STORE names a file in a folder that you can write."),
}


class NeedsUpgrade(Unavailable):
    def __init__(self, path: Path) -> None:
        super().__init__(f"The store {path} is of an older release.", "Try again, which upgrades it.")


class StoreFile:
    def __init__(self, path: Path, *, create: bool) -> None:
        self.path = path
        self._name = os.fspath(path)
        self.log_path = f"{os.path.realpath(path)}-wal"
        self._create = create
        self._has_existed = False

    def identity(self) -> tuple[int, int] | None:
        try:
            status = os.stat(self._name)
        except OSError:
            return None
        return status.st_dev, status.st_ino

    def connect(self, *, allow_old: bool = False) -> tuple[sqlite3.Connection, tuple[int, int] | None]:
        """A connection and its file's identity, which is None if the connection must not be kept."""
        path = self.path
        if not path.exists():
            if self._has_existed:
                raise Unavailable(f"The store {path} has disappeared.", _RESTORE)
            if not self._create:
                return self._empty_store(), None
            path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            with _creating, contextlib.suppress(FileExistsError):
                os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
        # Root could write it all the same, but somebody made it read-only on purpose.
        if not path.stat().st_mode & 0o222 or not os.access(path, os.W_OK):
            raise self.failure(sqlite3.SQLITE_READONLY, "it is read-only")
        identity = self.identity()
        try:
            return self._open("NORMAL", allow_old), identity
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_IOERR_SHMSIZE:
                raise
        # The disk has no room for the index that connections share. One that has the file to itself needs none.
        return self._open("EXCLUSIVE", allow_old), None

    @contextlib.contextmanager
    def connection(self, *, allow_old: bool = False) -> Iterator[sqlite3.Connection]:
        """A connection of the caller's own, for long work."""
        with self.reported():
            db, _ = when_unlocked(lambda: self.connect(allow_old=allow_old), time.monotonic() + LOCK_WAIT_S)
            with contextlib.closing(db):
                yield db

    def checkpoint_while_locked(self) -> None:
        """Copy the log into the database. The caller holds the write lock, so that no other connection can commit.

        Before 3.51.3, SQLite can lose commits if one connection starts the log afresh just as another begins a
        checkpoint (the "WAL-reset bug"). Its own checkpoints go ahead without the write lock. A connection in a
        transaction can't checkpoint, so a second one does.
        """
        # A checkpoint that fails loses nothing, and the next write tries again.
        with contextlib.suppress(sqlite3.OperationalError), contextlib.closing(self.connect()[0]) as second:
            second.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    def begin_writing(self, db: sqlite3.Connection) -> None:
        db.execute("BEGIN IMMEDIATE")
        self.check_version(db)

    def check_version(self, db: sqlite3.Connection) -> None:
        check_version(self._name, db.execute("PRAGMA user_version").fetchone()[0])

    @contextlib.contextmanager
    def reported(self) -> Iterator[None]:
        try:
            yield
        except _FAULTS as error:
            raise self.worded(error) from None

    def worded(self, error: Exception) -> Unavailable:
        if isinstance(error, sqlite3.Error):
            return self.failure(primary_code(error), str(error))
        if isinstance(error, OSError):
            code = sqlite3.SQLITE_FULL if error.errno in (errno.ENOSPC, errno.EDQUOT) else sqlite3.SQLITE_CANTOPEN
            return self.failure(code, error.strerror or str(error))
        return DamagedRow(self._name)

    def failure(self, code: int, reason: str) -> Unavailable:
        kind, fix = _FAILURES.get(code, (Unavailable, _RESTORE))
        return kind(f"The store {self.path} can't be used: {reason}.", fix)

    def _open(self, locking_mode: str, allow_old: bool) -> sqlite3.Connection:
        with _creating:
            db = sqlite3.connect(self.path, timeout=0, isolation_level=None, check_same_thread=False)
        try:
            db.execute(f"PRAGMA locking_mode = {locking_mode}")
            self._prepare(db, allow_old)
        except BaseException:
            db.close()
            raise
        self._has_existed = True
        return db

    def _prepare(self, db: sqlite3.Connection, allow_old: bool) -> None:
        version = self.version(db)
        if version == 0 and not self._create:
            raise Unavailable(f"The store {self.path} is empty.", _RESTORE)
        db.executescript(f"""
            PRAGMA synchronous = FULL;
            PRAGMA fullfsync = ON;  -- on macOS, a plain fsync leaves the data in the drive's cache
            PRAGMA journal_mode = WAL;
            PRAGMA secure_delete = ON;  -- what is erased or pruned is zeroed, whatever this build's default
            PRAGMA cache_size = -{CACHE_KIB};
            PRAGMA wal_autocheckpoint = 0;  -- see checkpoint_while_locked
            PRAGMA journal_size_limit = {LOG_BYTES};
        """)
        if version == 0:
            db.execute("BEGIN IMMEDIATE")
            if (version := self.version(db)) == 0:
                sqlite_schema.create(db)
            db.execute("COMMIT")
        if 0 < version < VERSION and not allow_old:
            raise NeedsUpgrade(self.path)
        if version == VERSION:
            db.execute(sqlite_schema.TAIL)  # the first builds of this version made none

    def version(self, db: sqlite3.Connection) -> int:
        """0 if there are no tables. A newer store is refused."""
        query = "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        [(application, version, tables)] = db.execute(query).fetchall()
        if version < 0 or (application != sqlite_schema.APPLICATION_ID and (application or version or tables)):
            raise Unavailable(f"{self.path} is a database, but not a skillpurse store.", "Correct SKILLPURSE_STORE.")
        if version > VERSION:
            check_version(str(self.path), version)
        return int(version)

    def _empty_store(self) -> sqlite3.Connection:
        """Before the first task there is no file. Reading then finds nothing, and makes nothing."""
        above = next(folder for folder in self.path.parents if folder.exists())
        if not above.is_dir():
            raise self.failure(sqlite3.SQLITE_CANTOPEN, f"{above} is not a folder")
        db = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        sqlite_schema.create(db)
        refusal = "SELECT RAISE(ABORT, 'it does not exist')"
        db.execute(f"CREATE TRIGGER absent BEFORE INSERT ON skillpurse_ledger BEGIN {refusal}; END")
        return db


class SharedConnection:
    """A connection that threads take turns on. It opens when it is needed, and again after a failure or a fork."""

    def __init__(self, file: StoreFile) -> None:
        self._file = file
        self._turn = threading.RLock()
        self._db: sqlite3.Connection | None = None
        self._identity: tuple[int, int] | None = None
        _shared_connections.add(self)

    def run(self, work: Callable[[sqlite3.Connection], T], patience_s: float) -> T:
        """Call ``work`` until it finds the store unlocked. A transaction that it leaves open is rolled back."""
        deadline = time.monotonic() + patience_s
        if not self._turn.acquire(timeout=patience_s):
            raise self._file.failure(sqlite3.SQLITE_BUSY, "database is locked")
        try:
            return when_unlocked(partial(self._attempt, work), deadline)
        except _FAULTS as error:
            raise self._file.worded(error) from None
        finally:
            self._turn.release()

    def run_if_free(self, work: Callable[[sqlite3.Connection], T]) -> T | None:
        """The same, or None if it would have to wait or to open the file."""
        if self._db is None or not self._turn.acquire(blocking=False):
            return None
        try:
            return when_unlocked(partial(self._attempt, work), deadline=0)
        except _Locked:
            return None
        except _FAULTS as error:
            raise self._file.worded(error) from None
        finally:
            self._turn.release()

    def close(self) -> None:
        # The last connection to close locks the file, to empty the log.
        with self._turn:
            if self._db is not None:
                ctrl_z.after(self._db.close)
                self._db = None

    def _attempt(self, work: Callable[[sqlite3.Connection], T]) -> T:
        # SQLite would go on writing to a file that was deleted or replaced, where no other process would see it.
        if self._identity != self._file.identity():
            self.close()
        if self._db is None:
            self._db, self._identity = self._file.connect()
        try:
            try:
                return work(self._db)
            finally:
                self._db.rollback()
        except sqlite3.Error as error:
            if primary_code(error) != sqlite3.SQLITE_BUSY:
                self.close()
            raise
        finally:
            if self._identity is None:
                self.close()


class _Locked(sqlite3.OperationalError):
    sqlite_errorcode = sqlite3.SQLITE_BUSY


def when_unlocked(attempt: Callable[[], T], deadline: float) -> T:
    """SQLite's own busy handler backs off to 100 ms, which lets a busy neighbour starve a lease. This polls evenly."""
    while True:
        try:
            return ctrl_z.after(attempt)
        except sqlite3.OperationalError as error:
            if primary_code(error) != sqlite3.SQLITE_BUSY:
                raise
            if time.monotonic() > deadline:
                raise _Locked(str(error)) from None
        time.sleep(0.001)


def primary_code(error: sqlite3.Error) -> int:
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF


# Closing any descriptor of a file drops the process's locks on it, so no connection opens while one is being made.
_creating = threading.Lock()
_shared_connections: "weakref.WeakSet[SharedConnection]" = weakref.WeakSet()
_forking: list[SharedConnection] = []


def _before_fork() -> None:
    """A connection must not cross a fork: the child would believe that it holds its parent's file locks."""
    for connection in sorted(_shared_connections, key=id):
        connection._turn.acquire()
        _forking.append(connection)
        connection.close()


def _after_fork() -> None:
    while _forking:
        _forking.pop()._turn.release()


@atexit.register
def _close_idle() -> None:
    """Python would close them only after it has removed the handler of Ctrl-Z."""
    for connection in list(_shared_connections):
        if connection._turn.acquire(blocking=False):
            connection.close()
            connection._turn.release()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
