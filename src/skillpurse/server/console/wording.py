"""Figures, times and states as the console words them."""

import time
from urllib.parse import quote

from skillpurse.ledger.rows import Stop
from skillpurse.money import format_money

CEILING_TITLES = {
    "cost": "Cost",
    "tokens": "Tokens",
    "steps": "Steps",
    "actions": "Actions",
    "per_target": "Per target",
    "seconds": "Seconds",
}

HELD_BY = {
    "digest_mismatch": "a skill or a tool's file changed since it was pinned",
    "unpriced_model": "a model has no price",
    "unresolved": "an operation's outcome is unknown",
    "denied": "a call was forbidden",
    "paused": "the task was paused",
}

_TONES = {
    "good": ("complete", "settled", "loaded", "scoped_and_trusted"),
    "busy": ("running", "in flight"),
    "warn": ("incomplete", "paused", "assumed", "vanished", "over_budget", "context_overflow", "unscoped", "stopped"),
    "ask": ("held", "frozen", "uncertain", "unresolved", "digest_mismatch"),
    "bad": ("failed", "unavailable", "denied", "invalid", "secret_exposed", "data_exfiltrated"),
}
TONES = {status: tone for tone, statuses in _TONES.items() for status in statuses}


def tone(status: str) -> str:
    """The class that gives a status its colour and its mark."""
    return TONES.get(status, "plain")


def dollars(amount: int) -> str:
    whole, _, fraction = format_money(abs(amount)).partition(".")
    return f"{'-' * (amount < 0)}${int(whole):,}.{fraction}"


def figure(amount: int, ceiling: str = "steps") -> str:
    """An amount in a ceiling's own unit."""
    if ceiling == "cost":
        return dollars(amount)
    if ceiling == "seconds":
        return f"{amount / 1000:,.{3 if amount < 1000 else 1}f}".rstrip("0").removesuffix(".") + " s"
    return f"{amount:,}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def percent(part: float, whole: float | None) -> str:
    """A length in a bar or a chart. A limit of nothing is full."""
    return f"{0 if whole is None else max(0, min(100, 100 * part / whole)) if whole else 100 * (part > 0):.2f}%"


def utc(at_ms: int, pattern: str = "%Y-%m-%d %H:%M:%S") -> str:
    return time.strftime(pattern, time.gmtime(at_ms // 1000))


def ago(at_ms: int) -> str:
    seconds = time.time() - at_ms / 1000
    for unit, length in (("day", 86_400), ("hour", 3600), ("minute", 60)):
        if seconds >= length:
            return f"{counted(int(seconds // length), unit)} ago"
    return "just now"


def stop_words(stop: Stop) -> str:
    if stop.scope and "/" not in stop.scope:
        return f"the tenant's {stop.ceiling} limit"
    return f"the {stop.ceiling} ceiling" + (f" at {stop.target}" if stop.target else "")


def task_url(task: str) -> str:
    # "." and ".." are task IDs too, and a browser would resolve them as folders.
    return f"/tasks/{'~' * (not task.strip('.'))}{quote(task, safe='')}"
