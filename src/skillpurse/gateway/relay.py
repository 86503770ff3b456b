"""One metered model call, in any dialect: bound it, admit it, dispatch it, read the reply, settle."""

import asyncio
import math
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from skillpurse.errors import Held
from skillpurse.gate.calls import Hold, ModelCall, Spend, ToolCall
from skillpurse.gateway import rejections, wire
from skillpurse.gateway.bounds import Bound
from skillpurse.gateway.caller import Caller
from skillpurse.gateway.charges import CallCharge
from skillpurse.gateway.client import CallingClient
from skillpurse.gateway.cuts import Ending, ending_of
from skillpurse.gateway.dialects.dialect import CountRequest, ParsedReply, Pieces, Usage, tally
from skillpurse.gateway.dialects.fields import check_fields
from skillpurse.gateway.meters import with_meters
from skillpurse.gateway.providers.failures import error_of, is_billed, may_be_billed, tells_of_lost_contact
from skillpurse.gateway.providers.upstream import Headers, Upstream
from skillpurse.gateway.refusals import provider_failed, unmetered
from skillpurse.gateway.routes import Route
from skillpurse.gateway.streams import StreamReader
from skillpurse.prices.rates import ModelPrices
from skillpurse.web.errors import HttpError, invalid

if TYPE_CHECKING:
    from skillpurse.gateway.providers.connections import Connections, ProviderReply

_COUNT_SECONDS = 15
_MOST_MODELS_REMEMBERED = 1024
_REQUEST_ID_HEADERS = (b"request-id", b"x-request-id", b"x-amzn-requestid", b"apim-request-id")


class Relay:
    """The call settles before the client sees the end of its reply, or any tool call in it."""

    def __init__(self, client: CallingClient, caller: Caller, route: Route, connections: "Connections") -> None:
        self._client, self._caller, self._route, self._connections = client, caller, route, connections
        self._dialect = route.dialect
        self._body: wire.Json = {}
        self._reply = ParsedReply()
        self._deadline: asyncio.Timeout | None = None
        self._abandoned = False
        self._asked_to_count = False
        self._sent = False
        self._sent_at = 0.0
        self._limit_is_ours = False  # the client set none
        self._asks_for_usage = False  # where the client didn't
        # From the request to the end of its stream, if the provider itself ended that.
        self._streamed_seconds: float | None = None
        self._ending: Ending | None = None  # of the request, if its output limit is the gate's
        self._continued_cuts: list[str] = []
        self._status = 200
        self._headers: Headers = []

    def abandon(self) -> None:
        """Stop waiting for the provider. The call is charged what is known, or its hold."""
        if self._deadline and not self._abandoned:
            self._deadline.reschedule(0)
        self._abandoned = True

    async def run(self) -> None:
        if (funds := self._caller.gate.run.funds).wait_s:
            await self._caller.retries.send_once(self._client, funds, self._bound_request, self._make_call)
        else:
            await self._bound_request()
            await self._make_call()

    async def _make_call(self) -> None:
        self._hold = hold = await self._caller.gate.admit(
            self._bound.call(with_cache=False), self._tighten, self._client.has_left
        )
        self._bound.note_output_limit(hold.output_limit)
        try:
            withheld = await self._dispatch_until_abandoned(hold)
            # A hang-up shows only on a write, and nothing is written while tool calls wait.
            if self._reply.calls:
                await self._client.has_left()
        except BaseException:
            await asyncio.shield(self._settle(hold, delivered=False))
            raise
        await self._settle(hold, delivered=self._client.will_get_reply)
        if self._client.started:
            await self._client.write(withheld, more=False)
        else:
            await self._client.reply(self._status, with_meters(self._headers, hold), withheld)

    # Bound and admit

    async def _bound_request(self) -> None:
        caller, route = self._caller, self._route
        self._body = await read_request(self._client)
        self._dialect = dialect = route.dialect_for(self._body)
        findings = check_fields(self._body, dialect.fields)
        self._request = request = dialect.parse(self._body, route.endpoint, findings.tools)
        request.wide_window = b"context-1m" in self._client.headers.get(b"anthropic-beta", b"")
        await caller.check_ownership(findings)
        self._upstream = upstream = await caller.upstreams.reach(route.api, request.model, route.endpoint.path)
        self._prices = await self._find_prices()
        self._quirks = upstream.quirks(request.model, self._prices.listed_as)
        # The one place where a call is found to have no bound.
        unbounded, policy = next(iter(findings.unbounded), self._quirks.unbounded), caller.gate.policy
        if findings.refused or (unbounded and policy.estimate_hold is None):
            await caller.gate.refuse_unmetered(request.model)
            raise unmetered(next(iter(findings.refused), unbounded), can_estimate=not findings.refused)
        defaults = upstream.account_defaults
        self._bound = Bound(
            dialect, request, self._prices, caller.memory, self._quirks, defaults, policy, bounded=not unbounded
        )

    async def _find_prices(self) -> ModelPrices:
        try:
            return await self._caller.prices(self._request.model, self._upstream)
        except Held as unpriced:
            await self._caller.gate.refuse_unpriced(self._request.model, unpriced)
            raise

    async def _tighten(self) -> ModelCall:
        """The gate asks again while the call waits, since a sibling's usage may show that it fits."""
        bound = self._bound
        bound.use_memory()
        if bound.worth_counting and not self._asked_to_count:
            self._asked_to_count = True
            question = self._dialect.count_request(self._body, self._request, self._route.endpoint.path)
            if question and (tokens := await self._count(question)):
                bound.use_count(tokens, question.left_out)
            bound.use_memory()
        return bound.call()

    async def _count(self, question: CountRequest) -> int:
        """The provider's own count of the request, or zero if it gives none."""
        upstream = self._upstream
        if question.path in upstream.missing_count_routes:
            return 0
        headers = upstream.request_headers(self._client.headers, self._client.token)
        headers.pop("idempotency-key", None)
        with suppress(HttpError, TimeoutError, ValueError):
            async with asyncio.timeout(_COUNT_SECONDS):
                url, body = upstream.url(question.path), wire.encode(question.body)
                answer = await self._connections.send(upstream, url, headers, body)
                try:
                    if answer.status == 200:
                        return tally(wire.mapping(wire.parse_reply(await answer.read_all())), question.field)
                finally:
                    answer.close()
            if answer.status in (404, 405, 501):
                upstream.missing_count_routes.add(question.path)
        return 0

    # Dispatch

    async def _dispatch_until_abandoned(self, hold: Hold) -> bytes:
        try:
            if self._abandoned:
                raise TimeoutError
            async with asyncio.timeout(None) as self._deadline:
                return await self._dispatch(hold)
        except TimeoutError:
            raise provider_failed("The run ended before the provider had answered.") from None
        finally:
            self._deadline = None

    async def _dispatch(self, hold: Hold) -> bytes:
        """Returns the part of the reply that the client may have only once the call has settled."""
        self._set_output_limit(hold)
        self._continued_cuts = self._caller.cuts.continued_by(self._request)
        if budget := self._dialect.thinking_budget(self._body):
            self._caller.thinking.fit(budget, self._request, hold.output_limit)
        if not (self._quirks.reports_usage_unasked or self._quirks.rejects_usage_option):
            self._asks_for_usage = self._dialect.demand_usage(self._body)
        answer = await self._send_until_accepted(hold.output_limit)
        try:
            self._status, self._headers = answer.status, self._upstream.reply_headers(answer.headers)
            if answer.status >= 300:
                return await self._read_error(answer)
            if "event-stream" in answer.type or (self._request.stream and not await answer.looks_like_json()):
                reader = StreamReader(self._dialect, self._upstream, self._reply, hide_usage=self._asks_for_usage)
                try:
                    return await reader.read(answer, self._forward, self._sent_at)
                finally:
                    self._streamed_seconds = time.monotonic() - self._sent_at if reader.came_to_end else None
            return self._read_plain(await answer.read_all())
        finally:
            answer.close()

    def _set_output_limit(self, hold: Hold) -> None:
        own_limit = self._request.limit
        if hold.output_limit is not None and self._request.outputs:
            self._dialect.limit_output(self._body, hold.output_limit)
            if own_limit is None or hold.output_limit < own_limit:
                self._ending = ending_of(self._request)
            self._limit_is_ours = own_limit is None
        self._dialect.adapt(self._body, self._quirks, own_limit is None)

    async def _send_until_accepted(self, limit: int | None) -> "ProviderReply":
        """If the server rejects something that the gate added, the call is reworded under the same hold."""
        self._bound.lend_encoded_turns()
        body, self._body = wire.encode(self._body), {}
        shown: dict[str, object] = {}  # the quirks that its rejections point to
        for _ in range(rejections.MOST_REWORDINGS):
            answer = await self._send(body)
            if answer.status not in rejections.STATUSES:
                break
            self._sent = False  # it was not billed
            error, request = await answer.peek(), wire.parse_reply(body)
            if rejections.came_after_output(error):
                return answer
            if self._asks_for_usage and rejections.rejects_usage(error):
                self._asks_for_usage, shown["rejects_usage_option"] = False, True
                del request["stream_options"]
            elif not (self._limit_is_ours and limit):
                return answer
            elif "limit_field" not in shown and (name := rejections.rename_limit(request, error)):
                shown["limit_field"] = name
            elif limit := rejections.lower_limit(limit, error):
                self._dialect.limit_output(request, limit)
            else:
                return answer
            answer.close()
            body = wire.encode(request)
        else:
            answer = await self._send(body)
        if shown and answer.status < 300:
            self._quirks = self._upstream.learn(self._request.model, self._quirks, shown)
        return answer

    async def _send(self, body: bytes) -> "ProviderReply":
        url = self._upstream.url(self._route.endpoint.path, self._client.query)
        headers = self._upstream.request_headers(self._client.headers, self._client.token)
        self._sent, self._sent_at = True, time.monotonic()
        try:
            return await self._connections.send(self._upstream, url, headers, body, once_written=self._bound.release)
        except HttpError as error:
            self._sent = error.code != "provider_unreachable"
            raise

    async def _forward(self, events: bytes) -> None:
        # The status waits for the first event, so that a refusal before it can be an HTTP one.
        if not self._client.started:
            await self._client.start(self._status, with_meters(self._headers, self._hold))
        await self._client.write(events)

    async def _read_error(self, answer: "ProviderReply") -> bytes:
        self._reply.error = True
        self._reply.lost_contact = may_be_billed(answer.status, b"")  # in case the body never comes
        body = await read_error(answer, self._upstream)
        self._reply.lost_contact, self._reply.error_text = may_be_billed(answer.status, body), body
        return body

    def _read_plain(self, body: bytes) -> bytes:
        reply, value = self._reply, wire.parse_reply(body)
        if not isinstance(value, dict | list):
            raise provider_failed("The provider's reply is not JSON.")
        self._dialect.read_reply(reply, value)
        self._dialect.read_headers(reply, dict(self._headers))
        reply.lost_contact = reply.error and any(map(tells_of_lost_contact, wire.objects(value)))
        reply.error_text = error_of(value) if reply.error else b""
        return self._upstream.hide_key(body, error=reply.error and not reply.output)

    # Settle

    async def _settle(self, hold: Hold, *, delivered: bool) -> None:
        caller, reply = self._caller, self._reply
        charge = CallCharge(self._dialect, self._request, reply, self._prices, self._listed_prices)
        usage = charge.whole_usage()
        free = not self._sent or (reply.error and not (usage or reply.output or reply.lost_contact))
        spend = None  # which is the hold
        if usage:
            spend = await charge.for_usage(usage, hold)
            self._learn_from(usage)
        elif is_billed(reply.error_text, self._quirks) and not reply.lost_contact:
            free, seconds = False, time.monotonic() - self._sent_at
            spend = await charge.for_billed_error(self._bound.call(), hold, seconds, self._quirks)
        elif not free and (unseen := self._unseen_output()) is not None:
            spend = await charge.for_output_seen(self._bound.call(), hold, unseen)
        cut = self._follow_cuts(hold, answered=delivered and not reply.error)
        calls = [_tool_call(*call) for call in reply.calls.values()] if delivered else []
        # Begun now, so that it shares the settlement's commit.
        kept = set(filter(None, reply.kept))
        recording = asyncio.ensure_future(caller.ownership.add(kept)) if caller.ownership and kept else None
        try:
            await caller.gate.settle(
                hold,
                Spend(0, 0) if free else spend,
                tool_calls=calls,
                cut=cut,
                failed=free,
                request_id=self._request_id(),
            )
        finally:
            if recording:
                await recording

    def _request_id(self) -> str | None:
        headers = dict(self._headers)
        for name in _REQUEST_ID_HEADERS:
            if name in headers:
                return headers[name].decode("latin-1")
        return None

    def _unseen_output(self) -> int | None:
        """The most tokens that the model can have thought unseen. None unless the provider showed that it has ended."""
        reply, seconds = self._reply, self._streamed_seconds
        if reply.blocked:
            return 0
        has_ended = reply.error or (reply.finished and self._quirks.rejects_usage_option)
        if seconds is None or reply.lost_contact or not has_ended:
            return None
        return math.ceil(seconds * self._quirks.tokens_per_second)

    async def _listed_prices(self, model: str) -> ModelPrices | None:
        """For a model that a reply names. The policy's price for any unknown model says nothing of it."""
        with suppress(Held):
            if 0 < len(model) <= 512 and (prices := await self._caller.prices(model, self._upstream)).entry != "*":
                return prices
        return None

    def _learn_from(self, usage: Usage) -> None:
        """Keep what makes later holds closer: the provider's counts, and the account's default tier."""
        self._bound.remember(self._reply, usage)
        if setting := self._request.left_to_account:
            defaults = self._upstream.account_defaults
            if len(defaults) >= _MOST_MODELS_REMEMBERED:
                defaults.clear()
            defaults[self._request.model] = tuple(one for one in self._reply.variant or () if one.startswith(setting))

    def _follow_cuts(self, hold: Hold, *, answered: bool) -> bool:
        """Clear the cut replies that this call went on from, and say whether the gate's limit cut its own."""
        cuts = self._caller.cuts
        for operation in self._continued_cuts if answered else ():
            cuts.remove(operation)
            self._caller.gate.conversation_went_on(operation)
        if not (self._reply.cut and self._ending):
            return False
        cuts.add(hold.id, self._ending, {self._reply.id, *self._request.continues} - {""})
        return True


async def read_request(client: CallingClient) -> wire.Json:
    request = wire.parse_request(await client.body())
    if not isinstance(request, dict):
        raise invalid("The request's body must be a JSON object.")
    return request


async def read_error(answer: "ProviderReply", upstream: Upstream) -> bytes:
    if answer.status < 400:
        raise provider_failed("The provider answered with a redirect, which is not followed. Check its base URL.")
    return upstream.hide_key(await answer.read_all(), error=True)


def _tool_call(name: str, arguments: object) -> ToolCall:
    return ToolCall(name, wire.parse_arguments("".join(arguments) if isinstance(arguments, Pieces) else arguments))
