"""Admission: does a call fit its task, each ancestor, each limit on its labels, and its tenant's limit?"""

import copy
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Annotated, ClassVar, Literal, TypeVar

from msgspec import Meta, Struct
from msgspec.structs import replace

from skillpurse.ledger.machine import Amount, Answer, Done, Id, Reason, Refused, RowName, Rows, ShortText
from skillpurse.ledger.rows import (
    ACTIONS,
    COST,
    STEPS,
    Account,
    Confirmation,
    Effect,
    HeldBy,
    Once,
    Operation,
    OperationKind,
    Question,
    Run,
    Stop,
    TargetCount,
    effect_key,
    owner_key,
    task_of_scope,
)
from skillpurse.ledger.rules import alerts, blockers, confirming, money, operations
from skillpurse.ledger.rules.attempts import Spelling, changed_term, earlier_attempt, names_of_effect
from skillpurse.ledger.rules.journal import RefusedCall, enter_refusal
from skillpurse.ledger.rules.keys import Key, is_bound, is_revoked, name_of_key
from skillpurse.ledger.rules.lineage import Lineage, lineage_of
from skillpurse.ledger.rules.operations import OperationEvent
from skillpurse.ledger.rules.runs import InRun, halt_refusal, keep_alive, out_of_time, refuse
from skillpurse.ledger.rules.sizing import Admitted, Demand, OutputRange, Stage, size_call, size_hold, with_cost_left

__all__ = [
    "Admit",
    "Admitted",
    "Charge",
    "ChargedAction",
    "Demand",
    "OutputRange",
    "RecordRefusal",
    "Replayed",
    "Stage",
    "Uncertain",
]

T = TypeVar("T")

MAX_DENIALS_KEPT = 1000  # as operations, for one task. Later ones are still actions, and are among its refusals.
ERASED_RECEIPT = '"This was done already. Its receipt has been erased."'
MAX_DETAILS = 64 << 10  # characters of JSON

_MAY_FIT_LATER = (Reason.TIGHT, Reason.SIBLINGS, Reason.IN_FLIGHT)

GateRefusal = Literal["denied", "unresolved", "unconfirmed", "unmetered", "unpriced_model", "repeats"]


class Replayed(Answer, frozen=True):
    receipt: str


class Uncertain(Answer, frozen=True):
    operation: Operation
    wait_ms: int  # until its deadline


class _Request(InRun, frozen=True, kw_only=True):
    """What a run asks for, under an ID."""

    is_routine: ClassVar[bool] = True

    id: Id
    key_id: str = ""  # the key that asks. A served store fills it in.
    traceparent: ShortText | None = None
    awaits_funds: bool = False

    def names(self, tenant: str) -> Iterable[RowName]:
        yield from InRun.names(self, tenant)
        if self.key_id:
            yield Key, self.key_id

    def target_names(self, target: str | None) -> Iterable[RowName]:
        tasks = [self.task, *filter(None, map(task_of_scope, self.above))]
        return [] if target is None else [(TargetCount, f"{task}/{target}") for task in tasks]

    def refused_call(self, run: Run, kind: str, name: str, target: str | None) -> RefusedCall:
        return RefusedCall(self.id, run.id, run.runtime, run.host, self.key_id, kind, name, target)

    def barred(self, rows: Rows, lineage: Lineage, run: Run, now: int) -> Refused | None:
        """Why this run may admit nothing at all, whatever it asks for."""
        if self.key_id and is_revoked(rows, self.key_id, now):
            return Refused(Reason.REVOKED)
        if run.stop is not None:
            return Refused(Reason.CEILING, run.stop)
        if run.state == "finished":
            return Refused(Reason.FINISHED)
        if refusal := halt_refusal(lineage.tasks):
            return refusal
        if scope := blockers.frozen_scope(lineage):
            return Refused(Reason.FROZEN, detail=scope)
        return Refused(Reason.NO_COST) if lineage.root.budget(COST).limit is None else None

    def meet_ceiling(self, rows: Rows, task: Account, run: Run, stop: Stop) -> Refused:
        """Time runs out between calls as well, and that ends the run, so nothing waits for more of it."""
        if not self.awaits_funds or stop.ceiling == "seconds":
            return refuse(rows, task, run, stop)
        if replace(stop, left=None) not in task.stops:  # or each look would be a write
            blockers.remember_stop(rows, task, stop)
        return Refused(Reason.UNFUNDED, stop)

    def new_operation(
        self, rows: Rows, lineage: Lineage, run: Run, now: int, id: str, kind: OperationKind, name: str
    ) -> Operation:
        return Operation(
            key=f"{self.task}/{id}",
            task=self.task,
            id=id,
            seq=lineage.task.next_seq(now),
            at_ms=now,
            key_id=self.key_id,
            key_name=name_of_key(rows, self.key_id),
            run=run.id,
            runtime=run.runtime,
            host=run.host,
            kind=kind,
            name=name,
            state="held",
            day=lineage.day,
            traceparent=self.traceparent,
        )


class Admit(_Request, frozen=True, kw_only=True):
    kind: Literal["model", "tool", "effect", "perform"]
    name: ShortText
    caller_named: bool = False
    cost: Amount = 0
    tokens: Amount = 0
    output: OutputRange | None = None
    bounded: bool = True  # the three fields above are an upper bound; if not, they are only an estimate
    estimates: Annotated[tuple[Demand, ...], Meta(max_length=3)] = ()  # to hold if that bound doesn't fit
    rates: dict[ShortText, Amount] = {}
    target: ShortText | None = None
    spelling: Spelling | None = None
    effect: Id | None = None
    once: Once = "task"
    rescoped: Id | None = None  # its key under the other value of `once`
    terms: Annotated[dict[ShortText, ShortText], Meta(max_length=100)] = {}
    details: Annotated[str, Meta(max_length=MAX_DETAILS)] | None = None
    question: Id | None = None  # if it needs a person's yes, the ID of that `Question`
    arguments: str | None = None
    timeout_ms: Annotated[int, Meta(ge=0, le=10**12)] = 0
    stage: Stage = "final"
    approval: Id | None = None  # if given, the call is admitted only while this is the task's approval
    tell_left: bool = False  # the answer says what remains beside the hold

    def names(self, tenant: str) -> Iterable[RowName]:
        yield from _Request.names(self, tenant)
        yield Operation, f"{self.task}/{self.id}"
        yield from self.target_names(self.target)
        if self.effect is not None:
            yield from names_of_effect(self.task, self.effect, self.once, self.rescoped)

    def apply(self, rows: Rows, now: int) -> Admitted | Replayed | Uncertain | Refused:
        if (owner := self.owner(rows)) is None:
            return Refused(Reason.UNKNOWN_RUN)
        task, run = owner
        lineage = lineage_of(rows, task, now)
        if admitted_before := rows.get(Operation, f"{self.task}/{self.id}"):
            return self._with_left(self._answer_again(rows, lineage, run, admitted_before, now), lineage)
        answer = self._decide(rows, lineage, run, now)
        if isinstance(answer, Refused) and _is_final(answer, self.stage):
            call = self.refused_call(run, self.kind, self.name, self.target)
            enter_refusal(rows, task, call, answer.reason.value, answer.stop, now)
        return self._with_left(answer, lineage)

    def _with_left(self, answer: T, lineage: Lineage) -> T | Admitted:
        return with_cost_left(answer, lineage.paying) if self.tell_left and isinstance(answer, Admitted) else answer

    def _decide(self, rows: Rows, lineage: Lineage, run: Run, now: int) -> Admitted | Replayed | Uncertain | Refused:
        task = lineage.task
        if refusal := self.barred(rows, lineage, run, now):
            return refusal
        if self.approval not in (None, lineage.root.approval):
            return Refused(Reason.STALE)
        keep_alive(rows, lineage.tasks, run, self.elapsed_ms, now)
        blockers.forget_lifted(rows, lineage)
        if task.held and task.held.model == self.name:
            task.held = None  # it has a price now
            rows.put(task)

        earlier = self._earlier_attempt(rows)
        if isinstance(earlier, Refused):
            return earlier
        if earlier and earlier.state == "held":
            return Refused(Reason.IN_FLIGHT)
        if earlier and earlier.state == "uncertain":
            attempt = rows.need(Operation, f"{earlier.task}/{earlier.operation}")
            return Uncertain(self._as_it_may_see(rows, attempt), attempt.ms_to_deadline(rows.steady_ms))

        if stop := _count_stop(rows, lineage.tasks, STEPS if self.kind == "model" else ACTIONS, [self.target]):
            return self.meet_ceiling(rows, task, run, stop)
        if earlier and earlier.state == "settled":
            return self._replay(rows, lineage, run, earlier, now)

        size = self._size(lineage)
        if isinstance(size, Refused):
            if size.reason == Reason.UNADJUSTED:
                task.refused_estimate = True
                rows.put(task)
            return self.meet_ceiling(rows, task, run, size.stop) if size.stop else size
        if refusal := self._unconfirmed(rows, task, now):
            return refusal
        operation = self.new_operation(rows, lineage, run, now, self.id, self.kind, self.name)
        operation.target, operation.rates = self.target, self.rates
        operation.hold_cost, operation.hold_tokens, operation.output_limit = size.cost, size.tokens, size.units
        operation.estimated = size.estimated
        operation.details, operation.caller_named = self.details, self.caller_named
        if self.effect is not None:
            operation.effect, operation.arguments = self.effect, self.arguments
            operation.once = owner_key(task.agents_task) if self.once == "task" and task.slice_depth else self.once
            operation.terms = self.terms
            operation.spelling = self.spelling.text if self.spelling else None
            self._start_deadline(rows, operation, now)
        operations.begin(rows, lineage, run, operation)
        return size

    def _size(self, lineage: Lineage) -> Admitted | Refused:
        demand = Demand(self.cost, self.tokens, self.output)
        if self.bounded:
            return size_call(lineage.paying, demand, self.estimates, self.stage)
        return size_call(lineage.paying, None, (demand, *self.estimates), self.stage)

    def _earlier_attempt(self, rows: Rows) -> Effect | Refused | None:
        """A ``perform`` must always come again with the same terms, and a tool once it has happened."""
        if self.effect is None:
            return None
        earlier = earlier_attempt(rows, self.task, self.effect, self.spelling, self.once, self.rescoped)
        if not isinstance(earlier, Effect):
            return earlier
        if (self.kind == "perform" or earlier.state == "settled") and (term := changed_term(earlier, self.terms)):
            return Refused(Reason.CONFLICT, detail=term if self.kind == "perform" else f"argument {term}")
        if self.kind != "perform":
            return earlier
        if earlier.cost != self.cost:
            return Refused(Reason.CONFLICT, detail="cost")
        respelled = self.spelling is not None and earlier.spelling not in (None, self.spelling.text)
        # With no target given, one is made from the key, which `once` changes.
        unaimed = self.spelling is None and (earlier.target or "").startswith("perform#")
        if (earlier.target != self.target and not (unaimed or earlier.erased)) or respelled:
            return Refused(Reason.CONFLICT, detail="target")
        return earlier

    def _as_it_may_see(self, rows: Rows, attempt: Operation) -> Operation:
        """Of another task's attempt, a bound key gets only what it needs to reconcile it."""
        if attempt.task == self.task or not is_bound(rows, self.key_id):
            return copy.copy(attempt)
        kept = {name: getattr(attempt, name) for name in ("id", "kind", "state", "effect", "once", "reported")}
        return Operation(key="", task="", seq=0, at_ms=0, run="", runtime="", host="", name=self.name, **kept)

    def _unconfirmed(self, rows: Rows, task: Account, now: int) -> Refused | None:
        """A ``perform`` that a person was asked about needs their yes, even if it no longer says so."""
        question_id = self.question or (self.effect if self.kind == "perform" else None)
        if question_id is None:
            return None
        key = effect_key(task.agents_task, question_id.partition("-")[0], self.once)
        if self.question is None and rows.get(Confirmation, key) is None:
            return None
        question = Question(
            id=question_id,
            kind=self.kind,
            name=self.name,
            target=self.spelling.text if self.spelling else self.target,
            cost=self.cost,
            details=self.details,
            once=self.once,
            asked_ms=now,
        )
        return confirming.ask(rows, task, key, question, repeatable=self.effect is None)

    def _replay(self, rows: Rows, lineage: Lineage, run: Run, earlier: Effect, now: int) -> Replayed:
        replay = self.new_operation(rows, lineage, run, now, self.id, "replay", self.name)
        replay.target = self.target
        replay.effect = earlier.key.partition("/")[2]
        operations.begin(rows, lineage, run, replay)
        operations.advance(rows, lineage, replay, OperationEvent.HAPPENED, now)
        if self.spelling and self.spelling.folded_key and earlier.spelling is None and not earlier.erased:
            earlier.replayed_as = self.spelling.text
            rows.put(earlier)
        return self._replayed(earlier)

    def _replayed(self, earlier: Effect) -> Replayed:
        """A tool's receipt is what its model reads."""
        return Replayed(earlier.receipt or (ERASED_RECEIPT if earlier.erased and self.kind == "effect" else "null"))

    def _answer_again(
        self, rows: Rows, lineage: Lineage, run: Run, operation: Operation, now: int
    ) -> Admitted | Replayed | Refused:
        """Its caller has not begun the work: it never got the first answer, or got it too late to act on."""
        if operation.run != self.run:
            return Refused(Reason.NOT_ITS_RUN)
        if run.state != "finished":
            keep_alive(rows, lineage.tasks, run, self.elapsed_ms, now)
        if operation.kind == "replay" and isinstance(earlier := self._earlier_attempt(rows), Effect):
            return self._replayed(earlier)
        if operation.state != "held":
            return Refused(Reason.LAPSED)
        if operation.effect is not None:
            self._start_deadline(rows, operation, now)
        return Admitted(
            operation.hold_cost, operation.hold_tokens, operation.output_limit, estimated=operation.estimated
        )

    def _start_deadline(self, rows: Rows, operation: Operation, now: int) -> None:
        operation.deadline_ms, operation.skew_ms = now + self.timeout_ms, rows.steady_ms - now
        rows.put(operation)


class ChargedAction(Struct, frozen=True, omit_defaults=True):
    name: ShortText
    target: ShortText | None = None
    cost: Amount = 0


class Charge(_Request, frozen=True, kw_only=True):
    """Actions that the gate doesn't dispatch: the agent's own tool calls, or a denial. All are charged, or none."""

    kind: Literal["own", "denial"]
    actions: Annotated[tuple[ChargedAction, ...], Meta(min_length=1)]
    stage: Stage = "final"

    def names(self, tenant: str) -> Iterable[RowName]:
        yield from _Request.names(self, tenant)
        yield from self.spend_names()
        for number, action in enumerate(self.actions):
            yield Operation, f"{self.task}/{self.id}.{number}"
            yield from self.target_names(action.target)

    def apply(self, rows: Rows, now: int) -> Done | Refused:
        if (owner := self.owner(rows)) is None:
            return Refused(Reason.UNKNOWN_RUN)
        task, run = owner
        ids = [f"{self.id}.{number}" for number in range(len(self.actions))]
        if any(rows.get(Operation, f"{self.task}/{name}") for name in ids):
            return Done()
        answer = self._decide(rows, lineage_of(rows, task, now), run, ids, now)
        if isinstance(answer, Refused) and _is_final(answer, self.stage):
            aimed_at = answer.stop.target if answer.stop else None
            action = next((one for one in self.actions if aimed_at and one.target == aimed_at), self.actions[0])
            call = self.refused_call(run, self.kind, action.name, action.target)
            enter_refusal(rows, task, call, answer.reason.value, answer.stop, now)
        return answer

    def _decide(self, rows: Rows, lineage: Lineage, run: Run, ids: list[str], now: int) -> Done | Refused:
        task = lineage.task
        if refusal := self.barred(rows, lineage, run, now):
            return refusal
        keep_alive(rows, lineage.tasks, run, self.elapsed_ms, now)
        blockers.forget_lifted(rows, lineage)
        targets = [action.target if self.kind == "own" else None for action in self.actions]
        if stop := _count_stop(rows, lineage.tasks, ACTIONS, targets):
            return self.meet_ceiling(rows, task, run, stop)
        size = size_hold(lineage.paying, Demand(sum(action.cost for action in self.actions)), self.stage)
        if isinstance(size, Refused):
            return self.meet_ceiling(rows, task, run, size.stop) if size.stop else size
        for name, action, target in zip(ids, self.actions, targets, strict=True):
            if self.kind == "denial":
                task.denials += 1
            if self.kind == "denial" and task.denials > MAX_DENIALS_KEPT:
                money.post(rows, lineage.tasks, ACTIONS, lineage.day, 1)
                run.used.actions += 1
                rows.put(run)
                continue
            operation = self.new_operation(rows, lineage, run, now, name, self.kind, action.name)
            operation.target, operation.hold_cost = target, action.cost
            operations.begin(rows, lineage, run, operation)
            operation.target = action.target  # a denial names its target, and isn't counted there
            operations.advance(rows, lineage, operation, OperationEvent.HAPPENED, now, action.cost)
        return Done()


class RecordRefusal(_Request, frozen=True, kw_only=True):
    """A call that the gate itself refused."""

    kind: ShortText
    name: ShortText
    target: ShortText | None = None
    reason: GateRefusal

    def apply(self, rows: Rows, now: int) -> Done | Refused:
        if (owner := self.owner(rows)) is None:
            return Refused(Reason.UNKNOWN_RUN)
        task, run = owner
        enter_refusal(rows, task, self.refused_call(run, self.kind, self.name, self.target), self.reason, None, now)
        if self.reason == "unpriced_model":
            alerts.set_held(rows, task, HeldBy(self.reason, run.approval, model=self.name))
            rows.put(task)
        return Done()


def _is_final(refused: Refused, stage: Stage) -> bool:
    """Whether the caller will give the call up, and not ask again."""
    if refused.reason in (Reason.UNCONFIRMED, Reason.UNFUNDED):
        return False  # these have waits of their own, after which the refusal is recorded
    return stage == "final" or refused.reason not in _MAY_FIT_LATER


def _count_stop(rows: Rows, tasks: Sequence[Account], unit: str, targets: Sequence[str | None]) -> Stop | None:
    """The ceilings that nothing gives back, so that there is no point in waiting for them."""
    for task in tasks:
        if (left := task.budget(unit).remaining) is not None and left < len(targets):
            return Stop(unit, task.key, needed=len(targets), left=max(0, left))
        if task.per_target is not None:
            for name, needed in Counter(filter(None, targets)).items():
                if (left := blockers.calls_left_at(rows, task, name)) is not None and left < needed:
                    return Stop("per_target", task.key, name, needed, max(0, left))
    return out_of_time(tasks)
