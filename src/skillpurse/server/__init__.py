"""The served store: Cycles routes, gate routes, keys and the console."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from skillpurse.server.lifecycle import running
    from skillpurse.server.site import Settings

__all__ = ["Settings", "running"]


def __getattr__(name: str) -> Any:
    """Lazily, so that a command which needs one module below here doesn't load the whole server."""
    if name not in __all__:
        raise AttributeError(name)
    from skillpurse.server import lifecycle

    return getattr(lifecycle, name)
