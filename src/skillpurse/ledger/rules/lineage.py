"""The accounts that a task's calls must fit: its own, its ancestors', its labels' and its tenant's."""

from collections.abc import Iterable, Iterator, Sequence

from skillpurse.ledger.labels import label_texts
from skillpurse.ledger.machine import RowName, Rows
from skillpurse.ledger.rows import (
    Account,
    Budgeted,
    Calendar,
    LabelAccount,
    RetiredName,
    label_of,
    label_scope,
    owner_key,
    task_scope,
    tenant_scope,
)
from skillpurse.ledger.rules import periods

_NO_LIMITS: dict[str, int] = {}


class Lineage:
    """As of the tenant's present day. A stop names the first account in ``paying`` of those that bind."""

    __slots__ = ("counting_tokens", "day", "labels", "paying", "root", "task", "tasks", "tenant")

    def __init__(self, rows: Rows, task: Account, now: int) -> None:
        self.task = task
        self.tenant = tenant_account(rows, now)
        self.day = day_of(self.tenant)
        if task.ancestors or task.labels:
            rows.expect(_names_above(rows.tenant, task))
        self.tasks = with_ancestors(rows, task)
        self.root = self.tasks[-1]
        self.labels = [label_account(rows, self.tenant, key, value) for key, value in task.labels.items()]
        self.paying: list[Budgeted] = [*self.tasks, *self.labels, self.tenant]
        self.counting_tokens = [*self.tasks, self.tenant]


def lineage_of(rows: Rows, task: Account, now: int) -> Lineage:
    lineage: Lineage | None = rows.worked_out.get(task.key)
    if lineage is None:
        lineage = Lineage(rows, task, now)
        rows.remember(task.key, lineage, lineage.paying)
    return lineage


def task_account(rows: Rows, task: str) -> Account | None:
    return rows.get(Account, task_scope(rows.tenant, task))


def is_retired(rows: Rows, task: str) -> bool:
    return rows.get(RetiredName, owner_key(task.lower())) is not None


def with_ancestors(rows: Rows, task: Account) -> list[Account]:
    """The task first, and its root last."""
    tasks = [task]
    for name in task.ancestors:
        tasks.append(rows.need(Account, task_scope(rows.tenant, name)))
    return tasks


def halted(tasks: Sequence[Account]) -> Account | None:
    """Of a task and its ancestors, one that is closed, or else one that is paused."""
    paused = None
    for task in tasks:
        if task.state == "closed":
            return task
        if task.state == "paused":
            paused = paused or task
    return paused


def scopes_above(tenant: str, task: Account) -> tuple[str, ...]:
    """Those between a task and its tenant. They never change."""
    ancestors = [task_scope(tenant, name) for name in task.ancestors]
    return *ancestors, *(label_scope(tenant, label) for label in label_texts(task.labels))


def _names_above(tenant: str, task: Account) -> Iterator[RowName]:
    """A generator, so that it costs nothing on a store that loads no rows early."""
    yield from names_of_scopes(scopes_above(tenant, task))


def names_of_scopes(scopes: Iterable[str]) -> Iterator[RowName]:
    return ((Account if label_of(scope) is None else LabelAccount, scope) for scope in scopes)


def tenant_account(rows: Rows, now: int) -> Account:
    """The tenant's account, in the periods that ``now`` is in."""
    account = rows.get(Account, tenant_scope(rows.tenant))
    if account is None or account.calendar is None or account.day is None:
        account = account or Account(key=tenant_scope(rows.tenant), created_ms=now)
        account.calendar = Calendar()
        periods.start(account, now // periods.DAY_MS)
    elif (day := periods.tell_day(account.calendar, account.day, now, rows.steady_ms)) != account.day:
        periods.turn(rows, account, day, account.calendar)
    return account


def day_of(tenant: Account) -> int:
    assert tenant.day is not None
    return tenant.day


def label_account(rows: Rows, tenant: Account, key: str, value: str) -> LabelAccount:
    """The label's account, in the tenant's periods, and under the limits that apply to it now.

    A limit for each value is kept at the tenant alone, so setting one costs the same for any number of customers.
    """
    scope, day = label_scope(rows.tenant, f"{key}={value}"), day_of(tenant)
    if (account := rows.get(LabelAccount, scope)) is None:
        account = LabelAccount(key=scope)
        periods.start(account, day)
    elif account.replaced_by is not None:
        return label_account(rows, tenant, key, account.replaced_by)
    elif account.day != day:
        assert tenant.calendar is not None
        periods.turn(rows, account, day, tenant.calendar)
    limits = tenant.label_limits.get(key, _NO_LIMITS)
    if account.limits:
        limits = limits | account.limits
    for name, budget in account.budgets.items():
        limit = limits[name] + budget.top_up if name in limits else None
        if budget.limit != limit:
            budget.set_limit(limit)
    return account


def account_at(rows: Rows, tenant: Account, scope: str) -> Budgeted:
    if scope == tenant.key:
        return tenant
    if (label := label_of(scope)) is None:
        return rows.need(Account, scope)
    key, _, value = label.partition("=")
    return label_account(rows, tenant, key, value)
