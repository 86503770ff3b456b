"""Where skillpurse keeps files of its own, by the XDG rules."""

import os
from pathlib import Path


def state_folder() -> Path:
    """What must last: the default store, and settlements that wait for the ledger."""
    return _folder("XDG_STATE_HOME", "~/.local/state")


def cache_folder() -> Path:
    """What can be rebuilt: the skill index and git sources."""
    return _folder("XDG_CACHE_HOME", "~/.cache")


def _folder(variable: str, default: str) -> Path:
    # A relative path is ignored: it would give each working folder a store, and so an allowance, of its own.
    named = os.environ.get(variable, "")
    return Path(named if os.path.isabs(named) else os.path.expanduser(default), "skillpurse")
