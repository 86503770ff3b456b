"""Pruning, judged by what the provider and the downstream saw."""

import contextlib
import json
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from skillpurse import Task, Unresolved
from skillpurse.ledger.client import Ledger
from skillpurse.ledger.rows import Operation, Run
from skillpurse.ledger.rules import pruning as rules
from skillpurse.ledger.rules.admission import Admit, Charge, ChargedAction
from skillpurse.ledger.rules.runs import FinishRun, OpenRun
from skillpurse.ledger.rules.settlement import Settle
from skillpurse.ledger.spool import Spool
from skillpurse.tasks import pruning
from skillpurse.testing import Reply
from tests.releases.conftest import stop_clocks  # noqa: F401 - a fixture
from tests.support import cycles
from tests.support.desk import SIX_CENTS, mail, wire_agent
from tests.support.stores import serve
from tests.support.team_books import at
from tests.support.upkeep import lose_reply, never, prune_all, stored_kinds

DIALECTS = ("openai-chat", "openai", "anthropic", "google")
PRICES = 'max_output = 50\n[prices.m]\ninput = "1000"\noutput = "2000"\n'  # $0.001 and $0.002 a token


def test_each_report_equals_the_providers_books_before_and_after(desk, any_store, model):
    desk.set(any_store.env)
    sizes = iter(range(11, 99, 7))
    billed = []
    model.script = lambda _: billed.append(size := next(sizes)) or Reply("Done", input_tokens=size, output_tokens=10)
    desk.create(PRICES, "--label", "customer=acme", cost="900", task="a")
    desk.create(None, "--parent", "a", cost="900", task="a.kid")
    for dialect, task in zip(DIALECTS, ("a", "a.kid", "a.kid", "a"), strict=True):
        desk("run", "--task", task, "--model", f"{dialect}:m", "--no-sandbox", "Hello")
    total = {"calls": 4, "tokens": sum(billed) + 40, "cost": f"{(sum(billed) + 80) / 1000:.3f}"}

    def books():
        reports = [desk.json("report", "--by", name) for name in ("task", "customer", "model", "runtime", "month")]
        return reports, desk.show("a")["ceilings"], desk.json("limit", "list", "customer=acme")

    before = books()
    assert len(model.requests) == 4 and [report["total"] for report in before[0]] == [total] * 5
    assert desk.json("store", "prune", "--older-than", "1h")["rows"] == 0
    pruned = prune_all(desk)
    assert (pruned["operations"], pruned["runs"]) == (4, 4) and books() == before
    assert not {"operation", "run", "note"} & stored_kinds(desk).keys()
    assert "time (UTC)" in desk("task", "log", "a").out


@pytest.mark.parametrize("any_store", ["sqlite", "postgres"], indirect=True)
def test_only_what_is_old_goes_and_a_months_end_stays_where_it_was(desk, any_store, model, stop_clocks):  # noqa: F811
    desk.set(any_store.env)
    stop_clocks(at(2036, 1, 31, 23, 58))
    desk.create(SIX_CENTS, cost="1")
    desk(*wire_agent("chat", "chat"))
    stop_clocks(at(2036, 2, 1, 0, 2))
    desk(*wire_agent("chat"))
    stop_clocks(at(2036, 2, 2))
    desk("store", "prune", "--older-than", "1d")
    assert len(model.requests) == 3 and len(desk.json("task", "log", "t")["operations"]) == 1
    months = [(row["month"], row["cost"]) for row in desk.json("report", "--by", "month")["rows"]]
    assert months == [("2036-01", "0.12"), ("2036-02", "0.06")]
    desk("store", "check")


def test_nothing_happens_twice_and_what_is_unresolved_stays(desk, any_store):
    desk.set(any_store.env)
    desk.create_mailer("", "--label", "customer=acme", cost="1")
    desk.create(None, cost="1", task="other")
    desk("limit", "set", "customer=acme", "--cost", "5")
    fundings = [("task", "fund", "t", "--cost", "1"), ("limit", "fund", "customer=acme", "--cost", "1")]
    task = Task("t")

    def work(send):
        for words in fundings:
            desk(*words, "--id", "invoice-1")
        desk(*wire_agent(f"tool=send_reply={json.dumps(mail())}"))
        return task.perform("own", send, cost="0.01"), task.perform("shared", send, once="tenant")

    assert work(lambda _: "done") == ("done", "done")
    prune_all(desk)
    assert work(never) == ("done", "done") and Task("other").perform("shared", never, once="tenant") == "done"
    assert len(desk.outbox()) == 1 and desk.cost() == ("0.07", "0.00", "1.93")
    assert desk.json("limit", "list")["limits"][0]["limit"] == "6.00"

    lose_reply(task, "lost", cost="0.10")
    prune_all(desk)
    with pytest.raises(Unresolved):
        Task("t").perform("lost", never, cost="0.10")
    desk("task", "reconcile", "t", "lost", "--happened", "--receipt", "seen")
    prune_all(desk)
    assert Task("t").perform("lost", never, cost="0.10") == "seen" and desk.cost()[:2] == ("0.17", "0.00")


def test_late_reports_and_retries_are_charged_once(desk, any_store, monkeypatch):
    desk.set(any_store.env)
    desk.create("", cost="1")
    ledger, own, cent = any_store.ledger(), {"task": "t", "run": "r"}, cycles.CENT
    ledger.apply(OpenRun(**own, runtime="test", host="here"))
    for name, bounded in [("settled", True), ("late", True), ("never", True), ("estimated", False)]:
        ledger.apply(Admit(**own, id=name, kind="model", name="m", cost=10 * cent, bounded=bounded))
    settled, late, too_late = (
        Settle(**own, id=name, report="happened", cost=cent) for name in ("settled", "late", "never")
    )
    charge = Charge(**own, id="own", kind="own", actions=(ChargedAction("search", cost=cent),))
    for command in (settled, charge):
        ledger.apply(command)
        prune_all(desk)
        ledger.apply(command)
    assert desk.cost()[:2] == ("0.02", "0.30")

    ledger.apply(FinishRun(**own))
    prune_all(desk)
    Spool(ledger).keep(late)
    assert desk.cost()[:2] == ("0.23", "0.00")
    monkeypatch.setattr(rules, "LATE_REPORT_MS", 0)
    monkeypatch.setattr(rules, "RETRY_MS", 0)
    prune_all(desk)
    assert [row.id for row in ledger.every(Operation)] == ["estimated"] and ledger.get(Run, "t/r")
    for command in (late, too_late):
        Spool(ledger).keep(command)
    desk("task", "adjust", "t", "estimated", "--cost", "0.05", "--reason", "The invoice")
    assert desk.cost()[:2] == ("0.18", "0.00") and not list(Spool(ledger).folder.iterdir())
    desk("store", "check")


def test_a_program_that_was_idle_goes_on_once_its_run_is_pruned(desk):
    desk.create("", "--seconds", "100", cost="1")
    task = Task("t")
    task.perform("first", lambda _: time.sleep(0.3))
    with contextlib.closing(Ledger.open()) as ledger, ledger.store.connection() as db:
        db.execute(
            "UPDATE skillpurse_ledger SET due_ms = 1, body = json_set(body, '$.lease_until_ms', 1) WHERE kind = 'run'"
        )
    assert prune_all(desk)["runs"] == 1
    seconds = float(desk.show()["ceilings"]["seconds"]["spent"])
    began = time.monotonic()
    assert task.perform("second", lambda _: "done") == "done"
    took = time.monotonic() - began
    assert float(desk.show()["ceilings"]["seconds"]["spent"]) <= seconds + took + 0.01


def test_cycles_keys_stay_used_and_every_tenant_is_pruned(desk, served):
    with cycles.connect(served.address) as http:
        tenant = cycles.Tenant(http)
        tenant.budget("workflow:w", 100)

        def repeat():
            tenant.fund("workflow:w", "CREDIT", 50, idempotency_key="credit")
            tenant.event(3, workflow="w", idempotency_key="event")
            if (held := tenant.reserve(10, workflow="w", idempotency_key="reserve")).status_code == 200:
                tenant.commit(held.json()["reservation_id"], 7, idempotency_key="commit")
            return tenant.figures("workflow:w")

        active = tenant.hold(20, workflow="w")
        cycles.ok(tenant.decide(1, workflow="w"))
        cycles.ok(tenant.step(tenant.hold(1, workflow="w"), "release"))
        assert repeat() == (10, 20, 0, 120)
        desk.set({"SKILLPURSE_STORE": served.direct})
        prune_all(desk)
        assert (stored_kinds(desk)["reservation"], stored_kinds(desk)["cycles_replay"]) == (1, 3)
        assert repeat() == (10, 20, 0, 120)
        cycles.ok(tenant.commit(active, 20))
    desk("store", "check")


def test_calls_go_on_beside_pruning_erasing_and_checking(desk, any_store):
    desk.set(any_store.env)
    desk.create("", cost="100000")  # the workers go on for as long as the upkeep takes
    sent, done = Counter(), threading.Event()

    def work():
        task, number = Task("t"), 0
        while not done.is_set():
            name = f"refund-{(number := number + 1) // 2}"
            task.perform(name, lambda _, name=name: sent.update([name]), cost="0.01", target=name, timeout=600)

    with ThreadPoolExecutor() as pool:
        workers = [pool.submit(work) for _ in range(2)]
        try:
            while len(sent) < 20 and not any(worker.done() for worker in workers):
                prune_all(desk)
                desk("task", "erase", "t")
        finally:
            done.set()
    assert [worker.result() for worker in workers] == [None] * 2 and set(sent.values()) == {1}
    assert desk.json("report")["total"]["cost"] == f"{len(sent) / 100:.2f}"
    desk("store", "check")


def test_a_server_that_prunes_keeps_its_store_from_growing(desk, model):
    desk.create(SIX_CENTS, cost="1")
    with serve(desk.home.store, prune_age_ms=0):
        sizes = []
        for _ in range(2):
            desk(*wire_agent("chat", "chat"))
            give_up_at = time.monotonic() + 60
            while {"operation", "run"} & (kinds := stored_kinds(desk)).keys():
                assert time.monotonic() < give_up_at
                time.sleep(0.1)
            sizes.append(kinds.total() - kinds["daily_spend"])
    assert sizes[0] == sizes[1] and desk.cost()[0] == "0.24"


@pytest.mark.parametrize(
    "words", [("store", "prune", "--older-than", "0s"), ("store", "check"), ("task", "erase", "t")]
)
def test_upkeep_needs_a_setup_key_for_the_whole_tenant(desk, served, words):
    desk.set(served.env)
    desk.create("")
    for key in (served.make_key("runtime"), served.make_key("viewer"), served.make_key("setup", "t")):
        desk.set({"SKILLPURSE_KEY": key})
        assert "may not" in desk(*words, code=126).err
    assert len(desk.json("task", "log", "t")["notes"]) == 1


@pytest.mark.parametrize("age", ["90", "-1d", "3 months", "1M", ""])
def test_an_age_needs_its_unit(desk, age):
    assert "as in 90d" in desk("store", "prune", f"--older-than={age}", code=2).err
    assert "as in 90d" in desk("serve", f"--prune-older-than={age}", code=2).err
    assert pruning.parse_age("1.5h", "age") == 5_400_000


@pytest.mark.parametrize("then", ["it comes back", "its label is erased"])
def test_a_killed_workers_run_outlasts_its_calls_that_were_reported_late(desk, monkeypatch, then):
    desk.create("", "--label", "customer=acme", cost="1")
    own = {"task": "t", "run": "r"}
    with contextlib.closing(Ledger.open()) as ledger:
        ledger.apply(OpenRun(**own, runtime="test", host="here"))
        for name in ("late", "never"):
            ledger.apply(Admit(**own, id=name, kind="model", name="m", cost=10 * cycles.CENT))
        with ledger.store.connection() as db:
            lapse = "SET due_ms = 1, body = json_set(body, '$.lease_until_ms', 1)"
            db.execute(f"UPDATE skillpurse_ledger {lapse} WHERE kind = 'run'")
        desk("task", "fund", "t", "--cost", "1")  # any change stores the lapse
        ledger.apply(Settle(**own, id="late", report="happened", cost=cycles.CENT))
        monkeypatch.setattr(rules, "LATE_REPORT_MS", 0)
        pruned = prune_all(desk)
        assert (pruned["operations"], pruned["runs"]) == (2, 0)  # the inbox links to the run
        if then == "it comes back":
            ledger.apply(FinishRun(**own))
        else:
            desk("task", "erase", "--label", "customer=acme")
    assert desk.json("report")["total"]["cost"] == "0.11"
    desk("store", "check")
