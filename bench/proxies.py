"""Starts the stub provider and the proxies in front of it, each with an environment and a HOME of its own."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bench.stub_provider import MODEL
from skillpurse.folders import cache_folder

CACHE = cache_folder().with_name("skillpurse-dev")
LITELLM_VERSION = "1.108.22"
LITELLM = CACHE / f"litellm-{LITELLM_VERSION}"
TASK = "bench"
_DUMMY_KEY = "sk-dummy-key-for-the-stub"
_REPOSITORY = Path(__file__).parents[1]
_SKILLPURSE = (sys.executable, "-m", "skillpurse")
_START_SECONDS = 300


class Server(NamedTuple):
    port: int
    key: str
    pid: int

    def get(self, path: str) -> bytes:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{self.port}{path}", timeout=60) as answer:
            return bytes(answer.read())

    def mebibytes(self, *, peak: bool = False) -> float:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(re.findall(rf"{'VmHWM' if peak else 'VmRSS'}:\s*(\d+)", status)[0]) / 1024

    def cpu_seconds(self) -> float:
        user, system = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def install_litellm() -> None:
    if not (LITELLM / "bin" / "litellm").exists():
        print(f"Installing LiteLLM {LITELLM_VERSION} in {LITELLM}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", LITELLM], check=True)
        wanted = f"litellm[proxy]=={LITELLM_VERSION}"
        subprocess.run([LITELLM / "bin" / "python", "-m", "pip", "install", "--quiet", wanted], check=True)


def is_offline() -> bool:
    """Whether ``run_offline`` started this process: its own mark is there, and no route is."""
    return "BENCH_NAMESPACE" in os.environ and not Path("/proc/self/net/route").read_text().splitlines()[1:]


def run_offline(module: str) -> int:
    """Run this command again with loopback as its only network. Whatever it starts ends with it."""
    if not shutil.which("bwrap"):
        sys.exit("This benchmark needs bubblewrap, to keep LiteLLM off the network.")
    namespace = ("--dev-bind", "/", "/", "--unshare-net", "--unshare-pid", "--proc", "/proc", "--die-with-parent")
    command = ["bwrap", *namespace, "--setenv", "BENCH_NAMESPACE", "1", sys.executable, "-m", module, *sys.argv[1:]]
    return subprocess.run(command).returncode


@contextlib.contextmanager
def stub(folder: Path) -> Iterator[Server]:
    command = [sys.executable, "-m", "bench.stub_provider"]
    with _started(folder / "stub", command, {"PYTHONPATH": str(_REPOSITORY)}, _DUMMY_KEY, "/") as server:
        yield server


@contextlib.contextmanager
def bare_relay(folder: Path, provider: Server) -> Iterator[Server]:
    command = [sys.executable, "-m", "bench.bare_relay", str(folder / "bare.db"), str(provider.port)]
    with _started(folder / "relay", command, {"PYTHONPATH": str(_REPOSITORY)}, _DUMMY_KEY, "/") as server:
        yield server


@contextlib.contextmanager
def skillpurse(folder: Path, provider: Server, *task_flags: str, serve_flags: Sequence[str] = ()) -> Iterator[Server]:
    """`serve` as a user starts it: on SQLite, with the library's prices and an agent's key to one task."""
    key = agent_key(folder, TASK, *task_flags)
    env = _store(folder) | {"OPENAI_BASE_URL": f"http://127.0.0.1:{provider.port}/v1", "OPENAI_API_KEY": _DUMMY_KEY}
    command = [*_SKILLPURSE, "serve", *serve_flags, "--port"]
    with _started(folder / "skillpurse", command, env, key, "/actuator/health") as server:
        yield server


def agent_key(folder: Path, task: str, *task_flags: str) -> str:
    """To a new task."""
    ask_skillpurse(folder, "task", "create", task, "--cost", "1000000", *task_flags)
    return str(ask_skillpurse(folder, "key", "create", "--role", "agent", "--task", task)["key"])


def ask_skillpurse(folder: Path, *words: str) -> Any:
    env = _store(folder) | {"HOME": str(folder)}
    return json.loads(subprocess.check_output([*_SKILLPURSE, *words, "--json"], env=env, cwd=folder))


@contextlib.contextmanager
def litellm(folder: Path, provider: Server) -> Iterator[Server]:
    """One worker, with a master key and no database. So it keeps no budget and writes nothing."""
    if not is_offline():
        sys.exit("LiteLLM is started only where loopback is the only network.")
    route = {"model": f"openai/{MODEL}", "api_base": f"http://127.0.0.1:{provider.port}/v1", "api_key": _DUMMY_KEY}
    config = {"model_list": [{"model_name": MODEL, "litellm_params": route}]}
    (folder / "litellm.yaml").write_text(json.dumps(config))
    key = f"sk-{os.urandom(16).hex()}"
    env = {"LITELLM_MASTER_KEY": key, "LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_LOG": "ERROR"}
    command = [str(LITELLM / "bin" / "litellm"), "--config", str(folder / "litellm.yaml"), "--host", "127.0.0.1"]
    with _started(folder / "litellm", [*command, "--port"], env, key, "/health/liveliness") as server:
        yield server


def _store(folder: Path) -> dict[str, str]:
    return {"SKILLPURSE_STORE": str(folder / "ledger.db")}


@contextlib.contextmanager
def _started(home: Path, command: Sequence[str], env: dict[str, str], key: str, health: str) -> Iterator[Server]:
    """The port is the command's last word."""
    home.mkdir()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with (home / "log").open("w") as log:
        process = subprocess.Popen(
            [*command, str(port)], env=env | {"HOME": str(home)}, cwd=home, stdout=log, stderr=log
        )
    server, give_up_at = Server(port, key, process.pid), time.monotonic() + _START_SECONDS
    try:
        while not _answers(server, health):
            if process.poll() is not None or time.monotonic() > give_up_at:
                sys.exit(f"{home.name} did not start:\n{(home / 'log').read_text()[-3000:]}")
            time.sleep(0.2)
        yield server
    finally:
        process.kill()
        process.wait()


def _answers(server: Server, path: str) -> bool:
    try:
        server.get(path)
    except OSError:
        return False
    return True
