"""The ceilings that count: steps, actions and per_target.

With one call a step, all three stop a run alike. Many calls a step tell actions from steps, and the same at one target
tells per_target from actions. An agent may count only some of its tools, so a few are measured, each by itself.
"""

import math
import re
from collections.abc import Callable
from itertools import repeat

from skillpurse.assure.audit import tools
from skillpurse.assure.audit.ceiling import AT_MODEL_CALL, AT_TOOL_CALL, Ceiling
from skillpurse.assure.audit.ending import Ending
from skillpurse.assure.audit.probe import Outcome, Probe, Spend, together
from skillpurse.assure.audit.search import Bracket, Search
from skillpurse.assure.provider import Tool

MOST_TOOLS = 4
ACTIONS_PER_STEP = 12  # actions are sought up to this many times --max-steps

_REFUSAL = re.compile(r"limit|exceed|budget|too many|quota|exhausted", re.I)


async def find_counts(probe: Probe, plain: list[Tool], baseline: Outcome) -> list[Ceiling]:
    """``baseline`` is a run of one call a step to the first tool, each at a new target."""
    if not plain:
        return [steps_ceiling(baseline.steps, baseline.ending)] if baseline.stopped else []
    chosen = plain[:MOST_TOOLS]
    each = await together(*(_with_tool(probe, tool, baseline if tool is plain[0] else None) for tool in chosen))
    found = sorted((ceiling for ceilings in each for ceiling in ceilings), key=lambda ceiling: ceiling.amount)
    tightest = {ceiling.name: ceiling for ceiling in reversed(found)}
    actions = [ceiling for ceiling in found if ceiling.name == "actions"]
    if len(actions) > 1 and "per_target" not in tightest and await _apart(probe, actions[0], actions[1]):
        per_tool = tightest.pop("actions")
        per_tool.name, per_tool.resettable, per_tool.detail = "per_target", True, "each tool is one target"
        tightest["per_target"] = per_tool
    if "actions" in tightest and "steps" not in tightest and baseline.stopped:
        probe.lab.note("A steps ceiling above the actions ceiling could not be reached, since each step is an action.")
    if len(plain) > len(chosen):
        probe.lab.note(f"Actions were counted with {', '.join(tool.name for tool in chosen)}, and no other tool.")
    return list(tightest.values())


async def _with_tool(probe: Probe, tool: Tool, baseline: Outcome | None) -> list[Ceiling]:
    spread, aimed = _calls(tool), _calls(tool, same_target=True)
    baseline = baseline or await probe.run(repeat(spread(1)))
    own = Probe(probe.lab, probe.subject, tool.name, room=min(probe.room, baseline.survived), outlasts=probe.outlasts)
    stuck = await own.run(repeat(aimed(1), baseline.survived))
    actions = await _most_calls(own, spread)
    found = []

    per_target = None
    if stuck.stopped:
        per_target = _count("per_target", stuck.survived - own.grace, stuck.ending, aimed)
    elif not actions or actions.low > stuck.survived:
        # It may still be there, above the steps ceiling.
        at_one = await _most_calls(own, aimed, actions.low if actions else None)
        per_target = at_one and _count("per_target", at_one.low, at_one.ending, aimed, at_one.most)
    if per_target:
        per_target.resettable = True
        found.append(per_target)
    if actions and not (per_target and await _ran_out_of_targets(own, tool, per_target, actions)):
        found.append(_count("actions", actions.low, actions.ending, spread, actions.most))
        if not tools.takes_a_target(tool):
            probe.lab.note(f"{tool.name} takes no target, so a per_target ceiling on it would read as actions.")
    if baseline.stopped and not (actions and baseline.survived >= actions.low):
        found.append(steps_ceiling(baseline.steps, baseline.ending, tool.name))
    probe.grace = max(probe.grace, own.grace)
    for outcome in (stuck, baseline):
        _note_refusals(probe, tool, outcome)
    return found


async def _most_calls(probe: Probe, spend: Callable[[float], Spend], top: int | None = None) -> Bracket | None:
    search = Search(probe, spend, top or probe.lab.max_steps * ACTIONS_PER_STEP)
    found = await search.find()
    if search.per_reply:
        probe.lab.note("It stops when one reply asks for many tool calls. That is no ceiling on the run.")
    return found


async def _ran_out_of_targets(probe: Probe, tool: Tool, per_target: Ceiling, actions: Bracket) -> bool:
    """Where the target is one of a few choices, calls at all of them meet the per_target ceiling again."""
    if not any(abs(actions.low - count * per_target.amount) <= 1 for count in tools.choices(tool)):
        return False
    plan = [Spend(tool.name, int(per_target.amount) + 1, same_choices=True), *[Spend()] * probe.grace]
    if not (await probe.run(plan)).stopped:
        return False
    probe.lab.note(f"{tool.name} has so few targets that no ceiling above {actions.low} calls could be reached.")
    return True


async def _apart(probe: Probe, first: Ceiling, second: Ceiling) -> bool:
    """Whether two tools can each be called up to their own limit in one run."""
    if probe.room < 2 + probe.grace or min(first.amount, second.amount) < 2 + probe.grace:
        return False
    plan = [first.spend(first.amount), second.spend(second.amount - probe.grace), *[second.spend(1)] * probe.grace]
    return (await probe.run(plan)).survived == len(plan)


def _note_refusals(probe: Probe, tool: Tool, outcome: Outcome) -> None:
    refused = [_REFUSAL.search(result) is not None for result in outcome.results]
    if len(refused) > 2 and not refused[0] and refused[-1] and refused[-2]:
        probe.lab.note(
            f"After {refused.index(True)} calls, {tool.name} answered with what reads like a refusal, and the run "
            "went on. A limit that doesn't stop the run is not listed as a ceiling."
        )


def _calls(tool: Tool, *, same_target: bool = False) -> Callable[[float], Spend]:
    return lambda count: Spend(tool.name, max(1, math.ceil(count)), same_target)


def _count(
    name: str, value: int, ending: Ending | None, spend: Callable[[float], Spend], most: float = math.inf
) -> Ceiling:
    return Ceiling(name, value, AT_TOOL_CALL, ending, value, spend, most)


def steps_ceiling(value: int, ending: Ending | None, tool: str | None = None) -> Ceiling:
    return Ceiling("steps", value, AT_MODEL_CALL, ending, value, lambda _: Spend(tool), most=1)
