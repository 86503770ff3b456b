"""OpenAI Chat Completions, and the many servers that copy it."""

from collections.abc import Iterator
from typing import Any

from skillpurse.gateway import wire
from skillpurse.gateway.dialects import openai
from skillpurse.gateway.dialects.dialect import (
    Attachment,
    CountRequest,
    Dialect,
    Endpoint,
    Flow,
    ParsedReply,
    ParsedRequest,
    Pieces,
    ThinkingBudget,
    left_open,
    model_of,
    setting_of,
    turns_of,
    variant_of,
    whole,
)
from skillpurse.gateway.providers.quirks import Quirks
from skillpurse.gateway.wire import Json, mapping, objects, text
from skillpurse.web.errors import invalid

_LIMITS = ("max_completion_tokens", "max_tokens")
# Other servers' names for the same. One that knows them obeys them first, and one that doesn't ignores them.
_OTHER_LIMITS = ("n_predict", "max_new_tokens", "max_output_tokens")
_ALL_LIMITS = (*_LIMITS, *_OTHER_LIMITS)
_CHOICES = ("n", "best_of", "n_cmpl")
_UNREAD = openai.UNREAD | frozenset({"messages", "seed", *_ALL_LIMITS})
_TEXT_PARTS = ("text", "refusal", "thinking", "reasoning")
# A tool's name may come in pieces, and each piece copies all that came before it. Providers allow 64 or 128 characters.
_LONGEST_NAME = 4096


def parse(request: Json, endpoint: Endpoint, tools: list[Json]) -> ParsedRequest:
    if not isinstance(request.get("stream") or False, bool):
        raise invalid("stream must be true or false.")
    parsed = ParsedRequest(
        endpoint.model or model_of(request),
        turns_of(request.get("messages")),
        setting_of(request, _UNREAD),
        openai.FRAMING + (openai.TOOL_FRAMING if tools or request.get("functions") else 0),
        stream=bool(request.get("stream")),
        limit=_own_limit(request),
        variant=variant_of(request, "service_tier"),
        left_to_account=left_open(request, "service_tier"),
    )
    for field in _CHOICES:
        if field in request:
            parsed.outputs = max(parsed.outputs, whole(request[field], field) or 1)
    modalities = turns_of(request.get("modalities"))
    if request.get("audio") or "audio" in modalities:
        parsed.output_units += ("output_audio",)
    if "image" in modalities:
        parsed.output_units += ("output_image",)
    if request.get("prediction"):
        # A rejected prediction is billed as output, beside what the model wrote instead.
        parsed.more_output = len(wire.encode(request["prediction"])) * parsed.outputs
    if request.get("web_search_options") is not None or openai.always_searches(parsed.model):
        fee = "web_search_preview" if "search-preview" in parsed.model else "web_search"
        parsed.attachments, parsed.fees = [Attachment(openai.SEARCH_TOKENS)], {fee: 1}
    if (budget := thinking_budget(request)) and isinstance(budget.holder.get(budget.field), int):
        parsed.least_limit += budget.least
    return parsed


def _own_limit(request: Json) -> int | None:
    limits = {}
    for field in _ALL_LIMITS:
        if field not in request:
            continue
        # To llama.cpp, -1 is no limit.
        if request[field] == -1:
            del request[field]
        elif limit := whole(request[field], field):
            limits[field] = limit
    return None if limits.keys().isdisjoint(_LIMITS) else max(limits.values())


def limit_output(request: Json, limit: int) -> None:
    own = {field: int(request[field]) for field in _ALL_LIMITS if request.get(field) is not None}
    request.update({field: min(value, limit) for field, value in own.items()})
    if not own.keys() & _LIMITS:
        request.pop("max_completion_tokens", None)
        request["max_tokens"] = min([limit, *own.values()])


def thinking_budget(request: Json) -> ThinkingBudget | None:
    """OpenRouter has a field of its own. Other routers to Claude take Anthropic's."""
    if "reasoning" in request and "max_tokens" in mapping(request["reasoning"]):
        return ThinkingBudget(request["reasoning"], "max_tokens")
    return ThinkingBudget(mapping(request["thinking"]), "budget_tokens") if "thinking" in request else None


def adapt(request: Json, quirks: Quirks, limit_is_ours: bool) -> None:
    """Put the limit under the name that the provider obeys. The old name may be rejected, but is never ignored."""
    if quirks.limit_field == "max_tokens" and (limit := request.pop("max_completion_tokens", None)):
        request["max_tokens"] = min(limit, request.get("max_tokens") or limit)
    elif quirks.limit_field == "max_completion_tokens" and limit_is_ours and request.get("max_tokens"):
        request["max_completion_tokens"] = request.pop("max_tokens")


def demand_usage(request: Json) -> bool:
    if not request.get("stream") or (options := mapping(request.get("stream_options"))).get("include_usage") is True:
        return False
    request["stream_options"] = options | {"include_usage": True}
    return True


def attachments(turn: Any, model: str) -> Iterator[Attachment]:
    if not isinstance(turn, dict):
        return
    if turn.get("audio"):
        yield Attachment(unit="input_audio")
    if isinstance(content := turn.get("content"), str):
        return
    for part in objects(content):
        kind = part.get("type", "text")
        if kind == "image_url":
            source = part.get("image_url")
            yield openai.image(mapping(source).get("url", source), mapping(source).get("detail"), model)
        elif kind == "input_audio":
            # The thinnest MP3 has a thousand bytes a second, and no model counts a hundred tokens in one.
            size = len(text(mapping(part.get("input_audio")).get("data")))
            yield Attachment(size // 10 + 100, size, unit="input_audio")
        elif kind not in _TEXT_PARTS:
            yield Attachment()


def count(request: Json, parsed: ParsedRequest, path: str) -> CountRequest | None:
    """Chat has no count route, but Responses' route counts its text with the same tokenizer."""
    if any(any(attachments(turn, parsed.model)) for turn in parsed.turns):
        return None
    prompt = wire.encode([parsed.setting, parsed.turns]).decode()
    # The plain words stand for the framing, at a token each.
    body = {"model": parsed.model, "input": prompt + " and" * parsed.framing}
    return CountRequest("/responses/input_tokens", body, "input_tokens")


def read_reply(parsed: ParsedReply, reply: Any) -> None:
    reply = mapping(reply)
    for number, choice in enumerate(objects(reply.get("choices"))):
        message = mapping(choice.get("message"))
        for index, call in enumerate(_calls(message)):
            parsed.calls[number, index] = _name_and_arguments(call)
        _note_audio(parsed, message)
        parsed.output = True
        parsed.cut |= choice.get("finish_reason") == "length"
    parsed.finished = True
    _read_totals(parsed, reply)


def read_event(parsed: ParsedReply, event: Json) -> Flow:
    flow = Flow.PASS
    for choice in objects(event.get("choices")):
        delta = mapping(choice.get("delta") or choice.get("message"))
        if any(value for key, value in delta.items() if key != "role"):
            parsed.note_output(delta)
        _note_audio(parsed, delta)
        for call in _calls(delta):
            _read_piece(parsed, str(choice.get("index")), call)
            flow = Flow.WAIT
        parsed.note_choice(choice.get("index"), finished=bool(choice.get("finish_reason")))
        parsed.cut |= choice.get("finish_reason") == "length"
    _read_totals(parsed, event)
    return flow


def _note_audio(parsed: ParsedReply, message: Json) -> None:
    """The provider keeps a spoken answer, for later turns to name."""
    if "audio" in message and (name := text(mapping(message["audio"]).get("id"))):
        parsed.kept.append(name)


def _read_piece(parsed: ParsedReply, choice: str, call: Json) -> None:
    name, arguments = _name_and_arguments(call)
    # Some servers give every call the same index, or none, and tell them apart by id. Later pieces have no id.
    place, call_id = (choice, str(call.get("index"))), text(call.get("id"))
    key = parsed.latest.get(place)
    if key is None or (name and parsed.calls[key][0] and (call_id != key[0] if call_id else "index" not in call)):
        key = parsed.latest[place] = call_id, len(parsed.calls)
        parsed.calls[key] = "", Pieces()
    known, pieces = parsed.calls[key]
    pieces.append(arguments if isinstance(arguments, str) else wire.encode(arguments).decode())
    parsed.calls[key] = known if name == known else (known + name)[:_LONGEST_NAME], pieces


def _calls(message: Json) -> list[Json]:
    calls = objects(message.get("tool_calls"))
    if message.get("function_call"):
        calls.append({"index": "function_call", "function": message["function_call"]})
    return calls


def _name_and_arguments(call: Json) -> tuple[str, Any]:
    body = mapping(call.get("function") or call.get("custom"))
    return text(body.get("name")), body.get("arguments") or body.get("input") or ""


def _read_totals(parsed: ParsedReply, reply: Json) -> None:
    if reply.get("error"):
        parsed.error = True
    # Groq has a stream's usage in a field of its own, and Moonshot in the choice.
    choices = objects(reply.get("choices")) if len(parsed.choices) == 1 else []
    for holder in (reply, mapping(reply.get("x_groq")), *choices):
        if counts := mapping(holder.get("usage")):
            # Some servers report a running count in every chunk.
            parsed.counts, parsed.counted = counts, True
            break
    parsed.model = text(reply.get("model")) or parsed.model
    if reply.get("service_tier"):
        parsed.variant = variant_of(reply, "service_tier")


def keepalive(waiting: Json) -> bytes:
    """A chunk that adds nothing. Clients take the reply's ID and model from the first one that they get."""
    index = next((choice.get("index") for choice in objects(waiting.get("choices"))), None)
    choice = {"index": index if isinstance(index, int) else 0, "delta": {}, "finish_reason": None}
    known = {field: waiting.get(field) for field in ("id", "object", "created", "model")}
    return wire.event(
        {field: one for field, one in known.items() if isinstance(one, str | int)} | {"choices": [choice]}
    )


DIALECT = Dialect(
    "chat.request",
    parse,
    attachments,
    limit_output,
    read_reply,
    read_event,
    lambda counts: openai.usage(counts, "prompt_tokens", "completion_tokens"),
    openai.error_body,
    lambda refusal: wire.event(openai.error_body(refusal)),
    count,
    keepalive,
    thinking_budget,
    ends_with_done=True,
    demand_usage=demand_usage,
    adapt=adapt,
)
