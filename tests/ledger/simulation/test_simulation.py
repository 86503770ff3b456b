import inspect
import re
import textwrap
from collections import Counter

import pytest

from skillpurse.ledger import clock
from skillpurse.ledger.rows import Budget, effect_key
from skillpurse.ledger.rules import (
    admission,
    confirming,
    estimates,
    limits,
    lineage,
    money,
    operations,
    periods,
    runs,
    settlement,
    sizing,
    spend,
    tasks,
)
from skillpurse.ledger.rules.cycles import admission as cycles
from skillpurse.ledger.rules.cycles import holds, reservations
from tests.ledger.simulation.world import simulate

SEEDS = range(100)
MORE_SEEDS = range(1000)  # for a fault to show in

OF_CALLS = {
    "a lapsed hold is refunded": (operations.advance, "= operation.hold_cost, operation.hold_tokens", "= 0, 0"),
    "a lapsed side effect is released": (runs._abandon, "OperationEvent.ABANDONED", "OperationEvent.NOT_HAPPENED"),
    "a lease never lapses": (runs._lapse, "_abandon(rows, tasks, run, now)", "rows.put(run)"),
    "a renewal is not stored": (runs.keep_alive, "run.lease_until_ms = rows.steady_ms + LEASE_MS", "pass"),
    "a stop is not final": (runs.refuse, "if not run.implicit:", "if False:"),
    "a paused task admits": (lineage.halted, "return paused", "return None"),
    "holds don't count": (Budget.remaining.fget, " - self.held", ""),
    "an overrun is dropped": (money._charge, "budget.debt += debt", "pass"),
    "one unit too many fits": (sizing._room, "left - fixed", "left - fixed + 1"),
    "an exact fit is refused": (sizing._room, "left - fixed", "left - fixed - 1"),
    "the tenant is not asked": (sizing._room, "for account in accounts:", "for account in accounts[:-1]:"),
    "a hold is rounded down": (sizing._amount_for, " + MILLION - 1", ""),
    "holds in flight stop a run": (Budget.room.fget, " + self.in_flight", ""),
    "a target gets one more": (admission._count_stop, "left < needed:", "left + 1 < needed:"),
    "a repeated admission holds twice": (admission.Admit.apply, "if admitted_before :=", "if False and"),
    "an uncertain effect is repeated": (admission.Admit._decide, 'earlier.state == "uncertain"', "False"),
    "a finished effect is repeated": (admission.Admit._decide, 'earlier.state == "settled"', "False"),
    "repeated tool calls are charged twice": (admission.Charge.apply, "if any(", "if False and any("),
    "an uncertain hold is freed": (operations._move_amount, "was in _HOLDING and state in _HOLDING", "False"),
    "a lapse is not taken back": (runs._come_back, "if operation and not operation.reported:", "if False:"),
    "a correction is added on top": (operations.advance, "cost - operation.cost,", "cost,"),
    "a call that was never dispatched counts": (operations.advance, "event is OperationEvent.UNDISPATCHED", "False"),
    "a repeated top-up adds twice": (
        tasks.Fund.apply,
        "return Done(changed=False)",
        "return self.change(rows, task_account(rows, self.task), now)",
    ),
    "an expired reservation stays held": (holds.expire, "holders(rows, reservation, now)", "[]"),
    "a correction misses the daily spend": (
        operations.advance,
        "if more_calls or more_cost or more_tokens:",
        "if more_calls:",
    ),
}
OF_SIDE_EFFECTS = {
    "a no is taken for a yes": (confirming.ask, "Refused(Reason.DECLINED, detail=question.reason)", "None"),
    "each task repeats a tenant-wide effect": (effect_key, "if once == 'task' else once", ""),
}
OF_ESTIMATES = {
    "two estimates fly at once": (sizing.size_call, "estimates.any_in_flight(accounts)", "False"),
    "a label forgets a lost estimate": (
        estimates.count,
        "for account in lineage.paying:",
        "for account in lineage.tasks:",
    ),
    "an adjustment drops the tokens": (settlement.Adjust.apply, "self.cost, operation.tokens", "self.cost"),
}
OF_CLOCKS = {
    "a no counts before the deadline": (settlement.Reconcile.apply, "(rows.steady_ms)", "(rows.steady_ms + 5000)"),
    "a deadline goes by the wall clock": (
        settlement.Reconcile.apply,
        "operation.ms_to_deadline(rows.steady_ms)",
        "max(0, operation.deadline_ms - now)",
    ),
    "a step forward is believed": (clock.tell_time, "min(by_wall, by_uptime)", "by_wall"),
    "a step back is believed": (clock.tell_time, "if in_step:", "if in_step or by_wall < by_uptime:"),
    "a new machine believes the wall clock": (clock._on_a_new_machine, "min(by_wall, second)", "by_wall"),
}
OF_TREES = {
    "a grandparent is forgotten": (tasks.new_task, "(parent.task, *parent.ancestors)", "(parent.task,)"),
    "ancestors don't pay": (lineage.Lineage.__init__, "[*self.tasks, *self.labels,", "[task, *self.labels,"),
    "ancestors count no tokens": (lineage.Lineage.__init__, "[*self.tasks, self.tenant]", "[task, self.tenant]"),
    "ancestors' counts are not asked": (admission._count_stop, "for task in tasks:", "for task in tasks[:1]:"),
    "ancestors' seconds are not asked": (runs.out_of_time, "for task in tasks:", "for task in tasks[:1]:"),
    "ancestors count no seconds": (runs._add_time, "rows, tasks, TIME", "rows, tasks[:1], TIME"),
    "ancestors keep a target that was never called": (operations._uncount, "in lineage.tasks:", "in [lineage.task]:"),
    "a pause or a close misses children": (lineage.halted, "for task in tasks:", "for task in tasks[:1]:"),
    "a closed task gets a child": (tasks.CreateTask._find_parent, "_unless_closed(", "task_account("),
    "a ceiling is raised with no funding": (tasks.SetCeilings.change, "limit > present", "False"),
    "a reservation skips ancestors": (cycles.OnSubject._survey_afresh, "*reversed(lineage.tasks[1:]), ", ""),
}
OF_LABELS = {
    "a label doesn't pay": (lineage.Lineage.__init__, "*self.labels, self.tenant]", "*self.labels[1:], self.tenant]"),
    "a child has no labels": (tasks.CreateTask._all_labels, "parent.labels if parent else {}", "{}"),
    "a child overrides a label": (tasks.CreateTask._all_labels, "value) != value:", "value) is None:"),
    "a limit for each value wins": (lineage.label_account, "limits | account.limits", "account.limits | limits"),
    "an own limit hides other periods'": (lineage.label_account, "limits | account.limits", "account.limits"),
    "a new limit forgets earlier spend": (Budget.set_limit, "self.restart(limit, self.used)", "self.restart(limit, 0)"),
    "a top-up is lost": (lineage.label_account, "limits[name] + budget.top_up", "limits[name]"),
    "a limit is topped up twice": (limits.FundLimit.apply, "rows.put(account, funding)", "rows.put(account)"),
    "a reservation skips labels": (cycles.OnSubject._survey_afresh, "*(lineage.labels if lineage else ()), ", ""),
    "daily spend has no labels": (spend.enter_in_day, "labels=dict(labels)", "labels={}"),
}
OF_PERIODS = {
    "weeks start on Sunday": (periods.number_of.__wrapped__, "day + 3", "day + 4"),
    "a month is 30 days": (periods.number_of.__wrapped__, "date.tm_year * 12 + date.tm_mon", "day // 30"),
    "a label never turns": (lineage.label_account, "account.day != day", "False"),
    "a late charge goes to the present day": (periods.cost_budgets, "if day == account.day:", "if True:"),
    "a late charge misses its week": (periods.cost_budgets, "found.append(budgets[per])", "pass"),
    "a late commit is reported on its own day": (
        reservations.Commit.act,
        "unit, day, held, self",
        "unit, now // 86_400_000, held, self",
    ),
    "a top-up outlasts its period": (
        periods._change_period,
        "new = Budget(limit)",
        "new = Budget(limit, top_up=old.top_up)",
    ),
    "a day ahead is never left": (periods.tell_day, "wall_day == last_wall_day", "wall_day <= last_wall_day"),
    "a day that is left is forgotten": (periods._change_period, "kept.pop(entering, None)", "None"),
    "a day that is over opens again": (periods.tell_day, "max(wall_day, _steady_day(calendar, steady_ms))", "wall_day"),
}
FAULTS = OF_CALLS | OF_SIDE_EFFECTS | OF_ESTIMATES | OF_CLOCKS | OF_TREES | OF_LABELS | OF_PERIODS


def test_the_rules_agree_with_the_judge_and_the_outside_world():
    seen = sum(map(simulate, SEEDS), Counter())
    cases = {
        *("Admitted", "Replayed", "Uncertain", "Reserved", "Denial", "a day ends in a call"),
        *("ceiling", "siblings", "in_flight", "too_early", "paused", "closed", "lapsed", "label_taken", "raises"),
        *("unadjusted", "not_charged", "unconfirmed", "declined"),
        *(f"ended {state}" for state in ("settled", "assumed", "uncertain", "released", "expired")),
        *(f"stop: ancestor {name}" for name in ("cost", "tokens", "steps", "actions", "per_target", "seconds")),
        *(f"stop: label, {per}" for per in ("day", "week", "month", "in all")),
    }
    assert cases <= set(seen), "The simulation no longer reaches every case."


def test_a_seed_always_gives_the_same_history():
    assert simulate(7) == simulate(7) != simulate(8)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault, monkeypatch):
    rule, old, new = FAULTS[fault]
    source = re.sub(r"\A@.*\n", "", textwrap.dedent(inspect.getsource(rule)))
    assert source.count(old) == 1, "The rule was rewritten, so plant this fault anew."
    made = {}
    exec("from __future__ import annotations\n" + source.replace(old, new), rule.__globals__, made)
    monkeypatch.setattr(rule, "__code__", made[rule.__name__].__code__)
    periods.number_of.cache_clear()
    try:
        with pytest.raises(AssertionError, match=r"make simulate SEED=\d+") as caught:
            for seed in MORE_SEEDS:
                simulate(seed)
    finally:
        periods.number_of.cache_clear()
    assert not isinstance(caught.value.__cause__, NameError), "The fault was planted wrongly."
