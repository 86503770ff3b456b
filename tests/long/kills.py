"""``make kills``: workers die by SIGKILL between admit and settle, and others finish their work.

The judge is the downstream: a file of effects, with no replay protection of its own.
"""

import contextlib
import io
import itertools
import json
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from skillpurse import CeilingReached, NotPerformed, Task
from skillpurse.cli.main import main as skillpurse
from skillpurse.money import format_money, parse_money

KILLS = 1000
NAMES = [f"refund-{number}" for number in range(10)]
COST, LIMIT, AFFORDABLE = "0.06", "0.45", 7


class Downstream:
    def __init__(self, path):
        self.path = path
        path.touch()

    def effects(self):
        return [tuple(line.split()) for line in self.path.read_text().splitlines()]

    def send(self, operation):
        with self.path.open("a") as file:
            file.write(f"{operation.task} {operation.name} {operation.key}\n")
        return operation.name

    def find(self, operation):
        if operation.key not in self.path.read_text():
            raise NotPerformed
        return operation.name


def cli(*words):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert skillpurse([*words, "--json"]) == 0
    return json.loads(printed.getvalue())


def kill_a_worker(task, name, downstream, chance):
    admitted, tell = os.pipe()
    work_s = chance.uniform(0, 0.002)

    def send(operation):
        os.write(tell, b".")
        time.sleep(work_s)
        return downstream.send(operation)

    if (worker := os.fork()) == 0:
        try:
            Task(task).perform(name, send, cost=COST, timeout=1)
        finally:
            os._exit(0)
    os.close(tell)
    assert os.read(admitted, 1), "The worker was not admitted."
    time.sleep(chance.uniform(0, work_s + 0.001))
    os.kill(worker, signal.SIGKILL)
    os.waitpid(worker, 0)
    os.close(admitted)


def play(kills, seed=0):
    """On the store that the environment names. Only a kill that left its operation unsettled counts."""
    chance, moments, tasks = random.Random(seed), Counter(), []
    downstream = Downstream(Path("effects"))
    while (left := kills - moments["before the effect"] - moments["after the effect"]) > 0:
        batch = [f"task-{len(tasks) + number}" for number in range(left // AFFORDABLE + 1)]
        for task in batch:
            cli("task", "create", task, "--cost", LIMIT)
        tasks += batch
        for name, task in itertools.islice(itertools.product(NAMES, batch), left):
            kill_a_worker(task, name, downstream, chance)
            settled = cli("task", "log", task)["operations"][-1]["state"] == "settled"
            happened = (task, name) in (effect[:2] for effect in downstream.effects())
            moments["too late" if settled else "after the effect" if happened else "before the effect"] += 1
    # New work first, which must not take the money that is held for what the dead left open.
    for task in tasks:
        for name in [*reversed(NAMES), *NAMES]:
            with contextlib.suppress(CeilingReached):
                assert Task(task).perform(name, downstream.send, cost=COST, reconcile=downstream.find) == name
    return moments, judge(tasks, downstream)


def judge(tasks, downstream):
    effects = downstream.effects()
    assert len(effects) == len({effect[:2] for effect in effects}), "An effect happened twice."
    for task in tasks:
        shown, billed = cli("task", "show", task), parse_money(COST) * sum(effect[0] == task for effect in effects)
        cost = shown["ceilings"]["cost"]
        assert (cost["spent"], cost["held"], shown["unresolved"]) == (format_money(billed), "0.00", []), shown
        assert parse_money(LIMIT) - parse_money(COST) < billed <= parse_money(LIMIT), f"{task} was billed {billed}."
    return len(effects)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ.update(SKILLPURSE_STORE=f"{folder}/ledger.db", XDG_STATE_HOME=folder)
        moments, effects = play(int(sys.argv[1]) if sys.argv[1:] else KILLS)
    print(
        f"Killed {moments['before the effect']} workers before the effect, and {moments['after the effect']} after it."
    )
    print(f"{moments['too late']} more kills came after the settlement, and are not counted.")
    print(f"{effects} effects: none twice, each charged once, nothing left held, no limit passed.")
