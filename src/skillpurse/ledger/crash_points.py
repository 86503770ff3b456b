"""Named points round each commit, at which a test can have the process killed for real.

``SKILLPURSE_CRASH_AT=before:Settle`` kills it just before the first commit that holds a ``Settle``;
``after:Admit:2`` just after the second that holds an ``Admit``.
"""

import os
from collections.abc import Iterable

_when, _, _rest = os.environ.get("SKILLPURSE_CRASH_AT", "").partition(":")
_command, _, _times = _rest.partition(":")
_passes = [None] * (int(_times) - 1 if _times.isdecimal() else 0)


def crash_point(when: str, batch: Iterable[tuple[str, object]]) -> None:
    if when == _when and any(type(command).__name__ == _command for _, command in batch):
        if _passes:
            _passes.pop()
        else:
            os.kill(os.getpid(), 9)
