"""The calls of one batch share what they work out about their accounts. That must change no answer and no row."""

import random

import pytest

from skillpurse.ledger.machine import Rows
from skillpurse.ledger.rows import COST, Account, tenant_scope
from skillpurse.ledger.rules.admission import Admit
from skillpurse.ledger.rules.runs import OpenRun
from skillpurse.ledger.rules.tasks import CreateTask
from tests.ledger.simulation.history import history_of
from tests.ledger.simulation.plain_books import TENANT
from tests.support.memory_store import MemoryStore


def played_in_large_batches(history, seed):
    store, chance, outcomes, waiting = MemoryStore(TENANT), random.Random(seed), [], []
    for commands, reading in history:
        waiting += commands
        if chance.random() < 0.08:
            outcomes += store.apply(waiting, reading)
            waiting = []
    return outcomes, list(store.lines())


@pytest.mark.parametrize("seed", range(20))
def test_a_history_is_the_same_if_nothing_is_shared(seed, monkeypatch):
    history = history_of(seed, monkeypatch)
    shared = played_in_large_batches(history, seed)
    monkeypatch.setattr(Rows, "remember", lambda *_: None)
    assert shared == played_in_large_batches(history, seed)


def test_two_tasks_that_make_a_tenants_first_calls_in_one_batch_hold_on_one_account():
    store = MemoryStore(TENANT)
    for task in ("a", "b"):
        creation = CreateTask(task=task, id=task, by="test", ceilings={"cost": 100})
        store.apply([creation, OpenRun(task=task, run="r", runtime="test", host="here")], 1000)
    calls = [("a", 0), ("b", 2), ("a", 3)]
    store.apply(
        [Admit(task=task, run="r", id=f"n{cost}", kind="tool", name="n", cost=cost) for task, cost in calls], 1000
    )
    assert store.get(Account, tenant_scope(TENANT)).budgets[COST].held == 5
