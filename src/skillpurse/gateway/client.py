"""The agent's side of one HTTP exchange, in plain ASGI."""

import asyncio
import hashlib
import re
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import parse_qsl, urlencode

from starlette.types import Receive, Scope, Send

from skillpurse.web.bodies import FLOW, SMALL_BYTES, BodyReader
from skillpurse.web.errors import invalid
from skillpurse.web.headers import bearer

# Google's front end takes any field of the body from the query too, so only these go on.
_PASSED_QUERY = {"alt", "beta", "api-version", "pageSize", "pageToken", "limit", "after_id", "before_id"}
KEY_HEADERS = (b"x-api-key", b"x-goog-api-key", b"api-key")
_TOKEN_HEADERS = {b"authorization", *KEY_HEADERS}
# AWS's SDKs sign a request. The token is then their access key, and the signature counts for nothing.
_ACCESS_KEY = re.compile(r"AWS4-[\w-]+ +Credential=([^/]+)/")
JSON_TYPE = (b"content-type", b"application/json")


def tokens_of(scope: Scope) -> list[str]:
    """Each API has its own place for a key, and some clients fill a second one with something else."""
    found = {name: value.decode("latin-1") for name, value in reversed(scope["headers"]) if name in _TOKEN_HEADERS}
    signed = _ACCESS_KEY.match(found.get(b"authorization", ""))
    tokens = [signed[1] if signed else bearer(scope), *map(found.get, KEY_HEADERS)]
    if scope["query_string"]:
        tokens.append(dict(parse_qsl(scope["query_string"].decode("latin-1"))).get("key"))
    return [token for token in dict.fromkeys(tokens) if token and token.isascii() and len(token) <= 512]


class Transcript:
    """A reply as it was written, for a client that leaves and asks again."""

    def __init__(self, is_wanted: Callable[[], bool]) -> None:
        self.is_wanted = is_wanted
        self.request: tuple[str, bytes] | None = None  # its path, and its body's digest
        self.messages: list[dict[str, Any]] = []

    @property
    def succeeded(self) -> bool:
        return bool(self.messages) and self.messages[0]["status"] < 300


class CallingClient:
    """A client that hangs up or stops reading is ``gone``, and nothing more is sent to it."""

    def __init__(self, scope: Scope, receive: Receive, send: Send, bodies: BodyReader, patience: float) -> None:
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        if len(self.headers) < len(scope["headers"]):
            self.headers = {}
            for name, value in scope["headers"]:
                self.headers[name] = self.headers[name] + b", " + value if name in self.headers else value
        self._query = parse_qsl(scope["query_string"].decode("latin-1")) if scope["query_string"] else []
        self._scope, self._receive, self._send = scope, receive, send
        self._bodies, self._body_size, self._patience = bodies, 0, patience
        self.token = ""
        self.started = False
        self.gone = False
        self.transcript: Transcript | None = None

    @property
    def will_get_reply(self) -> bool:
        """Now, or when it asks again."""
        return not self.gone or (self.transcript is not None and self.transcript.is_wanted())

    @property
    def query(self) -> str:
        return urlencode([pair for pair in self._query if pair[0] in _PASSED_QUERY]) if self._query else ""

    async def body(self) -> bytes:
        """A large one counts against the gateway's memory until the reply starts, or until ``release_body``."""
        body = await self._bodies.read(self._scope, self._receive)
        self._body_size = len(body)
        if self.transcript:
            self.transcript.request = self._scope["path"], hashlib.sha256(body).digest()
        if len(body) > SMALL_BYTES and await self.has_left():
            raise invalid("The client left while its request was queued.")
        return body

    def release_body(self) -> None:
        self._bodies.release(self._body_size)
        self._body_size = 0

    async def has_left(self) -> bool:
        """Call this only after the body is read: then the next message can only be a disconnect."""
        try:
            async with asyncio.timeout(0.001):
                self.gone = (await self._receive())["type"] == "http.disconnect"
        except TimeoutError:
            pass
        return self.gone

    async def start(self, status: int, headers: Sequence[tuple[bytes, bytes]]) -> None:
        self.started = True
        await self.deliver(_head(status, headers))

    async def write(self, data: bytes, *, more: bool = True) -> None:
        await self.deliver({"type": "http.response.body", "body": data, "more_body": more})

    async def reply(self, status: int, headers: Sequence[tuple[bytes, bytes]], body: bytes) -> None:
        self.started = True
        headers = [*headers, (b"content-length", b"%d" % len(body))]
        await self.deliver(_head(status, headers), {"type": "http.response.body", "body": body})

    async def deliver(self, *messages: dict[str, Any]) -> None:
        self.release_body()
        if self.transcript:
            self.transcript.messages += messages
            if (
                self.transcript.is_wanted()
                and messages[-1]["type"] == "http.response.body"
                and not messages[-1].get("more_body")
            ):
                await self.has_left()  # once the reply has ended, nothing shows whether it arrived
        if self.gone:
            return
        try:
            for message in messages:
                if (flow := self._scope.get(FLOW)) and not flow.write_paused:
                    await self._send(message)
                else:
                    async with asyncio.timeout(self._patience):
                        await self._send(message)
        except (OSError, RuntimeError):  # a timeout; uvloop, on a connection that has just been reset
            self.gone = True


def _head(status: int, headers: Sequence[tuple[bytes, bytes]]) -> dict[str, Any]:
    return {"type": "http.response.start", "status": status, "headers": headers}
