"""Runs and their leases. A run owns no budget: it only says which holds have a living worker behind them."""

import copy
import time
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

from msgspec import Meta
from msgspec.structs import replace

from skillpurse.ledger.labels import MAX_DEPTH, MAX_LABELS
from skillpurse.ledger.machine import Amount, Answer, Command, Id, Reason, Refused, RowName, Rows, ShortText
from skillpurse.ledger.rows import (
    LEASE_MS,
    START_WITHIN_MS,
    TIME,
    Account,
    DailySpend,
    HeldBy,
    Note,
    Operation,
    Pruned,
    Run,
    Stop,
    Tally,
    Used,
    task_scope,
    tenant_scope,
)
from skillpurse.ledger.rules import alerts, money, operations
from skillpurse.ledger.rules.blockers import remember_stop
from skillpurse.ledger.rules.keys import name_of_key
from skillpurse.ledger.rules.lineage import Lineage, halted, names_of_scopes, scopes_above, task_account, with_ancestors
from skillpurse.ledger.rules.operations import OperationEvent
from skillpurse.ledger.rules.periods import DAY_MS
from skillpurse.ledger.rules.tasks import Snapshot, snapshot

GRACE_MS = 3000  # after an outage, for each run to be heard again

_SEEN_BY_HOSTS_ALONE = ("digest_mismatch", "unpriced_model", "denied")  # of a result's `held_by`


class Lease(Answer, frozen=True):
    remaining_ms: int | None = None  # of the `seconds` ceiling with the least left: the task's, or an ancestor's
    running: int = 1  # the runs that draw on it
    scope: str | None = None  # of that ceiling
    above: tuple[str, ...] = ()  # for the run's later commands
    agents_task: str | None = None  # for its tools' keys


class RunEnded(Answer, frozen=True):
    used: Used
    snapshot: Snapshot


class OpenRun(Command[Lease | Refused], frozen=True, kw_only=True):
    task: Id
    run: Id
    runtime: ShortText
    host: ShortText
    approval: Id | None = None
    key_id: str = ""  # a served store fills it in
    implicit: bool = False
    beat_ms: Annotated[int, Meta(ge=0, le=LEASE_MS)] = 0  # how often it will renew
    skills: tuple[dict[str, Any], ...] = ()
    resumed_ms: Amount | None = None  # of an implicit run that was pruned while idle: the time that it has paid for

    def apply(self, rows: Rows, now: int) -> Lease | Refused:
        if (task := task_account(rows, self.task)) is None:
            return Refused(Reason.UNKNOWN_TASK)
        key, tasks = f"{self.task}/{self.run}", with_ancestors(rows, task)
        if rows.get(Run, key) is None:
            if task.erased:
                return Refused(Reason.CLOSED)
            if self.resumed_ms is not None and rows.get(Pruned, f"{self.task}/") is None:
                return Refused(Reason.UNKNOWN_RUN)
            seq = task.next_seq(now)
            run = Run(
                key=key,
                task=self.task,
                id=self.run,
                seq=seq,
                last_seq=seq,
                at_ms=now,
                runtime=self.runtime,
                host=self.host,
                approval=self.approval,
                key_id=self.key_id,
                key_name=name_of_key(rows, self.key_id),
                implicit=self.implicit,
                lease_until_ms=rows.steady_ms + LEASE_MS,
                beat_ms=self.beat_ms,
                used=Used(ms=self.resumed_ms or 0),
            )
            _count_running(rows, tasks, run, +1)
            if not self.implicit:
                task.vanished = None
            rows.put(task, run)
            if self.skills and rows.get(Note, key) is None:  # a worker chooses the ID, and must replace no entry
                run.last_seq = task.next_seq(now)
                note = Note(key=key, task=self.task, id=run.id, seq=run.last_seq, at_ms=now, what="skills", by=run.host)
                note.run, note.detail = run.id, {"skills": list(self.skills)}
                note.key_id, note.key_name = run.key_id, run.key_name
                rows.put(note)
        return replace(_lease(tasks), above=scopes_above(rows.tenant, task), agents_task=task.agents_task)


class InRun(Command[Any], frozen=True, kw_only=True):
    """A command from a run's host, which also says for how long the run has been going."""

    task: Id
    run: Id
    elapsed_ms: Amount = 0
    # The scopes between the task and its tenant, only so that a store can load them early.
    above: Annotated[tuple[ShortText, ...], Meta(max_length=MAX_DEPTH + MAX_LABELS)] = ()

    def names(self, tenant: str) -> Iterable[RowName]:
        yield from ((Account, task_scope(tenant, self.task)), (Account, tenant_scope(tenant)), (Run, self.run_key))
        yield from names_of_scopes(self.above)

    def spend_names(self) -> Iterable[RowName]:
        """The totals that a charge adds to. The day is a guess, and a wrong one costs only a round trip."""
        return (Tally, f"{self.task}/"), (DailySpend, f"{self.task}/{int(time.time() * 1000) // DAY_MS}")

    @property
    def run_key(self) -> str:
        return f"{self.task}/{self.run}"

    def owner(self, rows: Rows) -> tuple[Account, Run] | None:
        task, run = task_account(rows, self.task), rows.get(Run, self.run_key)
        return None if task is None or run is None else (task, run)


class Renew(InRun, frozen=True, kw_only=True):
    def apply(self, rows: Rows, now: int) -> Lease | Refused:
        if (owner := self.owner(rows)) is None:
            return Refused(Reason.UNKNOWN_RUN)
        task, run = owner
        if run.state == "finished":
            return Refused(Reason.FINISHED)
        tasks = with_ancestors(rows, task)
        keep_alive(rows, tasks, run, self.elapsed_ms, now, always=True)
        if refusal := halt_refusal(tasks):
            return refusal
        if stop := out_of_time(tasks):
            return refuse(rows, task, run, stop)
        return _lease(tasks)


class FinishRun(InRun, frozen=True, kw_only=True):
    """End a run. Whatever it left open is treated as if its worker had vanished."""

    def apply(self, rows: Rows, now: int) -> RunEnded | Refused:
        if (owner := self.owner(rows)) is None:
            return Refused(Reason.UNKNOWN_RUN)
        task, run = owner
        if run.state != "finished":
            tasks = with_ancestors(rows, task)
            _come_back(rows, tasks, run, self.elapsed_ms, now)
            charge_time(rows, tasks, run, self.elapsed_ms)
            _abandon(rows, tasks, run, now)
            run.state, run.ended_ms = "finished", now
        return RunEnded(copy.copy(run.used), snapshot(rows, task, now))


class RecordResult(InRun, frozen=True, kw_only=True):
    result: dict[str, Any]

    def apply(self, rows: Rows, now: int) -> Lease | Refused:
        if (owner := self.owner(rows)) is None:
            return Refused(Reason.UNKNOWN_RUN)
        task, run = owner
        if run.result is None:
            run.result = without_children(self.result, task.key) if run.children_erased else self.result
            if run.erased:
                run.result = bare_result(run.result)
            status = str(self.result.get("status"))
            if status == "incomplete" and not (run.stop or task.stops or task.last_status == status):
                # Only the host saw it, as when a reply was cut to fit.
                alerts.stopped_by(rows, task, str(self.result.get("ceiling"))[:64])
            task.last_status, task.active_ms = status, now
            alerts.set_held(rows, task, self._held_by(task.held, run))
            rows.put(task, run)
        return Lease()

    def _held_by(self, before: HeldBy | None, run: Run) -> HeldBy | None:
        cause = self.result.get("held_by")
        if before and before.model and (before.cause, before.approval) == (cause, run.approval):
            return before  # it says more
        if held := held_by_host(run.result or {}, run.approval):
            return held
        passed_its_pins = before and before.cause == "digest_mismatch" and (run.used.steps or run.used.actions)
        return None if passed_its_pins or self.result.get("status") == "complete" else before


def bare_result(result: dict[str, Any]) -> dict[str, Any]:
    """What is left of a result once it is erased."""
    return {name: result[name] for name in ("status", "complete", "held_by") if name in result}


def without_children(result: dict[str, Any], own_scope: str) -> dict[str, Any]:
    """What is left of a result once a descendant is erased. Any of these may tell of a sub-agent's calls."""
    mixed = ("children", "unresolved", "unconfirmed", "refusals", "denied", "stopped_by", "reason")
    kept = {name: value for name, value in result.items() if name not in mixed}
    stop = result.get("stopped_by")
    if isinstance(stop, dict) and stop.get("scope") in (None, own_scope):
        kept["stopped_by"] = stop | {"target": None}  # if only the host saw it, no other row says why the run ended
    return kept


def held_by_host(result: dict[str, Any], approval: str | None) -> HeldBy | None:
    cause = result.get("held_by")
    return HeldBy(cause, approval, str(result.get("reason", ""))[:500]) if cause in _SEEN_BY_HOSTS_ALONE else None


def keep_alive(
    rows: Rows, tasks: Sequence[Account], run: Run, elapsed_ms: int, now: int, *, always: bool = False
) -> None:
    """Hearing from a run renews its lease. Between beats that is done only when due, to spare the index a write.

    ``tasks``, here and below, are the run's task and then its ancestors.
    """
    if always or run.state == "lapsed" or not LEASE_MS * 0.7 < run.lease_until_ms - rows.steady_ms <= LEASE_MS:
        _come_back(rows, tasks, run, elapsed_ms, now)
        run.lease_until_ms = rows.steady_ms + LEASE_MS
        rows.put(run)
    charge_time(rows, tasks, run, elapsed_ms)


def charge_time(rows: Rows, tasks: Sequence[Account], run: Run, elapsed_ms: int) -> None:
    """Bring the run's time up to what its host has measured. The host's clock is monotonic; ours may jump."""
    if elapsed_ms > run.used.ms:
        _add_time(rows, tasks, run, elapsed_ms - run.used.ms)


def _add_time(rows: Rows, tasks: Sequence[Account], run: Run, more_ms: int) -> None:
    money.post(rows, tasks, TIME, run.at_ms // DAY_MS, more_ms)
    run.used.ms += more_ms
    rows.put(run)


def out_of_time(tasks: Sequence[Account]) -> Stop | None:
    for task in tasks:
        if (left_ms := task.budget(TIME).remaining) is not None and left_ms <= 0:
            return Stop("seconds", task.key, needed=1, left=0)
    return None


def _lease(tasks: Sequence[Account]) -> Lease:
    """Under the ceiling that runs out first, if all the runs that draw on each go on."""
    leases = [
        Lease(left_ms, task.running + task.running_below, task.key)
        for task in tasks
        if (left_ms := task.budget(TIME).remaining) is not None
    ]
    return min(leases, key=lambda lease: (lease.remaining_ms or 0) / max(1, lease.running), default=Lease())


def halt_refusal(tasks: Sequence[Account]) -> Refused | None:
    """Its detail names the ancestor, if it is one that was paused or closed."""
    if (halt := halted(tasks)) is None:
        return None
    return Refused(Reason(halt.state), detail=None if halt is tasks[0] else halt.task)


def refuse(rows: Rows, task: Account, run: Run, stop: Stop) -> Refused:
    """A ceiling bound. That is final for the run, unless it is an implicit one."""
    remember_stop(rows, task, stop)
    if not run.implicit:
        stop = run.stop = run.stop or stop
        rows.put(run)
    return Refused(Reason.CEILING, stop)


def lapse_silent(rows: Rows, overdue: Sequence[Run], commands: Sequence[Command[Any]], now: int) -> None:
    """If one of the overdue runs is speaking, the silence may have been the ledger's, so all get a little longer."""
    speaking = {command.run_key for command in commands if isinstance(command, InRun)}
    # An implicit run with nothing open sends no renewals, so its silence shows nothing.
    was_outage = any(run.key in speaking and (run.open or not run.implicit) for run in overdue)
    for run in overdue:
        if was_outage:
            run.lease_until_ms = rows.steady_ms + GRACE_MS
            rows.put(run)
        elif run.implicit and run.last_seq == run.seq and run.used == Used() and run.key not in speaking:
            # A client that is refused for ever may open one for each try. The gate opens it again if need be.
            rows.delete(run)
        else:
            _lapse(rows, run, now)


def _lapse(rows: Rows, run: Run, now: int) -> None:
    """The lease ran out. The run may have gone on until its next beat was due, so that time is charged too."""
    tasks = with_ancestors(rows, rows.need(Account, task_scope(rows.tenant, run.task)))
    if not run.implicit:
        _add_time(rows, tasks, run, run.beat_ms)
        tasks[0].vanished = run.id
    run.abandoned = list(run.open)
    _abandon(rows, tasks, run, now)
    silent_ms = rows.steady_ms - (run.lease_until_ms - LEASE_MS)
    run.state, run.ended_ms = "lapsed", now - silent_ms


def _come_back(rows: Rows, tasks: Sequence[Account], run: Run, elapsed_ms: int, now: int) -> None:
    """A run that was only cut off takes back what its lapse assumed: its time, and the end of its calls."""
    if run.state != "lapsed":
        return
    _count_running(rows, tasks, run, +1)
    if tasks[0].vanished == run.id:
        tasks[0].vanished = None
    if not run.implicit and (refund_ms := min(run.beat_ms, run.used.ms - elapsed_ms)) > 0:
        _add_time(rows, tasks, run, -refund_ms)
    for name in run.abandoned:
        operation = rows.get(Operation, f"{run.task}/{name}")  # it may have been pruned
        if operation and not operation.reported:
            operations.advance(rows, Lineage(rows, tasks[0], now), operation, OperationEvent.TAKEN_BACK, now)
    run.state, run.ended_ms, run.abandoned = "running", None, []


def _abandon(rows: Rows, tasks: Sequence[Account], run: Run, now: int) -> None:
    for name in tuple(run.open):
        operation = rows.need(Operation, f"{run.task}/{name}")
        if operation.effect is not None:
            # Its worker never said how long after admission it began.
            operation.deadline_ms = (operation.deadline_ms or 0) + START_WITHIN_MS
        operations.advance(rows, Lineage(rows, tasks[0], now), operation, OperationEvent.ABANDONED, now)
    _count_running(rows, tasks, run, -1)
    rows.put(run)


def _count_running(rows: Rows, tasks: Sequence[Account], run: Run, more: int) -> None:
    if run.implicit:
        return
    tasks[0].running += more
    for ancestor in tasks[1:]:
        ancestor.running_below += more
    rows.put(*tasks)
