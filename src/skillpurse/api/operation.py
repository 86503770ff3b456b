"""What ``send`` and ``find`` are given, and how their ending is read."""

import json
import reprlib
from decimal import Decimal

from skillpurse.errors import NotPerformed, UsageError
from skillpurse.money import parse_money
from skillpurse.tools.protocol import MAX_RECEIPT_BYTES, Outcome

Money = str | int | float | Decimal

_encode_strictly = json.JSONEncoder(allow_nan=False).encode
_REPR = reprlib.Repr()
_REPR.maxstring = _REPR.maxother = _REPR.maxdict = _REPR.maxlist = 1000


class Operation:
    """One side effect. ``key`` is the same on every machine and attempt: give it to the downstream."""

    def __init__(self, task: str, name: str, key: str, target: str | None) -> None:
        self.task = task
        self.name = name
        self.key = key
        self.target = target
        self._cost: int | None = None
        self._ended = False

    def charge(self, cost: Money) -> None:
        """Report the true cost, in dollars, in place of the one that was held."""
        if self._ended:
            raise UsageError(
                f"The operation {self.name!r} has ended, so this charge was not recorded.",
                "Call charge() inside send or reconcile, before it returns.",
            )
        self._cost = parse_money(cost, "The charge", computed=True)

    def __repr__(self) -> str:
        return f"Operation(task={self.task!r}, name={self.name!r}, key={self.key!r})"


def returned(operation: Operation, receipt: object) -> Outcome:
    """It happened, even if its receipt can't be stored. That is then an error, but never a reason to repeat it."""
    operation._ended = True
    try:
        stored = _encode_strictly(receipt)
        if len(stored) <= MAX_RECEIPT_BYTES:
            return Outcome("happened", stored, operation._cost)
        fault, text = "larger than 1 MiB", stored
    except (TypeError, ValueError, RecursionError):
        fault, text = "not a JSON value", _REPR.repr(receipt)
    error = UsageError(
        f"The operation {operation.name!r} happened and is charged, but its receipt is {fault}.",
        "Return a small JSON value. Later calls get the start of this one, as text.",
    )
    return Outcome("happened", json.dumps(text[:10_000]), operation._cost, error)


def raised(operation: Operation, error: BaseException) -> Outcome:
    operation._ended = True
    if isinstance(error, NotPerformed):
        return Outcome("not_happened", cost=operation._cost, error=error)
    return Outcome("unknown", error=error)
