"""The one gate. Every model call and tool call of a run goes admit → dispatch → settle here."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence

from skillpurse.errors import CeilingReached, Held, SkillpurseError
from skillpurse.gate.calls import CallerLeft, HasLeft, Hold, ModelCall, Spend, ToolCall, ToolReceipt
from skillpurse.gate.child_run import ChildRun
from skillpurse.gate.live_run import LiveRun
from skillpurse.gate.port import LedgerPort
from skillpurse.gate.targets import short_text
from skillpurse.gate.tool_calls import ToolCalls
from skillpurse.ledger.client import new_id
from skillpurse.ledger.machine import Refused
from skillpurse.ledger.rows import Stop, task_scope
from skillpurse.ledger.rules.admission import Admit, Admitted, Demand, OutputRange, Stage
from skillpurse.ledger.rules.settlement import Settle
from skillpurse.money import MAX_AMOUNT
from skillpurse.policy import Policy
from skillpurse.tasks.refusals import ceiling_reached
from skillpurse.tools.protocol import HostTool, ToolSpec

# A call waits for other calls' holds rather than accept an output limit below this many tokens.
COMFORTABLE_OUTPUT = 4096
# A request may name any number, and the ledger's have a range.
MAX_CHOICES = 10**6
MAX_OUTPUT = 10**12

_WORST_CASES = {
    "estimate_hold": "Its provider-side tools, files or unlimited reasoning were held at their worst case. "
    'With estimate_hold = "0.25" in the policy, they are held at that, and the limit may be passed.',
    "trust_cache": "Its cached conversation was held at the full rate, in case the cache missed. "
    "With trust_cache = true in the policy, it is held at the cached rate, and the limit may be passed.",
}


class Gate:
    """``authorize`` raises if the caller has lost its right to call. A call that has waited asks it again."""

    def __init__(
        self,
        run: LiveRun,
        policy: Policy,
        tools: Mapping[str, HostTool] | None = None,
        *,
        authorize: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        self.run = run
        self.policy = policy
        self.task = run.task
        self.tool_calls = ToolCalls(run, policy, tools or {})
        self._tools = tools
        self._cuts: dict[str, CeilingReached] = {}  # by operation
        self._authorize = authorize
        # Set from the refusal of an estimated call, for the sake of a lost one, until such a call is admitted.
        self.unadjusted: Held | None = None

    @property
    def cut(self) -> CeilingReached | None:
        """Set while some conversation ends in a reply that our output limit cut short."""
        return next(reversed(self._cuts.values()), None)

    @property
    def held(self) -> list[SkillpurseError]:
        """What needs a person before the run can be complete, though the run went on."""
        return [*filter(None, [self.unadjusted]), *self.run.open_calls.errors()]

    def conversation_went_on(self, operation: str) -> None:
        self._cuts.pop(operation, None)

    def check(self) -> None:
        self.run.check()

    async def refuse_unpriced(self, model: str, error: Held) -> None:
        """A model with no price stops the run. If it had stopped already, that stop is raised."""
        self.run.check()
        self.run.stop(error)
        await self.run.record_refusal(self.run.port, "model", short_text(model), None, "unpriced_model")

    async def refuse_unmetered(self, model: str) -> None:
        await self.run.record_refusal(self.run.port, "model", short_text(model), None, "unmetered")

    async def admit(
        self,
        call: ModelCall,
        tighten: Callable[[], Awaitable[ModelCall]] | None = None,
        has_left: HasLeft | None = None,
    ) -> Hold:
        """Hold the most that a model call can cost. The caller then dispatches it, and must ``settle``.

        ``tighten`` gives a closer bound. It is asked if the call doesn't fit, and again after each wait.
        """

        async def tightened() -> ModelCall:
            nonlocal call
            assert tighten is not None
            return (call := await tighten())

        try:
            hold = await self._admit(call, tighten and tightened, has_left)
        except CeilingReached as stop:
            if call.unused_setting and stop.ceiling in ("cost", "tokens") and not stop.setting:
                stop.setting = call.unused_setting
                stop.message += f" The call that it refused might have cost less. {_WORST_CASES[stop.setting]}"
            raise
        except Held as held:
            if held.held_by == "unresolved":
                self.unadjusted = held
            raise
        if hold.estimated:
            self.unadjusted = None
        return hold

    async def _admit(
        self,
        call: ModelCall,
        tighten: Callable[[], Awaitable[ModelCall]] | None,
        has_left: HasLeft | None,
    ) -> Hold:
        operation, port = new_id(), self._port_for(has_left)
        await self._check_caller()
        first = self._admission(operation, call, "loose" if tighten else "patient")
        answer, _ = await self.run.admit(first, self.policy.wait_seconds, port)
        if isinstance(answer, Refused) and tighten is not None:

            async def tightened() -> Admit:
                return self._admission(operation, await tighten(), "patient")

            second = await tightened()
            await self._check_caller(has_left)  # tightening may have waited for the provider's count
            answer, _ = await self.run.admit(second, self.policy.wait_seconds, port, tightened)
        assert isinstance(answer, Admitted)
        self.run.lease.enter()
        output_limit = None if answer.units == call.limit else answer.units
        left = self._cost_left(answer)
        return Hold(
            answer.cost, answer.tokens, output_limit, operation, answer.tightest, left, estimated=answer.estimated
        )

    async def settle(
        self,
        hold: Hold,
        spend: Spend | None,
        *,
        tool_calls: Sequence[ToolCall] = (),
        cut: bool = False,
        failed: bool = False,
        request_id: str | None = None,
    ) -> None:
        """Settle a model call; with no ``spend``, at its hold. Then admit the agent's own tool calls in its reply."""
        settlement = self._settlement(hold, spend, failed, request_id)
        hold.charged = settlement.cost
        self.run.activity.count_step()
        if cut and self.run.in_a_result:
            self._cuts[hold.id] = self._cut_error(hold)
        try:
            if own_calls := self.tool_calls.agents_own(tool_calls):
                await self._settle_and_admit(settlement, own_calls)
            else:
                await self.run.settle(settlement, self.run.port)
        finally:
            self.run.lease.leave()

    def tools(self) -> list[ToolSpec]:
        return self.tool_calls.specs()

    async def call(self, name: str, arguments: object, has_left: HasLeft | None = None) -> ToolReceipt:
        """Call one of the host's tools. Once dispatched, it finishes even if this caller is cancelled."""
        return await self.tool_calls.in_flight.run(self.tool_calls.call(name, arguments, self._port_for(has_left)))

    async def for_child(self, task: str) -> "Gate":
        """The gate of a descendant of this task, inside this run."""
        run = ChildRun(self.run, task)
        await run.join()
        gate = Gate(run, self.policy, self._tools, authorize=self._authorize)
        gate.tool_calls.in_flight = self.tool_calls.in_flight
        return gate

    def _port_for(self, has_left: HasLeft | None) -> LedgerPort:
        return LedgerPort(self.run.ledger, after_waiting=lambda: self._check_caller(has_left))

    async def _check_caller(self, has_left: HasLeft | None = None) -> None:
        if has_left and await has_left():
            raise CallerLeft("The client left while its call waited, so the call was dropped.")
        if self._authorize:
            await self._authorize()

    def _admission(self, operation: str, call: ModelCall, stage: Stage) -> Admit:
        demand = self._demand(call)
        return Admit(
            **self.run.request_fields(),
            id=operation,
            kind="model",
            name=short_text(call.model),
            cost=demand.cost,
            tokens=demand.tokens,
            output=demand.output,
            bounded=call.bounded,
            estimates=tuple(map(self._demand, call.estimates)),
            rates=call.rates,
            approval=self.run.required_approval,
            stage=stage,
            tell_left=True,
        )

    def _cost_left(self, admitted: Admitted) -> int | None:
        """A hosted agent is not told the tenant's, from which it would learn what other tasks spend."""
        if self.run.key_id or admitted.tenant_left is None:
            return admitted.left
        return admitted.tenant_left if admitted.left is None else min(admitted.left, admitted.tenant_left)

    def _demand(self, call: ModelCall) -> Demand:
        output = self._output_range(call) if call.choices else None
        return Demand(min(call.input_cost, MAX_AMOUNT), min(call.input_tokens, MAX_AMOUNT), output)

    def _output_range(self, call: ModelCall) -> OutputRange:
        """The output limits that the ledger may choose from."""
        most = call.largest_output or call.window or MAX_OUTPUT
        want = min(self.policy.max_output, most) if call.limit is None else call.limit
        want = max(0, min(want, MAX_OUTPUT))
        least = min(call.least, want)
        comfortable = max(least, min(COMFORTABLE_OUTPUT, want))
        choices = min(call.choices, MAX_CHOICES)
        rate = min(call.output_rate * choices, MAX_AMOUNT)
        return OutputRange(rate, choices, want, comfortable, least, call.limit is None, call.window)

    def _settlement(self, hold: Hold, spend: Spend | None, failed: bool, request_id: str | None) -> Settle:
        charged = spend or Spend(hold.cost, hold.tokens)
        return self.run.settlement(
            hold.id,
            "happened" if spend else "unmeasured",
            cost=min(charged.cost, MAX_AMOUNT),
            tokens=min(charged.tokens, MAX_AMOUNT),
            usage={name: min(count, MAX_AMOUNT) for name, count in charged.usage.items()},
            rates=charged.rates,
            failed=failed,
            request_id=request_id and short_text(request_id),
        )

    async def _settle_and_admit(self, settlement: Settle, own_calls: Sequence[ToolCall]) -> None:
        """The two go to the ledger together, and share one commit."""
        settling = self.run.settle_nowait(settlement)
        try:
            await self.tool_calls.admit_own(own_calls)
        finally:
            if settling is not None and not settling.done():
                await asyncio.wait([settling])

    def _cut_error(self, hold: Hold) -> CeilingReached:
        error = ceiling_reached(hold.tightest or Stop("cost", task_scope(self.run.tenant, self.task)), self.task)
        error.message = f"A reply was cut at {hold.output_limit} tokens, to keep within the {error.ceiling}."
        if hold.output_limit == self.policy.max_output:
            error.message = f"A reply was cut at {hold.output_limit} tokens, the policy's max_output."
            error.fix = f"Raise max_output, then:  skillpurse task approve {self.task}"
        return error
