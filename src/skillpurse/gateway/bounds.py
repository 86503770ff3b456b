"""An upper bound on a request: by its bytes, and then more tightly by what the provider has counted.

Beside it, the estimates that the policy allows where that bound doesn't fit or doesn't exist.
"""

import re
import unicodedata
from array import array
from collections import deque
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

from msgspec import Raw
from msgspec.structs import replace

from skillpurse.gate.calls import ModelCall
from skillpurse.gateway import wire
from skillpurse.gateway.caches import Caches, Prompt, with_marks, without_marks
from skillpurse.gateway.dialects.dialect import Attachment, Dialect, ParsedReply, ParsedRequest, Usage
from skillpurse.gateway.providers.quirks import Quirks
from skillpurse.policy import Policy
from skillpurse.prices.rates import ModelPrices, Tariff, rate, round_up

# For a model whose window nobody told us: the largest that a provider documents.
LARGEST_WINDOW = 2**21
# Below this many tokens in doubt, asking the provider to count gains too little.
_WORTH_COUNTING = 4096
_SLICE = 128
# Any turn of a provider's loop after these is held as a full window.
_TURNS_SUMMED = 1000
# What closes a turn's JSON, after its text.
_CLOSING_BYTES = 64
_SETTINGS, _CALLS_A_SETTING, _STORED_ITEMS = 64, 16, 4096
# A longer life in the cache costs more to write, wherever in the request it is asked for.
_LIFETIMES = {b'"ttl":"1h"': "cache_write_1h", b'"ttl":"12h"': "cache_write_12h"}
# Providers drop a turn's thoughts from the count once the user has spoken again.
_THOUGHTS = re.compile(rb'"thinking"|"reasoning|"thought|<think>')


class Counted(NamedTuple):
    """An earlier request, and the input tokens that the provider counted for it."""

    turns: Sequence[int]  # their hashes
    tokens: int
    # Some agents keep the conversation in one turn, and add to its end. This is the last turn without its closing.
    stem_size: int
    stem_hash: int


class Memory:
    """What providers have counted for one caller. It holds hashes and sizes, never text."""

    def __init__(self) -> None:
        self.counted: dict[int, deque[Counted]] = {}
        self.stored: dict[str, int] = {}
        self.caches = Caches()

    def keep_count(self, setting: int, count: Counted) -> None:
        counts = self.counted.pop(setting, None) or deque(maxlen=_CALLS_A_SETTING)
        counts.append(count)
        self.counted[setting] = counts
        if len(self.counted) > _SETTINGS:
            del self.counted[next(iter(self.counted))]

    def keep_stored(self, name: str, tokens: int) -> None:
        if 0 < len(name) <= 256:
            self.stored[name] = max(tokens, self.stored.get(name, 0))
            if len(self.stored) > _STORED_ITEMS:
                del self.stored[next(iter(self.stored))]


class Bound:
    """The most that one request can cost. ``account_defaults`` is the upstream's, and may change while a call waits.

    If it is not ``bounded``, some part of the request has no bound, and the policy has an ``estimate_hold``.
    """

    def __init__(
        self,
        dialect: Dialect,
        request: ParsedRequest,
        prices: ModelPrices,
        memory: Memory,
        quirks: Quirks,
        account_defaults: Mapping[str, tuple[str, ...]],
        policy: Policy,
        *,
        bounded: bool,
    ) -> None:
        self._dialect, self._request, self._prices, self._memory = dialect, request, prices, memory
        self._account_defaults, self._policy, self._bounded = account_defaults, policy, bounded
        setting = wire.encode([request.model, request.setting])
        is_wide = request.wide_window or b"context-1m" in setting
        self._window = (prices.limits.wide_window if is_wide else None) or prices.limits.window or LARGEST_WINDOW
        self._units = set(request.input_units)
        if not (prices.lists_cache_writes or quirks.writes_cache_unasked):
            self._units.discard("cache_write")  # until a cache mark is found
        # Only the model's window bounds what the output limit leaves out.
        has_tools = "tools" in request.setting or "functions" in request.setting
        leaves_out = "reasoning" in quirks.limit_leaves_out or (has_tools and "tool_calls" in quirks.limit_leaves_out)
        self._unlimited_output = self._window * request.outputs if leaves_out else 0
        self._more_output = request.more_output + self._unlimited_output
        if request.takes_no_limit:
            self._more_output += prices.limits.output or self._window
        self._has_unknown_size = False  # some attachment does
        # The worst case of what the request only refers to. That can change after a count, so no count lowers it.
        self._referred_tokens = 0
        self._stored_tokens = 0  # the part of that which the provider has counted
        self._file_tokens = 0  # what files add to the sum of the turns
        self._newest_used: Counted | None = None

        # A deferred tool's definition isn't counted until some turn calls for it.
        self._deferred = _size(setting) if b'"defer_loading":true' in setting else 0
        self._turns = list(map(wire.encode, request.turns))
        self._marked = marked = with_marks(setting, request.turns, self._turns)
        for data in marked.values():
            self._note_marks(data)
        setting_hash = hash(without_marks(setting) if 0 in marked else setting)
        self._setting = hash((setting_hash, dialect.fields))
        self._hashes, self._stem = array("q"), (0, 0)  # until `_hash_turns`
        self._turn_tokens = list(map(len if all(map(bytes.isascii, self._turns)) else _size, self._turns))
        for at, turn in enumerate(request.turns):
            for attachment in dialect.attachments(turn, request.model):
                self._turn_tokens[at] += self._weigh(attachment)
        self._tokens = request.framing + _size(setting) + sum(self._turn_tokens)
        for attachment in request.attachments:
            self._tokens += self._weigh(attachment)
        # The same for an estimate, which leaves out each file that no count of the provider's includes.
        self._plain_tokens = self._tokens - self._file_tokens
        self._prompt = Prompt(request, setting_hash, self._hashes, self._turn_tokens, marked)
        if self._has_unknown_size:
            self._tokens = max(self._tokens, self._window)
        self._uncounted = self._tokens  # the part of the bound that no count of the provider's backs

    def _hash_turns(self) -> None:
        """Most calls fit as they are, and need this only for the sake of later ones. So it waits until it is needed."""
        if self._hashes or not self._turns:
            return
        marked = self._marked
        for place, data in enumerate(self._turns, 1):
            self._hashes.append(hash(without_marks(data) if place in marked else data))
        stem = self._turns[-1][:-_CLOSING_BYTES]
        self._stem = len(stem), hash(stem)

    def _note_marks(self, data: bytes) -> None:
        """The rates that its cache marks ask for."""
        self._units.add("cache_write")
        self._units.update(unit for mark, unit in _LIFETIMES.items() if mark in data)

    def _weigh(self, attachment: Attachment) -> int:
        """The tokens that it adds to its bytes in the request. That is negative for a large image."""
        self._units.add(attachment.unit)
        tokens = self._memory.stored.get(attachment.stored) if attachment.stored else attachment.tokens
        if not attachment.size:
            self._referred_tokens += self._window if tokens is None else tokens
        if tokens is None:
            self._has_unknown_size = True
            self._file_tokens += attachment.size
            return 0
        if attachment.stored:
            self._stored_tokens += tokens
        elif not attachment.size:
            self._file_tokens += tokens
        return tokens - attachment.size

    def use_memory(self) -> None:
        """Tighten by the earlier calls that began the same way, and that weren't there at the last look."""
        counts = self._memory.counted.get(self._setting)
        if not counts:
            return
        self._hash_turns()
        for earlier in takewhile(lambda count: count is not self._newest_used, reversed(counts)):
            unseen = self._unseen(earlier)
            self._plain_tokens = min(self._plain_tokens, earlier.tokens + unseen)
            # What a URL or a stored conversation holds may have changed since it was counted.
            if earlier.tokens + unseen < self._tokens and not self._has_unknown_size:
                self._tokens, self._uncounted = earlier.tokens + unseen, unseen
        self._newest_used = counts[-1]

    def _unseen(self, earlier: Counted) -> int:
        """The most that this request has beyond what the provider counted in an earlier one."""
        pairs = enumerate(zip(earlier.turns, self._hashes, strict=False))
        shared = next((at for at, (old, new) in pairs if old != new), min(len(earlier.turns), len(self._hashes)))
        unseen = sum(self._turn_tokens[shared:]) + self._deferred + self._request.framing // 8
        if shared < len(earlier.turns):
            kept = zip(self._turns[:shared], self._turn_tokens, strict=False)
            unseen += sum(weight for data, weight in kept if _THOUGHTS.search(data))
        if shared == len(earlier.turns) - 1 < len(self._turns):
            stem = self._turns[shared][: earlier.stem_size]
            only_text = not any(self._dialect.attachments(self._request.turns[shared], self._request.model))
            if hash(stem) == earlier.stem_hash and only_text and not _THOUGHTS.search(stem):
                unseen -= len(stem)
        return unseen

    @property
    def worth_counting(self) -> bool:
        for_estimate = self._plain_tokens if self._has_unknown_size and self._policy.estimate_hold is not None else 0
        return max(self._uncounted - self._referred_tokens, for_estimate) >= _WORTH_COUNTING

    def use_count(self, tokens: int, left_out: wire.Json) -> None:
        """Providers call their count an estimate, so it gets a margin."""
        counted = tokens + tokens // 20 + 64 + _size(wire.encode(left_out))
        self._tokens = min(self._tokens, counted + self._referred_tokens)
        self._plain_tokens = min(self._plain_tokens, counted + self._stored_tokens)

    def call(self, *, with_cache: bool = True) -> ModelCall:
        """The worst case, with the estimates that the policy allows. The closer to it that one is, the earlier."""
        request, policy = self._request, self._policy
        cached, last_limit = self._find_in_cache() if with_cache else (0, None)
        open_ended = self._file_tokens or self._has_unknown_size or request.rereads or request.fees
        open_ended = open_ended or self._more_output > request.more_output
        trusted = cached if policy.trust_cache else 0
        calls = [self._worst_case(0)] if self._bounded else []
        if self._bounded and trusted:
            calls.append(self._keeping_cache(self._worst_case(trusted), last_limit))
        if policy.estimate_hold is not None and (open_ended or not self._bounded):
            calls.append(self._estimate(policy.estimate_hold, 0))
            if trusted:
                calls.append(self._keeping_cache(self._estimate(policy.estimate_hold, trusted), last_limit))
        unused = "trust_cache" if cached and not trusted else None
        if open_ended and policy.estimate_hold is None:
            unused = "estimate_hold"
        return replace(calls[0], bounded=self._bounded, estimates=tuple(calls[1:]), unused_setting=unused)

    def _find_in_cache(self) -> tuple[int, int | None]:
        self._hash_turns()
        return self._memory.caches.find(self._prompt)

    def _keeping_cache(self, call: ModelCall, last_limit: int | None) -> ModelCall:
        """Claude's thinking budget must stay below the output limit, and a change of that budget voids the cache."""
        fields = self._request.setting | wire.mapping(self._request.setting.get("additionalModelRequestFields"))
        budget = wire.mapping(fields.get("thinking")).get("budget_tokens")
        if isinstance(budget, int | float) and last_limit:
            if budget >= last_limit:
                call.limit = min(call.limit or last_limit, last_limit)
            call.least = min(int(budget) + 256, last_limit)
        return call

    def note_output_limit(self, limit: int | None) -> None:
        self._prompt.output_limit = limit or self._request.limit

    def _worst_case(self, cached: int) -> ModelCall:
        request = self._request
        fees = request.fees and self._prices.as_billed(request.fees)
        call = self._priced(self._tokens_read(), cached, self._more_output, fees)
        call.choices *= 1 + request.rereads if request.limit_each_turn else 1
        call.unlimited_output = self._unlimited_output
        return call

    def _estimate(self, estimate_hold: int, cached: int) -> ModelCall:
        """One turn of the model on the request's own text, and the policy's amount for all the rest."""
        call = self._priced(min(self._plain_tokens, self._tokens), cached, self._request.more_output, {})
        call.input_cost += estimate_hold
        return call

    def _priced(self, tokens: int, cached: int, more_output: int, fees: Usage) -> ModelCall:
        request, tariffs = self._request, self._possible_tariffs()
        input_rate = output_rate = 0
        for tariff in tariffs.values():
            input_rate = max(input_rate, tariff.dearest(self._units, tokens))
            output_rate = max(output_rate, tariff.dearest(request.output_units, tokens))
        rates = tariffs[request.variant].rates(tokens)
        cost = tokens * input_rate + more_output * output_rate + rates.get("request", 0)
        for unit, count in fees.items():
            cost += count * rate(rates, unit)
        if cached:
            cached_rate = max(tariff.dearest(["cache_read"], tokens) for tariff in tariffs.values())
            cost -= min(cached, tokens) * max(0, input_rate - cached_rate)
        return ModelCall(
            model=request.model,
            input_cost=round_up(cost),
            input_tokens=tokens + more_output,
            output_rate=output_rate,
            choices=request.outputs,
            limit=request.limit,
            window=self._window if self._prices.limits.window else None,
            largest_output=self._prices.limits.output,
            least=request.least_limit,
            rates=rates,
        )

    def _tokens_read(self) -> int:
        """Each time round a provider's own loop, the model reads everything so far, its own output included."""
        request, first = self._request, self._tokens
        if not request.rereads:
            return first
        full = max(self._window, first)
        added = full if request.added_tokens is None else request.added_tokens + (request.limit or 0)
        growing = min(request.rereads, _TURNS_SUMMED)
        later = sum(min(first + added * (turn + 1), full) for turn in range(growing))
        return first + later + (request.rereads - growing) * full

    def _possible_tariffs(self) -> dict[tuple[str, ...], Tariff]:
        """A provider may serve a call at its standard tier, whichever was asked for, or at the account's default."""
        request, prices = self._request, self._prices
        tariffs: dict[tuple[str, ...], Tariff] = {(): prices.tariff(())}
        if request.variant:
            tariffs[request.variant] = prices.tariff(request.variant)
        if setting := request.left_to_account:
            last_seen = self._account_defaults.get(request.model)
            for default in prices.choices(setting) if last_seen is None else last_seen:
                variant = (*request.variant, default)
                tariffs[variant] = prices.tariff(variant)
        return tariffs

    def lend_encoded_turns(self) -> None:
        """The body gets its turns in their encoded form, so that sending it doesn't encode them again."""
        self._request.turns[:] = map(Raw, self._turns)
        self._request.turns, self._request.setting = [], {}

    def release(self) -> None:
        """Let go of the request's text, since a stream may stay open for minutes."""
        self._hash_turns()
        self._turns, self._marked = [], {}

    def remember(self, reply: ParsedReply, usage: Usage) -> None:
        self.release()
        # The usage of a provider's own loop is the sum of its turns, which says little of the cache.
        if self._bounded and not self._request.rereads:
            self._memory.caches.keep(self._prompt, reply.id, usage)
        read = wrote = 0
        for unit, count in usage.items():
            if unit.startswith("output"):
                wrote += count
            elif unit.startswith(("input", "cache")):
                read += count
        if self._request.outputs and read:
            self._memory.keep_count(self._setting, Counted(self._hashes, read, *self._stem))
            self._memory.keep_stored(reply.id, read + wrote)
            for name in reply.stored:
                self._memory.keep_stored(name, wrote)


def _size(data: bytes) -> int:
    """A token is at least one byte, of the text as it is or as a tokenizer normalises it: ﷺ becomes 33 bytes."""
    if data.isascii():
        return len(data)
    text = data.decode()
    # In slices, because normalising a run of combining marks takes time that grows with the square of its length.
    slices = (text[start : start + _SLICE] for start in range(0, len(text), _SLICE))
    return max(len(data), sum(len(unicodedata.normalize("NFKC", piece).encode()) for piece in slices))
