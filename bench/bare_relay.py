"""The least that a gate on these libraries could do:  python -m bench.bare_relay STORE PROVIDER_PORT PORT

uvicorn takes a call and aiohttp passes it on unread, between two bare synced commits. It shows how much of a call's
time is not skillpurse's own.
"""

import sqlite3
import sys

import aiohttp
import uvicorn
from starlette.types import Receive, Scope, Send


class BareRelay:
    def __init__(self, store: str, provider_port: str) -> None:
        self._provider = f"http://127.0.0.1:{provider_port}"
        self._db = sqlite3.connect(store, isolation_level=None)
        self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE log (entry)")
        self._session: aiohttp.ClientSession | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._session = self._session or aiohttp.ClientSession(cookie_jar=aiohttp.DummyCookieJar())
        messages = [await receive()]
        while messages[-1].get("more_body"):
            messages.append(await receive())
        body = b"".join(message.get("body", b"") for message in messages)
        self._db.execute("INSERT INTO log VALUES ('hold')")
        async with self._session.post(self._provider + scope["path"], data=body) as answer:
            reply = await answer.read()
        self._db.execute("INSERT INTO log VALUES ('settle')")
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"%d" % len(reply))]})
        await send({"type": "http.response.body", "body": reply})


if __name__ == "__main__":
    relay, port = BareRelay(*sys.argv[1:3]), int(sys.argv[3])
    uvicorn.run(relay, port=port, interface="asgi3", lifespan="off", proxy_headers=False, log_level="error")
