"""The ledger's rules on rows in memory, with a clock that a test moves."""

from skillpurse.ledger.rows import COST, Account, kind_of
from skillpurse.ledger.rules.cycles.admission import Reserve
from skillpurse.ledger.rules.cycles.reach import Reach
from skillpurse.ledger.rules.cycles.rows import Action
from skillpurse.ledger.transaction import decoder, run_batch

ANYONE = Reach("test")


class Books:
    def __init__(self):
        self.now = 1_800_000_000_000
        self._bodies, self._due = {}, {}

    def apply(self, *commands):
        def due(_, now):
            return [row[1:] for row, at in self._due.items() if at is not None and at < now]

        batch = [("t", command) for command in commands]
        outcomes, writes = run_batch(batch, self.now, lambda *row: self._bodies.get(row), due)
        for *row, _, _, due_ms, body in writes.whole:
            self._bodies[tuple(row)], self._due[tuple(row)] = body, due_ms
        for body, *row in writes.bodies:
            self._bodies[tuple(row)] = body
        return outcomes[-1]

    def reserve(self, key, subject, amount, reach=ANYONE, **more):
        asked = {"subject": subject, "unit": COST, "amount": amount, "action": Action("llm.completion", "a-model")}
        return self.apply(Reserve(key=key, idempotency_key=key, digest="", reach=reach, **asked, **more))

    def every(self, kind):
        self.apply(_Nothing())
        return [decoder(kind)(body) for (_, name, _), body in self._bodies.items() if name == kind_of(kind)]

    def budget(self, scope):
        return next(account for account in self.every(Account) if account.key == scope).budget(COST)


class _Nothing:
    """Any command lapses what is due."""

    def apply(self, rows, now):
        return None
