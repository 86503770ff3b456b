"""For tests of pruning, erasing and checking."""

import json
import subprocess
import time
from collections import Counter
from pathlib import Path

import pytest

MARK = "zqmarker"
TEXT = f"{MARK}text"  # in what any erasure removes


def never(_):
    pytest.fail("It was sent again.")


def lose_reply(task, name, **terms):
    def send(_):
        raise TimeoutError

    with pytest.raises(TimeoutError):
        task.perform(name, send, **terms)


def prune_all(desk):
    """The books must add up afterwards."""
    time.sleep(0.002)  # an entry of this very millisecond is not yet older
    pruned = desk.json("store", "prune", "--older-than", "0s")
    desk("store", "check")
    return pruned


def stored_kinds(desk):
    return Counter(json.loads(line)[1] for line in desk("store", "export").out.splitlines()[1:-1])


def direct(store):
    return getattr(store, "direct", store.address)


def where_found(desk, store, marker):
    """The export's lines, and the files of a SQLite store and of the state folder."""
    desk.set({"SKILLPURSE_STORE": direct(store)})
    lines = [line for line in desk("store", "export").out.splitlines() if marker in line.lower()]
    desk.set(store.env)
    folders = [desk.home.folder / "state", *([] if store.kind == "postgres" else [Path(direct(store)).parent])]
    files = [path for folder in folders for path in folder.rglob("*")]
    return lines + [path for path in files if marker in path.name or marker in _read_elsewhere(path)]


def _read_elsewhere(path):
    """To close a SQLite file here would drop this process's locks on it."""
    return subprocess.check_output(["cat", path]).decode("latin-1") if path.is_file() else ""
