"""How to point a well-known agent CLI at the gate. Each TOML file here is one CLI; docs/agent-clis.md has the keys."""

import functools
import json
import os
import re
import tomllib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from skillpurse.runner.sandbox.installation import INTERPRETER, words_of

# These run the program that a later word names.
LAUNCHERS = {"env", "timeout", "time", "nice", "nohup", "stdbuf", "npx", "bunx", "pnpm", "npm", "yarn", "exec", "dlx"}
SEPARATORS = {";", "&&", "||", "|", "&", "("}
PLACEHOLDER = re.compile(r"\{(url|token|home|workspace|model)\}")


class Setup(NamedTuple):
    command: list[str]
    env: dict[str, str]
    files: dict[str, str]  # by their paths in the fresh HOME


@functools.cache
def profiles() -> list[dict[str, Any]]:
    return [tomllib.loads(path.read_text("utf-8")) for path in sorted(Path(__file__).parent.glob("*.toml"))]


def skill_folders() -> list[str]:
    """Every folder where some CLI looks for skills, relative to HOME and to a project."""
    return list(dict.fromkeys(folder for profile in profiles() for folder in profile["skill_folders"]))


def recognise(command: Sequence[str]) -> list[tuple[dict[str, Any], int]]:
    """Each CLI that a command starts, and the place of its word. A place past the end is inside a `sh -c` script."""
    found = []
    expects_program = True
    for place, word in enumerate(words_of(command)):
        name = os.path.basename(word)
        if word in SEPARATORS:
            expects_program = True
        elif not expects_program and place != len(command):
            continue
        elif profile := next((each for each in profiles() if _names(each, word)), None):
            found.append((profile, place))
            expects_program = False
        else:
            is_setting = word.startswith("-") or "=" in word or word[:1].isdigit()
            expects_program = is_setting or name in LAUNCHERS or bool(INTERPRETER.fullmatch(name))
    return found


def _names(profile: dict[str, Any], word: str) -> bool:
    package = profile["package"]
    return (
        os.path.basename(word) == profile["program"]
        or package in (word, word.rpartition("@")[0])
        or (f"/node_modules/{package}/" in word and " " not in os.path.basename(word))
    )


def set_up(command: Sequence[str], conditions: Collection[str], values: Mapping[str, str]) -> Setup:
    """The command, variables and files for the CLIs that ``command`` starts. Any other command is left as it is."""
    setup = Setup(list(command), {}, {})
    for profile, place in recognise(command):
        for condition, extra in profile.get("when", {}).items():
            if condition in conditions:
                profile = _merged(profile, extra)
        if place < len(command):
            setup.command[place + 1 : place + 1] = _filled(profile.get("arguments", []), values)
        setup.env.update(_texts(profile.get("env", {}), values))
        setup.files.update(_texts(profile.get("files", {}), values))
    return setup


def furnish(home: Path, files: Mapping[str, str], skills: Path | None = None) -> None:
    """Make a fresh HOME, with the profiles' files and a link to the verified skills wherever a CLI looks."""
    # Once only: afterwards the agent may have put links there, and the host must not write through them.
    if home.exists():
        return
    home.mkdir(parents=True)
    for name in (*files, *(skill_folders() if skills else ())):
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        if name in files:
            (home / name).write_text(files[name], "utf-8")
        elif skills:
            (home / name).symlink_to(skills)


def _merged(base: Any, extra: Any) -> Any:
    if isinstance(base, dict) and isinstance(extra, dict):
        return base | {key: _merged(base.get(key), value) for key, value in extra.items()}
    return base + extra if isinstance(base, list) and isinstance(extra, list) else extra


def _filled(value: Any, values: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {_filled(key, values): _filled(each, values) for key, each in value.items()}
    if isinstance(value, list):
        return [_filled(each, values) for each in value]
    return PLACEHOLDER.sub(lambda found: values[found[1]], value) if isinstance(value, str) else value


def _texts(table: dict[str, Any], values: Mapping[str, str]) -> dict[str, str]:
    """A table stands for its JSON, or for its TOML in a file of that name."""
    return {
        name: value if isinstance(value, str) else _toml(value, "\n") if name.endswith(".toml") else json.dumps(value)
        for name, value in _filled(table, values).items()
    }


def _toml(table: dict[str, Any], separator: str) -> str:
    def written(value: Any) -> str:
        if isinstance(value, list):
            return f"[{', '.join(map(written, value))}]"
        return f"{{{_toml(value, ', ')}}}" if isinstance(value, dict) else json.dumps(value, ensure_ascii=False)

    return separator.join(f"{written(key)} = {written(value)}" for key, value in table.items())
