"""Tools that run in the host, with the host's credentials."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from skillpurse.errors import ToolFailed, UsageError
from skillpurse.gate.calls import ToolSpec
from skillpurse.gate.effects import MAX_RECEIPT_BYTES, Outcome
from skillpurse.gate.tool_files import ToolFiles, in_copy
from skillpurse.policy import Tool
from skillpurse.text import shorten

NOT_HAPPENED = 75
MAX_FAILURE_TEXT = 2000


class Workshop(NamedTuple):
    """Where a tool's commands run: the verified copy of its pinned files."""

    files: ToolFiles
    root: Path
    copy: Path
    workspace: Path

    def words(self, command: Sequence[str]) -> list[str]:
        return in_copy(command, self.files, self.root, self.copy)

    def env(self) -> dict[str, str]:
        return {**os.environ, "SKILLPURSE_WORKSPACE": str(self.workspace)}


class HostTool:
    """A tool that is a command. ``arguments`` is JSON. A failure is "not_happened" only if that is certain."""

    def __init__(self, spec: ToolSpec, settings: Tool, workshop: Workshop) -> None:
        self.spec = spec
        self.settings = settings
        self._workshop = workshop

    async def dispatch(self, arguments: str, key: str, timeout_s: float) -> Outcome:
        assert self.settings.command is not None
        return await self._run(self.settings.command, arguments, key, timeout_s, unstarted="not_happened")

    async def find(self, arguments: str, key: str) -> Outcome:
        assert self.settings.reconcile is not None
        # A reconcile command that can't start has learnt nothing.
        return await self._run(self.settings.reconcile, arguments, key, self.settings.timeout, unstarted="unknown")

    async def _run(self, command: Sequence[str], arguments: str, key: str, timeout_s: float, unstarted: Any) -> Outcome:
        from skillpurse.gate.processes import run_tool

        name = self.spec.name
        if timeout_s <= 0:
            return Outcome(unstarted, error=ToolFailed(f"{name} was not started: its deadline had passed."))
        try:
            ended = await run_tool(
                self._workshop.words(command),
                stdin=arguments.encode(),
                env={**self._workshop.env(), "SKILLPURSE_OPERATION": key},
                cwd=self._workshop.copy,
                timeout=timeout_s,
                max_output=MAX_RECEIPT_BYTES + 1,
            )
        except OSError as error:
            return Outcome(unstarted, error=ToolFailed(f"{name} could not start {command[0]}: {error.strerror}."))
        output = ended.stdout.decode(errors="replace")
        if ended.code == 0:
            return happened(output)
        how = "timed out" if ended.timed_out else f"exited with {ended.code}"
        failure = failed(f"{name} {how}", f"{output.strip()}\n{ended.stderr.decode(errors='replace')}")
        return Outcome("not_happened" if ended.code == NOT_HAPPENED else "unknown", error=failure)

    def check(self, arguments: object) -> dict[str, Any]:
        from jsonschema.exceptions import best_match

        if not isinstance(arguments, dict):
            raise UsageError(f"The arguments of {self.spec.name} must be a JSON object.", "Send them as one.")
        if (error := best_match(self._validator.iter_errors(arguments))) is not None:
            where = "".join(f" {part}:" for part in error.absolute_path)
            raise UsageError(
                shorten(f"The arguments don't fit the schema of {self.spec.name}:{where} {error.message}", 500),
                "Correct them and call again. Nothing ran.",
            )
        return arguments

    @cached_property
    def _validator(self) -> Any:
        from jsonschema.validators import validator_for
        from referencing import Registry

        # An empty registry, so that a $ref is never fetched.
        return validator_for(self.spec.parameters)(self.spec.parameters, registry=Registry())


def check_schema(what: str, schema: Mapping[str, Any]) -> None:
    from jsonschema import SchemaError
    from jsonschema.validators import validator_for

    try:
        validator_for(schema).check_schema(dict(schema))
    except SchemaError as error:
        raise UsageError(f"{what} is not a JSON Schema: {error.message}.", "Correct it.") from None
    for reference in re.findall(r'"\$ref": "([^"]*)"', json.dumps(schema)):
        if not _resolves(schema, reference):
            raise UsageError(f"{what} refers to {reference}.", "Define it in the same schema.")


def _resolves(schema: Mapping[str, Any], reference: str) -> bool:
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    try:
        Registry().resolver_with_root(DRAFT202012.create_resource(dict(schema))).lookup(reference)
    except Unresolvable:
        return False
    return True


def happened(output: str) -> Outcome:
    data = output.encode(errors="replace")
    text = without_secrets(data[:MAX_RECEIPT_BYTES].decode(errors="ignore")).rstrip("\r\n")
    return Outcome(
        "happened", json.dumps(text + "\n[cut at 1 MiB]" * (len(data) > MAX_RECEIPT_BYTES), ensure_ascii=False)
    )


def failed(how: str, output: str) -> ToolFailed:
    said = without_secrets(output).strip()[-MAX_FAILURE_TEXT:]
    return ToolFailed(f"{how}: {said}" if said else f"{how}.")


def without_secrets(text: str) -> str:
    """A tool's output goes to the agent and the ledger, and a traceback can quote the host's credentials."""
    for name, value in os.environ.items():
        if len(value) >= 12 and value in text and re.search(r"(KEY|TOKEN|SECRET|PASSWORD)$", name):
            text = text.replace(value, f"[{name}]")
    return text
