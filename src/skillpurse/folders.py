"""Where skillpurse keeps files of its own."""

from pathlib import Path


def state_folder() -> Path:
    """What must last: the default store, and settlements that wait for the ledger."""
    import platformdirs

    return platformdirs.user_state_path("skillpurse")


def cache_folder() -> Path:
    """What can be rebuilt: the skill index and git sources."""
    import platformdirs

    return platformdirs.user_cache_path("skillpurse")
