"""The Cycles protocol's runtime and admin routes, on the rules in ``ledger.rules.cycles``."""

from skillpurse.server.cycles.app import Cycles

__all__ = ["Cycles"]
