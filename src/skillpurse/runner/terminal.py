"""The terminal that the host shares with its agent."""

import contextlib
import os
import signal
import termios
from collections.abc import Iterator

# Leave the alternate screen; turn off mouse, focus and paste reports and the extended keyboard; show the cursor.
PLAIN_SCREEN = b"\x1b[?1047l\x1b[?1000;1002;1003;1004;1006;2004l\x1b[<u\x1b[0m\x1b[?25h\r\n\x1b[J"


def on_terminal() -> bool:
    return any(map(os.isatty, (0, 1, 2)))


def own_terminal() -> int | None:
    """The descriptor of a terminal that has this process in its foreground."""
    for descriptor in (0, 1, 2):
        with contextlib.suppress(OSError):
            if os.tcgetpgrp(descriptor) == os.getpgrp():
                return descriptor
    return None


@contextlib.contextmanager
def terminal_put_back() -> Iterator[None]:
    """An agent that is killed leaves its terminal raw, and a shell in the sandbox can't hand the foreground back."""
    if (terminal := own_terminal()) is None:
        yield
        return
    modes = termios.tcgetattr(terminal)
    try:
        yield
    finally:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
        with contextlib.suppress(OSError, termios.error):
            # A group that still lives is the user's shell, which has sent this run to the background.
            if (holder := os.tcgetpgrp(terminal)) == os.getpgrp() or not _lives(holder):
                os.tcsetpgrp(terminal, os.getpgrp())
                # In a pipeline the modes may be another program's, such as a pager's.
                if os.isatty(0) and os.isatty(1):
                    termios.tcsetattr(terminal, termios.TCSADRAIN, modes)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextlib.contextmanager
def screen_put_back() -> Iterator[None]:
    """Round the ending of an agent. One that had the whole screen may not live to give it back."""
    full_screen = False
    with contextlib.suppress(OSError, termios.error):
        full_screen = os.tcgetpgrp(1) == os.getpgrp() and not termios.tcgetattr(1)[3] & termios.ICANON
    try:
        yield
    finally:
        if full_screen:
            with contextlib.suppress(OSError):
                os.write(1, PLAIN_SCREEN)


def _lives(group: int) -> bool:
    try:
        os.killpg(group, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True
