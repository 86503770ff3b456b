"""An operation's life. Every transition is in the table below, and nothing else changes an operation's state.

What an operation contributes to its accounts follows from its state alone:

    held       its hold, in flight          settled    its true amounts
    uncertain  its hold, until decided      assumed    its hold, as spent
                                            released   nothing, or what its run says the attempt cost

Its step or action is held at admission, and spent in every other state, unless it was never dispatched.

Where nobody knows how a call ended, a side effect becomes uncertain, since it must not be repeated, and any other call
is assumed to have cost its hold. A report that comes late, after a lapse or a reconciliation, corrects what was
assumed. But nothing takes back "it happened".
"""

from collections.abc import Sequence
from enum import Enum, auto

from skillpurse.ledger.machine import Rows
from skillpurse.ledger.rows import (
    ACTIONS,
    COST,
    CYCLES,
    STEPS,
    TOKENS,
    Account,
    Budgeted,
    Correction,
    Effect,
    Operation,
    OperationState,
    Run,
    TargetCount,
    Used,
    effect_key,
)
from skillpurse.ledger.rules import alerts, confirming, estimates, money, spend
from skillpurse.ledger.rules.lineage import Lineage


class OperationEvent(Enum):
    # Its own run reports
    HAPPENED = auto()
    NOT_HAPPENED = auto()
    UNKNOWN = auto()
    UNDISPATCHED = auto()  # it never heard of its admission, or heard too late
    # Its run vanishes, or turns out to have been only cut off
    ABANDONED = auto()
    TAKEN_BACK = auto()
    # The downstream or a person says
    FOUND = auto()
    NOT_FOUND = auto()
    ADJUSTED = auto()


Transitions = dict[OperationState, dict[OperationEvent, OperationState]]

_E = OperationEvent

# An event that a state doesn't list changes nothing.
OF_A_CALL: Transitions = {
    "held": {
        _E.HAPPENED: "settled",
        _E.NOT_HAPPENED: "released",
        _E.UNDISPATCHED: "released",
        _E.UNKNOWN: "assumed",
        _E.ABANDONED: "assumed",
    },
    "assumed": {
        _E.HAPPENED: "settled",
        _E.NOT_HAPPENED: "released",
        _E.UNDISPATCHED: "released",
        _E.TAKEN_BACK: "held",
        _E.ADJUSTED: "settled",
    },
    "released": {_E.ADJUSTED: "released"},
    "settled": {_E.ADJUSTED: "settled"},
}
OF_A_SIDE_EFFECT: Transitions = {
    "held": {
        _E.HAPPENED: "settled",
        _E.NOT_HAPPENED: "released",
        _E.UNDISPATCHED: "released",
        _E.UNKNOWN: "uncertain",
        _E.ABANDONED: "uncertain",
    },
    "uncertain": {
        _E.HAPPENED: "settled",
        _E.NOT_HAPPENED: "released",
        _E.UNDISPATCHED: "released",
        _E.TAKEN_BACK: "held",
        _E.FOUND: "settled",
        _E.NOT_FOUND: "released",
    },
    "released": {_E.HAPPENED: "settled", _E.ADJUSTED: "released"},
    "settled": {_E.HAPPENED: "settled", _E.ADJUSTED: "settled"},
}

_HOLDING = ("held", "uncertain")
_CALLED = ("settled", "assumed")


def begin(rows: Rows, lineage: Lineage, run: Run, operation: Operation) -> None:
    """Take a new operation's hold, and count it at its target."""
    money.hold(rows, lineage.paying, COST, operation.day, operation.hold_cost, in_flight=True)
    money.hold(rows, lineage.counting_tokens, TOKENS, operation.day, operation.hold_tokens, in_flight=True)
    money.hold(rows, lineage.tasks, _counted_in(operation), operation.day, 1, in_flight=False)
    if operation.estimated:
        estimates.count(rows, lineage, operation, operation.state, +1)
    if operation.target is not None:
        for task in lineage.tasks:
            count_at_target(rows, task, operation.target, +1)
    for task in lineage.tasks:
        task.active_ms = operation.at_ms
    run.open.append(operation.id)
    run.last_seq = operation.seq
    rows.put(run, operation)
    if operation.effect is not None and operation.kind != "replay":
        _make_it_count(rows, operation)


def advance(
    rows: Rows,
    lineage: Lineage,
    operation: Operation,
    event: OperationEvent,
    now: int,
    cost: int = 0,
    tokens: int = 0,
) -> Correction | None:
    """Apply an event, with the amounts that it says were spent. Returns the correction, if the operation had ended."""
    table = OF_A_CALL if operation.effect is None else OF_A_SIDE_EFFECT
    was = operation.state
    if (state := table.get(was, {}).get(event)) is None:
        return None
    if state == "assumed":
        cost, tokens = operation.hold_cost, operation.hold_tokens
    elif state in _HOLDING:
        cost = tokens = 0
    more_cost, more_tokens = cost - operation.cost, tokens - operation.tokens
    task, run = lineage.task, rows.need(Run, f"{operation.task}/{operation.run}")

    _move_amount(rows, lineage.paying, COST, operation, state, operation.hold_cost, more_cost)
    _move_amount(rows, lineage.counting_tokens, TOKENS, operation, state, operation.hold_tokens, more_tokens)
    counted = _move_count(rows, lineage, run, operation, state)
    if event is OperationEvent.UNDISPATCHED:
        _uncount(rows, lineage, run, operation)
        counted -= 1
    if operation.estimated:
        estimates.count(rows, lineage, operation, was, -1)
        estimates.count(rows, lineage, operation, state, +1)
    run.used.cost += more_cost
    run.used.tokens += more_tokens
    if was == "uncertain":
        task.unresolved.remove(operation.id)
    if state == "uncertain":
        task.unresolved.append(operation.id)
    if state == "uncertain" or (state == "assumed" and operation.estimated):
        alerts.unresolved(rows, task, operation)
    if more_cost:
        alerts.after_charge(rows, lineage.paying, task, operation.day, now)

    spend.enter_in_tally(rows, operation, spend.line_of(operation, counted, more_tokens, more_cost), now)
    more_calls = _calls(operation, state) - _calls(operation, was)
    if more_calls or more_cost or more_tokens:
        line = spend.line_of(operation, more_calls, more_tokens, more_cost)
        spend.enter_in_day(rows, operation.task, task.labels, operation.day, line)

    operation.state, operation.cost, operation.tokens = state, cost, tokens
    if state in _HOLDING:
        operation.settled_ms = None
    else:
        rows.has_erased |= operation.arguments is not None
        operation.arguments = None
        operation.settled_ms = operation.settled_ms or now
    task.active_ms = now
    rows.put(task, run, operation)
    if operation.effect is not None and operation.kind != "replay":
        _update_effect(rows, operation)
    return None if was == "held" else _append_correction(rows, task, operation, was, more_cost, more_tokens, now)


def used_by(operation: Operation) -> Used:
    """What it adds to its task's spend."""
    counted = 0 if operation.state == "held" or operation.undispatched or operation.run == CYCLES else 1
    steps, actions = (counted, 0) if operation.kind == "model" else (0, counted)
    return Used(operation.cost, operation.tokens, steps, actions)


def _move_amount(
    rows: Rows,
    accounts: Sequence[Budgeted],
    unit: str,
    operation: Operation,
    state: OperationState,
    hold: int,
    more: int,
) -> None:
    """``more`` is what the charge changes by."""
    was, day = operation.state, operation.day
    if was in _HOLDING and state in _HOLDING:
        money.change_in_flight(rows, accounts, unit, day, hold if state == "held" else -hold)
    elif was in _HOLDING:
        money.post(rows, accounts, unit, day, more, held=hold, in_flight=was == "held")
    else:
        money.post(rows, accounts, unit, day, more)
        if state == "held":
            money.hold(rows, accounts, unit, day, hold, in_flight=True)


def _move_count(rows: Rows, lineage: Lineage, run: Run, operation: Operation, state: OperationState) -> int:
    """Spend the operation's step or action, or hold it again. Returns how many more are spent: 1, 0 or -1."""
    unit, day = _counted_in(operation), operation.day
    if operation.state == "held":
        more = 1
        money.post(rows, lineage.tasks, unit, day, 1, held=1)
        run.open.remove(operation.id)
    elif state == "held":
        more = -1
        money.post(rows, lineage.tasks, unit, day, -1)
        money.hold(rows, lineage.tasks, unit, day, 1, in_flight=False)
        run.open.append(operation.id)
    else:
        return 0
    _count_in_run(run, unit, more)
    return more


def _uncount(rows: Rows, lineage: Lineage, run: Run, operation: Operation) -> None:
    """Give back its step or action and its place at the target, or the next call would meet a false ceiling."""
    operation.undispatched = True
    money.post(rows, lineage.tasks, _counted_in(operation), operation.day, -1)
    _count_in_run(run, _counted_in(operation), -1)
    if operation.target is not None:
        for task in lineage.tasks:
            count_at_target(rows, task, operation.target, -1)


def _count_in_run(run: Run, unit: str, more: int) -> None:
    if unit == STEPS:
        run.used.steps += more
    else:
        run.used.actions += more


def _counted_in(operation: Operation) -> str:
    return STEPS if operation.kind == "model" else ACTIONS


def _calls(operation: Operation, state: OperationState) -> int:
    """As a report counts them."""
    return 1 if state in _CALLED and operation.kind not in ("replay", "denial") else 0


def count_at_target(rows: Rows, task: Account, target: str, more: int) -> None:
    assert task.task is not None
    key = f"{task.task}/{target}"
    counted = rows.get(TargetCount, key) or TargetCount(key=key, task=task.task, name=target)
    if counted.count == 0:
        task.targets += 1
    counted.count += more
    busiest, most = task.busiest_target or (target, 0)
    if target == busiest or counted.count > most:
        task.busiest_target = (target, counted.count) if counted.count > 0 else None
    if counted.count > 0:  # an erasure may have moved the call that is taken back
        rows.put(counted)
    else:
        task.targets -= 1
        rows.delete(counted)


def _update_effect(rows: Rows, operation: Operation) -> None:
    """The newest attempt counts, until any attempt is known to have happened, even one that was given up."""
    assert operation.effect is not None
    effect = rows.need(Effect, effect_key(operation.task, operation.effect, operation.once))
    if operation.state == "settled":
        confirming.drop_questions(rows, effect.key)
    if (effect.task, effect.operation) == (operation.task, operation.id):
        effect.state, effect.receipt = operation.state, operation.receipt if operation.state == "settled" else None
        rows.put(effect)
    elif operation.state == "settled" and effect.state != "settled":
        _make_it_count(rows, operation)


def _make_it_count(rows: Rows, operation: Operation) -> None:
    assert operation.effect is not None
    effect = Effect(
        key=effect_key(operation.task, operation.effect, operation.once),
        task=operation.task,
        operation=operation.id,
        state=operation.state,
        cost=operation.hold_cost,
        target=operation.target,
        spelling=operation.spelling,
        receipt=operation.receipt,
        terms=operation.terms,
        erased=operation.erased,
    )
    rows.put(effect)


def _append_correction(
    rows: Rows, task: Account, operation: Operation, was: OperationState, cost: int, tokens: int, now: int
) -> Correction:
    seq = task.next_seq(now)
    correction = Correction(
        key=f"{operation.task}/{seq:09d}",
        task=operation.task,
        id=str(seq),
        seq=seq,
        at_ms=now,
        key_id=operation.key_id,
        key_name=operation.key_name,
        operation=operation.id,
        run=operation.run,
        was=was,
        state=operation.state,
        day=operation.day,
        cost=cost,
        tokens=tokens,
    )
    rows.put(correction)
    return correction
