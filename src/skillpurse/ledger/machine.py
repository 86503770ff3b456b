"""The state machine's frame: ``(rows, command, now) → (changed rows, outcome)``.

``now`` is the wall clock, for dates. A span of time is measured on ``rows.steady_ms``, which does not step.

A rule does no I/O and reads no clock. It checks first and moves money only once it can't refuse, and it calls
``put`` for each row that it changed. Refusals are values; an exception is a bug, and rolls the batch back.
"""

from collections.abc import Callable, Hashable, Iterable
from enum import StrEnum, auto
from typing import Annotated, Any, ClassVar, Generic, TypeVar

from msgspec import Meta, Struct

from skillpurse.ledger.rows import Row, Stop

R = TypeVar("R", bound=Row)
Outcome = TypeVar("Outcome")
RowName = tuple[type[Row], str]  # its kind and its key

MAX_LIMIT = 2**63 - 1
_UNSEEN = object()

# The served store decodes commands against these, so that no caller can hold or settle a negative amount.
Amount = Annotated[int, Meta(ge=0, le=MAX_LIMIT)]
Id = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.-]{1,128}\Z")]
ShortText = Annotated[str, Meta(max_length=512, pattern=r"^[^\x00]*\Z")]


class Rows:
    """One tenant's rows as a transaction sees them. ``load`` is the store's snapshot."""

    def __init__(
        self,
        tenant: str,
        load: Callable[[type[Row], str], Row | None],
        steady_ms: int,
        prefetch: Callable[[list[RowName]], object] | None = None,
    ) -> None:
        self.tenant = tenant
        self.steady_ms = steady_ms
        self.changed: dict[RowName, Row] = {}
        self.deleted: set[RowName] = set()
        self.has_erased = False  # a routine command sets it when it clears text of which no copy may stay
        # Which accounts and limits apply to what. Routine commands that follow one another work that out once.
        self.worked_out: dict[Hashable, Any] = {}
        self.in_routine = False
        self._load = load
        self._prefetch = prefetch
        self._seen: dict[RowName, Row | None] = {}

    def expect(self, names: Iterable[RowName]) -> None:
        """These rows will be read, so a store that is far away may load them in one round trip."""
        if self._prefetch:
            self._prefetch([name for name in names if name not in self._seen])

    def get(self, kind: type[R], key: str) -> R | None:
        if (row := self._seen.get((kind, key), _UNSEEN)) is _UNSEEN:
            row = self._seen[kind, key] = self._load(kind, key)
        return row  # type: ignore[return-value]

    def remember(self, question: Hashable, answer: object, accounts: Iterable[Row]) -> None:
        """For ``worked_out``. Not while an account is new and was never put: another answer may have its own copy."""
        if not self.in_routine:
            return
        for account in accounts:
            if self._seen.get((type(account), account.key)) is not account:
                return
        self.worked_out[question] = answer

    def need(self, kind: type[R], key: str) -> R:
        """A row that another row points to."""
        if (row := self.get(kind, key)) is None:
            raise MissingRow(key)
        return row

    def put(self, *rows: Row) -> None:
        for row in rows:
            name = type(row), row.key
            self._seen[name] = self.changed[name] = row

    def delete(self, row: Row) -> None:
        """A later ``put`` under the same key takes its place."""
        name = type(row), row.key
        self._seen[name] = None
        self.changed.pop(name, None)
        self.deleted.add(name)


class MissingRow(Exception):
    """The store is damaged: a row that must exist doesn't."""


class Answer(Struct, frozen=True, tag=True, tag_field="row", omit_defaults=True):
    """An outcome that is not a row. It shares the rows' tag field, so that a union of both can be decoded."""


class Done(Answer, frozen=True):
    changed: bool = True


class Reason(StrEnum):
    """Why a command was refused."""

    # A call that may fit later
    TIGHT = auto()  # ask again with a closer estimate
    SIBLINGS = auto()  # other calls hold the room, and may give it back
    IN_FLIGHT = auto()  # another worker is performing this side effect
    UNFUNDED = auto()  # a ceiling is in its way, and its run waits for funds
    UNCONFIRMED = auto()  # it waits for a person's yes

    # A call that is not allowed
    DECLINED = auto()  # a person said no
    TOO_MANY_QUESTIONS = auto()  # it needs a yes, and too many calls wait for one already
    CEILING = auto()
    CONFLICT = auto()  # the side effect exists with another cost, target or details
    UNADJUSTED = auto()  # it needs an estimated hold, and such a call under the same limit lost its reply
    PAUSED = auto()
    CLOSED = auto()
    FROZEN = auto()
    NO_COST = auto()  # the task has no cost ceiling
    FINISHED = auto()  # its run has ended
    LAPSED = auto()  # its hold was given up, with its run's lease
    NOT_ITS_RUN = auto()
    STALE = auto()  # the task has a newer approval than the one that the call was priced and permitted by
    REVOKED = auto()  # the key that asks was revoked, or has expired

    # A reconciliation
    RESOLVED = auto()
    TOO_EARLY = auto()

    # An adjustment
    NOT_CHARGED = auto()  # the operation still has its hold, or dispatched nothing

    # A change to a task, a limit or a key
    EXISTS = auto()
    RETIRED = auto()  # the ID was an erased task's
    UNLIMITED = auto()  # there is no such ceiling to fund
    TOO_LARGE = auto()
    ID_USED = auto()  # by a funding of other amounts
    RAISES = auto()  # only a funding raises a ceiling
    CHILD = auto()  # it has its root's approval
    BAD_LABEL = auto()
    LABEL_TAKEN = auto()  # the parent or the key gives that label another value
    TOO_DEEP = auto()
    OVER_MAX_COST = auto()  # more than this key may give a task
    NOT_ITS_TASK = auto()  # the key may not give that task children
    ONE_TASK = auto()  # an agent key must be bound to one task
    EXPIRY = auto()  # out of range

    UNKNOWN_TASK = auto()
    UNKNOWN_RUN = auto()
    UNKNOWN_OPERATION = auto()
    UNKNOWN_KEY = auto()


class Refused(Answer, frozen=True):
    reason: Reason
    stop: Stop | None = None
    detail: str | None = None


class Command(Struct, Generic[Outcome], frozen=True, kw_only=True, tag=True, tag_field="command", omit_defaults=True):
    """Applying a command twice is the same as applying it once, so a retry is harmless."""

    # It comes with each call, and only holds or spends: it changes no limit, label or task's state. Its outcome shares
    # nothing with a row that a rule may change. So the next such command may reuse its rows and `Rows.worked_out`, and
    # SQLite may commit it to its tail.
    is_routine: ClassVar[bool] = False

    def apply(self, rows: Rows, now: int) -> Outcome:
        raise NotImplementedError

    def names(self, tenant: str) -> Iterable[RowName]:
        """The rows that it will probably read, for a store that loads them in one round trip."""
        return ()


class Query(Command[Outcome], frozen=True):
    """A command that changes no row. It takes no lock, so it is answered while a writer is stuck or the disk is full.

    It sees what is due as having lapsed, but only the next command that writes makes that last.
    """
