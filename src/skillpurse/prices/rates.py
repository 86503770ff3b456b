"""What a model's tokens cost: the policy's ``[prices]`` first, then the price library.

A rate is 10⁻⁸ dollars per million units, whether the unit is a token, a search or a request. So a call's cost is one
sum of integers, rounded up once.
"""

import json
import math
import re
import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from skillpurse.errors import Held
from skillpurse.money import DOLLAR
from skillpurse.policy import Price
from skillpurse.prices.aliases import AliasRecord
from skillpurse.prices.limits import ModelLimits, find_limits, plain_name
from skillpurse.prices.surcharges import CACHE_WRITE_MULTIPLES, GEMINI_SEARCH_CALLS, GEMINI_SEARCH_QUERIES, TOOL_FEES
from skillpurse.text import printable, shorten

if TYPE_CHECKING:
    from skillpurse.prices.library import ModelListing

MILLION = 10**6

# A call's usage counts each token under one of these. A unit with no rate takes that of the one beside it.
TOKEN_UNITS = {
    "input": None,
    "cache_read": "input",
    "cache_write": "input",
    "cache_write_1h": "cache_write",
    "cache_write_12h": "cache_write",
    "input_audio": "input",
    "input_image": "input",
    "input_video": "input",
    "cache_audio_read": "cache_read",
    "cache_image_read": "cache_read",
    "output": None,
    "output_audio": "output",
    "output_image": "output",
    "output_video": "output",
}
_FEES = {unit: math.ceil(1000 * DOLLAR * dollars) for unit, dollars in TOOL_FEES.items()}
# What a call cost beyond its other units, counted in 10⁻⁸ dollars: an advisor's turns, or a router's higher price.
OTHER_COST = "other_cost"
_FEES[OTHER_COST] = MILLION
_SEARCHES_FOR_ONE_FEE = re.compile(r"gemini-[12]")
_MOST_STAND_INS = 8
_REASONS = re.compile(r"o\d|gpt-[5-9](?!.*-chat)")
# The library's prices change with the date, and some on the half hour.
_FRESH_SECONDS = 900
_MOST_REMEMBERED = 1024

Rates = dict[str, int]


class Tariff(Struct, frozen=True):
    """``tiers`` holds the rates for calls with more than so many input tokens, lowest first.

    ``implied`` has the rates of cache writes that follow from a policy's input price.
    """

    tiers: tuple[tuple[int, Rates], ...]
    implied: Rates = {}

    def rates(self, input_tokens: int, units: Iterable[str] = ()) -> Rates:
        """The stated rates for a call of this size, and the implied ones of the ``units`` that it used."""
        stated = self.tiers[0][1]
        for start, rates in self.tiers:
            if input_tokens > start:
                stated = rates
        implied = self.implied and {unit: self.implied[unit] for unit in units if unit in self.implied}
        return stated | implied if implied else stated

    def dearest(self, units: Collection[str], input_tokens: int) -> int:
        """The highest rate that any of these units can have in a call of at most this size."""
        highest = 0
        for start, rates in self.tiers:
            if input_tokens > start or not start:
                for unit in units:
                    if (price := self.implied.get(unit) or rate(rates, unit)) > highest:
                        highest = price
        return highest

    def at_least(self, other: "Tariff") -> "Tariff":
        """The higher rate of the two, for every unit and size."""
        tiers = []
        for start in sorted({start for start, _ in (*self.tiers, *other.tiers)}):
            both = [tariff.rates(start + 1, tariff.implied) for tariff in (self, other)]
            tiers.append((start, {unit: max(rate(rates, unit) for rates in both) for unit in both[0] | both[1]}))
        return Tariff(tuple(tiers))


def rate(rates: Rates, unit: str) -> int:
    if unit in rates:
        return rates[unit]
    if unit in _FEES:
        return _FEES[unit]
    parent = "output" if unit == "reasoning" else TOKEN_UNITS.get(unit)
    return rate(rates, parent) if parent else 0


def round_up(millionths: int) -> int:
    return -(-millionths // MILLION)


def cost_of(usage: Mapping[str, int], rates: Rates) -> int:
    """The cost of one call. ``reasoning`` is the one count that is part of another, ``output``."""
    total = rates.get("request", 0)
    for unit, count in usage.items():
        total += count * rate(rates, unit)
    if "reasoning" in usage:
        total -= usage["reasoning"] * rate(rates, "output")
    return round_up(total)


def tokens_of(usage: Mapping[str, int]) -> int:
    tokens = 0
    for unit, count in usage.items():
        if unit in TOKEN_UNITS:
            tokens += count
    return tokens


def _implied_rates(own: Rates) -> Rates:
    """A policy has one price for cache writes at most. Providers bill each lifetime at a multiple of the input's."""
    if "input" not in own:
        return {}
    stated = own.get("cache_write", 0)
    implied = {unit: max(math.ceil(own["input"] * times), stated) for unit, times in CACHE_WRITE_MULTIPLES.items()}
    return {unit: price for unit, price in implied.items() if unit not in own}


class Found(NamedTuple):
    own: Rates
    listing: "ModelListing | None" = None
    entry: str | None = None  # the name of the policy's price


class ModelPrices:
    """One model's prices and limits. ``listed_as`` is its name in the library, if its price is from there."""

    def __init__(self, model: str, found: Found, record: AliasRecord | None = None) -> None:
        own, listing, self.entry = found
        self._model, self._record = model, record
        self._recorded: set[str] = set()  # the stand-ins that this run has seen answer
        self.listed_as = listing.name if listing else ""
        self.price_list = listing.price_list if listing else ""
        self.limits = _limits(model, listing)
        self.lists_cache_writes = "cache_write" in own or (listing is not None and "input" not in own)
        self._own, self._implied = own, _implied_rates(own)
        self._listing = listing
        self._name = plain_name(self.listed_as or model)
        self._stand_ins: dict[str, ModelPrices] = {}  # the other models that have answered for this one
        self._tariffs: dict[tuple[str, ...], Tariff] = {(): Tariff(((0, own),), self._implied)}
        self._period = -1

    @property
    def source(self) -> str:
        sources = [f"the policy's [prices.{_quoted(self.entry)}]"] if self.entry else []
        if listing := self._listing:
            sources.append(f"{listing.name} at {listing.price_list} in {listing.edition}")
        return ", and then ".join(sources)

    def as_billed(self, fees: Mapping[str, int]) -> dict[str, int]:
        """With a model that reasons, OpenAI's preview search costs what any search does."""
        billed = dict(fees)
        if billed.get("web_search") and _SEARCHES_FOR_ONE_FEE.match(self._name):
            billed["web_search"] = 1
        if "web_search_preview" in billed and _REASONS.match(self._name):
            billed["web_search"] = billed.get("web_search", 0) + billed.pop("web_search_preview")
        return billed

    def fee_rates(self, units: Iterable[str]) -> Rates:
        """The rates of those fees that differ by the model, for a price that names none."""
        if "web_search" not in units or not self._name.startswith("gemini"):
            return {}
        dollars = GEMINI_SEARCH_CALLS if _SEARCHES_FOR_ONE_FEE.match(self._name) else GEMINI_SEARCH_QUERIES
        return {"web_search": 1000 * DOLLAR * dollars}

    def note_answered_by(self, other: "ModelPrices") -> None:
        name = other.entry or other.listed_as
        self.add_stand_in(other)
        if self._record and name in self._stand_ins and name not in self._recorded:
            self._recorded.add(name)
            if other._is_dearer_than(self):
                self._record.add(other._model)

    def _is_dearer_than(self, other: "ModelPrices") -> bool:
        theirs = other.own_tariff(())
        return theirs.at_least(self.own_tariff(())) != theirs.at_least(theirs)

    def add_stand_in(self, other: "ModelPrices") -> None:
        if (other.entry, other.listed_as) != (self.entry, self.listed_as) and len(self._stand_ins) < _MOST_STAND_INS:
            self._stand_ins[other.entry or other.listed_as] = other

    def tariff(self, variant: tuple[str, ...] = ()) -> Tariff:
        """For a hold: an alias is as dear as any model that has answered for it."""
        tariff = self.own_tariff(variant)
        for other in self._stand_ins.values():
            tariff = tariff.at_least(other.own_tariff(variant))
        return tariff

    def own_tariff(self, variant: tuple[str, ...]) -> Tariff:
        """``variant`` names what the call asked for or got, such as ``service_tier=priority``."""
        if self._listing is None:
            return self._tariffs[()]
        now = time.time()
        if self._period != now // _FRESH_SECONDS or len(self._tariffs) > _MOST_REMEMBERED:
            self._period, self._tariffs = int(now // _FRESH_SECONDS), {}
        if variant not in self._tariffs:
            tiers = self._listing.tiers(variant, now)
            self._tariffs[variant] = Tariff(tuple((start, rates | self._own) for start, rates in tiers), self._implied)
        return self._tariffs[variant]

    def choices(self, setting: str) -> tuple[str, ...]:
        """The values of a setting that have prices of their own, each as in a ``variant``."""
        return self._listing.choices(setting) if self._listing else ()


def _limits(model: str, listing: "ModelListing | None") -> ModelLimits:
    if listing is None:
        return find_limits([model], "") or ModelLimits()
    known = find_limits([model, listing.name], listing.price_list)
    if known is None:
        return ModelLimits(listing.context, source=listing.edition if listing.context else None)
    # A router may serve a model with its widest window unasked.
    if known.wide_window and (listing.context or 0) >= known.wide_window:
        return replace(known, window=known.wide_window)
    return known


class PriceList:
    """The prices under one policy. Each model is resolved once.

    A ``seller`` is the upstream's address or the name of its price list: hosts differ in their prices for a model.
    With ``recall_aliases``, a hold also covers the dearer models that answered for an alias in earlier runs.
    """

    def __init__(self, prices: Mapping[str, Price], *, recall_aliases: bool = False) -> None:
        self._prices, self._recall_aliases = prices, recall_aliases
        self._resolved: dict[tuple[str, str], ModelPrices] = {}

    def at_hand(self, model: str, seller: str) -> ModelPrices | None:
        """The model's prices, if they can be had without loading the library."""
        if known := self._resolved.get((model, seller)):
            return known
        entry = self._entry(model)
        return self.resolve(model, seller) if entry and not self._prices[entry].like else None

    def resolve(self, model: str, seller: str = "") -> ModelPrices:
        """May raise Held."""
        found = self._find(model, seller, ())
        if found is None and "*" in self._prices:
            found = self._from_policy("*", seller, ())
        if found is None:
            raise _unpriced(model, f"The model {_quoted(model)} has no price, so the call was not sent.")
        if len(self._resolved) >= _MOST_REMEMBERED:
            self._resolved.clear()
        record = AliasRecord(model, seller) if self._recall_aliases and not found.entry else None
        prices = ModelPrices(model, found, record)
        for name in record.answered_by() if record else ():
            with suppress(Held):
                if other := self._find(name, seller, ()):
                    prices.add_stand_in(ModelPrices(name, other))
        self._resolved[model, seller] = prices
        return prices

    def _entry(self, model: str) -> str | None:
        if model != "*" and model in self._prices:
            return model
        return max((name for name in self._prices if name != "*" and fnmatchcase(model, name)), key=len, default=None)

    def _find(self, model: str, seller: str, seen: tuple[str, ...]) -> Found | None:
        if (entry := self._entry(model)) and entry not in seen:
            return self._from_policy(entry, seller, seen)
        from skillpurse.prices.library import find_listing

        listing = find_listing(model, seller)
        return Found({}, listing) if listing else None

    def _from_policy(self, entry: str, seller: str, seen: tuple[str, ...]) -> Found:
        price, units = self._prices[entry], ("input", "output", "cache_read", "cache_write")
        own: Rates = {unit: getattr(price, unit) for unit in units if getattr(price, unit) is not None}
        if price.request is not None:
            own["request"] = price.request * MILLION
        if price.like is None:
            return Found(own, None, entry)
        # The library is asked about the model itself, not about what this upstream charges for it, if that fails.
        borrowed = self._find(price.like, seller, (*seen, entry)) or self._find(price.like, "", (*seen, entry))
        if borrowed is None:
            raise _unpriced(entry, f"{_quoted(entry)} is priced like {_quoted(price.like)}, which has no price.")
        return Found(borrowed.own | own, borrowed.listing, entry)


def describe_price_data() -> str:
    """How old the library's prices are, and how to update them."""
    from skillpurse.prices.editions import editions

    edition = editions()[0]
    day = edition.newest_change()
    age = f", whose newest price took effect on {day} ({(datetime.now(UTC).date() - day).days} days ago)" if day else ""
    return f"{edition.source}{age}. Update it with: skillpurse prices update"


def _quoted(name: str) -> str:
    return printable(json.dumps(shorten(name, 200), ensure_ascii=False))


def _unpriced(model: str, message: str) -> Held:
    lines = (
        "Check its name. If that is right, add its price in dollars per million tokens to skillpurse.toml,",
        "then approve the task again with `skillpurse task approve`:",
        f"  [prices.{_quoted(model)}]",
        '  input = "…"',
        '  output = "…"',
    )
    return Held(message, "\n  ".join(lines), held_by="unpriced_model")
