"""Removing people's text from a task's rows. Amounts, states and once-only keys stay, so the task can go on.

Each command takes a few rows, so that none holds up a call, and each is harmless to repeat.
"""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from skillpurse.ledger.machine import Command, Done, Id, Query, Reason, Refused, RowName, Rows
from skillpurse.ledger.rows import (
    ERASED,
    Confirmation,
    Correction,
    DailySpend,
    Effect,
    Note,
    Operation,
    OutboxItem,
    Refusal,
    Row,
    Run,
    Stop,
    Tally,
    TargetCount,
    erased_target,
    kind_of,
    owner_key,
    task_scope,
)
from skillpurse.ledger.rules import alerts, confirming
from skillpurse.ledger.rules.cycles.rows import Reservation
from skillpurse.ledger.rules.journal import Change
from skillpurse.ledger.rules.lineage import task_account, with_ancestors
from skillpurse.ledger.rules.operations import count_at_target
from skillpurse.ledger.rules.pruning import MAX_ROWS
from skillpurse.ledger.rules.runs import bare_result, held_by_host, without_children

ErasableKind = Literal[
    "operation", "run", "correction", "refusal", "note", "effect", "confirmation", "target", "reservation", "outbox",
    "daily_spend", "tally",
]  # fmt: skip
Erasable = (
    Operation | Run | Correction | Refusal | Note | Effect | Confirmation | TargetCount | Reservation | OutboxItem
    | DailySpend | Tally
)  # fmt: skip

_KINDS: dict[str, type[Row]] = {kind_of(kind): kind for kind in Erasable.__args__}
_KEPT_IN_NOTES = (
    "approval",
    "ceilings",
    "operation",
    "happened",
    "was",
    "cost",
    "per",
    "unit",
    "amount",
    "scope",
    "label",
)


class RowToErase(Struct, frozen=True, array_like=True):
    kind: ErasableKind
    key: str
    task: str | None = None  # whose side effect it was when it was found


class EraseTask(Change, frozen=True, kw_only=True):
    """The task's own state. Its other rows follow, in ``EraseRows``."""

    name: Id  # not `task`, which would let a key that is bound to it send this

    def apply(self, rows: Rows, now: int) -> Done | Refused:
        if (task := task_account(rows, self.name)) is None:
            return Refused(Reason.UNKNOWN_TASK)
        if rows.get(Note, f"{self.name}/{self.id}"):
            return Done()
        confirming.withdraw(rows, task)
        task.stops = tuple(stop for stop in task.stops if stop.target is None)
        task.held = task.held and replace(task.held, detail="")
        self.enter(rows, task, now, "erase", {})
        return Done()


class EraseRows(Command[Done], frozen=True, kw_only=True):
    found: Annotated[tuple[RowToErase, ...], Meta(max_length=MAX_ROWS)]
    asker: Id | None = None  # whose questions to take out of a `Confirmation`
    children_only: bool = False  # they are an ancestor's runs, which lose only what they say of its children

    def names(self, tenant: str) -> Iterable[RowName]:
        return ((_KINDS[one.kind], one.key) for one in self.found)

    def apply(self, rows: Rows, now: int) -> Done:
        for one in self.found:
            match row := rows.get(_KINDS[one.kind], one.key):
                case None:
                    pass
                case OutboxItem():
                    alerts.discard(rows, row)
                case TargetCount():
                    _hide_target(rows, row)
                case Confirmation():
                    _erase_questions(rows, row, self.asker)
                case Effect() if row.task != one.task:
                    pass  # another task has tried it since, and the text is now that one's
                case Run() if self.children_only:
                    row.result = row.result and without_children(row.result, task_scope(rows.tenant, row.task))
                    row.children_erased = True
                    rows.put(row)
                case Run():
                    _erase_run(rows, row)
                case Note(what="fund" | "fund_limit", erased=False):
                    rows.delete(row)  # a person may have chosen its ID
                    key = f"{row.task}/{owner_key(row.key)}"
                    rows.put(_blank(replace(row, key=key, id=owner_key(row.id))))
                case _:
                    rows.put(_blank(row))
        return Done()


class FinishErasure(Query[str | None], frozen=True):
    """It asks a server to scrub its database's files. The server answers with what ``Database.scrub`` returns."""

    def apply(self, rows: Rows, now: int) -> str | None:
        return None


def _blank(row: Row) -> Row:
    match row:
        case Operation():
            row.target = row.spelling = row.arguments = row.details = row.receipt = None
            row.request_id = row.traceparent = None  # each leads to the text in another system
            row.name, row.erased = _name_kept(row), True
        case Effect():
            row.target = row.spelling = row.replayed_as = row.receipt = None
            row.erased = True
        case Refusal():
            row.name, row.target, row.stop = row.name if row.kind == "model" else ERASED, None, _bare_stop(row.stop)
        case DailySpend():
            row.lines = [replace(line, name=ERASED) if line.caller_named else line for line in row.lines]
        case Tally():
            _merge_tools(row)
        case Correction():
            row.reason = None
        case Note():
            detail: dict[str, Any] = {name: value for name, value in row.detail.items() if name in _KEPT_IN_NOTES}
            row.detail, row.erased = detail | ({"tool": ERASED} if "tool" in row.detail else {}), True
        case Reservation():
            row.subject, row.action = replace(row.subject, dimensions=None), replace(row.action, tags=None)
            row.metadata, row.idempotency_key = None, ERASED
            if row.ending and not row.erased:
                row.ending = row.ending.without_text()
            row.erased = True
    return row


def _erase_run(rows: Rows, run: Run) -> None:
    task = task_account(rows, run.task) if held_by_host(run.result or {}, run.approval) else None
    if task and task.held:  # its result may have come since ``EraseTask``
        task.held = replace(task.held, detail="")
        rows.put(task)
    run.stop, run.result, run.erased = _bare_stop(run.stop), run.result and bare_result(run.result), True
    rows.put(run)


def _merge_tools(tally: Tally) -> None:
    """Among their names are those of replayed ``perform``s, and whatever an agent asked for and was denied."""
    if tools := [tally.names.pop(name) for name in list(tally.names) if name.startswith("tool:")]:
        tally.names[f"tool:{ERASED}"] = [sum(column) for column in zip(*tools, strict=True)]


def _name_kept(operation: Operation) -> str:
    """A model's or a tool's name is the policy's. The others are the caller's own words."""
    is_the_policys = operation.kind in ("model", "tool", "effect", "own") and not operation.caller_named
    return operation.name if is_the_policys else ERASED


def _bare_stop(stop: Stop | None) -> Stop | None:
    return replace(stop, target=ERASED) if stop and stop.target else stop


def _hide_target(rows: Rows, counted: TargetCount) -> None:
    """Its calls go on counting towards ``per_target``, here and in each ancestor, under a digest of its name."""
    if counted.name.startswith(ERASED) or (task := task_account(rows, counted.task)) is None:
        return
    calls = counted.count
    for account in with_ancestors(rows, task):
        count_at_target(rows, account, counted.name, -calls)
        count_at_target(rows, account, erased_target(counted.name), calls)
        account.erased_targets = True
        rows.put(account)


def _erase_questions(rows: Rows, row: Confirmation, asker: str | None) -> None:
    """A no stands. A yes was to arguments that are now gone, so that call must be confirmed afresh."""
    kept = []
    for question in row.questions:
        if asker not in question.tasks or question.confirmed is None:
            kept.append(question)
            continue
        question.tasks = tuple(other for other in question.tasks if other != asker)
        if not question.confirmed:
            kept.append(replace(question, name=ERASED, target=None, details=None, reason=None))
        elif question.tasks:
            kept.append(replace(question, reason=None))
    row.questions = kept
    if kept:
        rows.put(row)
    else:
        rows.delete(row)
