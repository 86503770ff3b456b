import contextlib
import itertools
import os
import random
import sqlite3
import sys
from collections import Counter

import pytest

from skillpurse import Task
from skillpurse.errors import Unavailable
from skillpurse.ledger.client import Ledger
from skillpurse.ledger.rows import Operation, TargetCount
from skillpurse.ledger.rules.admission import Admit
from skillpurse.ledger.rules.runs import OpenRun
from skillpurse.ledger.rules.settlement import Settle
from skillpurse.ledger.stores import sqlite_recent, sqlite_tail
from skillpurse.ledger.stores.sqlite import SHORT_LOG_BYTES, SqliteStore
from skillpurse.ledger.stores.sqlite_connection import StoreFile
from skillpurse.ledger.stores.store import Scan
from tests.ledger.simulation.history import history_of
from tests.ledger.simulation.plain_books import TENANT
from tests.support.memory_store import MemoryStore


def slots_in_use(path):
    with contextlib.closing(sqlite3.connect(path)) as db:
        return db.execute("SELECT count(*) FROM skillpurse_tail WHERE used").fetchone()[0]


def every_line(store, tenant=None):
    with store.dump(tenant, 7) as dump:
        return [line for page in dump.pages for line in page]


def paged_bodies(store, lines, scan, position):
    """A scan, three rows at a time. ``position`` gives a line's ``after``."""
    by_body, found = {line[6]: line for line in lines}, []
    while page := store.scan(TENANT, Scan(**scan, limit=3, after=position(by_body[found[-1]]) if found else None)):
        found += page
    return found


def check_scans(store, lines, task):
    def in_group(line):
        return line[4], line[2]

    def in_journal(line):
        return line[7], f"{line[1]}/{line[2]}"

    operations = [line for line in lines if line[1] == "operation"]
    assert paged_bodies(store, lines, {"kind": "operation"}, in_group) == [line[6] for line in operations]
    newest_first = sorted((line for line in operations if line[3] == task), key=in_group, reverse=True)
    scan = {"kind": "operation", "group": task, "descending": True}
    assert paged_bodies(store, lines, scan, in_group) == [line[6] for line in newest_first]
    journal = sorted((line for line in lines if line[7] is not None), key=in_journal)
    for before_ms in (journal[-1][7], journal[-1][7] + 1):
        found = paged_bodies(store, lines, {"kind": "journal", "before_ms": before_ms}, in_journal)
        assert found == [line[6] for line in journal if line[7] < before_ms]
    assert store.tenants("operation") == ([TENANT] if operations else [])


@pytest.mark.parametrize("seed", range(12))
def test_a_store_with_a_tail_answers_and_reads_as_one_that_keeps_nothing(seed, tmp_path, monkeypatch):
    history, chance, seen = history_of(seed, monkeypatch), random.Random(seed), Counter()
    monkeypatch.setattr(sqlite_tail, "SLOTS", (32, 5)[seed % 2])
    monkeypatch.setattr(sqlite_tail, "SLOT_BYTES", (4000, 4000, 900)[seed % 3])
    plain, path = MemoryStore(TENANT), tmp_path / "ledger.db"
    writer, other = SqliteStore(path, create=True), SqliteStore(path, create=True)
    for commands, reading in history:
        monkeypatch.setattr(sqlite_recent, "read_local", lambda reading=reading: reading)
        if chance.random() < 0.03:
            writer, other = other, writer
        assert writer.apply([(TENANT, command) for command in commands]) == plain.apply(commands, reading)
        if slots_in_use(path) and chance.random() < 0.2:
            reader, lines = chance.choice((writer, other)), list(plain.lines())
            assert every_line(reader) == every_line(reader, TENANT) == lines
            assert every_line(reader, "another") == []
            if chance.random() < 0.3 and not plain.found_due:
                check_scans(reader, lines, getattr(commands[-1], "task", ""))
                seen["scans"] += 1
    assert every_line(other) == list(plain.lines())
    assert seen["scans"]


def test_calls_in_a_row_go_to_the_tail_and_any_other_change_empties_it(desk):
    desk.create()
    task = Task("t")
    for number in range(3):
        task.perform(f"refund-{number}", lambda _: "a-private-receipt", cost="0.01")
    assert slots_in_use(desk.home.store) > 0
    assert desk.json("task", "show", "t")["ceilings"]["cost"]["spent"] == "0.03"
    desk("task", "close", "t")
    assert slots_in_use(desk.home.store) == 0
    desk("task", "erase", "t", "--yes")
    assert not [file for file in desk.home.store.parent.glob("*.db*") if b"a-private-receipt" in file.read_bytes()]


def test_a_writer_of_small_commits_reuses_its_log(desk):
    desk.create()
    task = Task("t")
    for number in range(400):  # which write 8 MiB
        task.perform(f"refund-{number}", lambda _: None)
    assert os.path.getsize(f"{desk.home.store}-wal") < 4 << 20


def test_a_call_that_was_rolled_back_leaves_nothing_in_the_rows_at_hand(desk):
    class Broken(Admit, frozen=True):
        def apply(self, rows, now):
            super().apply(rows, now)
            raise ZeroDivisionError

    desk.create()
    ledger, call = Ledger.open(), {"task": "t", "run": "r", "kind": "tool", "name": "n", "cost": 10**6}
    ledger.apply(OpenRun(task="t", run="r", runtime="test", host="here"))
    ledger.apply(Admit(**call, id="first"))
    with pytest.raises(ZeroDivisionError):
        ledger.store.apply([("default", Admit(**call, id="second")), ("default", Broken(**call, id="third"))])
    ledger.apply(Admit(**call, id="fourth"))
    assert [operation.id for operation in ledger.page(Operation)] == ["first", "fourth"]
    assert desk.json("task", "show", "t")["ceilings"]["cost"]["held"] == "0.02"


def test_a_side_effects_arguments_leave_the_file_when_its_outcome_is_known(desk):
    desk.create()
    with contextlib.closing(Ledger.open()) as ledger:
        ledger.apply(OpenRun(task="t", run="r", runtime="test", host="here"))
        ledger.apply(Admit(task="t", run="r", id="a", kind="effect", name="n", effect="e", arguments='"private"'))
        ledger.apply(Settle(task="t", run="r", id="a", report="happened"))
    assert b"private" not in desk.home.store.read_bytes()


def test_a_long_read_brings_one_early_checkpoint_for_each_emptied_tail_at_most(desk, monkeypatch):
    desk.create(cost="100")
    ledger, checkpoints = Ledger.open(), []
    monkeypatch.setattr(StoreFile, "checkpoint_while_locked", lambda _: checkpoints.append(1))  # as if it were blocked
    ledger.apply(OpenRun(task="t", run="r", runtime="test", host="here"))
    calls = [("default", Admit(task="t", run="r", id=f"n{number}", kind="tool", name="n")) for number in range(401)]
    ledger.store.apply(calls[:1])
    for start in range(1, 401, 8):
        ledger.store.apply(calls[start : start + 8])
    assert os.path.getsize(f"{desk.home.store}-wal") > SHORT_LOG_BYTES
    assert len(checkpoints) <= 1


def test_a_search_finds_the_same_in_the_tail_and_in_the_table(desk):
    desk.create()
    ledger = Ledger.open()
    ledger.apply(OpenRun(task="t", run="r", runtime="test", host="here"))
    for name in ("ÉCOLE", "élan"):
        ledger.apply(Admit(task="t", run="r", id=name[1:], kind="tool", name="n", target=name))

    def found():
        texts = ("ÉCOLE", "École", "ÉLAN", "cole")
        return [[row.name for row in ledger.page(TargetCount, contains=text)] for text in texts]

    assert slots_in_use(desk.home.store) > 0
    in_tail = found()
    desk("task", "pause", "t")
    assert in_tail == found() == [["ÉCOLE"], ["ÉCOLE"], ["élan"], ["ÉCOLE"]]


@pytest.mark.parametrize("damaged", ["substr(lines, 1, 100)", "CAST(replace(lines, 'perform', x'ff') AS BLOB)"])
def test_a_damaged_tail_admits_nothing(desk, damaged):
    desk.create()
    task, sent = Task("t"), []
    task.perform("first", sent.append, cost="0.01")
    with contextlib.closing(sqlite3.connect(desk.home.store, isolation_level=None)) as db:
        assert db.execute(f"UPDATE skillpurse_tail SET lines = {damaged} WHERE used").rowcount
    with pytest.raises(Unavailable, match="damaged"):
        task.perform("second", sent.append, cost="0.01")
    assert len(sent) == 1


def interrupted_at(step, work):
    """Press Ctrl-C at that line of those that ``work`` runs in the tail's code. None if it runs fewer."""
    steps, files = itertools.count(), (sqlite_tail.__file__, sqlite_recent.__file__)

    def trace(frame, event, _):
        if event == "line" and next(steps) == step:
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename in files else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    except KeyboardInterrupt as interrupt:
        return interrupt
    finally:
        sys.settrace(before)
    return None


@pytest.mark.parametrize("during", ["a read", "a write"])
def test_after_ctrl_c_at_any_line_a_process_sees_just_what_was_committed(desk, during):
    desk.create(cost="100")
    ours, theirs = Ledger.open(), Ledger(SqliteStore(desk.home.store), "default")
    ours.apply(OpenRun(task="t", run="r", runtime="test", host="here"))
    admitted = []

    def admit(ledger):
        name = f"call-{len(admitted):04}"
        ledger.apply(Admit(task="t", run="r", id=name, kind="tool", name="n"))
        admitted.append(name)

    def read():
        return [operation.id for operation in ours.every(Operation)]

    def write():
        admit(ours)
        admit(ours)  # the second in a row goes to the tail

    for step in itertools.count():
        for _ in range(3):  # so that the tail has several slots to read
            admit(theirs)
        # An interactive prompt keeps the last traceback, and with it any cursor that was still being read.
        kept = interrupted_at(step, write if during == "a write" else read)
        for ledger in (ours, theirs, ours):
            admit(ledger)
        assert read() == admitted
        if kept is None:
            break
    assert step > 10
