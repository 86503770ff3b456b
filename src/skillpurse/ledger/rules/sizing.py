"""How large a hold the cost and token limits of some accounts leave room for."""

from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct
from msgspec.structs import replace

from skillpurse.ledger.machine import Amount, Answer, Reason, Refused
from skillpurse.ledger.rows import CEILING_OF_BUDGET, PER_OF_BUDGET, Budgeted, Stop
from skillpurse.ledger.rules import estimates

MILLION = 10**6
UNLIMITED = 2**200  # units: more than any limit can pay for
NO_ROOM = -1  # units: even the fixed part doesn't fit

# loose: the caller can still tighten its estimate. patient: it can wait for its siblings. final: it can do neither.
Stage = Literal["loose", "patient", "final"]


class OutputRange(Struct, frozen=True, omit_defaults=True):
    """The output limits that a model call would accept. A unit is one token in each of its choices."""

    rate: Amount  # the cost of a million units
    tokens: Annotated[int, Meta(ge=1, le=MILLION)]  # per unit
    want: Amount
    comfortable: Amount  # this many are granted if they can be afforded at all
    least: Amount
    open_ended: bool = False  # the caller would rather set no limit
    whole: Amount | None = None  # the model's largest output


class Admitted(Answer, frozen=True):
    cost: int
    tokens: int
    units: int | None = None  # the output limit to set; None for no limit
    tightest: Stop | None = None  # the ceiling that sized it
    # If asked for: the cost that remains beside its hold, under the tightest limit below the tenant's, and that.
    left: int | None = None
    tenant_left: int | None = None
    estimated: bool = False  # the hold is no upper bound


class Demand(Struct, frozen=True, omit_defaults=True):
    """What a call asks for: a fixed part, and for a model call some output."""

    cost: Amount
    tokens: Amount = 0
    output: OutputRange | None = None


class Room(NamedTuple):
    """How many units of output fit beside the fixed part, and the ceiling that allows no more."""

    units: int
    tightest: Stop | None


def size_call(
    accounts: Sequence[Budgeted], worst_case: Demand | None, estimated: Sequence[Demand], stage: Stage
) -> Admitted | Refused:
    """Hold the worst case if there is one and it fits, and else one of the estimates, in their order."""
    if worst_case and (stage == "loose" or not estimated):
        return size_hold(accounts, worst_case, stage)
    chosen = _best_fit(accounts, [worst_case, *estimated] if worst_case else estimated)
    size = size_hold(accounts, chosen, stage)
    if chosen is worst_case or (isinstance(size, Refused) and size.reason != Reason.SIBLINGS):
        return size
    if scope := estimates.scope_with_lost(accounts):
        size = Refused(Reason.UNADJUSTED, detail=scope)
        exact = size_hold(accounts, worst_case, stage) if worst_case else size
        return size if isinstance(exact, Refused) and exact.reason == Reason.CEILING else exact
    if isinstance(size, Refused) or estimates.any_in_flight(accounts):
        return Refused(Reason.TIGHT if stage == "loose" else Reason.SIBLINGS)
    return replace(size, estimated=True)


def _best_fit(accounts: Sequence[Budgeted], demands: Sequence[Demand]) -> Demand:
    """The first that leaves comfortable room for output. If none does, the one that comes closest."""
    units = [_room(accounts, demand, ignore_siblings=True).units for demand in demands]
    for demand, room in zip(demands, units, strict=True):
        if room >= (demand.output.comfortable if demand.output else 0):
            return demand
    return max(zip(demands, units, strict=True), key=lambda pair: (pair[1], -pair[0].cost))[0]


def size_hold(accounts: Sequence[Budgeted], demand: Demand, stage: Stage) -> Admitted | Refused:
    output = demand.output
    comfortable, least = (output.comfortable, output.least) if output else (0, 0)
    room = _room(accounts, demand, ignore_siblings=False)
    if room.units < comfortable:
        if stage == "loose":
            return Refused(Reason.TIGHT)
        room_alone = _room(accounts, demand, ignore_siblings=True)
        if room_alone.units < least:
            return Refused(Reason.CEILING, room_alone.tightest)
        worth_waiting = stage == "patient" and room_alone.units > room.units
        if worth_waiting or room.units < least:
            return Refused(Reason.SIBLINGS)
    if output is None:
        return Admitted(demand.cost, demand.tokens)
    # A quarter, so that one crash can't take the whole task, and calls can run side by side.
    share = max(room.units // 4, min(room.units, comfortable))
    covers_any_reply = room.units == UNLIMITED or (output.whole is not None and share >= output.whole)
    limit = None if output.open_ended and covers_any_reply else min(share, output.want)
    units = (output.whole or output.want) if limit is None else limit
    cost = demand.cost + _amount_for(units, output.rate)
    tightest = room.tightest and Stop(room.tightest.ceiling, room.tightest.scope, per=room.tightest.per)
    return Admitted(cost, demand.tokens + units * output.tokens, limit, tightest)


def with_cost_left(admitted: Admitted, accounts: Sequence[Budgeted]) -> Admitted:
    """Once its hold is made. The last of the accounts is the tenant's."""
    return replace(admitted, left=_cost_left(accounts[:-1]), tenant_left=_cost_left(accounts[-1:]))


def _cost_left(accounts: Sequence[Budgeted]) -> int | None:
    least = None
    for account in accounts:
        for name, budget in account.budgets.items():
            if budget.limit is not None and CEILING_OF_BUDGET.get(name) == "cost":
                left = budget.remaining or 0
                least = left if least is None else min(least, left)
    return least


def _room(accounts: Sequence[Budgeted], demand: Demand, *, ignore_siblings: bool) -> Room:
    """With ``ignore_siblings``, as if the calls in flight had given all of their holds back."""
    output = demand.output
    asked = {
        "cost": (demand.cost, output.rate if output else 0),
        "tokens": (demand.tokens, output.tokens * MILLION if output else 0),
    }
    least_units, tightest = UNLIMITED, None
    for account in accounts:
        for name, budget in account.budgets.items():
            if budget.limit is None or (ceiling := CEILING_OF_BUDGET.get(name)) not in asked:
                continue
            fixed, rate = asked[ceiling]
            if fixed == 0 and rate == 0 and not budget.past_limit:
                continue
            left = (budget.room if ignore_siblings else budget.remaining) or 0
            if (units := _units_within(left - fixed, rate)) < least_units:
                needed = fixed + _amount_for(output.least if output else 0, rate)
                least_units = units
                tightest = Stop(ceiling, account.key, None, needed, max(0, left), PER_OF_BUDGET.get(name))
    return Room(least_units, tightest)


def _units_within(amount: int, rate: int) -> int:
    if amount < 0:
        return NO_ROOM
    return amount * MILLION // rate if rate else UNLIMITED


def _amount_for(units: int, rate: int) -> int:
    """Rounded up, since a hold is an upper bound."""
    return (units * rate + MILLION - 1) // MILLION
