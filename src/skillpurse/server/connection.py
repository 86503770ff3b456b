"""One HTTP connection: uvicorn's, with limits on a request's head, and one write for a short reply."""

import asyncio
from typing import Any, cast

from skillpurse.runner.plain_http import PlainHttp
from skillpurse.server.http import ARRIVED

MAX_HEAD = 64 << 10
HEAD_PATIENCE_S = 30


class _Joining:
    """uvicorn writes a reply's head and its body one after the other. As one segment they cost half as much."""

    def __init__(self, transport: asyncio.Transport, loop: asyncio.AbstractEventLoop) -> None:
        self._transport, self._loop = transport, loop
        self._head = b""
        self.is_closing, self.resume_reading = transport.is_closing, transport.resume_reading

    def write(self, data: bytes) -> None:
        if self._head:
            data, self._head = self._head + data, b""
        elif data.startswith(b"HTTP/1.1 "):
            self._head = data
            self._loop.call_soon(self._flush)
            return
        self._transport.write(data)

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        if self._head and not self._transport.is_closing():
            self.write(b"")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


class Connection(PlainHttp):
    """uvicorn's fast parser would take a request's head of any size, and wait for it for ever."""

    _head_bytes = 0
    _head_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(cast(asyncio.Transport, _Joining(transport, self.loop)))
        self._head_timer = self.loop.call_later(HEAD_PATIENCE_S, transport.close)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        # In slices, so that a head is measured before it is complete.
        while data and not self.transport.is_closing():
            room = MAX_HEAD - self._head_bytes
            self._feed(data[:room])
            data = data[room:]

    def _feed(self, data: bytes) -> None:
        super().data_received(data)
        if self.cycle is not None and self.cycle.scope is self.scope:
            if not self.cycle.more_body:
                self.scope[ARRIVED] = True  # type: ignore[literal-required]
            if self._head_timer is not None:
                self._stop_waiting()
            return
        self._head_bytes += len(data)
        if self._head_bytes >= MAX_HEAD and not self.transport.is_closing():
            self.send_400_response(f"The request's line and headers are larger than {MAX_HEAD >> 10} KiB.")
        elif self._head_timer is None:
            self._head_timer = self.loop.call_later(HEAD_PATIENCE_S, self.transport.close)

    def _stop_waiting(self) -> None:
        if self._head_timer is not None:
            self._head_timer.cancel()
        self._head_timer, self._head_bytes = None, 0
