"""What the ledger stores for Cycles clients. Their budgets are ordinary accounts."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from skillpurse.ledger.machine import Id
from skillpurse.ledger.rows import Index, Row, owner_key

Unit = Literal["USD_MICROCENTS", "TOKENS", "CREDITS", "RISK_POINTS"]
Overage = Literal["REJECT", "ALLOW_IF_AVAILABLE", "ALLOW_WITH_OVERDRAFT"]
Status = Literal["ACTIVE", "COMMITTED", "RELEASED", "EXPIRED"]
Metadata = dict[str, Any]
Text64 = Annotated[str, Meta(max_length=64)]
Text256 = Annotated[str, Meta(max_length=256)]


class Subject(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    tenant: Id | None = None
    workspace: Id | None = None
    app: Id | None = None
    workflow: Id | None = None
    agent: Id | None = None
    toolset: Id | None = None
    dimensions: Annotated[dict[str, Text256], Meta(max_length=16)] | None = None


class Action(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    kind: Text64
    name: Text256
    tags: Annotated[list[Text64], Meta(max_length=10)] | None = None


class Standing(Struct, frozen=True, array_like=True, gc=False):
    """A budget's figures as one reply gave them, kept so that a replay gives the same."""

    scope: str
    limit: int
    spent: int
    held: int
    debt: int
    overdraft: int
    over_limit: bool


class ReservationEnd(Struct, frozen=True, omit_defaults=True):
    """The commit or release that ended a reservation."""

    idempotency_key: str
    digest: str
    at_ms: int
    balances: list[Standing]
    charged: int = 0
    metadata: Metadata | None = None
    reason: str | None = None

    def without_text(self) -> "ReservationEnd":
        """A digest stands for its idempotency key, so that a retry still gets the same answer."""
        return replace(self, idempotency_key=owner_key(self.idempotency_key), metadata=None, reason=None)


class Reservation(Row, tag="reservation", kw_only=True):
    """Its key follows from its idempotency key, so one row serves both the lookup and the replay."""

    idempotency_key: str
    digest: str
    subject: Subject
    action: Action
    unit: Unit
    amount: int
    scope: str
    holders: list[str]  # the scopes that hold its amount
    balances: list[Standing]
    overage: Overage
    created_ms: int
    ttl_ms: int
    grace_ms: int
    day: int = 0  # of its admission
    key_id: str | None = None  # the key that made it; None if 0.1.0 stored it
    extended_ms: int = 0
    extensions: int = 0
    metadata: Metadata | None = None
    status: Status = "ACTIVE"
    ending: ReservationEnd | None = None
    skew_ms: int = 0  # add it to this row's times to get steady time
    erased: bool = False  # so an ending that comes later must add no text

    @property
    def expires_ms(self) -> int:
        return self.created_ms + self.ttl_ms + self.extended_ms

    def index(self) -> Index:
        due_ms = self.expires_ms + self.skew_ms + self.grace_ms if self.status == "ACTIVE" else None
        return self.status, self.created_ms, due_ms

    def ms_until(self, at_ms: int, steady_ms: int) -> int:
        """What is left until one of its expiry times, or 0 once it has ended."""
        return max(0, at_ms + self.skew_ms - steady_ms) if self.status == "ACTIVE" else 0


class Replay(Row, tag="cycles_replay", kw_only=True):
    """The outcome of any other request that succeeded, by its endpoint and idempotency key."""

    digest: str
    outcome: Metadata
    made_ms: int | None = None  # if the request moved no money, so that this may be pruned

    def index(self) -> Index:
        return (None, 0, None) if self.made_ms is None else ("prunable", self.made_ms, None)


class Tenant(Row, tag="cycles_tenant", kw_only=True):
    """A tenant's settings; its key is empty. Whether it is suspended or closed is the state of its account."""

    name: str | None = None  # None: it was never registered, and has only been used
    parent: str | None = None
    overage: Overage = "ALLOW_IF_AVAILABLE"
    ttl_ms: int = 60_000
    max_ttl_ms: int = 3_600_000
    max_extensions: int = 10
    expiry_policy: str = "AUTO_RELEASE"
    metadata: dict[str, str] | None = None
    created_ms: int = 0
    updated_ms: int | None = None
    suspended_ms: int | None = None
    closed_ms: int | None = None


class ListedTenant(Row, tag="cycles_listed", kw_only=True):
    """Keyed by a tenant's name, outside any tenant: a store can only scan a tenant whose name it is given."""
