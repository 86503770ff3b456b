"""How an operation ends: by its own run's report, which comes once, or by reconciliation. And adjusting its charge."""

from collections.abc import Iterable
from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from skillpurse.ledger.machine import Amount, Done, Id, Reason, Refused, RowName, Rows, ShortText
from skillpurse.ledger.rows import Account, Effect, Note, Once, Operation, effect_key, task_scope
from skillpurse.ledger.rules import operations
from skillpurse.ledger.rules.attempts import agents_task, names_of_effect
from skillpurse.ledger.rules.journal import Change
from skillpurse.ledger.rules.keys import is_bound
from skillpurse.ledger.rules.lineage import Lineage, lineage_of, task_account
from skillpurse.ledger.rules.operations import OperationEvent
from skillpurse.ledger.rules.runs import InRun, charge_time

Report = Literal["happened", "unmeasured", "not_happened", "undispatched", "unknown"]

_EVENTS: dict[Report, OperationEvent] = {
    "happened": OperationEvent.HAPPENED,
    "not_happened": OperationEvent.NOT_HAPPENED,
    "undispatched": OperationEvent.UNDISPATCHED,
    "unmeasured": OperationEvent.UNKNOWN,
    "unknown": OperationEvent.UNKNOWN,
}


class Settle(InRun, frozen=True, kw_only=True):
    is_routine: ClassVar[bool] = True

    id: Id
    report: Report
    cost: Amount = 0
    tokens: Amount = 0
    usage: dict[ShortText, Amount] = {}
    rates: dict[ShortText, Amount] = {}  # default: those of the hold
    receipt: str | None = None
    failed: bool = False
    late_ms: Annotated[int, Meta(ge=0, le=10**12)] = 0  # how long after its admission the work began
    request_id: ShortText | None = None  # the provider's
    effect: Id | None = None  # this and `once` are the operation's, only so that a store can load rows early
    once: Once = "task"

    def names(self, tenant: str) -> Iterable[RowName]:
        yield from InRun.names(self, tenant)
        yield from self.spend_names()
        yield Operation, f"{self.task}/{self.id}"
        if self.effect is not None:
            yield from names_of_effect(self.task, self.effect, self.once)

    def apply(self, rows: Rows, now: int) -> Done | Refused:
        owner, operation = self.owner(rows), rows.get(Operation, f"{self.task}/{self.id}")
        if owner is None or operation is None:
            return Refused(Reason.UNKNOWN_OPERATION)
        if operation.run != self.run:
            return Refused(Reason.NOT_ITS_RUN)
        if operation.reported or operation.kind in ("own", "replay", "denial"):
            return Done(changed=False)
        task, run = owner
        lineage = lineage_of(rows, task, now)
        charge_time(rows, lineage.tasks, run, self.elapsed_ms)
        operation.reported, operation.failed, operation.usage = True, self.failed, self.usage
        operation.rates = self.rates or operation.rates
        operation.request_id = None if operation.erased else self.request_id
        if operation.deadline_ms is not None:
            operation.deadline_ms += self.late_ms
        rows.put(operation)
        happened = self.report == "happened"
        if happened and not operation.erased:
            operation.receipt = self.receipt
        operations.advance(
            rows, lineage, operation, _EVENTS[self.report], now, self.cost, self.tokens if happened else 0
        )
        return Done()


class Reconcile(Change, frozen=True, kw_only=True):
    """What the downstream says of an uncertain operation."""

    task: Id
    operation: Id
    happened: bool
    receipt: str | None = None
    cost: Amount | None = None  # default: its hold
    shared: Id | None = None  # the key of a side effect whose attempt may be another task's, or a slice's

    def apply(self, rows: Rows, now: int) -> Done | Refused:
        effect = None
        if self.shared:
            keys = effect_key(self.task, self.shared, "tenant"), effect_key(agents_task(rows, self.task), self.shared)
            effect = rows.get(Effect, keys[0]) or rows.get(Effect, keys[1])
        if effect and effect.operation != self.operation:
            return Refused(Reason.RESOLVED)
        owner = effect.task if effect else self.task
        if rows.get(Note, f"{owner}/{self.id}"):
            return Done()
        if (operation := rows.get(Operation, f"{owner}/{self.operation}")) is None:
            return Refused(Reason.UNKNOWN_OPERATION)
        if operation.state != "uncertain":
            return Refused(Reason.RESOLVED, detail=operation.state)
        if self.happened:
            operation.receipt, operation.failed = None if operation.erased else self.receipt, False
            event, cost = OperationEvent.FOUND, operation.hold_cost if self.cost is None else self.cost
            if owner != self.task and is_bound(rows, self.key_id):
                cost = min(cost, operation.hold_cost)  # it may spend nothing of that task's
        elif wait_ms := operation.ms_to_deadline(rows.steady_ms):
            return Refused(Reason.TOO_EARLY, detail=str(wait_ms))
        else:
            event, cost = OperationEvent.NOT_FOUND, 0
        task = rows.need(Account, task_scope(rows.tenant, owner))
        correction = operations.advance(rows, Lineage(rows, task, now), operation, event, now, cost)
        assert correction is not None
        operation.reconciled_by = self.by
        if task.last_status == "held" and not (task.unresolved or task.unconfirmed):
            task.last_status = None
        detail = {"operation": operation.effect, "tool": operation.name, "happened": self.happened}
        note = self.enter(rows, task, now, "reconcile", detail)
        correction.by, correction.reason = self.by, self.reason
        correction.key_id, correction.key_name = note.key_id, note.key_name
        return Done()


class Decide(Reconcile, frozen=True, kw_only=True):
    """The same, by a person. It is a command of its own so that only a setup or an approver key can send it."""


class Adjust(Change, frozen=True, kw_only=True):
    """A person gives an operation its true cost. The difference counts in the periods of the call."""

    task: Id
    operation: Id
    cost: Amount

    def apply(self, rows: Rows, now: int) -> Done | Refused:
        if rows.get(Note, f"{self.task}/{self.id}"):
            return Done()
        task, operation = task_account(rows, self.task), rows.get(Operation, f"{self.task}/{self.operation}")
        if task is None or operation is None:
            return Refused(Reason.UNKNOWN_OPERATION)
        if operation.state in ("held", "uncertain"):
            return Refused(Reason.NOT_CHARGED, detail=operation.state)
        if operation.undispatched or operation.kind in ("replay", "denial"):
            return Refused(Reason.NOT_CHARGED)
        if operation.cost == self.cost and operation.state != "assumed":
            return Done(changed=False)
        detail = {"operation": operation.id, "tool": operation.name, "was": operation.cost, "cost": self.cost}
        correction = operations.advance(
            rows, Lineage(rows, task, now), operation, OperationEvent.ADJUSTED, now, self.cost, operation.tokens
        )
        assert correction is not None
        if task.last_status == "held" and not (task.unresolved or task.to_adjust):
            task.last_status = None
        note = self.enter(rows, task, now, "adjust", detail)
        correction.by, correction.reason = self.by, self.reason
        correction.key_id, correction.key_name = note.key_id, note.key_name
        return Done()
