"""A row as a store keeps it: one line of its table, and of an export."""

import msgspec

from skillpurse.ledger.rows import Index, Logged, Row, kind_of

# Tenant, kind, key, group, rank, due_ms, body and at_ms. Only the journal's rows have an at_ms.
Line = tuple[str, str, str, str | None, int, int | None, str, int | None]
StoredName = tuple[str, str, str]  # tenant, kind, key

_encode = msgspec.json.Encoder().encode


def line_of(tenant: str, row: Row, index: Index | None = None) -> Line:
    """``index`` is the row's, if the caller has it at hand."""
    group, rank, due_ms = index or row.index()
    at_ms = row.at_ms if isinstance(row, Logged) else None
    return tenant, kind_of(type(row)), row.key, group, rank, due_ms, _encode(row).decode(), at_ms
