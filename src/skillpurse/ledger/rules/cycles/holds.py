"""Giving a reservation's amount back. Every store imports this, for expiry, so it stays small."""

from skillpurse.ledger.machine import Rows
from skillpurse.ledger.rows import Budgeted
from skillpurse.ledger.rules import money
from skillpurse.ledger.rules.cycles.rows import Reservation, Status
from skillpurse.ledger.rules.lineage import account_at, names_of_scopes, tenant_account


def holders(rows: Rows, reservation: Reservation, now: int) -> list[Budgeted]:
    question = "holders", *reservation.holders
    accounts: list[Budgeted] | None = rows.worked_out.get(question)
    if accounts is None:
        rows.expect(names_of_scopes(reservation.holders))
        tenant = tenant_account(rows, now)
        accounts = [account_at(rows, tenant, scope) for scope in reservation.holders]
        rows.remember(question, accounts, accounts)
    return accounts


def let_go(rows: Rows, reservation: Reservation, accounts: list[Budgeted], status: Status) -> None:
    money.void(rows, accounts, reservation.unit, reservation.day, reservation.amount, in_flight=True)
    reservation.status = status
    rows.put(reservation)


def expire(rows: Rows, reservation: Reservation, now: int) -> None:
    """Unlike the gate's holds, a reservation that nobody ends is free again: the protocol says so."""
    let_go(rows, reservation, holders(rows, reservation, now), "EXPIRED")
