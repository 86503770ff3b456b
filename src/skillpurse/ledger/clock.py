"""Steady time, which leases, deadlines and reservations go by. A step of a wall clock doesn't move it.

No one clock will do. A wall clock steps, a machine's uptime ends with its boot, and PostgreSQL has only a wall clock.
So each transaction asks two: the store's wall clock, and a second that vouches for it. The second is the uptime of the
machine that runs the transaction or, until the ledger knows that machine, the best that it has instead.

Steady time is the earlier of the two answers, leaving out one that has plainly gone back, and is never before a time
that was recorded. It can fall behind true time, which delays a lapse, but it can't run ahead and cut a deadline short
unless both clocks are wrong.
While they agree it is the store's wall clock plus a constant, and costs one small write a second.
"""

import math
import socket
import time
from functools import cache
from pathlib import Path
from typing import NamedTuple

from skillpurse.ledger.rows import SteadyClock

AGREE_MS = 50  # clocks this close agree: uptime has a grain of 10 ms
SKEW_MS = 60_000  # a machine's wall clock that is further behind than this is plainly wrong
RECORD_EVERY_MS = 1000
REREAD_UPTIME_MS = 20
MAX_MACHINES = 64


class ClockReading(NamedTuple):
    """The clocks, read while the transaction holds its lock. The store's is read first."""

    wall_ms: int  # the store's
    machine: str  # this boot of the machine that runs the transaction
    uptime_ms: int
    machine_wall_ms: int | None = None  # None: the store is on this machine
    lag_ms: int = 0  # the most that passed between reading the store's clock and the machine's


def read_local() -> ClockReading:
    asked_at = time.monotonic()
    return ClockReading(time.time_ns() // 1_000_000, _machine(), _uptime_ms(), None, _ms_since(asked_at))


def read_remote(wall_ms: int, asked_at: float) -> ClockReading:
    """For a database that was asked for its time at ``asked_at``, on the monotonic clock."""
    here = read_local()
    return ClockReading(wall_ms, here.machine, here.uptime_ms, here.wall_ms, _ms_since(asked_at))


def tell_time(clock: SteadyClock | None, reading: ClockReading) -> tuple[SteadyClock, bool]:
    """The clock, brought up to this reading. And whether it was set anew, which is worth storing by itself."""
    if clock is None:
        return _set(SteadyClock(key="", steady_ms=reading.wall_ms), reading.wall_ms, reading), False
    by_wall = reading.wall_ms + clock.wall_offset_ms
    if (offset_ms := clock.uptime_offsets_ms.get(reading.machine)) is None:
        return _set(clock, _on_a_new_machine(clock, reading, by_wall), reading), True
    by_uptime = reading.uptime_ms + offset_ms
    in_step = by_uptime - AGREE_MS - reading.lag_ms <= by_wall <= by_uptime + AGREE_MS
    if in_step:
        clock.steady_ms = max(clock.steady_ms, by_wall)
        if reading.machine in clock.doubted:
            clock.doubted.remove(reading.machine)
        return clock, False
    if reading.machine in clock.doubted:
        by_wall_clocks = _on_a_new_machine(clock, reading, by_wall)
        # Its own wall clock casts no doubt on the others, or machines whose wall clocks differ would take turns.
        return _set(clock, min(by_uptime, by_wall_clocks), reading, casts_doubt=by_uptime <= by_wall_clocks), True
    # A wall clock that stands still counts as gone back, unless another machine may have just recorded this time.
    set_here = reading.machine == next(reversed(clock.uptime_offsets_ms))
    went_back = by_wall <= clock.steady_ms if set_here else by_wall < clock.steady_ms
    return _set(clock, by_uptime if went_back else min(by_wall, by_uptime), reading), True


def _on_a_new_machine(clock: SteadyClock, reading: ClockReading, by_wall: int) -> int:
    if reading.machine_wall_ms is None:
        second = clock.steady_ms + reading.uptime_ms  # the store's machine was restarted, so that much has passed
    else:
        second = reading.machine_wall_ms + clock.machine_wall_offset_ms
    if by_wall < clock.steady_ms - AGREE_MS:
        return second
    return by_wall if second < clock.steady_ms - SKEW_MS else min(by_wall, second)


def _set(clock: SteadyClock, steady_ms: int, reading: ClockReading, *, casts_doubt: bool = True) -> SteadyClock:
    """Make each clock of this reading give this time."""
    clock.steady_ms = steady_ms = max(clock.steady_ms, steady_ms)
    lost_ms = reading.wall_ms + clock.wall_offset_ms - steady_ms
    stepped = casts_doubt and abs(lost_ms) > AGREE_MS
    # The others would not notice so small a loss, and after a later step they would make it up and cut deadlines short.
    unnoticed_ms = lost_ms if 0 < lost_ms <= AGREE_MS else 0
    clock.wall_offset_ms = steady_ms - reading.wall_ms
    clock.machine_wall_offset_ms = steady_ms - (reading.machine_wall_ms or reading.wall_ms)
    others = [machine for machine in clock.uptime_offsets_ms if machine != reading.machine][-MAX_MACHINES:]
    clock.doubted = [machine for machine in others if stepped or machine in clock.doubted]
    clock.uptime_offsets_ms = {machine: clock.uptime_offsets_ms[machine] - unnoticed_ms for machine in others}
    clock.uptime_offsets_ms[reading.machine] = steady_ms - reading.uptime_ms
    return clock


def _ms_since(moment: float) -> int:
    return max(0, int((time.monotonic() - moment) * 1000))


@cache
def _machine() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text()[:13]
    except OSError:
        return socket.gethostname()


_last_uptime = (-math.inf, 0)  # when it was read, on the monotonic clock, and what it was


def _uptime_ms() -> int:
    """Between readings it is counted on by the monotonic clock, which is far cheaper to ask."""
    global _last_uptime
    now, (read_at, uptime_ms) = time.monotonic(), _last_uptime
    if 0 < (passed_ms := (now - read_at) * 1000) < REREAD_UPTIME_MS:
        return uptime_ms + int(passed_ms)
    uptime_ms = _read_uptime_ms()
    _last_uptime = now, uptime_ms
    return uptime_ms


def _read_uptime_ms() -> int:
    """From the kernel's file, which every process reads alike, even one whose clocks are shifted as by faketime.

    Time asleep is left out: a worker sleeps with its machine, and so does the timeout of its tool.
    """
    try:
        with open("/proc/uptime", "rb", buffering=0) as file:
            since_boot_s = float(file.read(64).split()[0])
    except OSError:
        return int(time.monotonic() * 1000)
    # The larger of two tries, since a pause between the two calls makes the sleep look shorter.
    return round((since_boot_s - max(_asleep_s(), _asleep_s())) * 1000)


def _asleep_s() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME) - time.clock_gettime(time.CLOCK_MONOTONIC)
