"""The tail of a SQLite store: the rows of its last few small commits, which are not yet in its table.

A commit takes as long as the pages that it writes, and a call's rows and index entries lie on a dozen. So a process
that makes one call after another commits each call's rows to a slot of the tail, which is one page. When the slots
are used up, or anything else is written, that transaction moves the tail into the table.

The tail is in the same file, and is synced, locked and rolled back with it. Whoever reads the table must lay the tail
over it. A commit that erases anything goes to the table, so that no old copy stays behind. So does one that changes
when a row is due, so the table's index of that is always right.
"""

import sqlite3

import msgspec

from skillpurse.ledger.lines import Line, StoredName

SLOTS = 32
SLOT_BYTES = 4000  # a row of this size has a page to itself, and SQLite overwrites it in place
MOST_SLOTS_A_COMMIT = 4

_READ = "SELECT lines FROM skillpurse_tail WHERE used ORDER BY slot"
_FILL = """INSERT INTO skillpurse_tail VALUES (?, 1, ?)
    ON CONFLICT (slot) DO UPDATE SET used = 1, lines = excluded.lines"""
_CLEAR = f"UPDATE skillpurse_tail SET used = 0, lines = zeroblob({SLOT_BYTES}) WHERE used"

# The slots in use, joined, are JSON: one array of lines for each commit, with spaces up to the end of its last slot.
_SlotLine = tuple[str, str, str, str | None, int, int | None, msgspec.Raw, int | None]
_encode = msgspec.json.Encoder().encode
_decode_commits = msgspec.json.Decoder(list[_SlotLine]).decode_lines


class Tail:
    """As one transaction read it. It stays true for its connection until another commits, or this one rolls back."""

    def __init__(self, db: sqlite3.Connection) -> None:
        slots = [data for (data,) in db.execute(_READ).fetchall()]
        newest = {line[:3]: line for commit in _decode_commits(b"".join(slots)) for line in commit}
        self.lines: dict[StoredName, Line] = {
            name: (*line[:6], bytes(line[6]).decode(), line[7]) for name, line in newest.items()
        }
        self._db = db
        self._used = len(slots)

    def append(self, lines: list[Line]) -> bool:
        """Returns False, and writes nothing, if there is no room for them."""
        unescaped = [
            (tenant, kind, key, group, rank, due_ms, msgspec.Raw(body), at_ms)
            for tenant, kind, key, group, rank, due_ms, body, at_ms in lines
        ]
        data = _encode(unescaped) + b"\n"
        if len(data) > SLOT_BYTES * min(MOST_SLOTS_A_COMMIT, SLOTS - self._used):
            return False
        for start in range(0, len(data), SLOT_BYTES):
            self._db.execute(_FILL, (self._used, data[start : start + SLOT_BYTES].ljust(SLOT_BYTES)))
            self._used += 1
        for line in lines:
            self.lines[line[:3]] = line
        return True

    def take_all(self) -> list[Line]:
        """Empty it. The caller writes these lines to the table, in the same transaction."""
        if not self._used:
            return []
        self._db.execute(_CLEAR)
        lines, self.lines, self._used = self.lines, {}, 0
        return list(lines.values())
