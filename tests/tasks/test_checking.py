"""``store check`` on books that are broken in each way."""

import contextlib
import json
import sqlite3

import pytest

from skillpurse import Task, Unconfirmed
from skillpurse.ledger.client import Ledger
from skillpurse.ledger.rules.admission import Admit
from skillpurse.ledger.rules.runs import OpenRun
from tests.support.stores import serve
from tests.support.upkeep import lose_reply, never, prune_all

COST = "$.budgets.USD_MICROCENTS"
TASK, ROOT, TENANT = (f"kind = 'account' AND key = 'tenant:default{x}'" for x in ("/workflow:t.kid", "/workflow:t", ""))


def changed(where, path, value):
    return f"UPDATE skillpurse_ledger SET body = json_set(body, '{path}', {value}) WHERE {where}"


def lost(where):
    return f"DELETE FROM skillpurse_ledger WHERE {where}"


BREAKS = {
    changed(TASK, f"{COST}.spent", 1): "t.kid has spent $0.00000001, but its log adds up to $0.03",
    changed(ROOT, f"{COST}.spent", 1): "workflow:t has spent",
    changed(TENANT, f"{COST}.spent", 1): "tenant:default has spent",
    changed(TENANT, "$.budgets.month.spent", 1): "In its latest month",
    changed("kind = 'label'", f"{COST}.spent", 1): "customer=acme has spent",
    changed("kind = 'label'", "$.budgets.week.spent", 1): "In its latest week",
    changed(TASK, "$.budgets.actions.spent", 9): "9 actions",
    changed(TASK, "$.budgets.TOKENS", "json('{\"spent\": 4}')"): "4 tokens",
    changed(TASK, f"{COST}.held", 0): "t.kid holds",
    changed("kind = 'label'", f"{COST}.in_flight", 0): "has in flight",
    changed(TASK, "$.unresolved", "json('[]')"): "doesn't list its unresolved",
    changed(ROOT, "$.unresolved", "json('[\"x\"]')"): "lists x as unresolved",
    changed(ROOT, "$.to_adjust", "json('[\"x\"]')"): "lists x as having lost",
    changed("kind = 'operation' AND body LIKE '%settled%'", "$.cost", 5): "its log adds up to",
    changed("kind = 'daily_spend'", "$.lines[0][6]", 5): "The daily spend of",
    changed("kind = 'daily_spend'", "$.labels.customer", "'other'"): "other labels",
    changed("kind = 'pruned'", "$.used.cost", 5): "its log adds up to",
    changed("kind = 'effect'", "$.state", "'released'"): "could repeat",
    changed("kind = 'effect'", "$.state", "'held'"): "has an open side effect",
    changed("kind = 'run'", "$.open", "json('[]')"): "no run will end",
    changed("kind = 'run'", "$.open", "json('[\"x\"]')"): "lists x as in flight",
    "UPDATE skillpurse_ledger SET body = '{' WHERE kind = 'tally'": "can't be read",
    "UPDATE skillpurse_ledger SET due_ms = NULL WHERE kind = 'run'": "indexed under other values",
    lost("kind = 'operation' AND body LIKE '%settled%'"): "its log adds up to $0.01",
    lost("kind = 'daily_spend'"): "The daily spend of",
    lost("kind = 'effect'"): "could repeat",
    lost("kind = 'funding'"): "could be funded again",
    lost("kind = 'run'"): "has lost its run",
    lost("kind = 'approval'"): "has lost its approval",
    lost("kind = 'confirmation'"): "question that is missing",
    lost("kind = 'task_name'"): "not among the tasks' names",
    lost("kind = 'label'"): "customer=acme has entries, and no account",
    lost(ROOT): "has a name, and no account",
}


def fill(desk):
    desk.create("", "--label", "customer=acme", cost="1")
    desk.create(None, "--parent", "t", cost="1", task="t.kid")
    task = Task("t.kid")
    task.perform("pruned", lambda _: None, cost="0.01")
    prune_all(desk)
    desk("task", "fund", "t", "--cost", "1")
    task.perform("kept", lambda _: None, cost="0.02")
    lose_reply(task, "lost", cost="0.04")
    with pytest.raises(Unconfirmed):
        task.perform("asked", never, confirm=True, wait=0)
    with contextlib.closing(Ledger.open()) as ledger:
        ledger.apply(OpenRun(task="t", run="r", runtime="test", host="here"))
        ledger.apply(Admit(task="t", run="r", id="held", kind="model", name="m", cost=8))
    desk("task", "pause", "t")  # which moves the tail into the table, where the rows are broken


def test_each_way_of_breaking_the_books_is_found(desk):
    fill(desk)
    assert "add up: 2 task(s)" in desk("store", "check").out
    for number, (statement, problem) in enumerate(BREAKS.items()):
        broken = desk.work / f"{number}.db"
        with contextlib.closing(sqlite3.connect(desk.home.store)) as sound:
            sound.execute("VACUUM INTO ?", (str(broken),))
        with contextlib.closing(sqlite3.connect(broken, isolation_level=None)) as db:
            assert db.execute(statement).rowcount, statement
        desk.set({"SKILLPURSE_STORE": str(broken)})
        assert problem in desk("store", "check", code=1).out, statement


def test_postgres_is_checked_directly_and_through_a_server(desk, postgres, postgres_url):
    desk.set({"SKILLPURSE_STORE": postgres_url})
    fill(desk)
    postgres.sql(lost("kind = 'daily_spend'"), postgres_url)
    direct = json.loads(desk("store", "check", "--json", code=1).out)
    with serve(postgres_url) as served:
        desk.set(served.env)
        assert desk.json("store", "check", code=1)["problems"] == direct["problems"] and not direct["ok"]


def test_a_store_that_is_not_there_does_not_pass(desk):
    for words in (("store", "check"), ("store", "prune", "--older-than", "1d"), ("task", "erase", "--label", "a=b")):
        assert "There is no store" in desk(*words, code=2).err
