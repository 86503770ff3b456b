"""Ctrl-Z waits for the transactions in progress, so that a stopped process never holds a store's lock.

SIGTSTP stops every thread, whichever one receives it, so blocking it in the thread that has the lock is not enough.
It gets a handler, which Python runs in the main thread. A program that handles or ignores SIGTSTP itself is left alone.
"""

import os
import signal
import threading
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

MAX_DELAY_S = 10.0

_entrance = threading.RLock()  # held from Ctrl-Z until the process continues, so that no transaction begins
_inside: set[int] = set()  # the threads that are in a transaction
_main_must_stop = threading.Event()


def install() -> None:
    """It has an effect only in the main thread."""
    if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTSTP) == signal.SIG_DFL:
        signal.signal(signal.SIGTSTP, _on_ctrl_z)


def after(work: Callable[[], T]) -> T:
    """Ctrl-Z takes effect only after this work, which must be short."""
    thread = threading.get_ident()
    if thread in _inside:
        return work()
    try:
        with _entrance:
            _inside.add(thread)
        return work()
    finally:
        _inside.discard(thread)
        if _main_must_stop.is_set() and threading.current_thread() is threading.main_thread():
            _main_must_stop.clear()
            _stop()


def _on_ctrl_z(*_: object) -> None:
    if threading.get_ident() in _inside:
        _main_must_stop.set()
    else:
        _stop()


def _stop() -> None:
    with _entrance:
        give_up_at = time.monotonic() + MAX_DELAY_S
        while _inside and time.monotonic() < give_up_at:
            time.sleep(0.001)
        signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        try:
            signal.raise_signal(signal.SIGTSTP)
        finally:
            signal.signal(signal.SIGTSTP, _on_ctrl_z)


def _forget_after_fork() -> None:
    """The other threads don't exist in the child."""
    global _entrance
    _entrance = threading.RLock()
    _inside.clear()
    _main_must_stop.clear()


os.register_at_fork(after_in_child=_forget_after_fork)
