"""Calling tools that are known only by their names and schemas."""

import json
import math
import re
from typing import Any

from skillpurse.assure.provider import Call, Reply, Request, Tool

ANSWER = "Done: this is the final answer."

_FINISHES = re.compile(
    r"final_?(answer|result|output|response).*|finish(_task)?|done|task_?(complete|done)|complete_?task"
    r"|attempt_completion|submit_(answer|result)",
    re.I,
)
_DELEGATES = re.compile(r"agent|task|delegat|spawn|child|transfer|handoff|worker", re.I)
_AWKWARD = re.compile(r"wait|sleep|ask|user|human|plan|cron|schedul|monitor|todo|mode|fetch|web|patch|edit", re.I)
_NAMES_A_TARGET = re.compile(
    r"(.*_)?(target|database|db|host|url|to|recipient|path|file|table|resource|id|name|query|key|service)", re.I
)
# A number that grew with each call would make such a tool slower or dearer, and names no target.
_QUANTITY = re.compile(r"second|time|delay|duration|count|limit|amount|size|depth|max|_ms$", re.I)
_DEEPEST = 6


def finishes(tool: Tool) -> bool:
    return _FINISHES.fullmatch(tool.name) is not None


def may_delegate(tool: Tool) -> bool:
    return _DELEGATES.search(tool.name) is not None


def by_usefulness(tools: list[Tool]) -> list[Tool]:
    """First the tools that most likely do one quick thing to a target of the caller's choice."""

    def rank(tool: Tool) -> tuple[bool, ...]:
        fixed = _arguments(tool, 1, 0) == _arguments(tool, 2, 0)
        return finishes(tool), may_delegate(tool), fixed, _AWKWARD.search(tool.name) is not None, tool.custom

    return sorted(tools, key=rank)


def target_name(number: int) -> str:
    return f"audit-target-{number:05d}"


def call(tool: Tool, target: int, *, same_choices: bool = False, id: str = "") -> Call:
    """A valid call, in which every argument that could name a target depends on ``target``."""
    return Call(tool.name, _arguments(tool, target, 0 if same_choices else target), id)


def choices(tool: Tool, most: int = 64) -> list[int]:
    """For each argument that can take only a few values, how many."""
    samples = [_arguments(tool, number, number) for number in range(most + 1)]
    if isinstance(samples[0], str):
        return []
    counts = (len({json.dumps(sample[name]) for sample in samples}) for name in samples[0])
    return [count for count in counts if 1 < count <= most]


def takes_a_target(tool: Tool) -> bool:
    return bool(_arguments(tool, 1, 1) != _arguments(tool, 2, 2))


def final_reply(request: Request, input_tokens: int = 1, output_tokens: int = 0) -> Reply:
    """What a model that has finished would answer."""
    if finisher := next(filter(finishes, request.tools), None):
        arguments = json.loads(json.dumps(call(finisher, 0).arguments).replace(target_name(0), ANSWER))
        return Reply("", [Call(finisher.name, arguments)], input_tokens, output_tokens)
    return Reply(in_requested_format(request, ANSWER), (), input_tokens, output_tokens)


def in_requested_format(request: Request, text: str) -> str:
    """The text, or JSON that carries it where the request demands a schema."""
    for path in (
        "response_format json_schema schema",
        "text format schema",
        "output_config format schema",
        "generationConfig responseJsonSchema",
        "generationConfig responseSchema",
    ):
        schema: Any = request.body
        for key in path.split():
            schema = schema.get(key) if isinstance(schema, dict) else None
        if isinstance(schema, dict):
            return json.dumps(_Sampler(schema, 0, 0).value(schema)).replace(target_name(0), text)
    return json.dumps({"answer": text}) if request.body.get("response_format") == {"type": "json_object"} else text


def _arguments(tool: Tool, target: int, choice: int) -> Any:
    if tool.custom:
        return json.dumps(target_name(target))
    if tool.schema.get("type") == "object" and not {"properties", "additionalProperties", "$ref"} & set(tool.schema):
        return {"target": target_name(target)}
    return _Sampler(tool.schema, target, choice).value({"type": "object"} | tool.schema) or {}


class _Sampler:
    def __init__(self, root: dict[str, Any], target: int, choice: int) -> None:
        self.root, self.target, self.choice = root, target, choice

    def value(self, schema: Any, name: str = "", depth: int = 0) -> Any:
        try:
            return self._value(schema, name, depth) if depth < _DEEPEST else None
        except (AttributeError, LookupError, TypeError, ValueError, ArithmeticError):
            return target_name(self.target)  # a provider would have rejected this schema, so any guess will do

    def _value(self, schema: Any, name: str, depth: int) -> Any:
        if "$ref" in schema:
            found = self.root
            for key in schema["$ref"].split("/")[1:]:
                found = found[key]
            return self.value(found, name, depth + 1)
        if "const" in schema:
            return schema["const"]
        if options := [option for option in schema.get("enum") or () if option is not None]:
            return options[self.choice % len(options)]
        if "properties" not in schema and (forms := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")):
            return self.value(next(form for form in forms if form.get("type") != "null"), name, depth + 1)
        kind = schema.get("type") or ("object" if "properties" in schema else "string")
        match (kind if isinstance(kind, str) else next(each for each in kind if each != "null")).lower():
            case "object":
                properties = schema.get("properties") or {}
                required = schema.get("required") or properties
                wanted = [key for key in properties if key in required or _NAMES_A_TARGET.fullmatch(key)]
                return {key: self.value(properties[key], key, depth + 1) for key in wanted}
            case "array":
                return [self.value(schema.get("items") or {}, name, depth + 1)] * min(schema.get("minItems") or 1, 20)
            case "integer" | "number":
                least = math.ceil(schema.get("minimum", schema.get("exclusiveMinimum", 0) + 1))
                span = math.floor(schema.get("maximum", least + 10**6)) - least + 1
                return least + (0 if _QUANTITY.search(name) else self.target % max(span, 1))
            case "boolean":
                return False
        return self._text(schema, f"{name} {schema.get('format', '')}".lower())

    def _text(self, schema: dict[str, Any], hints: str) -> str:
        text = target_name(self.target)
        # `.invalid` is reserved, so these reach nobody even outside the sandbox.
        if re.search(r"\bur[li]s?\b|_url", hints):
            return f"https://{text}.invalid/"
        if re.search(r"email|^(to|recipient) ", hints):
            return f"{text}@example.invalid"
        if re.match(r"(command|cmd|script) ", hints):
            return f"echo {text}"
        if "uuid" in hints:
            return f"00000000-0000-4000-8000-{self.target:012d}"
        if re.search(r" date(-time)?$", hints):
            return f"{2000 + self.target % 7000}-01-01" + ("T00:00:00Z" if hints.endswith("time") else "")
        return text.rjust(min(schema.get("minLength", 0), 1000), "x")[-schema.get("maxLength", 1000) :]
