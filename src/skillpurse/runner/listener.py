"""Serve an ASGI app inside a running event loop, on loopback or a Unix socket."""

import asyncio
import socket
from pathlib import Path
from typing import Any

import uvicorn

from skillpurse.runner.plain_http import PlainHttp

KEEP_ALIVE_S = 600  # longer than any SDK's, so that a client never sends on a connection that is closing


class Listener:
    """uvicorn's own ``serve`` takes over signals and logging and sleeps on the way out, so this drives its parts."""

    def __init__(self, app: Any) -> None:
        self._config = uvicorn.Config(
            app,
            interface="asgi3",
            http=PlainHttp,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            date_header=False,
            timeout_keep_alive=KEEP_ALIVE_S,
        )
        self._config.load()
        self._servers: list[uvicorn.Server] = []

    async def on_loopback(self) -> str:
        listening = socket.create_server(("127.0.0.1", 0))
        # asyncio only sets this on sockets whose protocol is named.
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await self._serve(listening)
        return f"http://127.0.0.1:{listening.getsockname()[1]}"

    async def on_unix_socket(self, path: Path) -> None:
        await self._serve(socket.create_server(str(path), family=socket.AF_UNIX))

    async def _serve(self, listening: socket.socket) -> None:
        server = uvicorn.Server(self._config)
        server.lifespan = self._config.lifespan_class(self._config)
        await server.startup([listening])
        self._servers.append(server)

    async def close(self) -> None:
        for server in self._servers:
            for accepting in server.servers:
                accepting.close()
            for connection in list(server.server_state.connections):
                connection.transport.abort()
            if requests := list(server.server_state.tasks):
                # Each sees its client gone; only one that waits on something else has to be cancelled.
                _, stuck = await asyncio.wait(requests, timeout=0.2)
                for request in stuck:
                    request.cancel()
                await asyncio.wait(requests, timeout=15)
        self._servers.clear()
