"""The ledger's rules on rows in memory, with a clock that a test moves."""

from skillpurse.ledger.clock import ClockReading
from skillpurse.ledger.machine import Command
from skillpurse.ledger.rows import COST, Account, kind_of
from skillpurse.ledger.rules.cycles.admission import Reserve
from skillpurse.ledger.rules.cycles.reach import Reach
from skillpurse.ledger.rules.cycles.rows import Action
from skillpurse.ledger.stores.transaction import decoder
from tests.support.memory_store import MemoryStore

ANYONE = Reach("test")


class Books:
    def __init__(self):
        self.now = 1_800_000_000_000
        self.step_ms = 0  # how far the wall clock is from the true time, `now`
        self._store = MemoryStore("t")

    def apply(self, *commands):
        return self._store.apply(commands, ClockReading(self.now + self.step_ms, "machine", self.now))[-1]

    def reserve(self, key, subject, amount, reach=ANYONE, **more):
        asked = {"subject": subject, "unit": COST, "amount": amount, "action": Action("llm.completion", "a-model")}
        return self.apply(Reserve(key=key, idempotency_key=key, digest="", reach=reach, **asked, **more))

    def every(self, kind):
        self.apply(_Nothing())
        return [decoder(kind)(body) for (_, name, _), body in self._store.bodies.items() if name == kind_of(kind)]

    def budget(self, scope):
        return next(account for account in self.every(Account) if account.key == scope).budget(COST)


class _Nothing(Command, frozen=True):
    """Any command lapses what is due."""

    def apply(self, rows, now):
        return None
