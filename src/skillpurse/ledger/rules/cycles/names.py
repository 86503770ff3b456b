"""The keys of rows, and the IDs that clients know them by."""

import re
from hashlib import blake2b

# The protocol allows an ID 128 characters.
ID_TENANT_CHARS = 99

_RESERVATION_ID = re.compile(r"rsv_([A-Za-z0-9_.-]+)_([0-9a-f]{24})")


def request_key(endpoint: str, idempotency_key: str) -> str:
    """A client's key may be any text, and a row's key may not."""
    return blake2b(f"{endpoint}\n{idempotency_key}".encode(), digest_size=12).hexdigest()


def reservation_id(tenant: str, key: str) -> str:
    """It names its tenant, since the admin key gives none."""
    return f"rsv_{tenant[:ID_TENANT_CHARS]}_{key}"


def read_id(id: str) -> tuple[str, str] | None:
    """A reservation ID's tenant, as far as it fits, and key."""
    found = _RESERVATION_ID.fullmatch(id)
    return (found[1], found[2]) if found else None


def event_id(key: str) -> str:
    return f"evt_{key}"
