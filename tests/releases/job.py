"""A job that leaves every kind of row in its store. ``make`` runs it in an empty folder, in two processes.

The clock is set, so that the store spans two months. ``work`` fills the store, and ``answer`` prints what it then says.
"""

import contextlib
import io
import json
import os
import shutil
import socket
import sys
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest

from skillpurse import CeilingReached, Task, Unavailable, Unconfirmed
from skillpurse.cli.main import main
from skillpurse.folders import state_folder
from skillpurse.ledger import clock
from skillpurse.ledger.client import Ledger
from skillpurse.ledger.rows import Run
from skillpurse.ledger.rules.admission import RecordRefusal
from skillpurse.testing import Call, Reply, ScriptedProvider
from tests.releases.spool import leave_unsent_settlements
from tests.support import cycles
from tests.support.console import Reader
from tests.support.servers import ask
from tests.support.skills import Vendor
from tests.support.stores import ADMIN_KEY, serve
from tests.support.upkeep import lose_reply, never

FILES = {
    "skillpurse.toml": """model = "openai-chat:house"
wait_seconds = 5
outage_seconds = 0

[limits]
cost = "1.00"
per_target = 5
seconds = 600

[prices.house]
input = "1.00"
output = "4.00"

[providers.other]
base_url = "https://models.example.com/v1"
key_env = "OTHER_API_KEY"
models = ["other-*"]

[skills]
trust = ["internal", "vendor"]
pin = ["instructions.md"]

[[skills.sources]]
publisher = "internal"
path = "skills"

[[skills.sources]]
publisher = "vendor"
git = "vendor.bundle"
rev = "main"

[tools.send_reply]
description = "Email a customer"
command = ["sh", "send.sh"]
parameters = { ticket = "string", to = "string" }
cost = "0.06"
target = "to"
allow = ["*@example.com"]
once_per = ["ticket"]

[sandbox]
env = ["LOG_LEVEL"]
""",
    "send.sh": """# Only ticket 17 gets a clear answer.
echo sent >> "$SKILLPURSE_WORKSPACE/outbox"
grep -q '"17"' && echo "Sent as mail 1"
""",
    "skills/triage/SKILL.md": "---\nname: triage\ndescription: Triage support tickets.\n---\nSort them by urgency.\n",
    "skills/triage/references/levels.md": "Urgent, or normal.\n",
    "instructions.md": "Be brief.\n",
}
MAILS = (
    ("17", "a@example.com"),
    ("17", "a@example.com"),
    ("18", "b@example.com"),
    ("19", "c@example.com"),
    ("20", "d@example.net"),
)
TASKS = ("batch", "old", "ticket", "ticket.research", "late")
QUESTIONS = (
    *(f"task {verb} {task}" for task in TASKS for verb in ("show", "log")),
    "task list",
    "task list --unconfirmed",
    "limit list",
    "limit list customer=*",
    "limit log",
    "tenant limit",
    "report --by task customer day model tool",
    "alert list",
)
JANUARY, FEBRUARY, AN_HOUR_LATER = datetime(2025, 1, 28, 9), datetime(2025, 2, 4, 9), datetime(2025, 2, 4, 10)
Reading = clock.ClockReading


def set_clocks(moment, *, ticking=True):
    """This process's wall clock and uptime. Returns that time in milliseconds."""
    at_ms, began_ns = round(moment.replace(tzinfo=UTC).timestamp() * 1000), time.monotonic_ns()
    time.time_ns = lambda: at_ms * 10**6 + (time.monotonic_ns() - began_ns if ticking else 0)
    time.time = lambda: time.time_ns() / 1e9
    clock.ClockReading = lambda wall_ms, *_: Reading(wall_ms, "maker", wall_ms)
    return at_ms


def command(line, *more, code=0):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        exit_code = main([*line.split(), *more, "--json"])
    assert exit_code == code, f"{line}: exit {exit_code}\n{out.getvalue()}"
    return json.loads(out.getvalue())


def write_project():
    for name, text in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    vendor = Vendor(Path.home() / "vendor")
    vendor.commit(notes="Keep them short.")
    vendor.git("bundle", "create", Path("vendor.bundle").absolute(), "HEAD", "main")
    command("skills lock --yes")


def spend_last_month():
    command("tenant limit --cost 100 --per month")
    command("limit set customer=* --cost 20 --per month")
    command("limit set customer=acme --cost 0.50 --per week --reason Trial")
    command("task create old --label customer=acme")
    command("run --task old Triage")
    Task("old").perform("refund", lambda _: "in January", cost="0.04")


def run_the_batch(provider):
    """Every release has this task."""
    command("task create batch --steps 1")
    command("run --task batch", "Triage the tickets")
    command("run --task batch", "Triage the tickets", code=124)
    command("task fund batch --steps 10")
    calls = [Call("send_reply", {"ticket": ticket, "to": to}) for ticket, to in MAILS]
    provider.script = lambda request: Reply("Done.") if request.tool_results else Reply(calls=calls)
    held = command("run --task batch", "Triage the tickets", code=126)
    provider.script = lambda _: Reply("Done.")
    command("task reconcile batch --happened", held["unresolved"][0]["operation"])
    command("task pause batch")
    command("task resume batch")
    Task("batch").perform("refund", lambda _: {"id": 7}, cost="0.02")
    Path("outbox").unlink()


def serve_clients(provider):
    """A Cycles client, a hosted agent and a person at the console."""
    with serve(os.environ["SKILLPURSE_STORE"], provider.env) as served, cycles.connect(served.address) as http:
        admin = cycles.Caller(http, "default", ADMIN_KEY, "X-Admin-API-Key")
        cycles.ok(admin.post("/v1/admin/tenants", {"tenant_id": "default", "name": "Default"}), 201)
        client = cycles.Caller(http, "default", served.key)
        cycles.ok(client.commit(client.hold(cycles.CENT, workflow="batch"), cycles.CENT))
        cycles.ok(client.event(cycles.CENT, workflow="batch"), 201)
        reply = ask(served.address, "/v1/responses", {"model": "house", "input": "Hi"}, served.make_key("agent", "old"))
        assert reply.status == 200, reply.body
        Reader(served.address, served.key).close()


def lose_the_server():
    """It goes away during a side effect, so the settlement and the run's end wait on disk."""
    command("task create late")
    with pytest.raises(Unavailable), contextlib.ExitStack() as server:
        served = server.enter_context(serve(os.environ["SKILLPURSE_STORE"]))

        def send(_):
            server.close()
            return "from the spool"

        with (task := Task("late", store=served.address, key=served.key)).run():
            task.perform("refund", send, cost="0.05")


def work_as_a_team():
    # No server runs from here on, so the messages stay in the outbox.
    command("alert add https://hooks.invalid/purse --at 10 --label customer=*")
    command("limit fund customer=acme --cost 1 --per week --id invoice-1")
    command("task create ticket --label customer=acme --label batch=42")
    command("task create ticket.research --parent ticket --cost 0.05")
    command("task fund ticket --cost 1 --id invoice-2 --reason", "Bought more")
    ticket, research = Task("ticket"), Task("ticket.research")
    research.perform("search", lambda _: "found", cost="0.04", once="tenant", target="Index_7")
    with pytest.raises(CeilingReached):
        research.perform("search again", never, cost="0.04")
    ticket.perform("print", lambda operation: operation.charge("0.30"), cost="0.20")
    command("task adjust ticket --cost 0.25 --reason Invoice", command("task log ticket")["operations"][0]["attempt"])
    for name in ("asked", "confirmed", "denied"):
        with pytest.raises(Unconfirmed):
            ticket.perform(name, never, confirm=True, wait=0, details={"amount": 80})
    command("task confirm ticket confirmed")
    command("task confirm ticket denied --deny --reason", "Too much")
    lose_reply(ticket, "lost", cost="0.01")


def erase():
    command("task create gone --label customer=gone")
    Task("gone").perform("refund", lambda _: "paid", cost="0.03", target="gone@example.com")
    command("task erase --label customer=gone --yes")
    command("task erase old --yes")


def work():
    set_clocks(JANUARY)
    with ScriptedProvider() as provider:
        os.environ.update(provider.env)
        write_project()
        spend_last_month()
        set_clocks(FEBRUARY)
        command("store prune --older-than 5d")
        run_the_batch(provider)
        serve_clients(provider)
    lose_the_server()
    work_as_a_team()
    erase()


def leave_a_tail():
    """The second small commit in a row stays in SQLite's tail."""
    with contextlib.closing(Ledger.open()) as ledger:
        run = ledger.page(Run, group="ticket")[0].id
        for name in ("first", "second"):
            ledger.apply(RecordRefusal(task="ticket", run=run, id=name, kind="model", name=name, reason="unmetered"))
        with ledger.store.connection() as db:
            assert db.execute("SELECT 1 FROM skillpurse_tail WHERE used").fetchall()


def answer():
    printed = {"at_ms": set_clocks(AN_HOUR_LATER, ticking=False)}
    # A write, so that every lease has lapsed and nothing changes with time but the periods.
    command("task set late --actions 9")
    printed["key create"] = command("key create --role viewer --task batch")
    leave_a_tail()
    printed["answers"] = {question: command(question) for question in QUESTIONS}
    command("store check")
    command("store export export.jsonl")
    [spool] = (state_folder() / "spool").iterdir()
    shutil.move(spool, "spool")

    os.environ["SKILLPURSE_STORE"] = str(Path.home() / "copy.db")
    command("store import export.jsonl")
    leave_unsent_settlements("spool")
    printed["answers once settled"] = {question: command(question) for question in ("task show late", "task log late")}
    print(json.dumps(printed, indent=1))


if __name__ == "__main__":
    socket.gethostname = lambda: "host"
    {"work": work, "answer": answer}[sys.argv[1]]()
