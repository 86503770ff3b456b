"""Whose trace a call belongs to, and where spans go. This imports nothing of OpenTelemetry's."""

import os
import re
import sys
from contextvars import ContextVar
from typing import NamedTuple

_TRACEPARENT = re.compile(r"[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")


class Origin(NamedTuple):
    """What an HTTP request says of the call that it makes."""

    traceparent: str | None = None
    api: str = ""
    path: str = ""


origin: ContextVar[Origin] = ContextVar("skillpurse_origin", default=Origin())  # noqa: B039 - a tuple


def traceparent() -> str | None:
    """The request's own, or else that of the span which the program is in, or else the one that started it."""
    for text in (origin.get().traceparent, _current_span(), os.environ.get("TRACEPARENT")):
        if text and _TRACEPARENT.fullmatch(text):
            return text
    return None


def receiver_is_named() -> bool:
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return False
    if exporters := exporter_names():
        return not exporters.isdisjoint({"otlp", "console"})
    return bool(os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") or os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT"))


def exporter_names() -> set[str]:
    return set(os.environ.get("OTEL_TRACES_EXPORTER", "").lower().replace(",", " ").split())


def _current_span() -> str | None:
    if (trace := sys.modules.get("opentelemetry.trace")) is None or not hasattr(trace, "get_current_span"):
        return None
    span = trace.get_current_span().get_span_context()
    return f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}" if span.is_valid else None
