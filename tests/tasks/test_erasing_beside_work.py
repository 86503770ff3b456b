"""Erasing a task that is at work: it ends, and a call that was admitted before it leaves no text."""

import contextlib
import itertools
import json
import time

import httpx2
import pytest

from skillpurse import Task
from skillpurse.errors import CeilingReached
from skillpurse.ledger.client import Ledger, new_id
from skillpurse.ledger.rules.admission import Admit
from skillpurse.ledger.rules.settlement import Adjust, Reconcile
from skillpurse.ledger.rules.tasks import Confirm
from skillpurse.tasks import erasing
from tests.support import cycles
from tests.support.console import Worker
from tests.support.desk import mail
from tests.support.upkeep import TEXT, lose_reply, never, where_found


@pytest.fixture
def before_each_step(monkeypatch):
    """``before_each_step(act)`` has an erasure call ``act(command)`` before each write, of four rows at most."""
    apply = erasing.apply_and_rest
    monkeypatch.setattr(erasing, "AT_ONCE", 4)
    monkeypatch.setattr("skillpurse.tasks.pruning.AT_ONCE", 4)
    monkeypatch.setattr("skillpurse.tasks.pruning.REST", 0)

    def install(act):
        def act_and_apply(ledger, command):
            act(command)
            return apply(ledger, command)

        monkeypatch.setattr(erasing, "apply_and_rest", act_and_apply)

    return install


@pytest.mark.parametrize("once", ["task", "tenant"])
def test_it_ends_though_its_task_makes_calls_faster_than_it_erases_them(desk, any_store, before_each_step, once):
    desk.set(any_store.env)
    desk.create("", cost="100")
    task, later = Task("t"), []
    for number in range(3):
        task.perform(f"{TEXT} {number}", lambda _: TEXT, cost="0.01", target=f"{TEXT}-{number}", once=once)

    def make_calls(_):
        assert len(later) < 2000, "The erasure is chasing the new calls."
        for _ in range(6):
            name = f"zz-{len(later):04}"  # each sorts after all that went before
            task.perform(name, later.append, cost="0.01", target=name, once=once)

    before_each_step(make_calls)
    desk("task", "erase", "t")
    assert where_found(desk, any_store, TEXT) == []
    assert desk.json("report")["total"]["cost"] == f"{(3 + len(later)) / 100:.2f}"
    desk("store", "check")


@pytest.mark.parametrize("any_store", ["sqlite"], indirect=True)
def test_it_ends_though_questions_are_answered_faster_than_it_erases_them(desk, any_store, before_each_step):
    desk.set(any_store.env)
    desk.create("", cost="1")
    ledger, numbers = any_store.ledger(), itertools.count()
    worker = Worker(ledger, "t")

    def ask_and_deny(_):
        for _ in range(6):
            number = next(numbers)
            assert number < 3000, "The erasure is chasing the new questions."
            name = f"{number:032x}"
            ledger.apply(
                Admit(**worker.ids, id=name, kind="effect", name="n", effect=name, question=name, once="tenant")
            )
            ledger.apply(Confirm(task="t", id=new_id(), by="test", question=name, confirmed=False))

    before_each_step(ask_and_deny)
    desk("task", "erase", "t")


def two_calls(ledger, task, event):
    """They are in flight, or in the state that the event needs. Returns what makes it happen."""
    worker, said = Worker(ledger, task), json.dumps(TEXT)
    named = worker.call(TEXT, "0.01", kind="tool", report=None, caller_named=True, target=TEXT, details=said)
    effect = worker.call("send", "0.01", kind="effect", report=None, target=f"{TEXT}2", arguments=said)
    by_a_person = {"id": new_id(), "by": "test", "task": task}
    if event == "reconciled":
        worker.settle(effect, "0", "unknown")
        return lambda: ledger.apply(Reconcile(**by_a_person, operation=effect, happened=True, receipt=said))
    if event == "adjusted":
        worker.settle(named, "0.01")
        return lambda: ledger.apply(Adjust(**by_a_person, operation=named, cost=5))
    if event == "run ends":
        return lambda: worker.finish(status="held", held_by="denied", reason=TEXT)
    return lambda: [worker.settle(call, "0.01", event, receipt=said, request_id=TEXT) for call in (named, effect)]


@pytest.mark.parametrize("event", ["happened", "unknown", "undispatched", "reconciled", "adjusted", "run ends"])
def test_a_call_that_ends_at_any_step_of_it_leaves_no_text(desk, any_store, before_each_step, event):
    desk.set(any_store.env)
    desk.create("", "--per-target", "99", cost="90", task="top")
    for step in itertools.count():
        desk.create(None, "--parent", "top", cost="1", task=f"t{step}")
        pending = {step: two_calls(any_store.ledger(), f"t{step}", event)}
        steps = itertools.count()
        before_each_step(lambda _, pending=pending, steps=steps: pending.pop(next(steps), lambda: None)())
        desk("task", "erase", f"t{step}")
        if pending:  # the erasure had fewer steps
            pending[step]()
            break
    assert step > 3 and where_found(desk, any_store, TEXT) == []
    desk("store", "check")


def test_a_side_effect_that_another_task_takes_over_meanwhile_keeps_its_receipt(desk, any_store, before_each_step):
    desk.set(any_store.env)
    desk.create("", cost="1")
    desk.create(None, cost="1", task="other")
    lose_reply(Task("t"), "mail", once="tenant", timeout=0.01)
    time.sleep(1.1)  # until its deadline has passed
    desk("task", "reconcile", "t", "mail", "--not-happened")
    taken_over = []

    def take_over(command):
        if any(row.kind == "effect" for row in getattr(command, "found", ())):
            taken_over.append(Task("other").perform("mail", lambda _: "kept", once="tenant"))

    before_each_step(take_over)
    desk("task", "erase", "t")
    assert taken_over == [Task("other").perform("mail", never, once="tenant")] == ["kept"]


@pytest.mark.parametrize("erased", ["during the run", "after it"])
@pytest.mark.parametrize("domain", ["denied.example", "example.com"], ids=["denied", "past per_target"])
def test_a_sub_agents_target_leaves_its_parents_result(desk, any_store, domain, erased):
    desk.set(any_store.env)
    desk.create_mailer("", "--per-target", "1", cost="5")
    with (
        contextlib.suppress(CeilingReached),
        Task("t").run() as run,
        httpx2.Client(base_url=run.url, trust_env=False, timeout=60) as http,
    ):
        child = http.post("/children", json={"name": "kid", "cost": "1"}, headers=bearer(run.token)).json()
        for ticket in "12":
            http.post("/tools/send_reply", json=mail(ticket, f"{TEXT}@{domain}"), headers=bearer(child["token"]))
        if erased == "during the run":
            desk("task", "erase", "t.kid")
    if erased == "after it":
        desk("task", "erase", "t.kid")
    assert TEXT in json.dumps(run.result) and where_found(desk, any_store, TEXT) == []
    assert desk.json("task", "log", "t")["runs"][0]["status"] == run.result.status
    desk("task", "log", "t")


@pytest.mark.parametrize(("ceiling", "scope"), [("context", "tenant:default/workflow:t"), ("repeats", None)])
def test_a_parents_result_keeps_a_stop_that_only_its_host_saw(desk, ceiling, scope):
    desk.create("", cost="1")
    desk.create(None, "--parent", "t", cost="1", task="t.kid")
    stop = {"ceiling": ceiling, "target": "private", "scope": scope}
    with contextlib.closing(Ledger.open()) as ledger:
        Worker(ledger, "t").finish(status="incomplete", stopped_by=stop, children=[{"task": "t.kid"}])
    desk("task", "erase", "t.kid")
    [run] = desk.json("task", "log", "t")["runs"]
    assert (run["status"], run["stopped_by"]) == ("incomplete", stop | {"target": None})
    assert ceiling in desk("task", "log", "t").out


def test_by_label_a_parents_result_loses_a_stop_that_names_its_child(desk):
    desk.create("", cost="1")
    desk.create(None, "--parent", "t", "--label", "customer=acme", cost="1", task=TEXT)
    stop = {"ceiling": "cost", "target": None, "scope": f"tenant:default/workflow:{TEXT}"}
    with contextlib.closing(Ledger.open()) as ledger:
        Worker(ledger, "t").finish(status="incomplete", stopped_by=stop, children=[{"task": TEXT}])
    desk("task", "erase", "--label", "customer=acme")
    assert TEXT not in desk("store", "export").out


@pytest.mark.parametrize("ending", [{"status": "unavailable"}, {"status": "held", "held_by": "denied"}])
def test_a_run_that_could_not_list_its_children_loses_their_targets_too(desk, ending):
    desk.create("", cost="1")
    desk.create(None, "--parent", "t", cost="1", task="t.kid")
    with contextlib.closing(Ledger.open()) as ledger:
        Worker(ledger, "t").finish(**ending, children=[], denied=[{"target": TEXT}])
    desk("task", "erase", "t.kid")
    assert TEXT not in desk("store", "export").out


def bearer(token):
    return {"authorization": f"Bearer {token}"}


@pytest.mark.parametrize("erased", ["before it ends", "after it ends"])
@pytest.mark.parametrize("ending", ["commit", "release"])
def test_a_reservations_ending_leaves_no_text_and_still_replays(desk, served, ending, erased):
    desk.set(served.env)
    desk.create("", cost="1")
    with cycles.connect(served.address) as http:
        caller = cycles.Caller(http, "default", served.key)
        held = caller.hold(5, workflow="t", metadata={"a": TEXT})

        def end(key=TEXT):
            if ending == "commit":
                return caller.commit(held, 5, idempotency_key=key, metadata={"a": TEXT})
            return caller.step(held, "release", idempotency_key=key, reason=TEXT)

        if erased == "before it ends":
            desk("task", "erase", "t")
        first = cycles.ok(end())
        if erased == "after it ends":
            desk("task", "erase", "t")
        assert where_found(desk, served, TEXT) == []
        desk("task", "erase", "t")
        assert cycles.ok(end()) == first and cycles.error(end("another"))[1] == "RESERVATION_FINALIZED"
