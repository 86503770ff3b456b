"""Erasing: a marker goes into every free text, and must then be found nowhere."""

import contextlib
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from skillpurse import Task, Unconfirmed, Unresolved
from skillpurse.errors import CeilingReached, Denied, Held
from skillpurse.ledger.client import Ledger
from skillpurse.ledger.rules.spend import MAX_LINES
from skillpurse.tasks import erasing
from skillpurse.tasks.conversations import conversations_folder
from tests.support import cycles
from tests.support.console import Worker
from tests.support.desk import RECONCILE, mail, wire_agent
from tests.support.stores import serve
from tests.support.upkeep import MARK, TEXT, direct, lose_reply, never, prune_all, where_found

NAME = f"{MARK}name"  # in the label's value, and in IDs and keys' names
LABEL = f"customer={NAME} & Co"
ROOT, CHILD = f"{NAME}-1", f"{NAME}-1.kid"


@pytest.fixture
def receiver():
    """It refuses every connection, so that alerts stay in the outbox."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{closed.getsockname()[1]}/"


def plant(desk, store, receiver):
    """Two tasks of the customer's under one that is not, with a bystander beside them."""
    desk.set(store.env)
    why = ("--reason", f"{TEXT} reason")
    desk.create_mailer(RECONCILE)
    desk("alert", "add", receiver, "--at", "1", "--label", LABEL)
    desk.create(None, "--per-target", "3", cost="9", task="top")
    desk.create(None, "--parent", "top", "--label", LABEL, cost="2", task=ROOT)
    desk.create(None, "--parent", ROOT, "--per-target", "1", cost="1", task=CHILD)
    desk.create(None, "--label", "customer=other", cost="1", task="bystander")
    Task("bystander").perform("kept", lambda _: "kept receipt", cost="0.03", target="kept target")
    desk("limit", "set", LABEL, "--cost", "5", "--per", "month", "--reason", NAME)
    desk("limit", "fund", LABEL, "--cost", "1", "--per", "month", "--id", f"{NAME}-invoice", "--reason", NAME)
    for words in (["fund", ROOT, "--cost", "1", "--id", f"{TEXT}-invoice"], ["pause", ROOT], ["resume", ROOT]):
        desk("task", *words, *why)

    root, child, said = Task(ROOT), Task(CHILD), {"cost": "0.01", "details": {"to": TEXT}}
    root.perform(f"{TEXT} own", lambda _: TEXT, target=f"{TEXT}-A", **said)
    root.perform(f"{TEXT} own", never, target=f"{TEXT}-A", **said)
    child.perform(f"{TEXT} shared", lambda _: TEXT, target=f"{TEXT}-b", once="tenant", **said)
    with pytest.raises(CeilingReached):
        child.perform(f"{TEXT} refused", never, target=f"{TEXT}-b")
    for name, once in [("open", "tenant"), ("yes", "task"), ("no", "task"), ("shared no", "tenant")]:
        with pytest.raises(Unconfirmed):
            root.perform(f"{TEXT} {name}", never, target=TEXT, once=once, confirm=True, wait=0, **said)
        if name != "open":
            desk("task", "confirm", ROOT, f"{TEXT} {name}", *why, *(["--deny"] if "no" in name else []))

    def sending(ticket, to):
        return f"tool=send_reply={json.dumps(mail(f'{TEXT}{ticket}', to, TEXT))}"

    desk(*wire_agent(sending(1, f"{TEXT}@example.com"), task=ROOT))
    desk(*wire_agent(sending(2, f"{TEXT}@denied.example"), task=ROOT))
    desk(*wire_agent(*[sending(n, f"{TEXT}2@example.com") for n in (3, 4)], task=CHILD), code=124)
    for name in ("decided", "lost"):
        lose_reply(root, f"{TEXT} {name}", target=f"{TEXT}-{name}", **said)
    desk("task", "reconcile", ROOT, f"{TEXT} decided", "--happened", "--receipt", TEXT, *why)
    first = desk.json("task", "log", ROOT)["operations"][0]["attempt"]
    desk("task", "adjust", ROOT, first, "--cost", "0.02", *why)
    desk(*wire_agent(task="top"))

    desk("key", "create", "--role", "agent", "--task", CHILD, "--name", f"{NAME} agent")
    desk("key", "create", "--role", "viewer", "--label", LABEL, "--name", f"{NAME} viewer")
    secret = desk("key", "create", "--role", "setup", "--task", ROOT, "--name", f"{NAME} worker").out.strip()
    with serve(direct(store)) as served, cycles.connect(served.address) as http:
        caller, about = cycles.Caller(http, "default", secret), {"workflow": ROOT, "metadata": {"a": TEXT}}
        below = {"scope": f"tenant:default/workflow:{ROOT}/agent:x", "unit": cycles.USD, "metadata": {"a": TEXT}}
        cycles.ok(
            cycles.Caller(http, "default", served.key).post(
                "/v1/admin/budgets", below | {"allocated": cycles.amount(9)}
            ),
            201,
        )
        action = cycles.ACTION | {"tags": [TEXT]}
        held = caller.hold(5, **about, agent="x", dimensions={"a": TEXT}, idempotency_key=TEXT, action=action)
        cycles.ok(caller.commit(held, 5, idempotency_key=f"{TEXT}2", metadata={"a": TEXT}))
        cycles.ok(caller.step(caller.hold(5, **about), "release", reason=TEXT))
        cycles.ok(caller.event(1, **about), 201)
        cycles.ok(caller.decide(1, **about))
    with contextlib.closing(Ledger.open()) as ledger:
        (folder := conversations_folder(ledger, CHILD)).mkdir(parents=True)
    (folder / "session.jsonl").write_text(TEXT)
    desk("store", "check")


def totals(desk):
    return [desk.json("report", "--by", name) for name in ("month", "tool", "runtime")], desk.show("top")["ceilings"][
        "cost"
    ]


def test_no_text_is_left_and_the_task_goes_on_with_nothing_repeated(desk, any_store, receiver):
    plant(desk, any_store, receiver)
    before, mails = totals(desk), len(desk.outbox())
    assert len(where_found(desk, any_store, TEXT)) > 30
    assert desk.json("task", "erase", ROOT)["tasks"] == [ROOT, CHILD]
    assert where_found(desk, any_store, TEXT) == [] and totals(desk) == before
    desk("store", "check")
    for task in (ROOT, CHILD, "top"):
        desk("task", "log", task), desk("task", "show", task), desk.json("task", "log", task)

    root, said = Task(ROOT), {"cost": "0.01", "details": {"to": TEXT}}
    assert root.perform(f"{TEXT} own", never, target=f"{TEXT}-A", **said) is None
    assert Task("bystander").perform(f"{TEXT} shared", never, target=f"{TEXT}-b", once="tenant", **said) is None
    assert Task("bystander").perform("kept", never, cost="0.03", target="kept target") == "kept receipt"
    for error, name, target in [(Unresolved, "lost", f"{TEXT}-lost"), (Denied, "no", TEXT), (Unconfirmed, "yes", TEXT)]:
        with pytest.raises(error):
            root.perform(f"{TEXT} {name}", never, target=target, confirm=name != "lost", wait=0, **said)
    for task, target in [(Task(CHILD), f"{TEXT}-b"), (Task("top"), f"{TEXT}-A")]:
        with pytest.raises(CeilingReached, match="per_target"):
            task.perform("one more", never, target=target)
    with pytest.raises(Unresolved), root.run() as run:
        receipts = [run.call("send_reply", mail(f"{TEXT}1", f"{TEXT}@example.com", TEXT))]
    assert "erased" in receipts[0] and len(desk.outbox()) == mails
    desk("task", "fund", ROOT, "--cost", "1", "--id", f"{TEXT}-invoice")
    assert desk.show(ROOT)["ceilings"]["cost"]["limit"] == "3.00"
    desk("task", "create", ROOT, "--cost", "1", code=2)


@pytest.mark.parametrize("pruned", [False, True])
def test_by_label_no_name_is_left_either_and_no_id_gets_a_fresh_allowance(desk, any_store, receiver, pruned):
    plant(desk, any_store, receiver)
    before, [spend] = totals(desk), desk.json("report", "--by", "customer", "--label", LABEL)["rows"]
    if pruned:
        prune_all(desk)
    done = desk.json("task", "erase", "--label", LABEL)
    assert where_found(desk, any_store, MARK) == [] and totals(desk) == before
    assert (len(done["tasks"]), done["keys_revoked"]) == (2, 3)
    [renamed] = desk.json("report", "--by", "customer", "--label", done["label"])["rows"]
    assert renamed == spend | {"customer": done["label"].partition("=")[2]}
    assert [(one["label"], one["limit"]) for one in desk.json("limit", "list")["limits"]] == [(done["label"], "6.00")]
    desk("store", "check")

    [(task, lost)] = [(task, one) for task in done["tasks"] for one in desk.show(task)["unresolved"]]
    desk("task", "reconcile", task, lost["operation"], "--happened", "--receipt", TEXT)
    assert desk.show(task)["state"] == "closed" and desk.cost("top")[1] == "0.00"
    desk("task", "log", task), desk("task", "list"), desk("store", "check")
    assert "No task" in desk("task", "erase", "--label", LABEL).out
    for again in (ROOT, CHILD.upper()):
        assert "erased" in desk("task", "create", again, "--cost", "1", "--if-absent", code=2).err
    with serve(direct(any_store)) as served, cycles.connect(served.address) as http:
        caller, scope = cycles.Caller(http, "default", served.key), f"tenant:default/workflow:{ROOT}"
        made = caller.post("/v1/admin/budgets", {"scope": scope, "unit": cycles.USD, "allocated": cycles.amount(9)})
        assert cycles.error(made)[1] == cycles.error(caller.reserve(1, workflow=ROOT))[1] == "BUDGET_CLOSED"
    assert where_found(desk, any_store, MARK) == []

    said = {"cost": "0.01", "details": {"to": TEXT}, "target": f"{TEXT}-b"}
    assert Task("bystander").perform(f"{TEXT} shared", never, once="tenant", **said) is None
    desk("limit", "set", LABEL, "--cost", "5", "--per", "month")
    desk("limit", "fund", LABEL, "--cost", "1", "--per", "month", "--id", f"{NAME}-invoice")
    assert desk.json("limit", "list", LABEL)["limits"][0]["limit"] == "5.00"


@pytest.mark.parametrize("any_store", ["sqlite"], indirect=True)
def test_an_erasure_that_is_interrupted_at_any_step_leaves_whole_books_and_goes_on(
    desk, any_store, receiver, monkeypatch
):
    plant(desk, any_store, receiver)
    before, apply, done = totals(desk), erasing.apply_and_rest, set()

    def interrupt_after_each_new_step(ledger, command):
        outcome = apply(ledger, command)
        step = type(command), getattr(command, "name", None), str(getattr(command, "found", ""))
        if step in done or "note" in step[2]:  # each try adds a note
            return outcome
        done.add(step)
        raise KeyboardInterrupt

    monkeypatch.setattr(erasing, "apply_and_rest", interrupt_after_each_new_step)
    monkeypatch.setattr("skillpurse.tasks.pruning.AT_ONCE", 6)
    monkeypatch.setattr("skillpurse.tasks.pruning.REST", 0)
    with contextlib.closing(Ledger.open()) as ledger:
        while True:
            with contextlib.suppress(KeyboardInterrupt):
                erasing.erase_label(ledger, LABEL, "test")
                break
            desk("store", "check"), desk("task", "list")
            assert "being erased" in desk("task", "create", "new", "--cost", "1", "--label", LABEL, code=2).err
    assert len(done) > 10 and where_found(desk, any_store, MARK) == [] and totals(desk) == before


@pytest.mark.parametrize("by_label", [False, True])
def test_a_call_in_flight_is_charged_and_leaves_no_receipt(desk, any_store, by_label):
    desk.set(any_store.env)
    desk.create("", "--label", LABEL, cost="1", task=ROOT)
    began, may_end = threading.Event(), threading.Event()

    def send(_):
        began.set()
        return may_end.wait(60) and TEXT

    with ThreadPoolExecutor() as pool:
        call = pool.submit(Task(ROOT).perform, TEXT, send, cost="0.25", target=TEXT)
        assert began.wait(60)
        if by_label:
            with pytest.raises(Held, match="in flight"):
                erasing.erase_label(any_store.ledger(), LABEL, "test", wait_s=0)
        else:
            desk("task", "erase", ROOT)
        may_end.set()
    assert call.result() == TEXT
    if by_label:
        desk("task", "erase", "--label", LABEL)
    assert where_found(desk, any_store, TEXT) == [] and desk.json("report")["total"]["cost"] == "0.25"
    desk("store", "check")


def test_a_repeatable_performs_name_goes_and_a_tools_name_stays(desk, any_store):
    desk.set(any_store.env)
    desk.create("", cost="1")
    for number in range(MAX_LINES + 1):
        Task("t").perform(f"{TEXT} {number}", lambda _: None, cost="0.01", repeatable=True)
    Worker(any_store.ledger(), "t").call("search", "0.02", kind="tool")
    assert len(desk.json("report", "--by", "tool")["rows"]) == MAX_LINES + 2
    desk("task", "erase", "t")
    first = desk.json("task", "log", "t")["operations"][0]["attempt"]
    desk("task", "adjust", "t", first, "--cost", "0.02", "--reason", "The invoice")
    assert where_found(desk, any_store, TEXT) == []
    by_tool = [(row["tool"], row["calls"], row["cost"]) for row in desk.json("report", "--by", "tool")["rows"]]
    assert by_tool == [("(erased)", 33, "0.34"), ("search", 1, "0.02")]
    desk("store", "check")


def test_a_model_call_that_settles_afterwards_leaves_no_request_id(desk, any_store):
    desk.set(any_store.env)
    desk.create("", cost="1")
    worker = Worker(any_store.ledger(), "t")
    call = worker.call("m", "0.02", report=None)
    desk("task", "erase", "t")
    worker.settle(call, "0.01", request_id=TEXT)
    assert where_found(desk, any_store, TEXT) == [] and desk.cost()[0] == "0.01"


def test_by_label_it_says_that_the_old_value_starts_afresh(desk):
    desk.create("", "--label", "customer=acme", cost="1")
    assert "customer=acme starts from no spend" in desk("task", "erase", "--label", "customer=acme").out


def test_only_a_terminal_is_asked(desk, monkeypatch):
    desk.create("")
    Task("t").perform("one", lambda _: "receipt")
    monkeypatch.setattr("sys.stdin", type("Typed", (), {"isatty": lambda _: True, "readline": lambda *_: "n\n"})())
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    assert "Erase 1 task(s)?" in desk("task", "erase", "t", code=1).err
    assert Task("t").perform("one", never) == "receipt"
    desk("task", "erase", "t", "--yes")
    assert Task("t").perform("one", never) is None


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "Name one task"),
        (["t", "--label", "a=b"], "Name one task"),
        (["--label", "a=b", "--label", "c=d"], "one --label"),
        (["--label", "customer=*"], "every value"),
        (["nobody"], "no task nobody"),
    ],
)
def test_a_bad_request_names_its_cause(desk, words, cause):
    desk.create("")
    assert cause in desk("task", "erase", *words, code=2).err


def test_by_label_a_keys_globs_lose_the_ids_and_other_tasks_keep_their_keys(desk, any_store):
    desk.set(any_store.env)
    desk.create("", "--label", LABEL, cost="1", task=ROOT)
    desk.create(None, "--label", LABEL, cost="1", task="t-1")
    desk.create(None, cost="1", task="t-17")
    globs = {"own": [f"{ROOT}*"], "children": [f"{ROOT}.*"], "both": [ROOT, "t-17"], "all": ["t-*"], "wide": ["t-1*"]}
    for name, some in globs.items():
        desk("key", "create", "--role", "runtime", "--name", name, *(f"--task={glob}" for glob in some))
    said = desk("task", "erase", "--label", LABEL)
    active = {key["name"]: key for key in desk.json("key", "list")["keys"] if key["status"] == "active"}
    kept = {name: active[name]["tasks"] for name in globs if name in active}
    assert kept == {"both": ["t-17"], "all": ["t-*"], "wide": ["t-1*"]}
    assert [name for name, key in active.items() if key["id"] in said.err] == ["wide"]
    assert "Revoked 2 key(s)" in said.out and where_found(desk, any_store, MARK) == []
