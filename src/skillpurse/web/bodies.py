"""The one reader of a request's body, with its limits of size, time and memory."""

import asyncio
import time
import zlib
from collections.abc import AsyncGenerator
from tempfile import SpooledTemporaryFile

from starlette.types import Message, Receive, Scope

from skillpurse.web.errors import HttpError, invalid
from skillpurse.web.headers import header

# In the scope of a request whose whole body has come. Reading it needs no timer, which is a sixth of a small request.
BODY_ARRIVED = "skillpurse.body_arrived"
# In each scope: the connection's flow control. Unless its `write_paused` is set, a write needs no timer either.
FLOW = "skillpurse.flow"

SMALL_BYTES = 1 << 20  # a body up to this size stays in memory as it arrives, and never waits
MAX_MEMORY_BYTES = 64 << 20
MAX_DISK_BYTES = 1 << 30
MAX_QUEUED_S = 60.0
LEAST_BYTES_PER_S = 32 << 10
_BROKEN = "The request's body is not one whole compressed stream, as its Content-Encoding says."


class BodyReader:
    """Reads bodies of up to ``limit`` bytes, and bounds what the large ones take together.

    A large body arrives on disk, so that a slow sender holds no memory that others wait for. Once it is whole it
    queues for memory, and keeps that until its caller calls ``release``. A sender may be silent for ``patience_s``.
    """

    def __init__(self, limit: int, patience_s: float = 30) -> None:
        self._limit = limit
        self._patience_s = patience_s
        self._memory_bytes = 0
        self._disk_bytes = 0
        self._queue = asyncio.Lock()  # first come, first served
        self._released = asyncio.Event()

    async def read(self, scope: Scope, receive: Receive) -> bytes:
        if BODY_ARRIVED in scope:
            first = _part_of_body(await receive())
        elif int(header(scope, b"content-length") or 0) > self._limit:
            raise self._too_large()
        else:
            first = await _next_message(receive, self._patience_s)
        body: bytes = first.get("body", b"")
        if len(body) > self._limit:
            raise self._too_large()
        encoding = (header(scope, b"content-encoding") or "identity").lower()
        if not first.get("more_body") and encoding == "identity" and len(body) <= SMALL_BYTES:
            return body  # the usual case
        return await self._spooled(self._inflated(self._arriving(first, receive), encoding))

    def release(self, size: int) -> None:
        """Say that a body of this size, and all that was made from it, is gone from memory."""
        if size > SMALL_BYTES:
            self._memory_bytes -= size
            self._released.set()

    async def _spooled(self, parts: AsyncGenerator[bytes]) -> bytes:
        size = 0
        try:
            with SpooledTemporaryFile(SMALL_BYTES) as spool:
                async for part in parts:
                    size += len(part)
                    self._disk_bytes += len(part)
                    if size > self._limit:
                        raise self._too_large()
                    if size > SMALL_BYTES and self._disk_bytes > MAX_DISK_BYTES:
                        raise _busy()
                    spool.write(part)
                spool.seek(0)
                if size <= SMALL_BYTES:
                    return spool.read()
                await self._wait_for_memory(size)
                body = spool.read()
                self._memory_bytes += size
                return body
        except OSError as error:  # the disk is full, or the wait timed out
            raise _busy() from error
        finally:
            self._disk_bytes -= size
            await parts.aclose()

    async def _wait_for_memory(self, size: int) -> None:
        async with asyncio.timeout(MAX_QUEUED_S), self._queue:
            while self._memory_bytes + size > MAX_MEMORY_BYTES:
                self._released.clear()
                await self._released.wait()

    async def _arriving(self, message: Message, receive: Receive) -> AsyncGenerator[bytes]:
        """A body may take long, as long as it keeps coming: each part that arrives buys more time."""
        deadline = time.monotonic() + self._patience_s
        while message.get("more_body"):
            yield (part := message.get("body", b""))
            deadline = min(deadline + len(part) / LEAST_BYTES_PER_S, time.monotonic() + self._patience_s)
            message = await _next_message(receive, deadline - time.monotonic())
        yield message.get("body", b"")

    def _inflated(self, parts: AsyncGenerator[bytes], encoding: str) -> AsyncGenerator[bytes]:
        if encoding == "identity":
            return parts
        if encoding in ("gzip", "x-gzip", "deflate"):
            return _unzipped(parts)
        if encoding == "zstd":
            return self._from_zstd(parts)
        message = "The request's compression is unknown."
        raise HttpError(415, "unsupported_encoding", message, "Use gzip or zstd, or none.")

    async def _from_zstd(self, parts: AsyncGenerator[bytes]) -> AsyncGenerator[bytes]:
        """A decoder takes megabytes, so a body gets one only when it has arrived whole, and never waits with it."""
        import zstandard

        packed = await self._spooled(parts)
        try:
            with zstandard.ZstdDecompressor().stream_reader(packed, read_across_frames=True) as reader:
                while part := reader.read(SMALL_BYTES):
                    yield part
        except zstandard.ZstdError:
            raise invalid(_BROKEN) from None
        finally:
            self.release(len(packed))

    def _too_large(self) -> HttpError:
        size = f"{self._limit >> 20} MiB" if self._limit >= 1 << 20 else f"{self._limit >> 10} KiB"
        return HttpError(413, "request_too_large", f"The request's body is larger than {size}.", "Send less.")


async def _next_message(receive: Receive, seconds: float) -> Message:
    try:
        async with asyncio.timeout(seconds):
            return _part_of_body(await receive())
    except TimeoutError:
        raise HttpError(408, "request_timeout", "The request's body took too long to arrive.") from None


def _part_of_body(message: Message) -> Message:
    if message["type"] == "http.disconnect":
        raise invalid("The request ended before its body did.")
    return message


async def _unzipped(parts: AsyncGenerator[bytes]) -> AsyncGenerator[bytes]:
    """In steps, since a small part can stand for a great deal."""
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
    async for part in parts:
        try:
            while inflated := inflater.decompress(part, SMALL_BYTES):
                part = inflater.unconsumed_tail
                yield inflated
        except zlib.error:
            raise invalid(_BROKEN) from None
        if inflater.unused_data:
            raise invalid(_BROKEN)
    if not inflater.eof:
        raise invalid(_BROKEN)


def _busy() -> HttpError:
    message = "skillpurse has no room for another large request just now, so this one was not used."
    return HttpError(503, "overloaded", message, "Send it again.", headers={"retry-after": "5"}, retry=True)
