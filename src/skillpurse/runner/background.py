"""One event loop on a thread of its own, which serves every in-process run.

The caller's code may block, even inside its own loop, and the gate must go on answering it.
"""

import asyncio
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_loops: dict[int, asyncio.AbstractEventLoop] = {}  # by process, since a thread doesn't survive a fork


def in_background(work: Coroutine[Any, Any, T]) -> Future[T]:
    if (loop := _loops.get(os.getpid())) is None:
        made = asyncio.new_event_loop()
        if (loop := _loops.setdefault(os.getpid(), made)) is made:
            threading.Thread(target=loop.run_forever, name="skillpurse-gate", daemon=True).start()
        else:
            made.close()
    return asyncio.run_coroutine_threadsafe(work, loop)
