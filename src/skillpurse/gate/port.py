"""How the gate's coroutines reach the ledger and wait: on an event loop, or blocking."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from skillpurse.errors import Outage
from skillpurse.ledger.client import Ledger
from skillpurse.ledger.machine import Command

T = TypeVar("T")

OUTAGE_RETRY_S = 0.25


class LedgerPort:
    """``after_waiting`` runs after each sleep. It raises if the call should not go on, as when its client has left."""

    def __init__(self, ledger: Ledger, after_waiting: Callable[[], Awaitable[None]] | None = None) -> None:
        self.ledger = ledger
        self._after_waiting = after_waiting

    def send(self, command: Command[T]) -> Awaitable[T]:
        return self.ledger.batcher.submit(self.ledger.tenant, command)

    def send_nowait(self, command: Command[Any]) -> "asyncio.Future[Any] | None":
        """Send it after all that was sent before, without waiting for the outcome. None if this port can't."""
        return self.ledger.batcher.submit(self.ledger.tenant, command)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
        if self._after_waiting:
            await self._after_waiting()

    async def ride_out(
        self, attempt: Callable[[], Awaitable[T]], outage_s: float, on_outage: Callable[[], object] = lambda: None
    ) -> T:
        """Repeat ``attempt`` while the ledger is away, for up to ``outage_s`` from the first failure.

        Every command has an ID, so one that was applied before its reply was lost can be sent again.
        """
        give_up_at = None
        while True:
            try:
                return await attempt()
            except Outage:
                on_outage()
                if give_up_at is None:
                    give_up_at = time.monotonic() + outage_s
                if time.monotonic() >= give_up_at:
                    raise
            await self.sleep(OUTAGE_RETRY_S)


class BlockingLedgerPort(LedgerPort):
    """For a caller with no event loop. A coroutine that uses only this port never suspends, so ``finish`` runs it."""

    async def send(self, command: Command[T]) -> T:
        return self.ledger.apply(command)

    def send_nowait(self, command: Command[Any]) -> None:
        return None

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    @staticmethod
    def finish(work: Coroutine[Any, Any, T]) -> T:
        try:
            work.send(None)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        raise AssertionError("A blocking call suspended.")
