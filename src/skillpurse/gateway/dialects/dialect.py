"""What the relay needs to know of a wire dialect, and the helpers that the dialects share."""

from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from typing import Any, NamedTuple

from msgspec import Struct

from skillpurse.gateway.providers.quirks import Quirks
from skillpurse.gateway.wire import SERVER_SENT_EVENTS, Framing, Json, encode, text
from skillpurse.web.errors import HttpError, invalid

Usage = dict[str, int]

# The limit that a request gets on provider-side tool calls, if it has none.
HOSTED_CALLS = 3
_LARGEST_COUNT = 10**10


class Attachment(NamedTuple):
    """Input whose tokens its bytes don't bound."""

    tokens: int | None = None  # its worst case; None for the model's whole window
    size: int = 0  # the bytes of the request that hold it; none if the request only refers to it
    stored: str = ""  # the id of something that the provider keeps, which it may have counted for us before
    unit: str = "input"


class ParsedRequest(Struct):
    """What a request asks for, in the same terms for every dialect."""

    model: str
    turns: list[Any]  # the conversation
    setting: Json  # the rest of what the model reads: tools, system prompt, unknown fields
    framing: int  # the tokens that the provider adds unseen
    stream: bool = False
    limit: int | None = None  # its own output limit
    outputs: int = 1  # how often the limit can be used up: once for each choice
    limit_each_turn: bool = False  # and again each time that the provider runs the model
    least_limit: int = 256  # the lowest limit that is worth sending
    attachments: list[Attachment] = []  # those outside the turns
    input_units: tuple[str, ...] = ("input", "cache_read", "cache_write")
    output_units: tuple[str, ...] = ("output", "reasoning")
    variant: tuple[str, ...] = ()  # its settings that choose between the model's prices, as "service_tier=flex"
    left_to_account: str = ""  # such a setting that it leaves to the account's default
    wide_window: bool = False  # a header asks for the model's wider window
    more_output: int = 0  # tokens billed as output that the limit doesn't cover
    rereads: int = 0  # how often the provider may run the model again on the same input
    added_tokens: int | None = 0  # the most that a provider-side tool adds each time; None for the whole window
    fees: Usage = {}  # the most searches that it may make
    continues: list[str] = []  # the IDs of the stored reply or conversation that it goes on from
    takes_no_limit: bool = False  # it has output all the same, which only the model's largest bounds
    containers: set[str] = set()  # the IDs of the provider's containers that it names, which are paid for
    container_gb: int = 1  # the size of a new one


class Endpoint(NamedTuple):
    """What a request's path says."""

    path: str  # after the upstream's base URL
    model: str = ""
    stream: bool = False


class CountRequest(NamedTuple):
    """How to ask the provider to count a request."""

    path: str
    body: Json
    field: str  # of the answer
    left_out: Json = {}  # what the count route doesn't take, and the model may read all the same


class ThinkingBudget(NamedTuple):
    """Where a request has its thinking budget, which must stay below the output limit."""

    holder: Json
    field: str
    least: int = 1024


class Pieces(list[str]):
    """A tool call's arguments, as a stream brings them."""


class ParsedReply(Struct):
    """What a reply has said so far."""

    counts: Json = {}  # the usage, in the provider's own fields
    counted: bool = False  # and it covers all the output so far
    fees: Usage = {}
    queries: set[str] = set()  # what it searched the web for, where each query is billed once
    containers: set[str] = set()  # the IDs of those that the provider ran code in
    model: str = ""  # the one that answered
    variant: tuple[str, ...] | None = None
    calls: dict[object, tuple[str, Any]] = {}  # each tool call's name and arguments
    latest: dict[object, tuple[str, int]] = {}  # the call that a piece at each place in a stream belongs to
    choices: dict[str, bool] = {}  # whether each has finished
    open_choices: set[str] = set()  # those that have not
    stored: list[str] = []  # ids by which a later request may refer to parts of the output
    id: str = ""
    kept: list[str] = []  # the IDs of all that the provider keeps of it
    output: bool = False
    written: int = 0  # the bytes of output in a stream so far
    input_counted: bool = False  # ``counts`` has the whole input, though the output is still to come
    blocked: bool = False  # the provider refused the prompt, and the model wrote nothing
    cut: bool = False
    error: bool = False
    error_text: bytes = b""  # what the provider said of it
    lost_contact: bool = False  # the error is a proxy's, and the model may have written on
    finished: bool = False  # the model has said all
    ended: bool = False  # and the stream's last event has come

    def note_output(self, delta: Json) -> None:
        self.output, self.counted = True, False
        self.written += sum(len(encode(part)) for name, part in delta.items() if part and name not in ("type", "role"))

    def start_call(self, place: object, name: str, arguments: object) -> None:
        """Some servers number every call in a stream alike, so a call never replaces an earlier one."""
        key = self.latest[place] = name, len(self.calls)
        self.calls[key] = name, arguments

    def add_piece(self, place: object, piece: str) -> None:
        if piece and (key := self.latest.get(place)):
            name, pieces = self.calls[key]
            pieces = pieces if isinstance(pieces, Pieces) else Pieces()
            pieces.append(piece)
            self.calls[key] = name, pieces

    def note_choice(self, index: object, *, finished: bool) -> None:
        key = str(index or 0)
        self.choices[key] = finished or self.choices.get(key, False)
        if self.choices[key]:
            self.open_choices.discard(key)
        else:
            self.open_choices.add(key)
        self.finished = not self.open_choices


class Flow(Enum):
    """What becomes of a stream's event."""

    PASS = "passes at once, unless an earlier one waits"
    WAIT = "waits until the call has settled and its tool calls are admitted"
    DROP = "never reaches the client"


class Dialect(NamedTuple):
    fields: str  # its requests' section in fields.toml
    # Reads a request, given all the tools in it, and caps the provider-side tools that have no cap. Raises HttpError.
    parse: Callable[[Json, Endpoint, list[Json]], ParsedRequest]
    attachments: Callable[[Any, str], Iterator[Attachment]]
    # Sets or lowers the output limit.
    limit_output: Callable[[Json, int], None]
    read_reply: Callable[[ParsedReply, Any], None]
    read_event: Callable[[ParsedReply, Json], Flow]
    # Raises ValueError on counts that can't be true.
    usage: Callable[[Json], Usage]
    error_body: Callable[[HttpError], Json]
    error_event: Callable[[HttpError], bytes]
    count_request: Callable[[Json, ParsedRequest, str], CountRequest | None]
    # Sent in place of an event that waits, so that the client doesn't think the stream dead. Codex and LangChain
    # time the gaps between events, and take no comment for one.
    keepalive: Callable[[Json], bytes]
    thinking_budget: Callable[[Json], ThinkingBudget | None] = lambda request: None
    # What other models did for the reply, such as an advisor: each one's name and usage.
    other_models: Callable[[Json], list[tuple[str, Usage]]] = lambda counts: []
    ends_with_done: bool = False
    # Makes the provider report usage, and says whether the client had left that out.
    demand_usage: Callable[[Json], bool] = lambda request: False
    # Rewords a request for one provider, after its limit is set. The flag says whether the client had set none.
    adapt: Callable[[Json, Quirks, bool], None] = lambda request, quirks, limit_is_ours: None
    framing: Framing = SERVER_SENT_EVENTS
    # Reads what a plain reply's headers add to its body. Their names are in lower case.
    read_headers: Callable[[ParsedReply, dict[bytes, bytes]], None] = lambda reply, headers: None


def model_of(request: Json) -> str:
    model = request.get("model")
    if not isinstance(model, str) or not 0 < len(model) <= 512:
        raise invalid("The request must name its model, as text of a sensible length.")
    return model


def setting_of(request: Json, others: frozenset[str]) -> Json:
    """The request without its turns and the fields that the model doesn't read."""
    return {key: value for key, value in request.items() if key not in others}


def count_of(path: str, request: Json, parsed: ParsedRequest, fields: frozenset[str]) -> CountRequest:
    """For a count route that takes these fields of the request, and rejects any other."""
    body = {field: value for field, value in request.items() if field in fields}
    return CountRequest(path, body, "input_tokens", setting_of(parsed.setting, fields))


def whole(value: object, field: str, least: int = 1) -> int | None:
    """A request's count, or None if it has none."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if value is None or (type(value) is int and value >= least):
        return value and min(value, _LARGEST_COUNT)
    raise invalid(f"{field} must be a positive whole number.")


def tally(counts: Json, field: str, *, needed: bool = False) -> int:
    """A reply's count."""
    value = counts.get(field)
    if value is None and not needed:
        return 0
    if type(value) is int and 0 <= value < _LARGEST_COUNT:
        return value
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < _LARGEST_COUNT or value % 1:
        raise ValueError(field)
    return int(value)


def divide(total: int, rest: str, parts: Iterable[tuple[str, int]]) -> Usage:
    """Share out a count that includes others, so that each token is billed once."""
    usage = {}
    for unit, count in parts:
        if count and (taken := min(count, total)):
            usage[unit] = taken
            total -= taken
    return {rest: total, **usage}


def variant_of(fields: Json, *names: str) -> tuple[str, ...]:
    """The settings that choose between a model's prices."""
    variant: tuple[str, ...] = ()
    for name in names:
        if value := text(fields.get(name)):
            variant += (f"{name}={value[:40].lower()}",)
    return variant


def left_open(request: Json, name: str) -> str:
    """The name of a price setting, if the request leaves it to the account's default."""
    return name if text(request.get(name)).lower() in ("", "auto") else ""


def turns_of(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]
