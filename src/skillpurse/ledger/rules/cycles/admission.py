"""The requests that name a subject: reserve, decide, and record an event."""

from collections.abc import Iterable
from typing import Any, ClassVar

from msgspec import Struct

from skillpurse.ledger.machine import Command, Reason, RowName, Rows
from skillpurse.ledger.rows import CEILING_OF_BUDGET, Account, Budgeted, Stop, tenant_scope
from skillpurse.ledger.rules import blockers, money
from skillpurse.ledger.rules.cycles import spending
from skillpurse.ledger.rules.cycles.names import event_id
from skillpurse.ledger.rules.cycles.outcomes import MISMATCH, Applied, Decided, Denial, Reserved, recall, remember
from skillpurse.ledger.rules.cycles.reach import Reach
from skillpurse.ledger.rules.cycles.rows import (
    Action,
    Metadata,
    Overage,
    Replay,
    Reservation,
    Standing,
    Subject,
    Tenant,
    Unit,
)
from skillpurse.ledger.rules.cycles.scopes import levels, resolve, spell, task_of
from skillpurse.ledger.rules.cycles.spending import CyclesCharge, Limit
from skillpurse.ledger.rules.journal import RefusedCall, enter_refusal
from skillpurse.ledger.rules.lineage import Lineage, day_of, is_retired, tenant_account

GRACE_MS = 5000


class SubjectSurvey(Struct, frozen=True):
    """What a subject's request must fit: its own scopes and, if it names a task, that task's ancestors and labels."""

    scope: str
    day: int
    lineage: Lineage | None
    payers: list[Budgeted]
    limits: list[Limit]
    denial: Denial | None  # what bars them all

    def standings(self) -> list[Standing]:
        return spending.standings(self.scope, self.limits)


class OnSubject(Command[Any], frozen=True, kw_only=True):
    key: str  # from the endpoint and the idempotency key
    digest: str  # of the whole request
    reach: Reach
    subject: Subject
    unit: Unit
    amount: int

    def names(self, tenant: str) -> Iterable[RowName]:
        names: list[RowName] = [
            (Reservation, self.key),
            (Replay, self.key),
            (Tenant, ""),
            (Account, tenant_scope(tenant)),
        ]
        for scope in spell(self.subject, task_of(self.subject))[1:]:
            names.append((Account, scope))
        return names

    def out_of_reach(self, rows: Rows) -> Denial | None:
        return self.reach.refuses(self.subject) or self.reach.refuses_task(rows, self.subject)

    def survey(self, rows: Rows, now: int) -> SubjectSurvey:
        question = "survey", self.unit, levels(self.subject)
        found: SubjectSurvey | None = rows.worked_out.get(question)
        if found is None:
            found = self._survey_afresh(rows, now)
            rows.remember(question, found, found.lineage.paying if found.lineage else found.payers)
        return found

    def _survey_afresh(self, rows: Rows, now: int) -> SubjectSurvey:
        scopes, accounts = resolve(rows, self.subject, now)
        scope, tenant = scopes[-1], accounts[0] if accounts else tenant_account(rows, now)
        task = spending.own_task(scope, accounts)
        lineage = Lineage(rows, task, now) if task else None
        if lineage:
            accounts = [tenant, *reversed(lineage.tasks[1:]), *accounts[1:]]
        every: list[Budgeted] = [*(lineage.labels if lineage else ()), *accounts]
        limits = spending.limited(every, self.unit)
        denial = spending.barred(tenant, scope, accounts, limits, self.unit)
        if task is None and (named := task_of(self.subject)) and is_retired(rows, named):
            denial = spending.RETIRED
        return SubjectSurvey(scope, day_of(tenant), lineage, spending.counting(every, self.unit), limits, denial)

    def refuse(self, rows: Rows, found: SubjectSurvey, action: Action, denial: Denial, now: int) -> Denial:
        """Enter the refusal in the journal of the subject's task."""
        if found.lineage is None:
            return denial
        task, stop = found.lineage.task, None
        limit = spending.tightest_lacking(found.limits, self.amount)
        if limit and not found.denial and self.unit in CEILING_OF_BUDGET:
            ceiling, free = CEILING_OF_BUDGET[self.unit], money.free(limit.budget)
            stop = Stop(ceiling, limit.account.key, None, self.amount, free, limit.per)
            if (limit.budget.room or 0) < self.amount:
                blockers.remember_stop(rows, task, stop)
        kind, runtime = spending.kind_of_action(action), spending.RUNTIME
        call = RefusedCall(self.key, runtime, runtime, self.reach.by, self.reach.key_id, kind, action.name, None)
        enter_refusal(rows, task, call, Reason.CEILING.value if stop else denial.code.lower(), stop, now)
        return denial


class Reserve(OnSubject, frozen=True, kw_only=True):
    is_routine: ClassVar[bool] = True

    idempotency_key: str
    action: Action
    ttl_ms: int | None = None
    grace_ms: int | None = None
    overage: Overage | None = None
    metadata: Metadata | None = None

    def apply(self, rows: Rows, now: int) -> Reserved | Denial:
        if denial := self.out_of_reach(rows):
            return denial
        if again := rows.get(Reservation, self.key):
            return _reserved(again, rows.steady_ms) if again.digest == self.digest else MISMATCH
        if rows.get(Replay, self.key):
            return MISMATCH
        found = self.survey(rows, now)
        if denial := found.denial or spending.cannot_reserve(found.limits, self.amount):
            return self.refuse(rows, found, self.action, denial, now)
        if found.lineage:
            blockers.forget_lifted(rows, found.lineage)
        money.hold(rows, found.payers, self.unit, found.day, self.amount, in_flight=True)
        tenant = spending.settings(rows)
        reservation = Reservation(
            key=self.key,
            idempotency_key=self.idempotency_key,
            digest=self.digest,
            subject=self.subject,
            action=self.action,
            unit=self.unit,
            amount=self.amount,
            scope=found.scope,
            holders=[account.key for account in found.payers],
            balances=found.standings(),
            overage=spending.overage_policy(self.overage, found.limits, tenant),
            created_ms=now,
            ttl_ms=min(self.ttl_ms or tenant.ttl_ms, tenant.max_ttl_ms),
            grace_ms=GRACE_MS if self.grace_ms is None else self.grace_ms,
            day=found.day,
            key_id=self.reach.key_id,
            metadata=self.metadata,
            skew_ms=rows.steady_ms - now,
        )
        rows.put(reservation)
        return _reserved(reservation, rows.steady_ms)


def _reserved(reservation: Reservation, steady_ms: int) -> Reserved:
    expires_ms = reservation.created_ms + reservation.ttl_ms
    remaining_ms = reservation.ms_until(expires_ms, steady_ms)
    return Reserved(reservation.scope, expires_ms, remaining_ms, reservation.balances)


class Evaluate(OnSubject, frozen=True, kw_only=True):
    """A decision or a dry run: what ``Reserve`` would say."""

    def apply(self, rows: Rows, now: int) -> Decided | Denial:
        if denial := self.out_of_reach(rows):
            return denial
        if earlier := recall(rows, self.key, self.digest, Decided):
            return earlier
        if rows.get(Reservation, self.key):
            return MISMATCH
        found = self.survey(rows, now)
        denial = found.denial or spending.cannot_reserve(found.limits, self.amount)
        if denial and denial.code == "UNIT_MISMATCH":
            return denial
        decided = Decided(found.scope, denial.code if denial else None, found.standings())
        return remember(rows, self.key, self.digest, decided, prunable_from=now)


class RecordEvent(OnSubject, frozen=True, kw_only=True):
    """Spend that nothing was reserved for."""

    action: Action
    overage: Overage | None = None
    usage: dict[str, int] = {}

    def apply(self, rows: Rows, now: int) -> Applied | Denial:
        if denial := self.out_of_reach(rows):
            return denial
        if earlier := recall(rows, self.key, self.digest, Applied):
            return earlier
        found = self.survey(rows, now)
        policy = spending.overage_policy(self.overage, found.limits, spending.settings(rows))
        denial = found.denial or (spending.exceeded(found.limits, self.amount) if policy == "REJECT" else None)
        charged = denial or spending.chargeable(found.limits, self.amount, policy)
        if isinstance(charged, Denial):
            return self.refuse(rows, found, self.action, charged, now)
        money.post(rows, found.payers, self.unit, found.day, charged)
        rows.put(*found.payers)
        charge = CyclesCharge(
            event_id(self.key), self.reach, self.action, self.unit, found.day, 0, self.amount, charged, self.usage
        )
        spending.enter(rows, found.scope, found.payers, charge, now)
        return remember(rows, self.key, self.digest, Applied(charged, found.standings()))
