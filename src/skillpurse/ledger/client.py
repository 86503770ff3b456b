"""One tenant's ledger, for blocking and for async callers."""

import os
import re
import time
import weakref
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import takewhile
from typing import TYPE_CHECKING, Any, TypeVar, cast

import msgspec

from skillpurse.errors import UsageError
from skillpurse.ledger.machine import Command
from skillpurse.ledger.rows import Row, kind_of
from skillpurse.ledger.rules.keys import OUTSIDE
from skillpurse.ledger.stores import ctrl_z
from skillpurse.ledger.stores.opening import open_store, store_address
from skillpurse.ledger.stores.store import MAX_SCAN, DamagedRow, Database, Scan, Store
from skillpurse.ledger.stores.transaction import decoder

if TYPE_CHECKING:
    from skillpurse.ledger.batcher import Batcher
    from skillpurse.ledger.stores.served import ServedStore

R = TypeVar("R", bound=Row)
Outcome = TypeVar("Outcome")

NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")

_shared: "weakref.WeakValueDictionary[tuple[str, str | None], Store]" = weakref.WeakValueDictionary()

# On import, since only the main thread can set a handler, and a program may open its ledgers in other threads alone.
ctrl_z.install()


def new_id() -> str:
    """It starts with the time, so that new rows land side by side in an index."""
    return f"{time.time_ns() // 1_000_000:011x}{os.urandom(7).hex()}"


class Ledger:
    def __init__(self, store: Store, tenant: str | None = None) -> None:
        self.store = store
        self._named_tenant = tenant

    @classmethod
    def open(
        cls,
        store: str | os.PathLike[str] | None = None,
        key: str | None = None,
        *,
        create: bool = False,
        shared: bool = False,
        env: Mapping[str, str] = os.environ,
    ) -> "Ledger":
        """The ledger that the arguments name, or else the environment. ``shared`` ones use one connection."""
        tenant = env.get("SKILLPURSE_TENANT", "").strip() or None
        if tenant is not None and not NAME.fullmatch(tenant):
            raise UsageError(f"SKILLPURSE_TENANT is {tenant[:60]!r}.", "Use up to 128 letters, digits, _, . and -.")
        key = (key or env.get("SKILLPURSE_KEY", "")).strip() or None
        address = store_address(store, env)
        if not shared:
            return cls(open_store(address, key, create=create), tenant)
        found = _shared.get((address, key)) or _shared.setdefault((address, key), open_store(address, key))
        return cls(found, tenant)

    @cached_property
    def tenant(self) -> str:
        if self._named_tenant == OUTSIDE:  # even through a server, which would name the key's own
            return OUTSIDE
        return self.store.own_tenant() or ("default" if self._named_tenant is None else self._named_tenant)

    @property
    def role(self) -> str | None:
        """That of a served store's key. Whoever opens a database needs none."""
        return None if isinstance(self.store, Database) else cast("ServedStore", self.store).identity().role

    def for_hosted_runs(self) -> "Ledger | None":
        """If its key is an agent's, the part of the ledger in which that can keep the books of a run."""
        return Ledger(cast("ServedStore", self.store).for_hosted_runs) if self.role == "agent" else None

    @cached_property
    def batcher(self) -> "Batcher":
        from skillpurse.ledger.batcher import batcher_for

        return batcher_for(self.store)

    def apply(self, command: Command[Outcome]) -> Outcome:
        outcome: Outcome = self.store.apply([(self.tenant, command)])[0]
        return outcome

    async def submit(self, command: Command[Outcome]) -> Outcome:
        """Commands that arrive together share one sync."""
        outcome: Outcome = await self.batcher.submit(self.tenant, command)
        return outcome

    def get(self, kind: type[R], key: str) -> R | None:
        return next(iter(self.page(kind, key=key, limit=1)), None)

    def page(self, kind: type[R], **filters: Any) -> list[R]:
        """One page of rows; the filters are ``Scan``'s fields."""
        try:
            return [decoder(kind)(body) for body in self.store.scan(self.tenant, Scan(kind_of(kind), **filters))]
        except msgspec.DecodeError:
            raise DamagedRow(self.store.address) from None

    def every(self, kind: type[R], **filters: Any) -> Iterator[R]:
        """Every such row, a page at a time."""
        while page := self.page(kind, **filters):
            yield from page
            if len(page) < filters.get("limit", MAX_SCAN):
                return
            filters["after"] = page[-1].index()[1], page[-1].key

    def every_so_far(self, kind: type[R], **filters: Any) -> Iterator[R]:
        """The same, up to the row that is last when it begins. A slow reader then never follows a fast writer."""
        scan = Scan(kind_of(kind), **filters)

        def position(row: R) -> tuple[int, str]:
            return scan.position(row.index()[1], row.key)

        if last := self.page(kind, **filters | {"descending": True, "limit": 1}):
            end = position(last[0])
            yield from takewhile(lambda row: position(row) <= end, self.every(kind, **filters))

    def close(self) -> None:
        self.store.close()
