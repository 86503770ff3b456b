"""A simulated history, to be played again on another store or in other batches."""

from skillpurse.ledger.clock import ClockReading
from skillpurse.ledger.machine import Query
from tests.ledger.simulation.world import simulate
from tests.support.memory_store import MemoryStore


def history_of(seed, monkeypatch):
    """Its batches that write, each with its reading of the clocks."""
    history, apply = [], MemoryStore.apply

    def record(store, commands, now):
        reading = now if isinstance(now, ClockReading) else ClockReading(now, "machine", now)
        if writing := [command for command in commands if not isinstance(command, Query)]:
            history.append((writing, reading))
        return apply(store, commands, reading)

    with monkeypatch.context() as patch:
        patch.setattr(MemoryStore, "apply", record)
        simulate(seed)
    return history
