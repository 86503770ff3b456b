"""A SQLite store's tables."""

import sqlite3

from skillpurse.ledger.stores.store import VERSION

APPLICATION_ID = 0x534B5052  # "SKPR"

TABLE = """CREATE TABLE skillpurse_ledger (
    tenant TEXT NOT NULL, kind TEXT NOT NULL, key TEXT NOT NULL,
    grp TEXT, rank INTEGER NOT NULL, due_ms INTEGER, body TEXT NOT NULL, at_ms INTEGER)"""
INSERT = "INSERT INTO skillpurse_ledger VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
TAIL = """CREATE TABLE IF NOT EXISTS skillpurse_tail (
    slot INTEGER PRIMARY KEY, used INTEGER NOT NULL, lines BLOB NOT NULL)"""

# Apart from the table, since an upgrade is quicker if it builds them last.
_INDEXES = (
    "CREATE UNIQUE INDEX skillpurse_keys ON skillpurse_ledger (tenant, kind, key)",
    "CREATE INDEX skillpurse_groups ON skillpurse_ledger (tenant, kind, grp, rank, key) WHERE grp IS NOT NULL",
    "CREATE INDEX skillpurse_due ON skillpurse_ledger (tenant, due_ms) WHERE due_ms IS NOT NULL",
    "CREATE INDEX skillpurse_times ON skillpurse_ledger (tenant, at_ms) WHERE at_ms IS NOT NULL",
)


def create(db: sqlite3.Connection) -> None:
    db.execute(TABLE)
    index_and_stamp(db)


def index_and_stamp(db: sqlite3.Connection) -> None:
    for statement in (*_INDEXES, TAIL):
        db.execute(statement)
    db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    db.execute(f"PRAGMA user_version = {VERSION}")
