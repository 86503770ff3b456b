"""Chat calls through `skillpurse serve` with an agent's key, beside LiteLLM's proxy on the same stub provider.

Every hold is synced, and the task has a label whose limit is in force.
The servers take turns, and each figure is the median of the rounds. What a proxy adds is its time less that of the
same call made straight to the stub. The store is in the user's cache folder, since /tmp may never sync to a disk.
"""

import argparse
import resource
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from bench import proxies
from bench.chat_load import Load, chat, first_token_ms, open_streams, wrk
from bench.proxies import Server

CLIENTS = 32
STREAMS = 500
MOST_MIB = 120
LABEL = "customer=acme"


def row(work: str, ours: str, peer: str = "", ratio: str = "", must: str = "", met: bool = True) -> bool:
    print(f"{work:38}{ours:>12}{peer:>12}{ratio:>10}  {must}{'' if met else '  MISSED'}".rstrip(), flush=True)
    return met


def beside(work: str, ours: float, peer: float, unit: str, must: int | None = None) -> bool:
    """More is better only for a rate."""
    ratio = ours / peer if unit == "/s" else peer / max(ours, 1e-6)
    mine, theirs = (f"{value:,.{2 if unit == 'ms' else 0}f} {unit}" for value in (ours, peer))
    return row(work, mine, theirs, f"{ratio:.1f}x", f"{must}x" if must else "", met=ratio >= (must or 0))


def until_idle(servers: Sequence[Server]) -> None:
    """LiteLLM goes on with the calls that wrk left behind, and would take a core from the next server."""
    for _ in range(100):
        before = sum(server.cpu_seconds() for server in servers)
        time.sleep(0.3)
        if sum(server.cpu_seconds() for server in servers) - before < 0.025:
            return


def in_turns(servers: Sequence[Server], rounds: int, measure: Callable[[Server], Load]) -> list[Load]:
    def alone(server: Server) -> Load:
        until_idle(servers)
        return measure(server)

    results = [[alone(server) for server in servers] for _ in range(rounds)]
    return [Load(*map(statistics.median, zip(*loads, strict=True))) for loads in zip(*results, strict=True)]


def compare(stub: Server, ours: Server, peer: Server, relay: Server, *, quick: bool) -> bool:
    rounds, seconds, small, large = 1 if quick else 3, 2 if quick else 5, chat(4000), chat(10**6)
    servers = stub, ours, peer
    for server in servers:
        first_token_ms(server, 3)
        wrk(server, small, 4, seconds)
    row("", "skillpurse", "LiteLLM", "better", "must")
    wrk(relay, small, 1, seconds)
    bare, mine, theirs, least = in_turns((*servers, relay), rounds, lambda server: wrk(server, small, 1, seconds))
    added = mine.median_ms - bare.median_ms, theirs.median_ms - bare.median_ms
    met = beside("Added to a 4 KB call, one client", *added, "ms", must=14)
    beside("  by a bare relay in our place", least.median_ms - bare.median_ms, added[1], "ms")
    beside("  p99 of the whole call", mine.p99_ms, theirs.p99_ms, "ms")
    beside("  the server's CPU time a call", mine.cpu_ms, theirs.cpu_ms, "ms")
    mine, theirs = in_turns((ours, peer), rounds, lambda server: wrk(server, small, CLIENTS, 2 * seconds))
    met &= beside(f"Calls a second, {CLIENTS} clients", mine.rate, theirs.rate, "/s", must=32)
    beside("  p99 of the whole call", mine.p99_ms, theirs.p99_ms, "ms")
    beside("  the server's CPU time a call", mine.cpu_ms, theirs.cpu_ms, "ms")
    peak, peers_peak = ours.mebibytes(peak=True), peer.mebibytes(peak=True)
    figures = f"{peak:.0f} MiB", f"{peers_peak:.0f} MiB", f"{peers_peak / peak:.1f}x"
    met &= row("  peak memory", *figures, f"at most {MOST_MIB} MiB", met=peak <= MOST_MIB)
    until_idle(servers)
    direct, *through = (first_token_ms(server, 20 * rounds) for server in servers)
    beside("Added to a stream's first token", through[0] - direct, through[1] - direct, "ms")
    bare, mine, theirs = in_turns(servers, rounds, lambda server: wrk(server, large, 1, seconds))
    added = mine.median_ms - bare.median_ms, theirs.median_ms - bare.median_ms
    met &= beside("Added to a 1 MB call, one client", *added, "ms", must=6)
    with open_streams(ours, stub, STREAMS):
        holding = ours.mebibytes()
    row(f"Memory with {STREAMS} streams open", f"{holding:.0f} MiB", must="all end well")
    return met


def books_agree(folder: Path, stub: Server, ours: Server) -> bool:
    """Speed counts only if every call that reaches the provider is in the ledger."""

    def counts() -> tuple[int, int]:
        while (steps := proxies.ask_skillpurse(folder, "task", "show", proxies.TASK)["ceilings"]["steps"])["held"]:
            time.sleep(0.2)
        return steps["spent"], int(stub.get("/"))

    before = counts()
    wrk(ours, chat(4000), CLIENTS, 3)
    steps, calls = (now - then for now, then in zip(counts(), before, strict=True))
    agree = row("Steps in the ledger, of calls made", f"{steps:,}", f"{calls:,}", must="equal", met=steps == calls)
    task = proxies.ask_skillpurse(folder, "task", "show", proxies.TASK)
    [limit], spent = task["limits"], task["ceilings"]["cost"]["spent"]
    return (
        row("Dollars of the label, of the task", limit["spent"], spent, "", "equal", limit["spent"] == spent) and agree
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one short round, to see that it works")
    args = parser.parse_args()
    if not shutil.which("wrk"):
        sys.exit("This benchmark needs wrk.")
    if not proxies.is_offline():
        proxies.install_litellm()
        return proxies.run_offline("bench.gateway")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 8192), most_files))
    proxies.CACHE.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=proxies.CACHE) as name,
        proxies.stub(folder := Path(name)) as stub,
        proxies.skillpurse(folder, stub, "--label", LABEL) as ours,
    ):
        proxies.ask_skillpurse(folder, "limit", "set", LABEL, "--cost", "1000000")
        with proxies.litellm(folder, stub) as peer, proxies.bare_relay(folder, stub) as relay:
            met = compare(stub, ours, peer, relay, quick=args.quick)
        return 0 if books_agree(folder, stub, ours) and (met or args.quick) else 1


if __name__ == "__main__":
    sys.exit(main())
