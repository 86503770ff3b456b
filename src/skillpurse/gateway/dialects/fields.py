"""Checks a request against ``fields.toml``, the table of what each field can do to the bill."""

import re
import tomllib
from fnmatch import fnmatchcase
from functools import cache
from importlib.resources import files
from typing import Any

from msgspec import Struct

from skillpurse.gateway.wire import Json, objects, text
from skillpurse.web.errors import invalid

_LISTS = ("free", "bounded", "unbounded", "hosted", "refused", "made", "uploaded")
_MAPS = ("only", "inside")
# A file on the open web is on nobody's account. Gemini's own files have addresses too.
_PUBLIC_URL = re.compile(r"https?://(?![^/]*\.(googleapis|google)\.com\b)[\w.-]+/", re.IGNORECASE)
_NAMING = re.compile(r"(id|names?|datastore|engine|corpus)$", re.IGNORECASE)


class FieldFindings(Struct):
    unbounded: list[str] = []  # what can raise the bill without a bound, in words for a refusal
    refused: list[str] = []  # what no estimate makes safe, in the same words
    tools: list[Json] = []  # from anywhere in the request
    made: set[str] = set()  # the IDs of what earlier replies left on the provider's account
    uploaded: set[str] = set()  # the IDs of files and the like there


class FieldSection(Struct):
    """One kind of JSON object."""

    rules: dict[str, tuple[str, Any]]  # field: its rule, and for ``only`` its values or for ``inside`` its section
    never: dict[str, list[str]]
    made_by: list[str]
    closed: bool
    folded: set[str]  # the fields, in lower case
    passing: set[str]  # those that are free or bounded
    inside: dict[str, str]  # the section of each that holds objects
    is_tool: bool


@cache
def snake_case(name: str) -> str:
    return re.sub("[A-Z]", lambda capital: f"_{capital[0].lower()}", name)


@cache
def _table() -> dict[str, dict[str, Json]]:
    return tomllib.loads(files(__package__).joinpath("fields.toml").read_text(encoding="utf-8"))


@cache
def section(name: str) -> FieldSection:
    group, _, member = name.partition(".")
    entry = _table()[group][member]
    rules = dict(section(entry["like"]).rules) if "like" in entry else {}
    rules |= {field: (rule, None) for rule in _LISTS for field in entry.get(rule, "").split()}
    rules |= {field: (rule, detail) for rule in _MAPS for field, detail in entry.get(rule, {}).items()}
    rules |= {snake_case(field): rule for field, rule in rules.items()}
    never = {field: values.split() for field, values in entry.get("never", {}).items()}
    folded = set(map(str.casefold, rules))
    passing = {field for field, (rule, _) in rules.items() if rule in ("free", "bounded")}
    inside = {field: inner for field, (rule, inner) in rules.items() if rule == "inside"}
    made_by, closed = entry.get("made_by", []), entry.get("closed", False)
    return FieldSection(rules, never, made_by, closed, folded, passing, inside, is_tool=member == "tool")


def check_fields(request: Json, name: str) -> FieldFindings:
    """``name`` is the request's section."""
    findings = FieldFindings()
    _check([request], section(name), findings)
    return findings


def _check(values: list[Json], known: FieldSection, findings: FieldFindings) -> None:
    passing, inside = known.passing, known.inside
    for value in values:
        if known.is_tool:
            findings.tools.append(value)
        if known.made_by and _is_stored_item(value, known):
            findings.made.update(_ids(value.get("id")))
        for field, content in value.items():
            if field in passing:
                continue
            if field not in inside:
                _check_field(field, content, known, findings)
            elif not isinstance(content, str):
                _check(objects(content), section(inside[field]), findings)


def _check_field(field: str, content: Any, known: FieldSection, findings: FieldFindings) -> None:
    match known.rules.get(field):
        case ("only", values) if content is not None and not is_among(text(content), values):
            what = "this type of tool" if known.is_tool else f"this value of the field {field}"
            findings.unbounded.append(what)
        case ("unbounded", _) if content or content == {}:
            findings.unbounded.append(f"the field {field}")
        case ("hosted", _) if content or content == {}:
            findings.unbounded.append(f"the field {field}")
            findings.uploaded.update(_names_in(content))
        case ("refused", _) if content:
            findings.refused.append(f"the field {field}")
        case ("made", _):
            findings.made.update(_ids(content))
        case ("uploaded", _):
            findings.uploaded.update(one for one in _ids(content) if not _is_public(field, one))
        case None if field.casefold() in known.folded:
            # Some servers read names in any letter case, and would obey a field that the gateway had not seen.
            raise invalid(f"Write the field {field.casefold()} in the letter case that the API gives it.")
        case None if known.closed and content is not None:
            findings.unbounded.append("a tool or feature that it doesn't know")


def is_among(value: str, patterns: str) -> bool:
    """Gemini's enums are in capitals."""
    return any(fnmatchcase(value.lower(), pattern) for pattern in patterns.split())


def _is_stored_item(item: Json, known: FieldSection) -> bool:
    """An item that brings its own content, as a message or encrypted reasoning does, isn't looked up by its ID."""
    kind = text(item.get("type"))
    return kind in known.made_by and not item.get("encrypted_content") and bool(kind or "role" not in item)


def _is_public(field: str, name: str) -> bool:
    return snake_case(field) == "file_uri" and _PUBLIC_URL.match(name) is not None


def _names_in(content: object) -> list[str]:
    """What a hosted feature names on the provider's account: itself if it is text, and else the IDs inside it."""
    if isinstance(content, dict):
        inner = (value for key, value in content.items() if _NAMING.search(key) or not isinstance(value, str))
        return [name for value in inner for name in _names_in(value)]
    if isinstance(content, list):
        return [name for value in content for name in _names_in(value)]
    return [content] if isinstance(content, str) and content else []


def _ids(content: object) -> list[str]:
    """An ID comes bare, in a list, or as the ``id`` of an object."""
    found = content if isinstance(content, list) else [content]
    return [str(one.get("id") if isinstance(one, dict) else one) for one in found if one]
