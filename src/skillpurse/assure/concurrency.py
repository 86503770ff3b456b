"""Running a measurement that must clean up after itself."""

import asyncio
import signal
from collections.abc import Awaitable
from typing import TypeVar

T = TypeVar("T")


def run_until_terminated(work: Awaitable[T]) -> T:
    """SIGTERM cancels the work as Ctrl-C does, so that it ends its processes and removes its folders."""

    async def main() -> T:
        if task := asyncio.current_task():
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        return await work

    try:
        return asyncio.run(main())
    except asyncio.CancelledError:
        raise SystemExit(128 + signal.SIGTERM) from None
