"""Running `exec` against a scripted provider, and the things that tests put within or beyond an agent's reach."""

import functools
import json
import shutil
import subprocess

import pytest

from skillpurse.assure.provider import ScriptedProvider
from tests.support import need

PRICES = '[prices."*"]\nrequest = "0.01"\n'
BOTH_WAYS = pytest.mark.parametrize("sandboxed", [True, False], ids=["sandbox", "no-sandbox"])


@functools.cache
def sandbox_starts():
    probe = ["bwrap", "--unshare-all", "--unshare-user", "--ro-bind", "/", "/", "--proc", "/proc", "true"]
    return bool(shutil.which("bwrap")) and subprocess.run(probe, capture_output=True).returncode == 0


def need_sandbox():
    need(sandbox_starts(), "bubblewrap is missing or can't start here, so the sandbox was not tested")


class Site:
    """A user's machine with a provider, and a task named `t` once `approve` has run."""

    def __init__(self, home, provider):
        self.home = home
        self.work = home.work
        self.provider = provider
        self.result_file = home.folder / "result.json"
        home.env |= provider.env

    def approve(self, policy="", *limits):
        """With a policy of None there is no file."""
        if policy is not None:
            self.home.policy(policy + PRICES)
        self.home.run("task", "create", "t", "--cost", "1", *limits, cwd=self.work)

    def words(self, command, sandboxed):
        if sandboxed:
            need_sandbox()
        return [
            "exec",
            "--task",
            "t",
            "--result",
            self.result_file,
            *["--no-sandbox"] * (not sandboxed),
            "--",
            *command,
        ]

    def exec(self, *command, sandboxed=True, **options):
        return self.home.run(*self.words(command, sandboxed), **({"cwd": self.work} | options))

    def start(self, *command, sandboxed=True, **options):
        return self.home.start(*self.words(command, sandboxed), **({"cwd": self.work} | options))

    def sh(self, script, **options):
        return self.exec("sh", "-c", script, **options).stdout

    @property
    def result(self):
        return json.loads(self.result_file.read_text())

    def skill(self, folder, description, body="Steps."):
        name = folder.rpartition("/")[2]
        return self.home.write(f"{folder}/SKILL.md", f"---\nname: {name}\ndescription: {description}\n---\n{body}\n")

    def git(self, *words, cwd=None):
        done = subprocess.run(["git", *map(str, words)], cwd=cwd or self.work, env=self.home.env, capture_output=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.decode()

    def commit_all(self):
        need(shutil.which("git"), "git is missing")
        (self.home.folder / "home" / ".gitconfig").write_text("[user]\nname = Ada Example\nemail = ada@example.com\n")
        self.git("init", "-q")
        self.git("add", "-A")
        self.git("commit", "-q", "--allow-empty", "-m", "Start")


@pytest.fixture
def site(home):
    with ScriptedProvider() as provider:
        yield Site(home, provider)
