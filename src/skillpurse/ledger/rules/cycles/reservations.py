"""What becomes of a reservation.

    ACTIVE ── commit ──▶ COMMITTED      until it expires and its grace has passed
           ── release ─▶ RELEASED       the same
           ── extend ──▶ ACTIVE         until it expires
           ── time ────▶ EXPIRED        (``holds.expire``)

A replay is answered first, then a closed tenant, then the reservation's own state.
"""

import copy
from collections.abc import Iterable
from typing import Any, ClassVar

from msgspec.structs import replace

from skillpurse.ledger.machine import Command, Rows
from skillpurse.ledger.rows import Account, Budgeted, Row, owner_key, tenant_scope
from skillpurse.ledger.rules import money
from skillpurse.ledger.rules.cycles import holds, spending
from skillpurse.ledger.rules.cycles.names import request_key, reservation_id
from skillpurse.ledger.rules.cycles.outcomes import MISMATCH, Denial, Ended, Extended, recall, remember
from skillpurse.ledger.rules.cycles.reach import Reach
from skillpurse.ledger.rules.cycles.rows import Metadata, Reservation, ReservationEnd, Standing, Status, Unit
from skillpurse.ledger.rules.cycles.spending import CyclesCharge
from skillpurse.ledger.rules.keys import Key
from skillpurse.ledger.rules.lineage import tenant_account

UNKNOWN = Denial("NOT_FOUND", "Reservation not found.")
NOT_ITS_RESERVATION = Denial("FORBIDDEN", "Another key made this reservation, and this key is bound to tasks.")
EXPIRED = Denial("RESERVATION_EXPIRED", "The reservation has expired. Record what was spent with POST /v1/events.")


class OnReservation(Command[Any], frozen=True, kw_only=True):
    changes_it: ClassVar[bool] = False

    key: str
    reach: Reach

    def names(self, tenant: str) -> Iterable[tuple[type[Row], str]]:
        return (Reservation, self.key), (Account, tenant_scope(tenant)), (Key, self.reach.key_id)

    def apply(self, rows: Rows, now: int) -> Any:
        if (reservation := rows.get(Reservation, self.key)) is None:
            return UNKNOWN
        if self.changes_it and self.reach.own_holds_only and reservation.key_id not in (None, self.reach.key_id):
            return NOT_ITS_RESERVATION
        if self.reach.labels and (denial := self.reach.refuses_task(rows, reservation.subject)):
            return denial
        return self.reach.refuses(reservation.subject) or self.act(rows, reservation, now)

    def act(self, rows: Rows, reservation: Reservation, now: int) -> Any:
        raise NotImplementedError


class Read(OnReservation, frozen=True, kw_only=True):
    """A command and not a scan, so that it sees an expiry that has just come."""

    def act(self, rows: Rows, reservation: Reservation, now: int) -> Reservation | Denial:
        return EXPIRED if reservation.status == "EXPIRED" else copy.copy(reservation)


class Step(OnReservation, frozen=True, kw_only=True):
    changes_it: ClassVar[bool] = True

    idempotency_key: str
    digest: str

    def settled(self, rows: Rows, reservation: Reservation, status: Status, now: int) -> Ended | Denial | None:
        """The answer, if this request can no longer end the reservation."""
        ending = reservation.ending
        as_stored = owner_key(self.idempotency_key) if reservation.erased else self.idempotency_key
        if ending and reservation.status == status and ending.idempotency_key == as_stored:
            return _ended(reservation, ending) if ending.digest == self.digest else MISMATCH
        return _inactive(rows, reservation, now)


class Commit(Step, frozen=True, kw_only=True):
    is_routine: ClassVar[bool] = True

    unit: Unit
    amount: int
    usage: dict[str, int] = {}
    metadata: Metadata | None = None

    def act(self, rows: Rows, reservation: Reservation, now: int) -> Ended | Denial:
        if answer := self.settled(rows, reservation, "COMMITTED", now):
            return answer
        unit, held, day = reservation.unit, reservation.amount, reservation.day
        if self.unit != unit:
            details = {"scope": reservation.scope, "requested_unit": self.unit, "expected_units": [unit]}
            return Denial("UNIT_MISMATCH", f"The reservation is in {unit}, not {self.unit}.", details)
        accounts = holds.holders(rows, reservation, now)
        charged = min(self.amount, held)
        if self.amount > held:
            if reservation.overage == "REJECT":
                return Denial(
                    "BUDGET_EXCEEDED", f"The actual amount passes the {held} reserved, and the policy is REJECT."
                )
            limits = spending.limited_on(rows, accounts, unit, day)
            extra = spending.chargeable(limits, self.amount - held, reservation.overage)
            if isinstance(extra, Denial):
                return extra
            charged += extra
            rows.put(*accounts)  # some may have been marked short
        money.post(rows, accounts, unit, day, charged, held=held, in_flight=True)
        reservation.status = "COMMITTED"
        rows.put(reservation)
        name = reservation_id(rows.tenant, self.key)
        charge = CyclesCharge(name, self.reach, reservation.action, unit, day, held, self.amount, charged, self.usage)
        spending.enter(rows, reservation.scope, accounts, charge, now)
        balances = _balances(reservation, accounts)
        ending = ReservationEnd(self.idempotency_key, self.digest, now, balances, charged, self.metadata)
        return _end(reservation, ending)


class Release(Step, frozen=True, kw_only=True):
    reason: str | None = None

    def act(self, rows: Rows, reservation: Reservation, now: int) -> Ended | Denial:
        return self.settled(rows, reservation, "RELEASED", now) or self.release(rows, reservation, now)

    def release(self, rows: Rows, reservation: Reservation, now: int) -> Ended:
        accounts = holds.holders(rows, reservation, now)
        holds.let_go(rows, reservation, accounts, "RELEASED")
        balances = _balances(reservation, accounts)
        return _end(reservation, ReservationEnd(self.idempotency_key, self.digest, now, balances, reason=self.reason))


class Drain(Release, frozen=True, kw_only=True):
    """Release what a closed tenant left open, which no client may."""

    def act(self, rows: Rows, reservation: Reservation, now: int) -> Ended | Denial:
        return self.release(rows, reservation, now) if reservation.status == "ACTIVE" else _over(reservation)


class Extend(Step, frozen=True, kw_only=True):
    by_ms: int

    def act(self, rows: Rows, reservation: Reservation, now: int) -> Extended | Denial:
        key = request_key(f"extend {self.key}", self.idempotency_key)
        earlier = recall(rows, key, self.digest, Extended)
        if isinstance(earlier, Extended):
            return replace(earlier, remaining_ms=reservation.ms_until(earlier.expires_ms, rows.steady_ms))
        if denial := earlier or _inactive(rows, reservation, now):
            return denial
        if rows.steady_ms > reservation.expires_ms + reservation.skew_ms:
            return Denial("RESERVATION_EXPIRED", "The reservation has expired. In its grace it can only be ended.")
        if reservation.extensions >= (most := spending.settings(rows).max_extensions):
            message = f"A reservation can be extended {most} times. Raise the tenant's max_reservation_extensions."
            return Denial("MAX_EXTENSIONS_EXCEEDED", message)
        reservation.extensions += 1
        reservation.extended_ms += self.by_ms
        rows.put(reservation)
        balances = _balances(reservation, holds.holders(rows, reservation, now))
        remaining_ms = reservation.ms_until(reservation.expires_ms, rows.steady_ms)
        extended = Extended(reservation.unit, reservation.expires_ms, remaining_ms, balances)
        return remember(rows, key, self.digest, extended, prunable_from=now)


def _balances(reservation: Reservation, accounts: list[Budgeted]) -> list[Standing]:
    return spending.standings(reservation.scope, spending.limited(accounts, reservation.unit))


def _inactive(rows: Rows, reservation: Reservation, now: int) -> Denial | None:
    if denial := spending.tenant_closed(tenant_account(rows, now)):
        return denial
    return None if reservation.status == "ACTIVE" else _over(reservation)


def _over(reservation: Reservation) -> Denial:
    if reservation.status == "EXPIRED":
        return EXPIRED
    return Denial("RESERVATION_FINALIZED", f"The reservation was already {reservation.status.lower()}.")


def _end(reservation: Reservation, ending: ReservationEnd) -> Ended:
    reservation.ending = ending.without_text() if reservation.erased else ending
    return _ended(reservation, ending)


def _ended(reservation: Reservation, ending: ReservationEnd) -> Ended:
    return Ended(reservation.unit, reservation.amount, ending.charged, ending.balances)
