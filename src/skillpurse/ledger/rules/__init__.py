"""The ledger's rules. Every store runs these, so no two stores can disagree."""

from collections.abc import Callable
from typing import Any

from skillpurse.ledger.machine import Rows
from skillpurse.ledger.rows import Row, Run, kind_of
from skillpurse.ledger.rules import runs
from skillpurse.ledger.rules.cycles import holds
from skillpurse.ledger.rules.cycles.rows import Reservation

# Before each batch a store finds the rows whose time has come, and applies the rule for their kind.
LAPSES: dict[str, tuple[type[Row], Callable[[Rows, Any, int], None]]] = {
    kind_of(Run): (Run, runs.lapse),
    kind_of(Reservation): (Reservation, holds.expire),
}
