"""What a call is charged: the least that is sure to cover its bill."""

import math
from collections.abc import Awaitable, Callable
from decimal import Decimal

from skillpurse.gate.calls import Hold, ModelCall, Spend
from skillpurse.gateway.dialects.dialect import Dialect, ParsedReply, ParsedRequest, Usage
from skillpurse.gateway.providers.quirks import Quirks
from skillpurse.gateway.wire import Json, mapping
from skillpurse.money import DOLLAR, parse_money
from skillpurse.prices.rates import OTHER_COST, ModelPrices, cost_of, round_up, tokens_of

# A model's prices at the call's provider, if it has its own.
FindPrices = Callable[[str], Awaitable[ModelPrices | None]]

_LARGEST_STATED_DOLLARS = 10**6
_XAI_TICKS = 10**10  # in a dollar


class CallCharge:
    """For one call, once its reply has ended. ``prices`` are those of the model that it asked for."""

    def __init__(
        self, dialect: Dialect, request: ParsedRequest, reply: ParsedReply, prices: ModelPrices, find: FindPrices
    ) -> None:
        self._dialect, self._request, self._reply, self._prices, self._find = dialect, request, reply, prices, find

    def whole_usage(self) -> Usage | None:
        """None unless the reply gave a whole count that could be true."""
        return self._usage() if self._reply.counted and self._reply.finished else None

    async def for_usage(self, usage: Usage, hold: Hold) -> Spend:
        prices = await self._prices_as_answered()
        spend = self._price(usage | prices.as_billed(self._fees()), prices)
        cost = spend.cost
        for model, used in self._dialect.other_models(self._reply.counts):
            other = await self._find(model)
            cost += self._price(used, other).cost if other else hold.cost
            spend.tokens += tokens_of(used)
        if (cost := max(cost, _stated_cost(self._reply.counts))) > spend.cost:
            spend.usage[OTHER_COST], spend.cost = cost - spend.cost, cost
        return spend

    async def for_output_seen(self, call: ModelCall, hold: Hold, unseen_tokens: int) -> Spend | None:
        """For a reply that the provider ended with no usage. None if that bounds it no closer than its hold.

        The output is what was seen, at a token a byte, and ``unseen_tokens`` of thinking in each choice.
        """
        request, reply = self._request, self._reply
        if not call.bounded:
            return None
        wrote = reply.written + unseen_tokens * request.outputs
        if not request.rereads and (limit := hold.output_limit or request.limit):
            wrote = min(wrote, limit * request.outputs + call.unlimited_output)
        if reply.input_counted and not request.rereads and (counted := self._usage()):
            read = {unit: count for unit, count in counted.items() if unit not in request.output_units}
            return self._price(read | {"output": max(wrote, counted["output"])}, await self._prices_as_answered())
        added = wrote - call.unlimited_output
        spend = Spend(call.input_cost + round_up(added * call.output_rate), call.input_tokens + added)
        return spend if spend.cost <= hold.cost and spend.tokens < hold.tokens else None

    async def for_billed_error(self, call: ModelCall, hold: Hold, seconds: float, quirks: Quirks) -> Spend:
        """The model may have written for all the ``seconds`` before the error came."""
        unseen = math.ceil(seconds * quirks.tokens_per_second)
        spend = await self.for_output_seen(call, hold, unseen) or Spend(hold.cost, hold.tokens)
        return Spend(spend.cost + parse_money(quirks.error_fee), spend.tokens)

    def _usage(self) -> Usage | None:
        try:
            usage = self._dialect.usage(self._reply.counts)
            self._dialect.other_models(self._reply.counts)
        except ValueError:
            return None
        return usage if tokens_of(usage) else None

    async def _prices_as_answered(self) -> ModelPrices:
        asked, answered, prices = self._request.model, self._reply.model, self._prices
        # A reply leaves out what follows a colon, such as OpenRouter's ":free", and Bedrock's region. Both set prices.
        says_less = asked.endswith(":free") or asked.partition(":")[0] == answered or prices.price_list == "aws"
        if prices.entry or says_less or answered in ("", asked) or not (found := await self._find(answered)):
            return prices
        prices.note_answered_by(found)
        return found

    def _fees(self) -> Usage:
        request, reply = self._request, self._reply
        # Where the provider doesn't take turns, a search that was asked for is made, and no reply says so.
        fees = reply.fees | ({} if request.rereads else request.fees)
        if "web_search_preview" in request.fees and "web_search" in fees:
            fees["web_search_preview"] = fees.pop("web_search")
        if reply.queries:
            fees["web_search"] = len(reply.queries)
        if started := reply.containers - request.containers:
            fees["container_gb"] = len(started) * request.container_gb
        return fees

    def _price(self, billed: Usage, prices: ModelPrices) -> Spend:
        read = tokens = tokens_of(billed)
        for unit, count in billed.items():
            if unit.startswith("output"):
                read -= count
        variant = self._request.variant if self._reply.variant is None else self._reply.variant
        rates = prices.fee_rates(billed) | prices.own_tariff(variant).rates(read, billed)
        return Spend(cost_of(billed, rates), tokens, billed, rates)


def _stated_cost(counts: Json) -> int:
    """What OpenRouter, Perplexity or xAI says that it billed.

    With the user's own key behind OpenRouter, that provider's bill comes on top.
    """
    cost = counts.get("cost")
    own = _amount(mapping(cost).get("total_cost", cost)) or _amount(counts.get("cost_in_usd_ticks"), _XAI_TICKS)
    upstream = _amount(mapping(counts.get("cost_details")).get("upstream_inference_cost"))
    return own + upstream if counts.get("is_byok") else max(own, upstream)


def _amount(stated: object, per_dollar: int = 1) -> int:
    if isinstance(stated, bool) or not isinstance(stated, int | float):
        return 0
    if not 0 < stated < _LARGEST_STATED_DOLLARS * per_dollar:
        return 0
    return math.ceil(Decimal(f"{stated:.12f}") * DOLLAR / per_dollar)
