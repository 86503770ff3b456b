"""The six ceilings at each moment of a replay.

The ledger keeps today's totals and each operation's hold and settlement. Taking off everything since a run began
gives the totals that it started from, and the replay puts that back in order of time.
"""

from collections import Counter

from skillpurse.ledger.client import Ledger
from skillpurse.ledger.rows import UNITS, Account, Logged, Note, Operation, Run, Stop, Target
from skillpurse.policy import CEILINGS
from skillpurse.server.console.task_page import budgets_of
from skillpurse.server.console.wording import figure, percent
from skillpurse.text import printable, shorten


class Books:
    """What this run and the task's other runs have taken. A key is a ceiling, or ``@`` and a target."""

    def __init__(self, task: Account, stop: Stop | None) -> None:
        self.limits = {name: budget.limit for name, budget in budgets_of(task).items()}
        self.others: Counter[str] = Counter()
        self.spent: Counter[str] = Counter()
        self.held: Counter[str] = Counter()
        self.targets = {f"@{stop.target}"} if stop and stop.target else set()  # those that this run has aimed at

    def wind_back(self, ledger: Ledger, task: Account, rows: list[Logged], own: list[Operation]) -> None:
        """Start from today's totals less ``rows``, which are all that was logged since the run began."""
        for name, unit in UNITS.items():
            self.others[name] = task.budget(unit).used + task.budget(unit).held
        for key in {*filter(None, map(_target, own)), *self.targets}:
            counted_so_far = ledger.get(Target, f"{task.task}/{key[1:]}")
            self.others[key] = counted_so_far.count if counted_so_far else 0
        for row in rows:
            if isinstance(row, Operation):
                self.others.subtract(_amounts(row, settled=row.state not in ("held", "uncertain")))
                self.others.subtract(filter(None, [_target(row)]))
            elif isinstance(row, Run):
                self.others["seconds"] -= row.used.ms
            elif isinstance(row, Note) and row.what == "fund":
                self.fund(row, -1)

    def begin(self, run: Run, own: list[Operation]) -> None:
        """The start of a run too long to read is known only by its totals."""
        self.spent.update(cost=run.used.cost, tokens=run.used.tokens, steps=run.used.steps, actions=run.used.actions)
        for operation in own:
            if operation.state != "held":
                self.spent.subtract(_amounts(operation, settled=True))

    def hold(self, operation: Operation, *, own: bool) -> None:
        (self.held if own else self.others).update(_amounts(operation, settled=False))
        if target := _target(operation):
            (self.spent if own else self.others)[target] += 1
            self.targets |= {target} if own else set()

    def settle(self, operation: Operation, *, own: bool) -> None:
        (self.held if own else self.others).subtract(_amounts(operation, settled=False))
        (self.spent if own else self.others).update(_amounts(operation, settled=True))

    def fund(self, note: Note, sign: int = 1) -> None:
        for name, amount in note.detail["ceilings"].items():
            self.limits[name] = (self.limits[name] or 0) + sign * amount

    def meters(self) -> dict[str, list[str]]:
        busiest = max(sorted(self.targets), key=lambda key: self.others[key] + self.spent[key], default="@")
        return {name: self._meter(name, name if name in UNITS else busiest) for name in CEILINGS}

    def _meter(self, name: str, key: str) -> list[str]:
        """Its reading, a note, and the widths of its three parts."""
        limit, parts = self.limits[name], [max(0, taken[key]) for taken in (self.others, self.spent, self.held)]
        reading = figure(sum(parts), name) + (", no ceiling" if limit is None else f" of {figure(limit, name)}")
        words = zip(parts, ("by other runs", "by this run", "on hold"), strict=True)
        notes = [printable(shorten(key[1:], 60))] * (key.startswith("@") and key != "@")
        notes += [f"{figure(part, name)} {whose}" for part, whose in words if part]
        whole = None if limit is None else max(limit, sum(parts))
        return [reading, " · ".join(notes), *(percent(part, whole) for part in parts)]


def _amounts(operation: Operation, *, settled: bool) -> dict[str, int]:
    cost, tokens = (operation.cost, operation.tokens) if settled else (operation.hold_cost, operation.hold_tokens)
    return {"cost": cost, "tokens": tokens, "steps" if operation.kind == "model" else "actions": 1}


def _target(operation: Operation) -> str | None:
    return f"@{operation.target}" if operation.target is not None and operation.kind != "denial" else None
