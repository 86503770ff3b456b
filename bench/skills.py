"""How ``skills select`` grows with the catalog. Each figure is of the whole command, on pinned skills."""

import argparse
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

# Public skills have a median body of about 8 KB, and their words follow Zipf's law.
BODY_WORDS = 1_200
VOCABULARY = 60_000
TASK_WORDS = 20
LONG_TASK_WORDS = 1_500  # three pages


class Cost(NamedTuple):
    seconds: float
    mebibytes: float


class Prose:
    def __init__(self) -> None:
        self._random = random.Random(1)
        letters = "etaoinshrdlucmfwypvbg"
        self._words = ["".join(self._random.choices(letters, k=self._random.randint(3, 9))) for _ in range(VOCABULARY)]
        self._weights = list(accumulate(1 / rank for rank in range(1, VOCABULARY + 1)))

    def lines(self, words: int) -> list[str]:
        chosen = self._random.choices(self._words, cum_weights=self._weights, k=words)
        return [" ".join(chosen[at : at + 12]).capitalize() + "." for at in range(0, words, 12)]


class Catalog:
    """A project with so many skills, and a cache of its own."""

    def __init__(self, folder: Path, size: int, prose: Prose) -> None:
        self._folder, self._cache = folder, folder / "cache"
        for number in range(size):
            skill = folder / ".agents" / "skills" / f"skill-{number}"
            skill.mkdir(parents=True)
            description, body = " ".join(prose.lines(40)), "\n".join(prose.lines(BODY_WORDS))
            (skill / "SKILL.md").write_text(f"---\nname: {skill.name}\ndescription: {description}\n---\n{body}\n")
        (folder / "skillpurse.toml").touch()
        self.run("lock", "--yes", "--accept-risk")

    def run(self, *words: str) -> Cost:
        env = {"PATH": os.environ["PATH"], "HOME": str(self._folder), "XDG_CACHE_HOME": str(self._cache)}
        command = [sys.executable, "-m", "skillpurse", "skills", *words]
        started = time.perf_counter()
        process = subprocess.Popen(command, cwd=self._folder, env=env, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            sys.exit(f"skills {words[0]} exited with {process.returncode}.")
        return Cost(time.perf_counter() - started, usage.ru_maxrss / 1024)

    def cold(self, task: str) -> Cost:
        shutil.rmtree(self._cache)
        return self.run("select", task)


def warm(catalogs: list[Catalog], repeats: int, *words: str) -> list[Cost]:
    """The median for each catalog. They take turns, so that a busy moment slows them alike."""
    rounds = [[catalog.run("select", *words) for catalog in catalogs] for _ in range(repeats)]
    return [Cost(*map(statistics.median, zip(*costs, strict=True))) for costs in zip(*rounds, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a tenth of the skills, to see that it works")
    sizes, repeats = ((2, 20, 200), 1) if parser.parse_args().quick else ((20, 200, 2_000), 9)
    prose = Prose()
    task, long_task = " ".join(prose.lines(TASK_WORDS)), " ".join(prose.lines(LONG_TASK_WORDS))
    with tempfile.TemporaryDirectory() as scratch:
        catalogs = [Catalog(Path(scratch, str(size)), size, prose) for size in sizes]
        cold = [catalog.cold(task) for catalog in catalogs]
        plain = warm(catalogs, repeats, task)
        as_json = warm(catalogs, repeats, task, "--json")
        long = warm(catalogs, repeats, long_task)

    rows = [
        ("Warm index", plain, 0, "seconds", 3),
        ("Warm index, --json", as_json, 0, "seconds", 3),
        ("Warm index, a task of three pages", long, 0, "seconds", 3),
        ("Warm index", plain, 1, "seconds", 10),
        ("Warm index", plain, 1, "mebibytes", 10),
        ("No index yet", cold, 1, "seconds", 10),
        ("No index yet", cold, 1, "mebibytes", 10),
    ]
    print(f"{'skills select':<36}{f'{sizes[-1]:,} skills':>14}{'beside':>26}{'ratio':>8}{'must':>7}")
    for label, costs, peer, measure, must in rows:
        ours, theirs = getattr(costs[-1], measure), getattr(costs[peer], measure)
        scale, unit = (1000, "ms") if measure == "seconds" else (1, "MiB")
        beside = f"{sizes[peer]} skills: {theirs * scale:,.0f} {unit}"
        print(f"{label:<36}{f'{ours * scale:,.0f} {unit}':>14}{beside:>26}{ours / theirs:>7.2f}x{f'<= {must}x':>7}")


if __name__ == "__main__":
    main()
