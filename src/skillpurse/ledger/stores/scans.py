"""Scanning a SQL store without writing to it.

Only a transaction that writes makes a lapse last. So a scan works out the lapses that are due, in memory, and lays
the rows that they change over the stored ones. SQLite's tail is laid over them in the same way.
"""

from collections.abc import Callable, Iterable
from typing import Any

from skillpurse.ledger.lines import Line
from skillpurse.ledger.machine import Query, Rows
from skillpurse.ledger.stores.store import Scan
from skillpurse.ledger.stores.transaction import Writes
from skillpurse.text import ascii_lower

# It steps through the primary key from one tenant to the next, where DISTINCT would read every row.
TENANTS_WITH_KIND = """WITH RECURSIVE found(name) AS (
    SELECT min(tenant) FROM skillpurse_ledger
    UNION ALL SELECT (SELECT min(tenant) FROM skillpurse_ledger WHERE tenant > name) FROM found WHERE name IS NOT NULL
) SELECT name FROM found
WHERE (SELECT min(key) FROM skillpurse_ledger WHERE tenant = name AND kind = ?) IS NOT NULL"""
_OLD_ENTRIES = """SELECT at_ms, kind || '/' || key, body FROM skillpurse_ledger
    WHERE tenant = ? AND at_ms < ? AND at_ms >= ? AND (at_ms > ? OR kind || '/' || key > ?)
    ORDER BY at_ms, kind || '/' || key LIMIT ?"""

Select = Callable[[str, list[object]], list[Any]]


class LapseOnly(Query[None], frozen=True):
    """Every batch first lapses what is due. A batch of this does nothing more."""

    def apply(self, rows: Rows, now: int) -> None:
        return None


def scan_rows(tenant: str, scan: Scan, lapsed: Writes, select: Select, tail: Iterable[Line] = ()) -> list[str]:
    """``lapsed`` is what ``LapseOnly`` would write, and ``select`` runs a query on the same snapshot."""
    if scan.before_ms is not None:
        return _old_entries(tenant, scan, scan.before_ms, select, tail)
    newer = {line[2]: line for line in (*tail, *lapsed.whole, *lapsed.bodies) if line[:2] == (tenant, scan.kind)}
    gone = {key for _, kind, key in lapsed.deleted if kind == scan.kind}
    outdated = newer.keys() | gone
    rows = [row for row in select(*_scan_sql(tenant, scan, scan.limit + len(outdated))) if row[1] not in outdated]
    for _, _, key, group, rank, _, body, _ in newer.values():
        if key not in gone and _finds(scan, group, rank, key):
            rows.append((rank, key, body))
    rows.sort(key=lambda row: scan.position(row[0], row[1]), reverse=scan.descending)
    return [body for _, _, body in rows[: scan.limit]]


def _old_entries(tenant: str, scan: Scan, before_ms: int, select: Select, tail: Iterable[Line]) -> list[str]:
    """Here ``after`` is an entry's time, and its ``KIND/KEY``."""
    last_ms, last_name = scan.after or (0, "")
    newer = {f"{line[1]}/{line[2]}": line for line in tail if line[0] == tenant}
    stored = select(_OLD_ENTRIES, [tenant, before_ms, last_ms, last_ms, last_name, scan.limit + len(newer)])
    entries = [entry for entry in stored if entry[1] not in newer]
    for name, (*_, body, at_ms) in newer.items():
        if at_ms is not None and at_ms < before_ms and (at_ms, name) > (last_ms, last_name):
            entries.append((at_ms, name, body))
    return [body for _, _, body in sorted(entries)[: scan.limit]]


def _finds(scan: Scan, group: str | None, rank: int, key: str) -> bool:
    """Whether ``_scan_sql`` would find this row, if it were stored."""
    if scan.key not in (None, key) or scan.group not in (None, group) or not key.startswith(scan.prefix):
        return False
    if not any(text in ascii_lower(key.removeprefix(scan.prefix)) for text in _spellings(scan.contains)):
        return False
    if scan.after is None:
        return True
    here, last = scan.position(rank, key), scan.position(*scan.after)
    return here < last if scan.descending else here > last


def _spellings(text: str) -> list[str]:
    """The databases put only ASCII in lower case, so other letters are looked for as typed, and in lower case."""
    return list({text.lower(), ascii_lower(text)})


def _scan_sql(tenant: str, scan: Scan, limit: int) -> tuple[str, list[object]]:
    """A query with ``?`` marks that SQLite and PostgreSQL both accept."""
    terms: list[str] = ["tenant = ?", "kind = ?"]
    values: list[object] = [tenant, scan.kind]

    def where(term: str, *given: object) -> None:
        terms.append(term)
        values.extend(given)

    past, direction = ("<", "DESC") if scan.descending else (">", "ASC")
    if scan.key is not None:
        where("key = ?", scan.key)
    if scan.group is not None:
        where("grp = ?", scan.group)
    if scan.prefix and scan.group is None:
        where("key >= ? AND key < ?", scan.prefix, scan.prefix + "\U0010ffff")
    elif scan.prefix:
        where("substr(key, 1, ?) = ?", len(scan.prefix), scan.prefix)
    if scan.contains:
        literals = [text.replace("!", "!!").replace("%", "!%").replace("_", "!_") for text in _spellings(scan.contains)]
        either = " OR ".join(["lower(substr(key, ?)) LIKE ? ESCAPE '!'"] * len(literals))
        where(f"({either})", *(value for literal in literals for value in (len(scan.prefix) + 1, f"%{literal}%")))
    if scan.after and scan.group is not None:
        where(f"(rank, key) {past} (?, ?)", *scan.after)
    elif scan.after:
        where(f"key {past} ?", scan.after[1])
    order = f"rank {direction}, key {direction}" if scan.group is not None else f"key {direction}"
    query = f"SELECT rank, key, body FROM skillpurse_ledger WHERE {' AND '.join(terms)} ORDER BY {order} LIMIT ?"
    return query, [*values, limit]
