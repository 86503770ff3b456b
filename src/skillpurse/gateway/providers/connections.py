"""Pooled connections to the providers. Importing aiohttp is slow, so the first model call imports this."""

from collections.abc import Callable
from contextlib import suppress

import aiohttp
from aiohttp.abc import AbstractStreamWriter
from yarl import URL

from skillpurse.gateway import wire
from skillpurse.gateway.providers.upstream import Upstream
from skillpurse.gateway.refusals import provider_failed
from skillpurse.web.errors import HttpError

# These come before a byte of the request is written.
_UNSENT = (
    aiohttp.ClientConnectorError,
    aiohttp.ConnectionTimeoutError,
    aiohttp.ClientHttpProxyError,
    aiohttp.InvalidURL,
    ValueError,
)
_CONNECT_SECONDS = 30
_MOST_PADDING = 2**14
# A call on a connection that the server is just closing looks like a lost one, and is charged its hold. Local
# servers close idle connections after five seconds, and hosted ones after a minute or more.
_IDLE_SECONDS = {False: 4, True: 45}


class ProviderReply:
    """A provider's reply, open for reading. Whatever goes wrong is raised as an HttpError."""

    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response
        self.status = response.status
        self.headers = response.raw_headers
        self.type = response.headers.get("content-type", "").lower()
        self._unread = b""

    async def looks_like_json(self) -> bool:
        """Some servers answer a streamed call with one object, and some call their stream JSON."""
        start = b""
        while len(start) < _MOST_PADDING and not start.strip() and (chunk := await self.read()):
            start += chunk
        self._unread = start
        return start.lstrip().startswith((b"{", b"["))

    async def peek(self) -> bytes:
        """The start of the body, which stays to be read. Empty if the connection breaks."""
        start = b""
        with suppress(HttpError):
            while len(start) < _MOST_PADDING and (chunk := await self.read()):
                start += chunk
        self._unread = start
        return start

    async def read(self) -> bytes:
        """What has arrived; empty at the end."""
        if self._unread:
            chunk, self._unread = self._unread, b""
            return chunk
        try:
            return await self._response.content.readany()
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            raise _broke_off(error) from None

    async def read_all(self) -> bytes:
        chunks, size = [], 0
        while chunk := await self.read():
            chunks.append(chunk)
            size += len(chunk)
            if size > wire.MAX_REPLY_BYTES:
                raise provider_failed("The provider's reply is too large.")
        return b"".join(chunks)

    def close(self) -> None:
        """Pools the connection if the reply was read whole, and closes it if not."""
        self._response.release()


class _Body(aiohttp.BytesPayload):
    def __init__(self, data: bytes, once_written: Callable[[], object]) -> None:
        super().__init__(data)
        self._once_written = once_written

    async def write_with_length(self, writer: AbstractStreamWriter, content_length: int | None) -> None:
        await super().write_with_length(writer, content_length)
        self._once_written()


class Connections:
    def __init__(self, patience: float) -> None:
        self._timeout = aiohttp.ClientTimeout(total=None, connect=_CONNECT_SECONDS, sock_read=patience)
        self._sessions: dict[bool, aiohttp.ClientSession] = {}

    async def send(
        self,
        upstream: Upstream,
        url: str,
        headers: dict[str, str],
        body: bytes | None,
        once_written: Callable[[], object] = lambda: None,
    ) -> ProviderReply:
        """``once_written`` is for work that can be done while the provider does its own.

        An HttpError's code is ``provider_unreachable`` only if the request was never sent.
        """
        session = self._sessions.get(upstream.secure) or self._open(upstream.secure)
        method = "GET" if body is None else "POST"
        try:
            # A signature covers the address as it is sent, so one that has its escapes is left as it is.
            target = URL(url, encoded="%" in url and url.isascii() and " " not in url)
            headers = {**headers, **await upstream.credentials.sign(method, str(target), headers, body)}
            response = await session.request(
                method,
                target,
                data=None if body is None else _Body(body, once_written),
                headers=headers,
                proxy=upstream.proxy,
                # A redirect would take the key to another host.
                allow_redirects=False,
            )
        except _UNSENT as error:
            message = "skillpurse could not connect to the provider, so the call was not sent."
            raise HttpError(
                502, "provider_unreachable", message, details={"reason": _cause(error)}, retry=True
            ) from None
        except (aiohttp.ClientError, OSError) as error:
            raise _broke_off(error) from None
        return ProviderReply(response)

    def _open(self, secure: bool) -> aiohttp.ClientSession:
        session = self._sessions[secure] = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS[secure]),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=self._timeout,
            read_bufsize=2**16,
        )
        return session

    async def close(self) -> None:
        while self._sessions:
            await self._sessions.popitem()[1].close()


def _broke_off(error: Exception) -> HttpError:
    what = "stopped answering" if isinstance(error, TimeoutError) else "broke off its reply"
    return provider_failed(f"The provider {what}.", _cause(error))


def _cause(error: Exception) -> str:
    """An error's own text may quote the URL or the headers, and so the key."""
    return type(getattr(error, "os_error", error)).__name__
