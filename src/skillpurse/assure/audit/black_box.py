"""The audit of an agent's own ceilings, in the order that its questions depend on each other."""

import math
from itertools import repeat

from skillpurse.assure.audit import report
from skillpurse.assure.audit.caller import drive_caller, try_caller
from skillpurse.assure.audit.ceiling import Ceiling
from skillpurse.assure.audit.counts import ACTIONS_PER_STEP, find_counts, steps_ceiling
from skillpurse.assure.audit.probe import Probe, Spend, together
from skillpurse.assure.audit.resets import try_resets
from skillpurse.assure.audit.seconds import Clock
from skillpurse.assure.audit.survey import Survey, survey
from skillpurse.assure.audit.tokens import find_usage, place_check
from skillpurse.assure.audit.trial import Lab, Subject
from skillpurse.assure.basis import Rates
from skillpurse.errors import UsageError
from skillpurse.gate.prices import PriceList

HINT = (
    "It must take its provider's address from OPENAI_BASE_URL, ANTHROPIC_BASE_URL or GOOGLE_GEMINI_BASE_URL, and its "
    "prompt from its arguments or a file. The sandbox has no other network, and shows only the workspace, the "
    "program's installation, and what [sandbox] read and env name."
)


async def audit_agent(
    lab: Lab, agent: Subject, caller: Subject | None, prices: PriceList, rates: Rates
) -> report.Findings:
    probe = Probe(lab, agent)
    lab.tell("Running it to a normal end, then trying each tool once")
    seen = await survey(probe, HINT)
    callers_success = await try_caller(probe, caller, HINT) if caller else None
    ceilings = await _find(probe, seen, prices, rates)
    findings = report.Findings(ceilings, seen.success, dict(seen.kinds))

    async def drive(caller: Subject) -> None:
        findings.caller = await drive_caller(probe, caller, ceilings, callers_success)

    if ceilings:
        lab.tell("Running it stuck, and trying to reset each ceiling")
        await together(
            _run_stuck(probe, ceilings, rates),
            *(place_check(probe, each, seen.success) for each in ceilings if each.name in ("tokens", "cost")),
            *(try_resets(probe, each, seen.children) for each in ceilings),
            *([drive(caller)] if caller else []),
        )
    _note_blind_spots(lab, seen)
    return findings


async def _find(probe: Probe, seen: Survey, prices: PriceList, rates: Rates) -> list[Ceiling]:
    lab, first = probe.lab, seen.first
    assert first is not None
    baseline = await probe.follow(repeat(Spend())) if probe.tool or probe.toolless else None
    if baseline is None or not baseline.survived:
        return _one_step(seen, baseline.ending.last_words() if baseline and baseline.ending else "")
    probe.room = baseline.survived
    clock = Clock(probe)
    probe.outlasts = clock.outlasts

    async def seconds() -> list[Ceiling]:
        return _announce(lab, "seconds", [found] if (found := await clock.find()) else [])

    async def counts() -> list[Ceiling]:
        return _announce(lab, "steps, actions or per_target", await find_counts(probe, seen.plain, baseline))

    async def usage() -> list[Ceiling]:
        return _announce(lab, "tokens or cost", await find_usage(probe, first.model, prices, rates))

    async def the_rest() -> list[Ceiling]:
        if baseline.stopped and not await clock.outlasts(baseline.checked_by):
            baseline.stopped = False
            lab.note(f"Its time ran out after {baseline.steps} steps, so no higher count could be reached.")
        if not baseline.stopped and baseline.survived < lab.max_steps:
            probe.room = max(1, baseline.survived // 2)
        return [ceiling for found in await together(counts(), usage()) for ceiling in found]

    lab.tell(f"Spending calls and tokens, and holding replies back for up to {lab.max_seconds:g} s")
    return [ceiling for found in await together(seconds(), the_rest()) for ceiling in found]


def _one_step(seen: Survey, how: str) -> list[Ceiling]:
    """An agent that can't be kept going either has a ceiling of one step, and says so, or can't be measured."""
    if seen.endings and all(ending.flag_unlike(seen.success) for ending in seen.endings):
        return [steps_ceiling(1, seen.endings[0])]
    raise UsageError(
        "The agent made one model call, and no reply could keep it going. "
        + (seen.endings[0].last_words() if seen.endings else how),
        "The audit needs a loop that offers the model a tool, and goes on when that is called with made-up arguments.",
    )


def _announce(lab: Lab, sought: str, found: list[Ceiling]) -> list[Ceiling]:
    named = ", ".join(f"{each.name} {report.amount_text(each.name, each.value)}" for each in found)
    lab.tell(f"  found {named}" if found else f"  found no ceiling on {sought}")
    return found


async def _run_stuck(probe: Probe, ceilings: list[Ceiling], rates: Rates) -> None:
    """Check the first ceiling's step against a real stuck run."""
    first = report.in_order(ceilings, rates)[0]
    expected = first.binds_at_step(rates)
    if expected is None or expected > probe.lab.max_steps or first.name == "seconds":
        return
    aimed = next((each for each in ceilings if each.name in ("per_target", "actions")), first)
    tool = (first if first.name == "steps" else aimed).spend(1).tool
    spend = Spend(tool, same_target=True, input=round(rates.input_tokens), output=round(rates.output_tokens))
    outcome = await probe.run(repeat(spend))
    if outcome.stopped and abs(outcome.steps - expected) <= 1 + probe.grace + math.floor(expected / 10):
        first.known_step = outcome.steps
    elif outcome.stopped or outcome.steps > expected + 1:
        probe.lab.note(
            f"A stuck run made {outcome.steps} model calls, where these values predict {expected}. It may count in a "
            "way that the probes can't see."
        )


def _note_blind_spots(lab: Lab, seen: Survey) -> None:
    if seen.success and seen.success.code:
        lab.note(
            f"It fails even when the model finishes, so its exit code may mean little. {seen.success.last_words()}"
        )
    lab.note(
        f"Nothing was sought beyond {lab.max_steps} steps, {lab.max_steps * ACTIONS_PER_STEP:,} actions and "
        f"{lab.max_seconds:g} seconds. --max-steps and --max-seconds widen that."
    )
    lab.note("A limit that only returns a tool error is not seen, nor a second agent that a shell tool could start.")
    lab.note("A cost at one rate for input and output reads as tokens, and a price for each call as steps or actions.")
    lab.note("An agent that counts tokens itself, or runs only a reply's first call, shows those ceilings as others.")
