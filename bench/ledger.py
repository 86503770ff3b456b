"""`Task.perform` beside two bare synced commits, a store with a million operations beside a new one, and start-up.

The task has a label whose limit is in force. Each pair takes turns, and each figure is a median.
The stores are in the cache folder, since /tmp may never sync.
"""

import argparse
import itertools
import os
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from skillpurse import Task
from skillpurse.folders import cache_folder
from skillpurse.ledger.client import Ledger, new_id
from skillpurse.ledger.rules.admission import Admit
from skillpurse.ledger.rules.runs import FinishRun, OpenRun
from skillpurse.ledger.rules.settlement import Settle

SKILLPURSE = str(Path(sys.executable).with_name("skillpurse"))
BATCH = 1000
LABEL = "customer=acme"


def in_turns(rounds: int, times: int, *works: Callable[[], object]) -> list[float]:
    taken: list[list[float]] = [[] for _ in works]
    for _, (work, samples) in itertools.product(range(rounds), zip(works, taken, strict=True)):
        for _ in range(times):
            started = time.perf_counter()
            work()
            samples.append(1000 * (time.perf_counter() - started))
    return [statistics.median(samples) for samples in taken]


def row(work: str, ours: float, peer: float, beside: str, most: float) -> bool:
    met = ours / peer <= most
    print(
        f"{work:42}{ours:8.2f} ms{peer:8.2f} ms{ours / peer:7.2f}x  at most {most}x {beside}{'' if met else '  MISSED'}"
    )
    return met


def command(store: Path, *words: str) -> Callable[[], object]:
    env = os.environ | {"SKILLPURSE_STORE": str(store)}
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode, and a checkout must get some
    return lambda: subprocess.run(words, env=env, cwd=store.parent, stdout=subprocess.DEVNULL, check=True)


def new_store(path: Path) -> Path:
    ceilings = "--cost", "1000000", "--per-target", "1000000"
    command(path, SKILLPURSE, "task", "create", "t", *ceilings, "--label", LABEL)()
    command(path, SKILLPURSE, "limit", "set", LABEL, "--cost", "1000000")()
    return path


def fill(store: Path, operations: int) -> None:
    """All in the one task, and each with a target and a receipt of its own, which is the dearest case."""
    ledger, run = Ledger.open(store), {"task": "t", "run": "earlier"}
    ledger.apply(OpenRun(**run, runtime="bench", host="here", implicit=True))
    for _ in range(operations // BATCH):
        batch = []
        for name in (new_id() for _ in range(BATCH)):
            key = os.urandom(16).hex()
            batch += [
                Admit(**run, id=name, kind="perform", name=name, cost=1, target=key, effect=key),
                Settle(**run, id=name, report="happened", cost=1, receipt='"done"'),
            ]
        ledger.store.apply([(ledger.tenant, one) for one in batch])
    ledger.apply(FinishRun(**run))
    ledger.close()


def performer(store: Path) -> Callable[[], object]:
    task, numbers = Task("t", store=store), itertools.count()
    return lambda: task.perform(f"refund-{next(numbers)}", lambda _: "done", cost="0.01")


def many(work: Callable[[], object]) -> Callable[[], object]:
    return lambda: [work() for _ in range(BATCH)]


def bare_commits(path: Path) -> Callable[[], object]:
    db = sqlite3.connect(path, isolation_level=None)
    db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE log (entry)")
    return lambda: [db.execute("INSERT INTO log VALUES (?)", (entry,)) for entry in ("hold", "settle")]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only see that it works")
    operations, rounds = (10**4, 10) if parser.parse_args().quick else (10**6, 30)
    cache_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache_folder()) as name:
        new, old = (new_store(Path(name, f"{age}.db")) for age in ("new", "old"))
        fill(old, operations)
        shows = (command(store, SKILLPURSE, "task", "show", "t") for store in (new, old))
        show_new, show_old, python = in_turns(rounds, 1, *shows, command(new, sys.executable, "-c", "pass"))
        perform, commit = performer(new), bare_commits(Path(name, "bare.db"))
        many(commit)()  # until its log has its full size, which halves a commit's time
        on_new, on_old, bare = in_turns(rounds, 100, perform, performer(old), commit)
        # A median leaves out the few commits that empty SQLite's tail or its log.
        mean, bare_mean = (ms / BATCH for ms in in_turns(3, 1, many(perform), many(commit)))
        met = [
            row("Task.perform", on_new, bare, "two bare synced commits", 2.5),
            row(f"  after {operations:,} operations", on_old, on_new, "a new store", 1.5),
            row("task show, the whole command", show_new, python, "python -c pass", 10),
            row(f"  after {operations:,} operations", show_old, show_new, "a new store", 1.5),
        ]
        print(f"The mean of {BATCH:,} performs in a row is {mean:.2f} ms, {mean / bare_mean:.2f}x that of the commits.")
        print(f"The full store takes {old.stat().st_size / operations:.0f} bytes an operation.")
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
