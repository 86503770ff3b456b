"""The server's log: one JSON object a line. A thread words and writes it, so a full pipe holds up no request."""

import contextlib
import json
import logging
import os
import queue
import re
import threading
import time
import traceback
from functools import lru_cache
from logging.handlers import QueueHandler
from typing import Any

MAX_WAITING = 10_000
PAUSE_S = 0.02  # after each write, so that a busy server wakes the thread for many lines at once

_Entry = tuple[float, str, dict[str, Any]]  # when it happened, the event's name, and its fields

_KEY = re.compile(r"skp_[0-9a-f]{7,}")
_encode = json.JSONEncoder(default=str).encode


class Log(QueueHandler):
    """``descriptor`` is the file to write to; with none, nothing is kept. As a handler it takes libraries' warnings."""

    def __init__(self, descriptor: int | None) -> None:
        self._entries: queue.SimpleQueue[_Entry | None] = queue.SimpleQueue()  # None ends the log
        super().__init__(self._entries)
        self.setLevel(logging.WARNING)
        self.dropped = 0
        self._descriptor = descriptor
        # Not a QueueListener, which can't be stopped while its reader stalls.
        self._writer = threading.Thread(target=self._write, name="skillpurse-log", daemon=True)
        self._writer.start()

    def event(self, name: str, /, **fields: Any) -> None:
        self.enqueue((time.time(), name, fields))

    def fault(self, error: BaseException) -> None:
        self.enqueue(_fault(error))

    def prepare(self, record: logging.LogRecord) -> _Entry:
        """Without the values that a library's message quotes."""
        if record.exc_info and record.exc_info[1]:
            return _fault(record.exc_info[1])
        return time.time(), "warning", {"source": record.name, "message": str(record.msg).partition("\n")[0][:200]}

    def enqueue(self, record: Any) -> None:
        if self._entries.qsize() < MAX_WAITING:
            self._entries.put(record)
        else:
            self.dropped += 1

    def stop(self) -> None:
        """What is waiting gets a second to be written."""
        self._entries.put(None)
        self._writer.join(1)

    def _write(self) -> None:
        while True:
            entries = [self._entries.get()]
            entries += [self._entries.get() for _ in range(self._entries.qsize())]
            data = _KEY.sub("skp_...", "".join([_line(*entry) for entry in entries if entry])).encode()
            with contextlib.suppress(OSError):
                while data and self._descriptor is not None:
                    data = data[os.write(self._descriptor, data) :]
            if None in entries:
                return
            time.sleep(PAUSE_S)


def _fault(error: BaseException) -> _Entry:
    """A bug. Its message is left out, since it may quote a prompt or a key."""
    frames = traceback.extract_tb(error.__traceback__)
    stack = [f"{os.path.basename(frame.filename)}:{frame.lineno} {frame.name}" for frame in frames]
    return time.time(), "fault", {"error": type(error).__name__, "stack": stack}


def _line(at: float, name: str, fields: dict[str, Any]) -> str:
    line = {"time": f"{_date_and_time(int(at))}.{int(at % 1 * 1000):03d}Z", "event": name, **fields}
    if None in fields.values():
        line = {field: value for field, value in line.items() if value is not None}
    try:
        return _encode(line) + "\n"
    except Exception as error:  # a bug, which must not end the log
        return _line(*_fault(error))


@lru_cache(maxsize=2)
def _date_and_time(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))
