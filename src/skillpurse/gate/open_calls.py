"""The calls that a run asked for and could not make until a person acts. They keep the run from being complete."""

import threading
import time
from typing import NamedTuple

from skillpurse.errors import Unconfirmed, Unresolved

MAX_KEPT = 1000  # the newest


class _OpenCall(NamedTuple):
    key: str  # its stable key
    error: Unconfirmed | Unresolved
    since: float  # on the monotonic clock


class OpenCalls:
    """Safe to use from any thread."""

    def __init__(self) -> None:
        self._calls: dict[str | None, _OpenCall] = {}  # by the error's `operation`, or else the stable key
        self._lock = threading.Lock()

    def add(self, key: str, error: Unconfirmed | Unresolved) -> None:
        with self._lock:
            earlier = self._calls.get(operation := error.operation or key)
            self._calls[operation] = _OpenCall(key, error, earlier.since if earlier else time.monotonic())
            if len(self._calls) > MAX_KEPT:
                del self._calls[next(iter(self._calls))]

    def since(self, operation: str | None) -> float | None:
        """When the run first asked for it."""
        call = self._calls.get(operation)
        return call.since if call else None

    def remove(self, operation: str | None) -> None:
        with self._lock:
            self._calls.pop(operation, None)

    def remove_effect(self, key: str) -> None:
        """It has been made, with whichever arguments."""
        if not self._calls:
            return
        with self._lock:
            self._calls = {operation: call for operation, call in self._calls.items() if call.key != key}

    def errors(self) -> list[Unconfirmed | Unresolved]:
        with self._lock:
            return [call.error for call in self._calls.values()]
