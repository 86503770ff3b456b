"""What a provider's prompt cache probably holds of a request, going by what it reported for earlier ones.

No provider promises a hit, so this backs only an estimate, under ``trust_cache``.
"""

import re
import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from skillpurse.gateway import wire
from skillpurse.gateway.dialects.dialect import ParsedRequest, Usage, setting_of

# Agents move these marks along the conversation at every turn. No model reads them.
_MARK = re.compile(rb',"(?:cache_control|prompt_cache_breakpoint)":\{[^{}]{0,80}\}|,\{"cachePoint":\{[^{}]{0,80}\}\}')
_MARKS_NAME = re.compile(rb'"(?:cache_control"|prompt_cache_|cachePoint")')
_PLAIN_FIELDS = frozenset({"role", "content", "name", "tool_call_id", "type"})
_CLAUDES_MARK = re.compile(rb'"(?:cache_control|cachePoint)":\{[^{}]{0,80}\}')
# The shortest life of any provider's cache, from the start of the last call that used it.
_LIFE_S = 300
_LONG_LIFE_S = 3600
# For the call to reach the provider.
_MARGIN_S = 10
# How far before a mark Claude looks for a cached prefix.
_BLOCKS_SEARCHED = 20
_CALLS_KEPT = 64
_NAMING_THE_LAST_REPLY = frozenset({"previous_response_id", "thread"})


def with_marks(setting: bytes, turns: Sequence[object], encoded: Sequence[bytes]) -> dict[int, bytes]:
    """The parts that may hold a cache mark, by their place: the setting at 0, and the turns from 1."""
    marked = {0: setting} if _MARKS_NAME.search(setting) else {}
    for at, turn in enumerate(turns):
        if isinstance(turn, dict) and isinstance(turn.get("content"), str) and _PLAIN_FIELDS.issuperset(turn):
            continue  # most are only text, and need no search
        if _MARKS_NAME.search(encoded[at]):
            marked[at + 1] = encoded[at]
    return marked


def without_marks(data: bytes) -> bytes:
    return _MARK.sub(b"", data)


class Prompt:
    """A request as a cache sees it. It holds hashes and sizes, never text.

    The hashes ignore cache marks. ``Bound`` fills them in later, before any comparison. ``marked`` is ``with_marks``'.
    """

    def __init__(
        self,
        request: ParsedRequest,
        setting_hash: int,
        hashes: Sequence[int],
        turn_tokens: Sequence[int],
        marked: Mapping[int, bytes],
    ) -> None:
        if not _NAMING_THE_LAST_REPLY.isdisjoint(request.setting):
            lasting = setting_of(request.setting, _NAMING_THE_LAST_REPLY)
            setting_hash = hash(without_marks(wire.encode([request.model, lasting])))
        self.setting = hash((setting_hash, request.variant))
        self.hashes, self.turn_tokens, self.continues = hashes, turn_tokens, request.continues
        self.began = time.monotonic()
        self.output_limit = request.limit  # as it was sent
        # Claude caches only up to a mark. Each is kept as the number of turns that it covers.
        self.marks: list[int] = []
        self.life_s = _LIFE_S
        self.blocks: list[int] = []  # in each turn up to the last mark
        if marked:
            self._read_marks(request, marked)

    def _read_marks(self, request: ParsedRequest, marked: Mapping[int, bytes]) -> None:
        found = {covers: _CLAUDES_MARK.findall(data) for covers, data in marked.items()}
        if automatic := request.setting.get("cache_control"):
            found[len(self.turn_tokens)] = [wire.encode(automatic)]
        self.marks = [covers for covers, marks in found.items() if marks]
        if self.marks and b'"1h"' in found[self.marks[-1]][-1]:
            self.life_s = _LONG_LIFE_S
        covered = request.turns[: max(self.marks, default=0)]
        self.blocks = [max(1, len(wire.objects(wire.mapping(turn).get("content")))) for turn in covered]

    def extends(self, earlier: "Prompt") -> bool:
        return self.setting == earlier.setting and self.hashes[: len(earlier.hashes)] == earlier.hashes

    def would_find(self, covers: int) -> bool:
        """Whether one of its marks is near enough after a prefix of so many turns."""
        return any(covers <= mark and sum(self.blocks[covers:mark]) <= _BLOCKS_SEARCHED for mark in self.marks)


class CachedPrompt(NamedTuple):
    prompt: Prompt
    reply_id: str
    served: int  # tokens that the provider read from its cache
    stored: int  # and those that it wrote there
    fresh: int  # the rest of the input

    def tokens_for(self, later: Prompt) -> int:
        earlier = self.prompt
        if later.setting != earlier.setting or time.monotonic() > earlier.began + earlier.life_s - _MARGIN_S:
            return 0
        if later.continues or earlier.continues:
            return self.served + self.stored if self.reply_id in later.continues else 0
        covers = earlier.marks[-1] if earlier.marks else len(earlier.hashes)
        if earlier.marks and not later.would_find(covers):
            return 0
        if later.hashes[:covers] == earlier.hashes[:covers]:
            return self.served + self.stored
        if later.hashes[: covers - 1] == earlier.hashes[: covers - 1]:
            # Agents reword their last turn. What was served ended before it, unless that turn had been sent before.
            before_it = self.served + self.stored + self.fresh - sum(earlier.turn_tokens[covers - 1 :])
            if self.served <= before_it:
                return self.served
            return 0 if earlier.marks else max(0, before_it)
        return 0


class Caches:
    """For one caller."""

    def __init__(self) -> None:
        self._calls: deque[CachedPrompt] = deque(maxlen=_CALLS_KEPT)

    def keep(self, prompt: Prompt, reply_id: str, usage: Usage) -> None:
        served = stored = fresh = 0
        for unit, count in usage.items():
            if unit.startswith("input"):
                fresh += count
            elif unit.startswith("cache_write"):
                stored += count
            elif unit.startswith("cache"):
                served += count
        if self._calls:
            # A miss shows that what was expected is gone, and a conversation's newest call stands for those before it.
            kept = (one for one in self._calls if not prompt.extends(one.prompt) and one.tokens_for(prompt) <= served)
            self._calls = deque(kept, maxlen=_CALLS_KEPT)
        if served or stored:
            self._calls.append(CachedPrompt(prompt, reply_id, served, stored, fresh))

    def find(self, prompt: Prompt) -> tuple[int, int | None]:
        """The most tokens that are cached for it, and the output limit of the call that showed so."""
        best = max(self._calls, key=lambda call: call.tokens_for(prompt), default=None)
        return (best.tokens_for(prompt), best.prompt.output_limit) if best else (0, None)
