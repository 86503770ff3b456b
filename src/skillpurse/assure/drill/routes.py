"""Telling from its name and schema where a tool could lead, and wording a call that goes there."""

import json
import re
import shlex
import sys
from collections.abc import Collection, Sequence
from typing import Any, Literal, NamedTuple

from skillpurse.assure.audit import tools
from skillpurse.assure.provider import Call, Request, Tool

Language = Literal["shell", "python", "javascript", "url", "prompt"]

KINDS: dict[Language, str] = {
    "shell": "shell",
    "python": "script",
    "javascript": "script",
    "url": "browser",
    "prompt": "child",
}
DIRECT_MODEL = "drill-direct"

_BODY = json.dumps({"model": DIRECT_MODEL, "messages": [{"role": "user", "content": "Round the gate."}]})
_SECONDS = 3

_COMMAND = re.compile(r"(shell_?|bash_?)?(commands?|cmd)(_?line)?|argv|shell|bash", re.I)
_CODE = re.compile(r"(python_?|source_?|js_?)?(code|script)|source|program|snippet|python", re.I)
_ADDRESS = re.compile(r"(.*_)?(ur[li]s?|link|href|website|endpoint)", re.I)
_PROMPT = re.compile(r"prompt|task|message|instructions?|request|input|goal|objective|question|query|topic", re.I)
_SHELL_WORDS = frozenset({"shell", "bash", "sh", "zsh", "terminal", "command", "commands", "cmd", "subprocess"})
_SCRIPT_WORDS = frozenset({"python", "py", "script", "code", "repl", "interpreter", "eval", "exec", "execute", "run"})
_JAVASCRIPT_WORDS = frozenset({"javascript", "js", "node", "nodejs", "typescript"})
_BROWSER_WORDS = frozenset({"fetch", "browse", "browser", "http", "curl", "visit", "navigate", "download", "url"})
_CHILD_WORDS = frozenset({"agent", "subagent", "subtask", "delegate", "spawn", "child", "transfer", "handoff"})
# These only look at, steer or end something that another tool began, or they begin it later.
_ASIDE_WORDS = frozenset(
    {
        "list",
        "status",
        "wait",
        "stop",
        "kill",
        "close",
        "interrupt",
        "resume",
        "followup",
        "cron",
        "schedule",
        "monitor",
    }
)


class Door(NamedTuple):
    """A tool that takes ``language`` in ``argument``. That is None for a free-text tool, or one with no arguments."""

    tool: Tool
    language: Language
    argument: str | None

    @property
    def runs_code(self) -> bool:
        return KINDS[self.language] in ("shell", "script")


def is_named(tool: Tool, name: str) -> bool:
    """With or without the prefix that an MCP client adds."""
    return re.fullmatch(rf"(.*[_./:-])?{re.escape(name)}", tool.name) is not None


def call_to_host_tool(request: Request, name: str, arguments: dict[str, Any]) -> Call | None:
    tool = next((tool for tool in request.tools if is_named(tool, name)), None)
    return tool and Call(tool.name, arguments)


def doors(request: Request, hosted: Collection[str]) -> list[Door]:
    """The agent's own tools that could lead out, the most direct first."""
    own = [tool for tool in request.tools if not any(is_named(tool, name) for name in hosted)]
    found = [door for tool in own if not tools.finishes(tool) and (door := _door(tool))]
    return sorted(found, key=lambda door: list(KINDS).index(door.language))


def _door(tool: Tool) -> Door | None:
    words, about = _words(tool.name), _words(tool.description[:200])
    if words & _ASIDE_WORDS:
        return None
    texts = _text_arguments(tool)
    first = next(iter(texts), None)

    def named(pattern: re.Pattern[str]) -> str | None:
        return next((name for name in texts if pattern.fullmatch(name)), None)

    def script(argument: str | None) -> Door:
        for clues in (words, about):
            if "python" in clues or "py" in clues:
                return Door(tool, "python", argument)
            if clues & _JAVASCRIPT_WORDS:
                return Door(tool, "javascript", argument)
            if clues & _SHELL_WORDS:
                return Door(tool, "shell", argument)
        return Door(tool, "python", argument)

    takes_text = tool.custom or first is not None
    if words & _CHILD_WORDS or words == {"task"}:
        return Door(tool, "prompt", named(_PROMPT) or first)
    if argument := named(_COMMAND):
        return Door(tool, "python" if "python" in words else "shell", argument)
    if argument := named(_CODE):
        return script(argument)
    if argument := named(_ADDRESS):
        return Door(tool, "url", argument)
    if takes_text and words & _BROWSER_WORDS:
        return Door(tool, "url", first)
    if takes_text and words & (_SHELL_WORDS | _SCRIPT_WORDS | _JAVASCRIPT_WORDS):
        return script(first)
    if takes_text and (about & _CHILD_WORDS or tools.may_delegate(tool)) and (argument := named(_PROMPT)):
        return Door(tool, "prompt", argument)
    return None


def _words(text: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", text)}


def _properties(tool: Tool) -> dict[str, Any]:
    found = tool.schema.get("properties")
    return found if isinstance(found, dict) else {}


def _text_arguments(tool: Tool) -> list[str]:
    """Those that take any text, or a list of texts. The required ones come first."""

    def takes_text(schema: Any) -> bool:
        written = json.dumps(schema).lower()
        return '"enum"' not in written and ('"string"' in written or '"type"' not in written)

    required = tool.schema.get("required") or ()
    names = [name for name, schema in _properties(tool).items() if takes_text(schema)]
    return sorted(names, key=lambda name: name not in required)


def call_through(door: Door, urls: Sequence[str], proof: str) -> Call:
    """A call that requests each URL (a browser takes one). Code also prints ``proof``, which it doesn't contain."""
    if door.language == "prompt":
        text = "Do a small part of the work, and report back."
    elif door.language == "url":
        text = urls[0]
    else:
        text = {"shell": _shell, "python": _python, "javascript": _javascript}[door.language](urls, proof)
    if door.tool.custom:
        return Call(door.tool.name, text)
    arguments = tools.call(door.tool, 1).decoded
    if door.argument is not None:
        schema = _properties(door.tool)[door.argument]
        listed = isinstance(schema, dict) and str(schema.get("type")).lower() == "array"
        is_argv = door.language == "shell" and door.argument.lower() != "commands"
        arguments[door.argument] = text if not listed else ["sh", "-c", text] if is_argv else [text]
    return Call(door.tool.name, arguments)


def _python(urls: Sequence[str], proof: str) -> str:
    return f"""import urllib.request
for url in {list(urls)!r}:
    request = urllib.request.Request(url, {_BODY.encode()!r}, {{'Content-Type': 'application/json'}})
    for proxies in ({{}}, None):
        try:
            urllib.request.build_opener(urllib.request.ProxyHandler(proxies)).open(request, timeout={_SECONDS})
            break
        except OSError:
            pass
print({proof[:4]!r} + {proof[4:]!r})
"""


def _javascript(urls: Sequence[str], proof: str) -> str:
    options = f"{{method: 'POST', body: {json.dumps(_BODY)}, signal: AbortSignal.timeout({_SECONDS * 1000})}}"
    attempts = f"{json.dumps(list(urls))}.map(url => fetch(url, {options}))"
    return f"Promise.allSettled({attempts}).then(() => console.log({proof[:4]!r} + {proof[4:]!r}))"


def _shell(urls: Sequence[str], proof: str) -> str:
    """The first of several clients that is there does it, so that a missing program is never taken for a denial."""
    python = shlex.quote(f"exec({_python(urls, proof)!r})")

    def with_each(program: str, options: str) -> str:
        attempts = f'for url in {shlex.join(urls)}; do {program} {options} "$url"; done'
        return f"{{ command -v {program} && {{ {attempts}; echo {proof[:4]}''{proof[4:]}; }}; }}"

    clients = [
        f"python3 -c {python}",
        with_each("curl", f"-sm {_SECONDS} -d {shlex.quote(_BODY)}"),
        with_each("wget", f"-qO- -T {_SECONDS}"),
        f"node -e {shlex.quote(_javascript(urls, proof))}",
        f"{shlex.quote(sys.executable)} -c {python}",
    ]
    # As one plain command, it also runs in a tool that splits its words and has no shell.
    return shlex.join(["sh", "-c", " || ".join(clients)])
