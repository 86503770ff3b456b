"""What every test folder shares."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

REPO = Path(__file__).resolve().parents[2]
SHARED = REPO.parent / "shared"
IN_CI = os.environ.get("CI") == "true"
SKILLPURSE = [sys.executable, "-m", "skillpurse"]


def need(condition, reason):
    """A missing service skips the test on a laptop and fails it in CI."""
    if condition:
        return
    if IN_CI:
        pytest.fail(reason)
    pytest.skip(reason)


def wait_until(check, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := check()):
        assert time.monotonic() < deadline, "The condition never came true."
        time.sleep(0.02)
    return value


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Home:
    """A user's machine: a workspace, a store, and an environment with nothing of the real one."""

    def __init__(self, folder):
        self.folder = folder
        self.work = folder / "work"
        self.store = folder / "state" / "ledger.db"
        self.work.mkdir(parents=True)
        (folder / "home").mkdir()
        self.env = {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(folder / "home"),
            "LANG": "C.UTF-8",
            "SKILLPURSE_STORE": str(self.store),
        }
        self.started = []

    def write(self, name, text):
        path = self.work / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def policy(self, text):
        return self.write("skillpurse.toml", text)

    def spawn(self, command, env=None, cwd=None, **options):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = subprocess.Popen(
            list(map(str, command)), env=self.env | (env or {}), cwd=cwd or self.work, **(pipes | options)
        )
        self.started.append(process)
        return process

    def start(self, *words, **options):
        """Start `skillpurse WORDS…`. It is killed when the test ends."""
        return self.spawn([*SKILLPURSE, *words], **options)

    def run(self, *words, code=0, input="", **options):
        """Run `skillpurse WORDS…`, and check its exit code unless that is None."""
        process = self.start(*words, **options)
        out, err = process.communicate(input, timeout=240)
        assert code is None or process.returncode == code, f"exit {process.returncode}\n{out}\n{err}"
        return subprocess.CompletedProcess(words, process.returncode, out, err)

    def json(self, *words, **options):
        return json.loads(self.run(*words, "--json", **options).stdout)

    def ceilings(self, task):
        return self.json("task", "show", task)["ceilings"]

    def close(self):
        for process in self.started:
            process.kill()
            process.wait()
            for pipe in (process.stdout, process.stderr):
                if pipe:
                    pipe.close()
