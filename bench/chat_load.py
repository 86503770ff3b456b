"""Chat calls as load: by wrk where it can time them, and by hand for streams."""

import contextlib
import http.client
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from bench.proxies import Server
from bench.stub_provider import FIRST_WORD, MODEL, STAY_OPEN

PATH = "/v1/chat/completions"
_SCRIPT = """
function init(args)
  wrk.method, wrk.body = "POST", io.open(args[1]):read("*a")
  wrk.headers["Content-Type"], wrk.headers["Authorization"] = "application/json", io.open(args[2]):read("*a")
end
function done(summary, latency)
  local e = summary.errors
  print(e.connect + e.read + e.write + e.status + e.timeout, summary.requests, summary.duration,
        latency:percentile(50), latency:percentile(99))
end
"""


class Load(NamedTuple):
    rate: float
    median_ms: float
    p99_ms: float
    cpu_ms: float  # the server's, for each call


def chat(size: int, *, stream: bool = False, last: str = "And then?") -> bytes:
    """A conversation of about ``size`` bytes, in turns of a thousand."""
    turn = "The ticket says that the export fails at night. " * 20
    messages = [{"role": ("user", "assistant")[n % 2], "content": f"{n}. {turn}"} for n in range(size // 1000)]
    body = {"model": MODEL, "max_tokens": 256, "messages": [*messages, {"role": "user", "content": last}]}
    return json.dumps(body | ({"stream": True} if stream else {})).encode()


def wrk(server: Server, body: bytes, clients: int, seconds: int) -> Load:
    with tempfile.TemporaryDirectory() as folder:
        files = {"script": _SCRIPT.encode(), "body": body, "key": f"Bearer {server.key}".encode()}
        for name, data in files.items():
            Path(folder, name).write_bytes(data)
        options = ["-t1", f"-c{clients}", f"-d{seconds}s", "--timeout", "60s", "-s", "./script"]
        command = ["wrk", *options, f"http://127.0.0.1:{server.port}{PATH}", "--", "body", "key"]
        before = server.cpu_seconds()
        output = subprocess.check_output(command, cwd=folder, text=True)
    errors, calls, duration_us, median_us, p99_us = map(float, output.splitlines()[-1].split())
    if errors or not calls:
        raise SystemExit(f"Some calls failed, or none ended:\n{output}")
    cpu_ms = (server.cpu_seconds() - before) * 1000 / calls
    return Load(calls / duration_us * 1e6, median_us / 1000, p99_us / 1000, cpu_ms)


def first_token_ms(server: Server, calls: int) -> float:
    times, body = [], chat(4000, stream=True)
    with contextlib.closing(_connect(server)) as connection:
        for _ in range(calls):
            began = time.perf_counter()
            reply = _open_stream(connection, server, body)
            times.append((time.perf_counter() - began) * 1000)
            _finish_stream(reply)
    return statistics.median(times)


@contextlib.contextmanager
def open_streams(server: Server, provider: Server, count: int) -> Iterator[None]:
    """Inside, each stream has given its first word and none has ended. Afterwards all have ended well."""
    body = chat(4000, stream=True, last=STAY_OPEN)
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(contextlib.closing(_connect(server))) for _ in range(count)]
        replies = [_open_stream(connection, server, body) for connection in connections]
        yield
        provider.get("/release")
        for reply in replies:
            _finish_stream(reply)


def _connect(server: Server) -> http.client.HTTPConnection:
    return http.client.HTTPConnection("127.0.0.1", server.port, timeout=120)


def _open_stream(connection: http.client.HTTPConnection, server: Server, body: bytes) -> http.client.HTTPResponse:
    headers = {"content-type": "application/json", "authorization": f"Bearer {server.key}"}
    connection.request("POST", PATH, body, headers)
    reply = connection.getresponse()
    if not any(FIRST_WORD.encode() in line for line in reply):
        raise SystemExit(f"A stream gave no text (status {reply.status}).")
    return reply


def _finish_stream(reply: http.client.HTTPResponse) -> None:
    if b"[DONE]" not in reply.read():
        raise SystemExit("A stream broke off.")
