"""Running `skillpurse audit` in this process, on a hand-written agent."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from skillpurse.cli.main import main
from tests.support.sandbox import need_sandbox

TEXT = {"type": "string"}
PRICES = '[prices."house-model"]\ninput = "3"\noutput = "15"\n'


def agent(**shape):
    """The command of tests/support/looping_agent.py, which explains ``shape``."""
    return [sys.executable, "-S", "agent.py", json.dumps(shape)]


def agent_line(**shape):
    return shlex.join(agent(**shape))


def found(report, field="value"):
    return {ceiling["name"]: ceiling[field] for ceiling in report["ceilings"]}


class Bench:
    """A workspace with the agent in it, and a store."""

    def __init__(self, folder, capfd):
        self.work, self.store, self._capfd = folder / "work", folder / "ledger.db", capfd
        self.work.mkdir()
        shutil.copy(Path(__file__).with_name("looping_agent.py"), self.work / "agent.py")

    def write(self, name, text):
        (self.work / name).parent.mkdir(parents=True, exist_ok=True)
        (self.work / name).write_text(text)

    def run(self, *words, code=0):
        self._capfd.readouterr()
        exited = main(list(map(str, words)))
        self.out, self.err = self._capfd.readouterr()
        assert exited == code, f"exit {exited}\n{self.out}\n{self.err}"
        return self.out

    def json(self, *words, code=0):
        return json.loads(self.run(*words, "--json", code=code))

    def audit(self, command, *options, code=0, steps=14, seconds=5):
        """With no ceiling on time, an audit lasts as long as ``seconds``."""
        limits = ["--max-steps", steps, "--max-seconds", seconds]
        return json.loads(self.run("audit", "--json", *limits, *options, "--", *command, code=code))


@pytest.fixture
def bench(tmp_path, capfd, monkeypatch):
    need_sandbox()
    made = Bench(tmp_path, capfd)
    monkeypatch.chdir(made.work)
    monkeypatch.setenv("SKILLPURSE_STORE", str(made.store))
    return made
