"""The server's log: one JSON object a line. A thread writes it, so that a full pipe never holds up a request."""

import collections
import contextlib
import json
import logging
import os
import re
import threading
import time
import traceback
from datetime import UTC, datetime
from typing import Any

MAX_WAITING = 10_000
FLUSH_S = 0.05

_KEY = re.compile(r"skp_[0-9a-f]{7,}")


class Log:
    """``descriptor`` is the file to write to; with none, nothing is kept."""

    def __init__(self, descriptor: int | None) -> None:
        self.dropped = 0
        self._descriptor = descriptor
        self._waiting: collections.deque[tuple[float, str, dict[str, Any]]] = collections.deque()
        self._closed, self._wanted = threading.Event(), threading.Event()
        self._writer = threading.Thread(target=self._write, name="skillpurse-log", daemon=True)
        if descriptor is not None:
            self._writer.start()

    def event(self, name: str, /, **fields: Any) -> None:
        if len(self._waiting) >= MAX_WAITING:
            self.dropped += 1
        elif self._descriptor is not None:
            self._waiting.append((time.time(), name, fields))
            if not self._wanted.is_set():
                self._wanted.set()

    def fault(self, error: BaseException) -> None:
        """A bug. Its message is left out, since it may quote a prompt or a key."""
        frames = traceback.extract_tb(error.__traceback__)
        stack = [f"{os.path.basename(frame.filename)}:{frame.lineno} {frame.name}" for frame in frames]
        self.event("fault", error=type(error).__name__, stack=stack)

    def close(self) -> None:
        self._closed.set()
        self._wanted.set()
        if self._writer.is_alive():
            self._writer.join(1)

    def _write(self) -> None:
        assert self._descriptor is not None
        closed = False
        while not closed:
            self._wanted.wait()
            self._closed.wait(FLUSH_S)
            self._wanted.clear()
            closed = self._closed.is_set()
            lines = "".join(_line(*self._waiting.popleft()) for _ in range(len(self._waiting)))
            data = _KEY.sub("skp_...", lines).encode()
            with contextlib.suppress(OSError):
                while data:
                    data = data[os.write(self._descriptor, data) :]


def _line(at: float, name: str, fields: dict[str, Any]) -> str:
    when = datetime.fromtimestamp(at, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    given = {field: value for field, value in fields.items() if value is not None}
    return json.dumps({"time": when, "event": name, **given}, default=str) + "\n"


class Forward(logging.Handler):
    """Puts the libraries' warnings in the same log, without the values that they quote."""

    def __init__(self, log: Log) -> None:
        super().__init__(logging.WARNING)
        self._log = log

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info and record.exc_info[1]:
            self._log.fault(record.exc_info[1])
        else:
            self._log.event("warning", source=record.name, message=str(record.msg).partition("\n")[0][:200])
