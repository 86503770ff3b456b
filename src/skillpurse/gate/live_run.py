"""A run as its host sees it: whether it has stopped, and how its calls are admitted and settled."""

import asyncio
import contextlib
import os
import random
import socket
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from msgspec.structs import replace

from skillpurse.errors import Busy, Denied, Outage, SkillpurseError, Unavailable
from skillpurse.gate import heartbeat, traces
from skillpurse.gate.activity import Activity
from skillpurse.gate.funds import FundsWait
from skillpurse.gate.lease import BEAT_S, RunLease
from skillpurse.gate.open_calls import OpenCalls
from skillpurse.gate.port import LedgerPort
from skillpurse.gate.targets import short_text
from skillpurse.ledger.client import Ledger, new_id
from skillpurse.ledger.machine import Command, Reason, Refused
from skillpurse.ledger.rows import task_of_scope
from skillpurse.ledger.rules.admission import Admit, Charge, GateRefusal, RecordRefusal, Uncertain
from skillpurse.ledger.rules.runs import OpenRun
from skillpurse.ledger.rules.settlement import Report, Settle
from skillpurse.ledger.spool import Spool, SpooledCommand
from skillpurse.tasks.refusals import ceiling_reached, explain

T = TypeVar("T")

FIRST_POLL_S = 0.002
MAX_POLL_S = 0.2

_UNKNOWN_RUN, _TIGHT = Refused(Reason.UNKNOWN_RUN), Refused(Reason.TIGHT)
_MAY_FIT_LATER = (Reason.SIBLINGS, Reason.IN_FLIGHT)
_LEFT_TO_THE_CALLER = (
    Reason.TIGHT,
    Reason.CONFLICT,
    Reason.IN_FLIGHT,
    Reason.LAPSED,
    Reason.UNCONFIRMED,
    Reason.UNFUNDED,
    Reason.DECLINED,
    Reason.TOO_MANY_QUESTIONS,
)


class LiveRun:
    """An explicit run has a start and an end, and its first stop is final.

    An implicit run stands behind a ``Task`` object or an agent key. It never stops, and its clock and lease run only
    while it has calls in flight. ``outage_s`` is how long a command waits for a ledger that is away.

    A server that hosts the run gives the agent's ``key_id``. The ledger then admits a call only while that key is
    active and the run's approval is still the task's.
    """

    def __init__(
        self,
        ledger: Ledger,
        task: str,
        runtime: str,
        *,
        outage_s: float,
        implicit: bool = False,
        key_id: str = "",
        run_id: str = "",
    ) -> None:
        self.key_id = key_id
        self.ledger = ledger
        self.tenant = ledger.tenant
        self.task = task
        self.agents_task = task  # within which its tools' side effects happen once
        self.id = run_id or new_id()
        self.runtime = short_text(os.environ.get("SKILLPURSE_RUNTIME") or runtime)
        self.outage_s = outage_s
        self.implicit = implicit
        self.in_a_result = not implicit  # whether a run's result tells of its calls
        self.port = LedgerPort(ledger)
        self.spool = Spool(ledger)
        self.lease = RunLease(ledger, task, self.id, self.spool, self.stop)
        self.activity = Activity()
        self.open_calls = OpenCalls()
        self.notify: Callable[[str], object] = lambda _: None  # tells whoever watches the run
        self.funds = FundsWait(0, self.lease, lambda notice: self.notify(notice))
        self.stops: list[SkillpurseError] = []
        self.gave_up_on_ledger = False
        self.on_stop: Callable[[], object] = lambda: None  # may be called on the heartbeat's thread
        self._opening: OpenRun | None = None
        self._has_admitted = False
        self._unsent: dict[str, Settle] = {}  # by operation: the settlements that an outage kept from the ledger

    # Starting and stopping

    async def open(
        self, approval: str | None, skills: Sequence[dict[str, Any]] = (), *, port: LedgerPort | None = None
    ) -> None:
        """This doesn't wait for a ledger that is away: nothing has begun, so nothing is lost by failing at once."""
        self._opening = OpenRun(
            task=self.task,
            run=self.id,
            runtime=self.runtime,
            host=short_text(socket.gethostname()),
            approval=approval,
            key_id=self.key_id,
            implicit=self.implicit,
            beat_ms=int(BEAT_S * 1000),
            skills=tuple(skills),
        )
        opened = await (port or self.port).send(self._opening)
        if isinstance(opened, Refused):
            raise explain(opened, self.ledger, self.task)
        self.lease.above, self.agents_task = opened.above, opened.agents_task or self.task
        if not self.implicit:
            self.lease.enter()
        self.lease.renewed(opened)

    def stop(self, error: SkillpurseError) -> SkillpurseError:
        """Keeps the first error of each status. Returns ``error``, for the caller to raise."""
        can_stop = not (self.implicit or self.lease.ending)
        if can_stop and all(earlier.status != error.status for earlier in self.stops):
            self.stops.append(error)
            self.on_stop()
        return error

    def is_its_own(self, error: SkillpurseError) -> bool:
        """Whether it binds a sub-agent alone, so that the run above goes on and nothing waits for funds."""
        return False

    def check(self) -> None:
        """Raises if the run may admit nothing more."""
        if self.stops:
            raise self.stops[0].with_traceback(None)
        if self.lease.ending:
            raise SkillpurseError("The run has ended.", "Start another one.")

    # Asking the ledger

    def request_fields(self) -> dict[str, Any]:
        """What each request of this run says of itself."""
        return self._own_fields() | {"key_id": self.key_id, "traceparent": traces.traceparent()}

    def _own_fields(self) -> dict[str, Any]:
        return {"task": self.task, "run": self.id, "above": self.lease.above, "elapsed_ms": self.lease.elapsed_ms()}

    @property
    def approval(self) -> str | None:
        return self._opening.approval if self._opening else None

    @property
    def required_approval(self) -> str | None:
        return self.approval if self.key_id else None

    async def record_refusal(
        self,
        port: LedgerPort,
        kind: str,
        name: str,
        target: str | None,
        reason: GateRefusal,
    ) -> None:
        """A call that the gate itself refused. Its caller must get that refusal, and not a failure of the ledger."""
        self.activity.list_refusal(kind, name, target, reason)
        refusal = RecordRefusal(
            **self.request_fields(), id=new_id(), kind=kind, name=name, target=target, reason=reason
        )
        with contextlib.suppress(Unavailable, Denied):
            await self._send_in_run(refusal, port)

    async def _send_in_run(self, command: Command[Any], port: LedgerPort) -> Any:
        """The ledger forgets an idle implicit run that has admitted nothing, or is pruned, so it is opened again."""
        resumed_ms = self.lease.elapsed_ms() if self._has_admitted else None
        answer = await self._send_after_settlements(command, port)
        if self.implicit and self._opening and answer == _UNKNOWN_RUN:
            await port.send(replace(self._opening, resumed_ms=resumed_ms))
            answer = await port.send(command)
        return answer

    async def send(self, command: Command[T], port: LedgerPort) -> T:
        """Send it, waiting out an outage."""
        return await self.ride_out(lambda: self._send_after_settlements(command, port), port)

    async def ride_out(self, attempt: Callable[[], Awaitable[T]], port: LedgerPort) -> T:
        """A ledger that stays away, or that turns our key down, stops the run."""
        try:
            return await port.ride_out(attempt, self.outage_s, self.lease.note_outage)
        except (Unavailable, Denied) as error:
            self.gave_up_on_ledger = isinstance(error, Unavailable)
            self.stop(error)
            raise

    async def _send_after_settlements(self, command: Command[T], port: LedgerPort) -> T:
        """A call must not be refused for the sake of a hold that this run has finished with."""
        for settlement in list(self._unsent.values()):
            await port.send(settlement)
            self._unsent.pop(settlement.id, None)
        return await port.send(command)

    async def admit(
        self,
        command: Admit | Charge,
        wait_s: float,
        port: LedgerPort,
        revise: Callable[[], Awaitable[Admit]] | None = None,
    ) -> tuple[Any, float]:
        """Ask until the answer is not "wait", for up to ``wait_s``. Returns the answer, and when it was asked for.

        ``revise`` gives the command for each later try. A refusal that the caller can act on is returned. Other
        calls' holds raise ``Busy``, and any other refusal stops the run and is raised, after any wait for funds.
        """
        is_worth_waiting = True
        while True:
            if command.awaits_funds != (is_worth_waiting and self.funds.may_wait(command)):
                command = replace(command, awaits_funds=not command.awaits_funds)
            answer, asked_at = await self._admit(command, wait_s, port, revise)
            if not isinstance(answer, Refused):
                self.funds.admitted(command, answer)
            if not (isinstance(answer, Refused) and answer.reason == Reason.UNFUNDED and answer.stop):
                return answer, asked_at
            if is_worth_waiting := not self.is_its_own(ceiling_reached(answer.stop, self.task)):
                await self.funds.sleep(command, answer.stop, port)
            if revise:
                command = await revise()

    async def _admit(
        self, command: Admit | Charge, wait_s: float, port: LedgerPort, revise: Callable[[], Awaitable[Admit]] | None
    ) -> tuple[Any, float]:
        give_up_at, poll_s = time.monotonic() + wait_s, FIRST_POLL_S
        while True:
            began_at = time.monotonic()
            if command.stage == "patient" and began_at >= give_up_at:
                command = replace(command, stage="final")
            answer, asked_at = await self._ask(command, port)
            if self._may_change_when_others_return(command, answer):
                await port.sleep(MAX_POLL_S)
                continue
            if not isinstance(answer, Refused):
                self._has_admitted |= not isinstance(answer, Uncertain)
                self.activity.count_admission(command, answer)
                return answer, asked_at
            if answer.reason not in _MAY_FIT_LATER or command.stage == "final":
                break
            give_up_at += asked_at - began_at  # an outage has its own allowance
            await port.sleep(poll_s * random.uniform(0.5, 1))
            poll_s = min(poll_s * 1.5, MAX_POLL_S)
            if revise:
                command = replace(await revise(), awaits_funds=command.awaits_funds)
        if answer.reason in _LEFT_TO_THE_CALLER:
            return answer, asked_at
        self.activity.list_ledger_refusal(command, answer)
        if answer.reason == Reason.SIBLINGS:
            raise Busy(
                f"Other calls of task {self.task} still hold what this one needs, after the longest wait "
                "(wait_seconds). Nothing was dispatched.",
                "Try again: they give back what they don't spend.",
            )
        error = explain(answer, self.ledger, self.task)
        raise error if answer.reason == Reason.UNADJUSTED else self.stop(error)

    def _may_change_when_others_return(self, command: Admit | Charge, answer: object) -> bool:
        if isinstance(answer, Uncertain):
            return not answer.operation.reported and self.lease.others_may_return()
        return command.stage != "loose" and answer == _TIGHT

    async def _ask(self, command: Admit | Charge, port: LedgerPort) -> tuple[Any, float]:
        """One answer from the ledger, through any outage, and when the try that got it began."""
        sent = False

        async def attempt() -> tuple[Any, float]:
            nonlocal sent
            self.check()
            sent, asked_at = True, time.monotonic()
            # After an outage, the holds of workers that were only cut off read as spent. A loose ask stops no run.
            asked = replace(command, stage="loose") if self.lease.others_may_return() else command
            return self._as_the_key_may_know(await self._send_in_run(asked, port)), asked_at

        try:
            return await self.ride_out(attempt, port)
        except BaseException as error:
            if sent and isinstance(command, Admit) and not isinstance(error, Denied):
                # The hold may have been made all the same, and we know that nothing was dispatched under it.
                self._settle_later(self.settlement(command.id, "undispatched"), port, error)
            raise

    def _as_the_key_may_know(self, answer: Any) -> Any:
        """On a server: what is left above the key's task would tell it what other tasks spend."""
        if self.key_id and isinstance(answer, Refused) and answer.stop and not self.is_within(answer.stop.scope):
            return replace(answer, stop=replace(answer.stop, left=None))
        return answer

    def is_within(self, scope: str) -> bool:
        """Whether that is the run's task, or a descendant that works inside the run."""
        return task_of_scope(scope) == self.task

    # Settling

    def settlement(self, operation: str, report: Report, **fields: Any) -> Settle:
        return Settle(**self._own_fields(), id=operation, report=report, **fields)

    async def settle(self, settlement: Settle, port: LedgerPort) -> None:
        """The work is done, so no failure of the ledger is raised: what can't be sent now is spooled."""
        self.activity.count_settlement(settlement)
        try:
            await port.send(settlement)
        except BaseException as error:
            self._settle_later(settlement, port, error)
            if not isinstance(error, Unavailable | Denied):
                raise

    def settle_nowait(self, settlement: Settle) -> "asyncio.Future[Any] | None":
        """The same, ahead of whatever is sent next, so that the two can share one commit."""
        self.activity.count_settlement(settlement)
        return self._send_or_spool(settlement, self.port)

    async def wait_until_settled(self, port: LedgerPort) -> None:
        """Wait out an outage for the spooled settlements, where no end of a run will: the process may exit next."""
        if settlements := list(self._unsent.values()):
            with contextlib.suppress(Unavailable, Denied):
                await self.send(settlements[-1], port)

    def spool_for_later(self, command: SpooledCommand) -> None:
        """The heartbeat sends it when the ledger returns. If this process has gone by then, a later one does."""
        self.spool.keep(command)
        heartbeat.keep(self.ledger.store, self.lease)

    def _settle_later(self, settlement: Settle, port: LedgerPort, failure: BaseException) -> None:
        if isinstance(failure, asyncio.CancelledError):
            # Only the caller has gone. But its loop may end next, and never hear whether this was applied.
            self._send_or_spool(settlement, port)
        elif isinstance(failure, Outage):
            self._unsent[settlement.id] = settlement
        self.spool_for_later(settlement)

    def _send_or_spool(self, settlement: Settle, port: LedgerPort) -> "asyncio.Future[Any] | None":
        def spool_unless_sent(sent: "asyncio.Future[Any]") -> None:
            if sent.cancelled():
                self.spool_for_later(settlement)
            elif failure := sent.exception():
                self._settle_later(settlement, port, failure)

        if (sending := port.send_nowait(settlement)) is None:
            self.spool_for_later(settlement)
        else:
            sending.add_done_callback(spool_unless_sent)
        return sending
