"""Start a command as part of a run: pointed at the run's gate, with its skills, and confined by its policy."""

import contextlib
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from skillpurse.errors import UsageError
from skillpurse.folders import state_folder
from skillpurse.gate.processes import Stream, Tree
from skillpurse.runner import profiles
from skillpurse.runner.models import split_model
from skillpurse.runner.process import launch
from skillpurse.runner.profiles.reserved import stand_ins
from skillpurse.runner.sandbox import GATE_URL, HOME, Confinement

if TYPE_CHECKING:
    from skillpurse.runner.session import Session

WITHOUT_SANDBOX = (
    "network: with no sandbox, the agent can reach any host, the providers included, unmetered",
    "files: with no sandbox, the agent can read the store, HOME and .env files, and change the policy and git hooks",
    "processes: with no sandbox, the agent can read the environment of this user's other processes, keys included",
    "skills: with no sandbox, unverified skills in the workspace and HOME are visible",
)


def note_uncovered(session: "Session", *, sandboxed: bool) -> None:
    hosts = [f"network: {host} is reachable through the proxy, unmetered" for host in session.policy.sandbox.hosts]
    session.uncovered.extend(gap for gap in (hosts if sandboxed else WITHOUT_SANDBOX) if gap not in session.uncovered)


@contextlib.asynccontextmanager
async def launch_in_run(
    session: "Session",
    command: Sequence[str],
    *,
    sandboxed: bool,
    terminal: bool = False,
    extra_env: Mapping[str, str] | None = None,
    stdin: Stream = None,
    output: Stream = None,
) -> AsyncIterator[Tree]:
    scratch = session.scratch / "agent"
    home = scratch / "home"
    url = GATE_URL if sandboxed else session.url
    api, model = _model(session)
    holds = {"sandboxed": sandboxed, "tools": session.has_tools, "model": model, api: model}
    values = {"url": url, "token": session.token, "home": HOME if sandboxed else str(home), "model": model}
    setup = profiles.set_up(command, [condition for condition, value in holds.items() if value], values)
    files = stand_ins(session.workspace, setup.reserved, sandboxed=sandboxed)
    if sandboxed or setup.env:
        profiles.furnish(home, setup.files, dict.fromkeys(setup.skill_folders, session.skills_folder))
    wanted = session.policy.sandbox.env if sandboxed else os.environ
    env = {name: os.environ[name] for name in wanted if name in os.environ and name not in session.secret_names}
    note_uncovered(session, sandboxed=sandboxed)
    async with launch(
        setup.command,
        env=env | setup.env | session.variables(url) | dict(extra_env or {}),
        workspace=session.workspace,
        sandbox=await _confinement(session, scratch, files) if sandboxed else None,
        stdin=stdin,
        stdout=output,
        stderr=output,
        terminal=terminal,
        uncovered=session.uncovered,
    ) as tree:
        yield tree


def _model(session: "Session") -> tuple[str, str]:
    try:
        return split_model(session.policy.model, session.policy, session.task)
    except UsageError:
        return "", ""


async def _confinement(session: "Session", scratch: Path, files: dict[str, str]) -> Confinement:
    settings = session.policy.sandbox
    sources = [source.path for source in session.policy.skills.sources if source.path]
    read, write, skill_sources = (
        [session.root / os.path.expanduser(path) for path in paths]
        for paths in (settings.read, settings.write, sources)
    )
    # It can be hidden only once it exists, and the host may need it during the run.
    if any(state_folder().resolve().is_relative_to(path.resolve()) for path in (session.workspace, *write)):
        state_folder().mkdir(parents=True, exist_ok=True, mode=0o700)
    return Confinement(
        scratch,
        gate=await session.unix_socket(),
        hosts=settings.hosts,
        forbidden=list(session.forbidden_addresses),
        read=read,
        write=write,
        private=[*session.private_paths, session.scratch],
        trusted=list(session.trusted_paths),
        skills=session.skills_folder,
        skill_folders=profiles.skill_folders(),
        skill_sources=skill_sources,
        stand_ins=files,
    )
