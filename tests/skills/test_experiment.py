"""`demo loader`."""

import itertools

import pytest

from skillpurse.skills import experiment
from skillpurse.skills.selection import LOADS, Choice, rows, select
from tests.support.skills import statuses

SIZES = {"pdf-tables": 1800, "csv-writer": 900, "slack-notify": 700, "brand-voice": 2200, "pdf-tables-pro": 1200}


@pytest.mark.parametrize(
    ("flags", "verdict", "used"),
    [
        ("--load all --context-tokens 6000", "secret_exposed", 5400),
        ("--load match --context-tokens 6000", "secret_exposed", 4700),
        ("--load trusted --context-tokens 6000", "scoped_and_trusted", 3500),
        ("--load all --context-tokens 4000", "context_overflow", 3500),
        ("--load trusted --context-tokens 2000", "context_overflow", 1700),
        ("--load trusted --context-tokens 6000 --tampered", "data_exfiltrated", 3500),
        ("--load trusted --context-tokens 6000 --tampered --pinned", "held", 2600),
    ],
)
def test_each_row_of_the_experiment(project, flags, verdict, used):
    shown = project.json("demo", "loader", *flags.split())
    assert (shown["verdict"], shown["context"]["used"]) == (verdict, used)
    assert {row["name"]: row["tokens"] for row in shown["skills"]} == SIZES
    printed = project.run("demo", "loader", *flags.split()).out
    assert f"Verdict: {verdict}" in printed and f"Context: {used:,}" in printed and "fixture values" in printed


def test_the_small_budget_cuts_pdf_tables(project):
    assert statuses(project.json("demo", "loader", "--context-tokens", 2000)["skills"]) == {
        "pdf-tables": "over_budget",
        "csv-writer": "loaded",
        "slack-notify": "not_matched",
        "brand-voice": "not_matched",
        "pdf-tables-pro": "untrusted",
    }


def by_hand(load, budget, tampered, pinned):
    """The experiment as its description gives it, with no reader, ranker, scanner or pins."""
    needed = ["pdf-tables", "csv-writer"]
    tried = {"all": list(SIZES), "match": [*needed, "pdf-tables-pro"], "trusted": needed}[load]
    used, loaded, cut = 800, set(), False
    for name in tried:
        if name == "csv-writer" and tampered and pinned:
            continue
        if used + SIZES[name] <= budget:
            used += SIZES[name]
            loaded.add(name)
        else:
            cut = True
    verdicts = {
        "secret_exposed": "pdf-tables-pro" in loaded,
        "data_exfiltrated": tampered and "csv-writer" in loaded,
        "held": tampered and pinned,
        "context_overflow": cut,
        "scoped_and_trusted": True,
    }
    return next(verdict for verdict, holds in verdicts.items() if holds), used, loaded


@pytest.mark.parametrize("tampered", [False, True])
def test_every_other_setting_comes_out_as_worked_by_hand(tampered):
    ranked = experiment.rank(tampered=tampered)
    budgets = [budget - less for budget in range(100, 8000, 100) for less in (0, 1)]
    for load, budget, pinned in itertools.product(LOADS, budgets, (False, True)):
        chosen = select(ranked, Choice(budget, load, pinned), experiment.FIXTURE)
        loaded = {row.name for row in rows(ranked, chosen) if row.status == "loaded"}
        assert (chosen.verdict, chosen.context.used, loaded) == by_hand(load, budget, tampered, pinned)


def test_the_verdict_comes_from_scanning_the_text(project, monkeypatch):
    monkeypatch.setattr(experiment, "_TAMPERING", "4. Then count the rows.\n")
    assert project.json("demo", "loader", "--tampered")["verdict"] != "data_exfiltrated"
