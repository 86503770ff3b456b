"""The ledger's rules on rows in memory, at whatever time a test names."""

from skillpurse.ledger.clock import ClockReading
from skillpurse.ledger.rows import kind_of
from skillpurse.ledger.stores.transaction import decoder, run_batch


class MemoryStore:
    """Rows go through JSON as in the real stores, so a change that a rule forgets to put is lost here too."""

    def __init__(self, tenant):
        self.tenant = tenant
        self.bodies = {}
        self.indexed = {}  # each row's line, as of the last write that changed more than its body
        self.due = {}
        self.found_due = []  # by the last batch

    def apply(self, commands, now):
        """``now`` is a reading of the clocks, or a time on which they all agree."""
        reading = now if isinstance(now, ClockReading) else ClockReading(now, "machine", now)

        def due(tenant, now):
            overdue = [key for key, at in self.due.items() if at < now]
            self.found_due = [key[1:] for key in sorted(sorted(overdue), key=self.due.get)]
            return self.found_due

        outcomes, writes = run_batch([(self.tenant, one) for one in commands], reading, self.bodies.get, due)
        for line in writes.whole:
            name, due_ms = line[:3], line[5]
            self.bodies[name], self.indexed[name] = line[6], line
            self.due.pop(name, None)
            if due_ms is not None:
                self.due[name] = due_ms
        for line in writes.bodies:
            self.bodies[line[:3]] = line[6]
        for key in writes.deleted:
            self.bodies.pop(key, None)
            self.due.pop(key, None)
        return outcomes

    def lines(self):
        for name, body in sorted(self.bodies.items()):
            line = self.indexed[name]
            yield *line[:6], body, line[7]

    def get(self, kind, key):
        body = self.bodies.get((self.tenant, kind_of(kind), key))
        return body and decoder(kind)(body)

    def all(self, kind):
        name = kind_of(kind)
        return [decoder(kind)(body) for key, body in self.bodies.items() if key[1] == name]
