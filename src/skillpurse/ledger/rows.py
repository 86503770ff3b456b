"""What the ledger stores. Rows are kept as JSON, so their fields are a stored format.

    state           accounts, open holds, runs, approvals     while it is open
    once-only keys  side effects and fundings                 for good, so that history can go and nothing repeats
    journal         every ``Logged`` row                      until it is pruned
    daily spend     totals by day and task                    for good
    outbox          alerts that are due                       until they are delivered

A day is a UTC day, counted from 1970.
"""

from functools import cache, lru_cache
from hashlib import blake2b
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

COST = "USD_MICROCENTS"
TOKENS = "TOKENS"
STEPS = "steps"
ACTIONS = "actions"
TIME = "milliseconds"
UNITS = {"cost": COST, "tokens": TOKENS, "steps": STEPS, "actions": ACTIONS, "seconds": TIME}

OTHERS = "(others)"  # in a `Tally`, all the names or runtimes for which it has no room
CYCLES = "cycles"  # as the journal names a Cycles client's run and runtime
ERASED = "(erased)"  # in place of a name or a target

LEASE_MS = 10_000
START_WITHIN_MS = 1000  # of its admission, a side effect begins or is admitted afresh

Per = Literal["day", "week", "month"]
PERS: tuple[Per, ...] = ("day", "week", "month")

# A budget is named by its unit or, if it is the cost of one period, by that period.
PER_OF_BUDGET: dict[str, Per] = {per: per for per in PERS}
CEILING_OF_BUDGET: dict[str, str] = {unit: name for name, unit in UNITS.items()} | dict.fromkeys(PERS, "cost")

Index = tuple[str | None, int, int | None]
TaskState = Literal["open", "paused", "closed"]
Once = Literal["task", "tenant"]  # within what a side effect happens once


def tenant_scope(tenant: str) -> str:
    return f"tenant:{tenant}"


def task_scope(tenant: str, task: str) -> str:
    return f"tenant:{tenant}/workflow:{task}"


def label_scope(tenant: str, label: str) -> str:
    return f"tenant:{tenant}/label:{label}"


def label_of(scope: str) -> str | None:
    below = scope.partition("/")[2]
    return below.removeprefix("label:") if below.startswith("label:") else None


def task_of_scope(scope: str) -> str | None:
    below = scope.partition("/")[2]
    return below.removeprefix("workflow:") if below.startswith("workflow:") and "/" not in below else None


@lru_cache(maxsize=1024)
def owner_key(text: str) -> str:
    """Stands for a task or a scope in a key that is kept for good, since the name itself may have to be erased."""
    return blake2b(text.encode(errors="surrogatepass"), digest_size=10).hexdigest()


def effect_key(task: str, stable_key: str, once: str = "task") -> str:
    """``once`` is as an ``Operation`` has it."""
    return f"{owner_key(task) if once == 'task' else once}/{stable_key}"


def funding_key(scope: str, funding_id: str) -> str:
    return f"{owner_key(scope)}/{owner_key(funding_id)}"


def erased_target(target: str) -> str:
    """The name under which the calls at a target go on counting, once it is erased."""
    return f"{ERASED} {owner_key(target)}"


class Row(Struct, tag_field="row", omit_defaults=True, kw_only=True):
    """A row is found by its tenant, its kind (the tag) and its key. A task's own rows have keys ``TASK/…``."""

    key: str

    def index(self) -> Index:
        """The group that a scan finds this row in, its rank there, and when it lapses."""
        return None, 0, None


@cache
def kind_of(row_type: type[Row]) -> str:
    return row_type.__struct_config__.tag  # type: ignore[return-value]


# State


class SteadyClock(Row, tag="clock", kw_only=True):
    """A tenant's steady time, as ``ledger.clock`` keeps it. An offset is what to add to a clock to get that time."""

    steady_ms: int
    wall_offset_ms: int = 0
    machine_wall_offset_ms: int = 0
    uptime_offsets_ms: dict[str, int] = {}  # by machine
    doubted: list[str] = []  # machines not heard from since a step, whose offsets may count time that was lost


class CyclesTerms(Struct, omit_defaults=True):
    """What the Cycles admin API has set on a budget."""

    overdraft: int = 0
    overage: str | None = None
    rollover: str | None = None
    period_start_ms: int | None = None
    period_end_ms: int | None = None
    created_ms: int | None = None
    updated_ms: int | None = None


class Budget(Struct, omit_defaults=True):
    """One unit at one scope, in all or for one period. With no limit it only counts."""

    limit: int | None = None
    spent: int = 0
    debt: int = 0
    held: int = 0
    in_flight: int = 0  # the part of `held` that running calls may soon give back
    top_up: int = 0  # the part of `limit` that is for this period only
    carried: int = 0  # the part of `used` that is no charge: debt from before, or less what a Cycles reset took off
    overrun: int = 0  # the debt that no lowered limit explains: it was carried in, or a charge passed its hold
    handed_on: int = 0  # of a past period: the debt that later ones took over
    frozen: bool = False
    short: bool = False  # a Cycles client spent more than could be charged; until funded, it may reserve no more
    terms: CyclesTerms | None = None
    estimates: int = 0  # holds in flight that are no upper bound
    lost_estimates: int = 0  # such calls that lost their replies, until they are adjusted
    alerted: tuple[int, ...] = ()  # the thresholds, in percent, that have fired
    debt_alerted: bool = False

    @property
    def used(self) -> int:
        return self.spent + self.debt

    @property
    def remaining(self) -> int | None:
        return None if self.limit is None else self.limit - self.spent - self.debt - self.held

    @property
    def room(self) -> int | None:
        """What would remain if the calls in flight gave all of their holds back."""
        return None if self.limit is None else self.limit - self.spent - self.debt - self.held + self.in_flight

    @property
    def past_limit(self) -> int:
        return 0 if self.limit is None else max(0, self.used - self.limit)

    @property
    def owed(self) -> int:
        """What the next period takes over. Spend that a higher limit had allowed is not owed."""
        return min(self.overrun, self.past_limit)

    @property
    def overdraft(self) -> int:
        return self.terms.overdraft if self.terms else 0

    def set_limit(self, limit: int | None) -> None:
        self.overrun = self.owed
        self.restart(limit, self.used)

    def restart(self, limit: int | None, used: int) -> None:
        """Put it at these figures. No charge is made or undone, so what ``used`` changes by is carried."""
        self.carried += used - self.used
        self.limit, self.short = limit, False
        self.spent = used if limit is None else min(used, limit)
        self.debt = used - self.spent


class Stop(Struct, frozen=True, omit_defaults=True):
    """A ceiling or a limit that bound."""

    ceiling: str
    scope: str
    target: str | None = None
    needed: int | None = None  # by the call that it refused, in the ledger's units
    left: int | None = None
    per: Per | None = None


class HeldBy(Struct, frozen=True, omit_defaults=True):
    """A cause that only the host can see, such as a changed skill. It stands for as long as this approval does."""

    cause: str
    approval: str | None
    detail: str = ""
    model: str | None = None  # that has no price


class Calendar(Struct, omit_defaults=True):
    """What ``rules.periods`` needs to tell a tenant's day from a wall clock that may be wrong."""

    wall_day: int | None = None  # while the wall clock is set back to a day that is over
    skew_ms: int = 0  # steady time less the wall clock, when the day last turned
    trusted_skew_ms: int = 0  # the same, when it last stayed so from one turn to the next


class Budgeted(Row, kw_only=True):
    """The budgets at one scope, which is its key."""

    budgets: dict[str, Budget] = {}
    day: int | None = None  # a tenant and a label also count cost by period, and those budgets are this day's


class Account(Budgeted, tag="account", kw_only=True):
    """A tenant, a task, or another Cycles scope. A task's budgets and targets count its descendants' work too."""

    state: TaskState = "open"  # its own: an ancestor's pause or close applies as well
    seq: int = 0
    created_ms: int = 0
    active_ms: int = 0

    # A tenant
    calendar: Calendar | None = None
    per: Per | None = None  # of its one cost limit
    label_limits: dict[str, dict[str, int]] = {}  # for each value of a label: by the label's key, then by budget
    alert_at: tuple[int, ...] | None = None  # the thresholds of all its alerts; None if it has no alert

    # A task
    task: str | None = None
    ancestors: tuple[str, ...] = ()  # its parent first
    labels: dict[str, str] = {}
    children: int = 0
    slice_depth: int = 0  # if an agent asked for it: how many levels it is below `agents_task`
    slices: int = 0  # the descendants whose `agents_task` it is
    creator: str | None = None  # the ID of the runtime key that made it
    approval: str | None = None  # a child has none, and goes by its root's
    per_target: int | None = None
    busiest_target: tuple[str, int] | None = None
    targets: int = 0
    running: int = 0
    running_below: int = 0
    vanished: str | None = None  # a run whose worker stopped answering, until it is back or another run begins
    unresolved: list[str] = []
    unconfirmed: tuple[str, ...] = ()  # its open questions: each a `Confirmation`'s key, a space and an ID
    to_adjust: tuple[str, ...] = ()  # its estimated calls that lost their replies
    refused_estimate: bool = False  # for the sake of such a call under one of its limits
    stops: tuple[Stop, ...] = ()  # the last call that each ceiling refused, until it would fit
    held: HeldBy | None = None
    last_status: str | None = None  # of the newest run, until a person acts on the task
    refusals: int = 0  # entries ever made, kept or not
    denials: int = 0
    erased_targets: bool = False  # some of its calls count under `erased_target`
    erased: bool = False  # with its label: it is closed, and opens no more runs
    former_id: str | None = None  # while rows are still under the ID that erasing took from it

    def budget(self, unit: str) -> Budget:
        """For a tenant's cost, the one that has its limit."""
        name = self.per if self.per and unit == COST else unit
        return self.budgets.get(name) or self.budgets.setdefault(name, Budget())

    @property
    def agents_task(self) -> str:
        """The nearest that no agent asked for. Its slices share its side effects, or a new one would repeat them."""
        return self.ancestors[self.slice_depth - 1] if self.slice_depth else self.task or ""

    def next_seq(self, now: int) -> int:
        self.seq += 1
        self.active_ms = now
        return self.seq

    @property
    def urgency(self) -> int:
        """2 if the task waits for a person, 1 if a ceiling may be in its way, else 0."""
        if self.unresolved or self.to_adjust or self.unconfirmed:
            return 2
        if self.state == "closed":
            return 0
        if self.state == "paused" or self.held or self.vanished:
            return 2
        if self.stops or self.refused_estimate or self.last_status == "incomplete":
            return 1
        for name, budget in self.budgets.items():
            if budget.limit is not None and is_used_up(name, budget):
                return 1
        return 0

    def index(self) -> Index:
        return (None, 0, None) if self.task is None else ("tasks", self.urgency << 40 | self.active_ms // 1000, None)


def is_used_up(name: str, budget: Budget) -> bool:
    """A ceiling of no actions only says that the task uses no tools."""
    room = budget.room
    return room is not None and room <= 0 and name in CEILING_OF_BUDGET and (name, budget.limit) != (ACTIONS, 0)


class LabelAccount(Budgeted, tag="label", kw_only=True):
    """The cost of all tasks with one label. It counts even with no limit, since one may be set later."""

    limits: dict[str, int] = {}  # its own, by budget
    replaced_by: str | None = None  # while it is being erased, the value that has its budgets

    def index(self) -> Index:
        return "limited" if self.limits else None, 0, None


class PastPeriods(Row, tag="past_periods", kw_only=True):
    """Keyed by the scope of a tenant or a label, and kept apart so that the row which each call writes is small."""

    periods: dict[Per, dict[int, Budget]] = {}  # by number, the one that was left longest ago first


class TaskName(Row, tag="task_name", kw_only=True):
    """Keyed by a task's ID in lower case, so that no two differ by case alone. Its group lists a task's children."""

    task: str
    parent: str | None = None
    seq: int = 0  # among its parent's children

    def index(self) -> Index:
        return self.parent, self.seq, None


class RetiredName(Row, tag="retired_name", kw_only=True):
    """Keyed by the ``owner_key`` of an erased task's ID in lower case, so that no new task takes that ID."""


class StoredApproval(Row, tag="approval", kw_only=True):
    """Keyed ``TASK/DIGEST``. The ledger doesn't read the document."""

    document: str


class TargetCount(Row, tag="target", kw_only=True):
    task: str
    name: str
    count: int = 0

    def index(self) -> Index:
        return self.task, self.count, None


class Tally(Row, tag="tally", kw_only=True):
    """Keyed ``TASK/``: running totals of a bounded size, so that a summary never reads the log."""

    start_ms: int
    width_ms: int = 100
    names: dict[str, list[int]] = {}  # "model:NAME" or "tool:NAME" -> calls, cost, tokens
    runtimes: dict[str, dict[int, int]] = {}  # runtime -> time bucket -> cost


class Question(Struct, omit_defaults=True, kw_only=True):
    """One call, with the arguments that a person is asked about."""

    id: str  # its call's stable key and, if that doesn't fix the arguments, "-" and their digest
    kind: str
    name: str
    target: str | None = None
    cost: int = 0
    details: str | None = None  # JSON
    once: Once = "task"
    asked_ms: int
    tasks: tuple[str, ...] = ()  # that ask it
    confirmed: bool | None = None  # the answer
    reason: str | None = None


class Confirmation(Row, tag="confirmation", kw_only=True):
    """Keyed by ``effect_key``: the questions about one call, until it has happened."""

    questions: list[Question]


# The journal


class Logged(Row, kw_only=True):
    """An entry of the journal. ``seq`` orders the entries of all kinds within the task."""

    task: str
    id: str
    seq: int
    at_ms: int
    key_id: str | None = None  # the key that asked: empty on a direct store, and None if 0.1.0 stored it
    key_name: str = ""
    erased: bool = False  # so a report that comes later must add no text

    def index(self) -> Index:
        return self.task, self.seq, None


class Used(Struct, omit_defaults=True):
    cost: int = 0
    tokens: int = 0
    steps: int = 0
    actions: int = 0
    ms: int = 0


class Pruned(Row, tag="pruned", kw_only=True):
    """Keyed ``TASK/``: what its pruned operations came to, so that its books can still be checked."""

    used: Used


class Run(Logged, tag="run", kw_only=True):
    runtime: str
    host: str
    approval: str | None = None
    implicit: bool = False
    state: Literal["running", "lapsed", "finished"] = "running"
    lease_until_ms: int = 0  # in steady time
    beat_ms: int = 0
    open: list[str] = []
    abandoned: list[str] = []  # what was open when its lease lapsed
    used: Used
    stop: Stop | None = None
    last_seq: int = 0
    ended_ms: int | None = None
    result: dict[str, Any] | None = None
    children_erased: bool = False  # so a result that comes later must say nothing of them

    def index(self) -> Index:
        return self.task, self.seq, self.lease_until_ms if self.state == "running" else None


# model: a step. tool: repeatable. effect, perform: a side effect by a host tool, or by `Task.perform`.
# own: the agent's own tool. replay, denial: actions that dispatched nothing.
OperationKind = Literal["model", "tool", "effect", "perform", "own", "replay", "denial"]
OperationState = Literal["held", "settled", "assumed", "uncertain", "released"]


class Operation(Logged, tag="operation", kw_only=True):
    """One attempt at one call: its hold, and then its charge. Each change after that also appends a ``Correction``.

    Attempts at the same side effect share ``effect``, its stable key.
    """

    run: str
    runtime: str
    host: str
    kind: OperationKind
    name: str
    state: OperationState
    caller_named: bool = False  # a repeatable `perform`, whose name is its caller's text and not the policy's
    day: int = 0  # of its admission, which decides the periods that it counts in
    target: str | None = None
    hold_cost: int = 0
    hold_tokens: int = 0
    estimated: bool = False  # its hold is no upper bound
    output_limit: int | None = None
    cost: int = 0
    tokens: int = 0
    rates: dict[str, int] = {}
    usage: dict[str, int] = {}
    failed: bool = False
    undispatched: bool = False  # its run never used the hold, so it counts as no step or action
    reported: bool = False  # its own run has said how it ended
    settled_ms: int | None = None
    request_id: str | None = None  # the provider's
    traceparent: str | None = None
    effect: str | None = None
    once: str = "task"  # or "tenant", or in a slice the `owner_key` of its `agents_task`
    deadline_ms: int | None = None
    skew_ms: int = 0  # add it to the deadline to get steady time
    spelling: str | None = None  # its target as written, where letter case may matter
    arguments: str | None = None  # JSON, kept only while it may have to be reconciled
    details: str | None = None  # JSON, for whoever confirms or reconciles it
    terms: dict[str, str] = {}  # as in `Effect`
    receipt: str | None = None  # JSON
    reconciled_by: str | None = None

    def ms_to_deadline(self, steady_ms: int) -> int:
        return max(0, (self.deadline_ms or 0) + self.skew_ms - steady_ms)


class Correction(Logged, tag="correction", kw_only=True):
    """A change to an operation that had ended. Its amounts are differences, and count on the operation's day."""

    operation: str
    run: str
    was: OperationState
    state: OperationState
    day: int
    cost: int = 0
    tokens: int = 0
    by: str | None = None  # None: the operation's own run
    reason: str | None = None


class Refusal(Logged, tag="refusal", kw_only=True):
    """A call that was not admitted. Keyed ``TASK/SLOT``, and a task has a fixed number of slots."""

    run: str
    runtime: str
    host: str
    kind: str
    name: str
    reason: str
    target: str | None = None
    stop: Stop | None = None
    count: int = 1  # the same refusal, again and again; `id` is the last one's
    last_ms: int | None = None


class Note(Logged, tag="note", kw_only=True):
    """What a person did to a task, or which skills a run chose. With an empty ``task``, what was done to a limit."""

    what: str
    by: str
    run: str | None = None
    detail: dict[str, Any] = {}


# Once-only keys


class Effect(Row, tag="effect", kw_only=True):
    """Keyed by ``effect_key``. It has all that a replay needs, from the attempt that counts."""

    task: str
    operation: str
    state: OperationState
    cost: int = 0  # its hold
    target: str | None = None
    spelling: str | None = None
    replayed_as: str | None = None  # with no spelling of its own: the first that got its receipt
    receipt: str | None = None  # JSON
    terms: dict[str, str] = {}  # by name, the digests of the values that a later call must repeat
    erased: bool = False


class Funding(Row, tag="funding", kw_only=True):
    """Keyed by ``funding_key``."""

    amounts: dict[str, int]  # by ceiling
    per: Per | None = None


# Daily spend


class SpendLine(Struct, array_like=True):
    kind: Literal["model", "tool"]
    name: str
    runtime: str
    key: str  # its name
    calls: int = 0
    tokens: int = 0
    cost: int = 0
    caller_named: bool = False  # as in `Operation`


class DailySpend(Row, tag="daily_spend", kw_only=True):
    """Keyed ``TASK/DAY``: a task's own settled calls. It has the labels, so that a report reads these rows alone."""

    task: str  # empty for Cycles clients' spend on no task
    day: int
    labels: dict[str, str] = {}
    lines: list[SpendLine] = []

    def index(self) -> Index:
        return "days", self.day, None


# The outbox


AlertType = Literal["threshold", "stopped", "unresolved", "unconfirmed", "debt"]
MAX_THRESHOLDS = 10
MAX_URL = 2000


class Alert(Struct, omit_defaults=True):
    """One receiver, and what it wants to hear of."""

    id: Annotated[str, Meta(pattern=r"^\w{1,64}\Z")]
    url: Annotated[str, Meta(max_length=MAX_URL)]
    secret: Annotated[str, Meta(max_length=128)]
    at: Annotated[tuple[Annotated[int, Meta(ge=1, le=100)], ...], Meta(max_length=MAX_THRESHOLDS)]  # percent
    types: Annotated[tuple[AlertType, ...], Meta(max_length=5)]
    labels: dict[str, str] = {}
    created_ms: int = 0
    waiting: int = 0  # its items in the outbox
    dropped: int = 0
    tried_ms: int | None = None
    failing: bool = False
    passed_test: str | None = None  # the last test's item, if that was delivered


class Alerts(Row, tag="alerts", kw_only=True):
    """A tenant has one such row, with an empty key."""

    by_id: dict[str, Alert] = {}


class AlertEvent(Struct, omit_defaults=True):
    type: AlertType | Literal["test"]
    scope: str = ""
    at_ms: int = 0  # if its rule knew no date, that of the first try
    task: str | None = None
    charged_task: str | None = None  # whose call took that scope past a threshold or into debt
    percent: int | None = None
    limit: int | None = None
    spent: int | None = None
    per: Per | None = None
    cause: str | None = None
    stop: Stop | None = None  # without its target
    operation: str | None = None  # as a person names it
    attempt: str | None = None


class OutboxItem(Row, tag="outbox", kw_only=True):
    """A message that is due, written in the transaction that caused it. Its key is the ID that every try sends."""

    alert: str
    event: AlertEvent
    send_at_ms: int  # in steady time
    tries: int = 0

    def index(self) -> Index:
        return self.alert, self.send_at_ms, None
