"""Counts of what the server did, in Prometheus's text format. A tenant's key sees only its own tenant's."""

import os
import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate

from skillpurse import __version__
from skillpurse.ledger.rows import COST, TOKENS, Account
from skillpurse.money import format_money

CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"
BUCKETS_S = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10.0, 60.0)


class _Series:
    __slots__ = ("buckets", "seconds", "statuses")

    def __init__(self) -> None:
        self.statuses: Counter[int] = Counter()
        self.buckets = [0] * (len(BUCKETS_S) + 1)
        self.seconds = 0.0


class Metrics:
    """Label values are tenant names and our own words, so none needs escaping."""

    def __init__(self) -> None:
        self._series: defaultdict[tuple[str, str], _Series] = defaultdict(_Series)
        self._started = time.time()

    def observe(self, tenant: str, api: str, status: int, seconds: float) -> None:
        series = self._series[tenant, api]
        series.statuses[status] += 1
        series.buckets[bisect_left(BUCKETS_S, seconds)] += 1
        series.seconds += seconds

    def tenants(self) -> set[str]:
        return {tenant for tenant, _ in self._series if tenant}

    def render(self, tenant: str | None, accounts: dict[str, Account] | None, dropped_log_lines: int) -> bytes:
        """With no ``tenant``, every tenant's. With no ``accounts``, the store could not be reached."""
        series = {
            f'tenant="{owner}",api="{api}"': found
            for (owner, api), found in sorted(self._series.items())
            if tenant in (None, owner)
        }
        requests = (
            f'{{{labels},status="{status}"}} {count}'
            for labels, found in series.items()
            for status, count in sorted(found.statuses.items())
        )
        lines = [
            *_family("skillpurse_build_info", "gauge", "The release.", [f'{{version="{__version__}"}} 1']),
            *_family("skillpurse_store_up", "gauge", "Whether the store answered.", [f" {int(accounts is not None)}"]),
            *_family("skillpurse_requests_total", "counter", "Requests answered.", requests),
            *_family("skillpurse_request_seconds", "histogram", "Time to the end of a reply.", _histograms(series)),
            *_family("skillpurse_cost_dollars", "gauge", "The tenant's cost.", _figures(accounts or {}, COST)),
            *_family("skillpurse_tokens", "gauge", "The tenant's tokens.", _figures(accounts or {}, TOKENS)),
            *_family("skillpurse_log_dropped_total", "counter", "Log lines lost.", [f" {dropped_log_lines}"]),
            *_family("process_start_time_seconds", "gauge", "When the server started.", [f" {self._started:.3f}"]),
            *_family("process_cpu_seconds_total", "counter", "CPU time used.", [f" {time.process_time():.3f}"]),
            *_family("process_resident_memory_bytes", "gauge", "Resident memory.", _resident()),
        ]
        return "".join(f"{line}\n" for line in lines).encode()


def _family(name: str, kind: str, meaning: str, samples: Iterable[str]) -> list[str]:
    return [f"# HELP {name} {meaning}", f"# TYPE {name} {kind}", *(name + sample for sample in samples)]


def _histograms(series: dict[str, _Series]) -> Iterator[str]:
    for labels, found in series.items():
        for bound, count in zip((*BUCKETS_S, "+Inf"), accumulate(found.buckets), strict=True):
            yield f'_bucket{{{labels},le="{bound}"}} {count}'
        yield f"_sum{{{labels}}} {found.seconds:.6f}"
        yield f"_count{{{labels}}} {sum(found.buckets)}"


def _figures(accounts: dict[str, Account], unit: str) -> Iterator[str]:
    for tenant, account in accounts.items():
        for figure in ("limit", "spent", "held", "debt"):
            if (amount := getattr(account.budget(unit), figure)) is not None:
                yield f'{{tenant="{tenant}",figure="{figure}"}} {format_money(amount) if unit == COST else amount}'


def _resident() -> list[str]:
    try:
        with open("/proc/self/statm") as statm:
            return [f" {int(statm.read().split()[1]) * os.sysconf('SC_PAGE_SIZE')}"]
    except OSError:
        return []
