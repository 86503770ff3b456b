"""The public surface as lines of text: Python names, flags, policy keys, JSON fields and routes."""

import argparse
import inspect
import json
import re
import sys

import httpx2

import skillpurse
from skillpurse.assure.provider import ScriptedProvider
from skillpurse.cli.main import COMMANDS, load
from skillpurse.policy import Section
from skillpurse.server.cycles.routes import ROUTES as CYCLES_ROUTES
from tests.releases.job import do_the_job
from tests.support import REPO
from tests.support.stores import serve

GATE_ROUTES = """
    GET /tools, POST /tools/send_reply, POST /mcp, GET /v1/models, GET /v1beta/models, POST /v1/chat/completions,
    POST /v1/responses, POST /v1/responses/input_tokens, POST /v1/embeddings, POST /v1/messages,
    POST /v1/messages/count_tokens, POST /v1beta/models/m:generateContent, POST /v1beta/models/m:streamGenerateContent,
    POST /v1beta/models/m:countTokens, POST /v1beta/models/m:embedContent, POST /v1beta/models/m:batchEmbedContents
"""
SERVER_ROUTES = """
    GET /, GET /sign-in, GET /loader, GET /tasks/batch, GET /tasks/batch/log.csv, GET /metrics, GET /actuator/health,
    GET /actuator/health/readiness, GET /actuator/health/liveness, POST /v1/chat/completions, GET /ledger/v1/key,
    GET /ledger/v1/export, POST /ledger/v1/apply, POST /ledger/v1/scan
"""
# Their keys are the user's names, or digests.
MAPS = {"targets", "approved", "dispatches", "exits", "task_mapping"}


def python_names():
    for name in skillpurse.__all__:
        kind = getattr(skillpurse, name)
        yield from (f"python {name} is {base.__name__}" for base in kind.__mro__[1:-1])
        for member, value in vars(kind).items():
            # Only a Task is made by users; the rest are handed to them.
            if inspect.isfunction(value) and (not member.startswith("_") or (name, member) == ("Task", "__init__")):
                yield f"python {name}.{member}"
                for place, one in enumerate(inspect.signature(value).parameters.values()):
                    passed = "by name" if one.kind is one.KEYWORD_ONLY else f"at {place}"
                    yield f"python {name}.{member}({one.name} {passed})"


def attributes(*objects):
    for one in objects:
        yield from (f"python {type(one).__name__}.{name}" for name in vars(one) if not name.startswith("_"))


def flags():
    for name in COMMANDS:
        load(name, parser := argparse.ArgumentParser())
        for action in parser._actions:
            for flag in action.option_strings or [action.dest.upper()]:
                yield f"command {name} {flag}"
                yield from (f"command {name} {flag} {choice}" for choice in action.choices or ())


def policy_keys():
    return (f"policy {kind.__name__}.{key}" for kind in Section.__subclasses__() for key in kind.__struct_fields__)


def fields(path, value):
    if isinstance(value, list):
        for item in value:
            yield from fields(f"{path}[]", item)
    elif isinstance(value, dict) and path.rpartition(".")[2] not in MAPS:
        for key, item in value.items():
            yield f"json {path}.{key}"
            yield from fields(f"{path}.{key}", item)


def routes(side, url, key, candidates):
    with httpx2.Client(base_url=url, headers={"authorization": f"Bearer {key}"}, timeout=60) as http:
        for method, path in re.findall(r"([A-Z]+) ([^\s,]+)", candidates):
            if http.request(method, path, json={} if method == "POST" else None).status_code not in (404, 405, 501):
                yield f"route {side} {method} {path}"


def answers(home, served):
    """The JSON of the commands that the job doesn't use."""
    cycles = dict.fromkeys(("CYCLES_ADMIN_URL", "CYCLES_BASE_URL"), served.address) | {"CYCLES_TENANT": "default"}
    cycles |= dict.fromkeys(("CYCLES_BUDGET_API_KEY", "CYCLES_API_KEY"), served.key)
    looping = [sys.executable, "-S", REPO / "tests/support/looping_agent.py", '{"limits": {"steps": 3}}']
    for name, *words in (
        ("task list",),
        ("task contract", "batch"),
        ("task approve", "batch"),
        ("task close", "batch"),
        ("skills list",),
        ("skills check",),
        ("skills select", "Triage the tickets"),
        ("demo loader",),
        ("key list",),
        ("doctor",),
        ("drill", "--runtime", "idle=true", "--record", "record.json"),
        ("drill verify", "record.json"),
        ("drill ledger setup", "manifest.json"),
        ("drill ledger run", "manifest.json"),
        ("audit", "--no-sandbox", "--basis", "batch", "--max-seconds", "2", "--", *looping),
    ):
        yield name, json.loads(home.run(*name.split(), "--json", *words, code=None, env=cycles).stdout)


def surface(home):
    lines = {*python_names(), *flags(), *policy_keys()}
    lines |= {f"route server {method} {path}" for path, methods in CYCLES_ROUTES.items() for method in methods}
    printed = list(do_the_job(home))
    task = skillpurse.Task("batch", store=home.store)
    operations = []
    task.perform("look", operations.append)
    with ScriptedProvider() as provider, serve(home.store) as served:
        run = task.run(workspace=home.work)
        try:
            with run:
                lines |= {*routes("gate", run.url, run.token, GATE_ROUTES), *(f"agent {name}" for name in run.env)}
        except skillpurse.Held as held:
            lines |= set(attributes(task, run, held, *operations, skillpurse.CeilingReached("")))
        lines |= set(routes("server", served.address, served.key, SERVER_ROUTES))
        home.env |= provider.env
        printed += answers(home, served)
    return lines | {line for name, answer in printed for line in fields(f"{name}: ", answer)}
