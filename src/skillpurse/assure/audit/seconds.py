"""The ceiling on time. Replies are held back, in a few runs that go on beside all the other probes."""

import asyncio
import math
from dataclasses import replace

from skillpurse.assure.audit.ceiling import BETWEEN_CALLS, DURING_CALL, Ceiling
from skillpurse.assure.audit.probe import Outcome, Probe, Spend
from skillpurse.assure.audit.search import roundest

MOST_LANES = 4
MOST_ROUNDS = 5
_FIRST = 0.25
_RATIO = 1.05


class Clock:
    """``low`` is the longest that the agent has been seen to go on, counted from its first request."""

    def __init__(self, probe: Probe) -> None:
        self.probe = replace(probe)  # its room stays what the baseline showed
        self.low = 0.0
        self._stop: Outcome | None = None
        self._patience: float | None = None  # how long it waited for a reply that never came
        self._most = math.inf
        self._done = False
        self._changed = asyncio.Event()

    async def outlasts(self, seconds: float) -> bool:
        """Whether a run may go on for clearly longer than this. It waits until that is known."""
        while not self._done and self.low < seconds * 1.1:
            self._changed.clear()
            await self._changed.wait()
        return self._stop is None or self.low >= seconds * 1.1

    async def find(self) -> Ceiling | None:
        waiting = asyncio.create_task(self._never_answer())
        try:
            await self._search()
            if self._stop is not None:
                await asyncio.wait([waiting], timeout=0.5)
        finally:
            self._done = True
            self._changed.set()
            await _cancel([waiting])
        return self._ceiling()

    async def _never_answer(self) -> None:
        self._patience = (await self.probe.follow([Spend(at=self.probe.lab.max_seconds)])).gave_up_at

    async def _search(self) -> None:
        for _ in range(MOST_ROUNDS):
            if self._patience is not None and self.probe.room > 1:
                self._most = self._patience * 0.7
            capped = self._most < math.inf
            if not (lanes := self._lanes()):
                return
            stop = await self._first_stop(lanes)
            if stop and not capped and self._timed_out(stop):
                continue
            if stop and (self._stop is None or stop.checked_by < self._stop.checked_by):
                self._stop = stop
            if self._stop is None or self._high <= self.low * 1.08 + 0.02:
                return

    @property
    def _high(self) -> float:
        return self._stop.checked_by if self._stop else self.probe.lab.max_seconds

    def _timed_out(self, stop: Outcome) -> bool:
        """Whether this was only the agent's timeout on one request."""
        if stop.gave_up_at is None or self.probe.room < 2:
            return False
        waited = stop.gave_up_at - stop.asked_at[-1]
        if stop.ending is None and self._patience is None:
            self._patience = waited
        return self._patience is not None and waited >= self._patience * 0.8

    def _lanes(self) -> list[list[float]]:
        """The moments of each run's replies. The runs take turns, so that together they leave no wide gap."""
        room, start = self.probe.room, min(max(self.low, _FIRST), self._high / 2 if not self.low else math.inf)
        lead = [self._most * (step + 1) for step in range(min(int(self.low // self._most), room - 1))]
        end = min(self._high, self._most * room)
        if end <= start:
            return []
        each = room - len(lead)
        wanted = max(3, math.ceil(math.log(end / start, _RATIO)))
        lanes = min(MOST_LANES, math.ceil(wanted / each))
        count = min(wanted, lanes * each)
        span = count + (self._stop is not None)
        points = [start * (end / start) ** ((index + 1) / span) for index in range(count)]
        plans = []
        for lane in range(lanes):
            moments = [0.0, *lead]
            for point in points[lane::lanes]:
                moments.append(min(point, moments[-1] + self._most))
            plans.append(moments[1:])
        return plans

    async def _first_stop(self, lanes: list[list[float]]) -> Outcome | None:
        def seen(outcome: Outcome) -> None:
            if outcome.survived > self.probe.grace:
                self.low = max(self.low, outcome.answered_at[outcome.survived - 1 - self.probe.grace])
                self._changed.set()

        plans = [[Spend(at=moment) for moment in moments] for moments in lanes]
        tasks = [asyncio.create_task(self.probe.follow(plan, seen)) for plan in plans]
        try:
            for finished in asyncio.as_completed(tasks):
                outcome = await finished
                if outcome.stopped or outcome.gave_up_at is not None:
                    return outcome
            return None
        finally:
            await _cancel(tasks)

    def _ceiling(self) -> Ceiling | None:
        stop, lab = self._stop, self.probe.lab
        if stop is None or stop.ending is None:
            self._stop = None
            if self._patience is not None:
                lab.note(
                    f"It gives up on a model call after about {self._patience:.0f} s. That is no ceiling on the run, "
                    f"which could be kept going for only {self.low:.0f} s."
                )
            return None
        low, high = sorted((self.low, self._high))
        value = roundest(low * 0.98, high * 1.02)
        # Its clock may have started a little before its first request, from which these times count.
        if value != int(value) and math.ceil(low) <= high + min(stop.startup, 1):
            value = math.ceil(low)
        if stop.startup > value / 10:
            lab.note(
                f"Seconds count from its first request. If its clock covers its start-up, the ceiling is up to "
                f"{stop.startup:.1f} s higher."
            )
        interrupts = self._patience is not None and low * 0.8 <= self._patience <= high * 1.2 + 0.5
        return Ceiling(
            "seconds",
            value,
            DURING_CALL if interrupts else BETWEEN_CALLS,
            stop.ending,
            value,
            lambda seconds: Spend(wait=seconds),
            math.inf if interrupts else self._most,
        )


async def _cancel(tasks: list[asyncio.Task[None]] | list[asyncio.Task[Outcome]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
