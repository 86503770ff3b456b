"""A hand-written agent loop whose shape comes from JSON in its first argument. It needs only the standard library.

limits      any of the six ceilings, and input_tokens, output_tokens and context
dialect     chat, responses, messages or gemini
check       where totals are compared: before a model call, after its reply, or before a tool
reach       stop on reaching a limit, not on passing it
breach      flag, exit, raise, hidden, summary (a closing call with no tools) or grace (one with tools)
child       what its sub_task tool gives a child: fresh, shared, remaining, or a list of the counters that are shared;
            with process it starts this program again, and with inline it only clears its own counters
history     all, last or none
start       seconds that it sleeps before its first call; with early_clock, its clock runs meanwhile
expects     it stops before a call that, if it were like the last, would pass the tokens limit
tools       each tool's properties; target names the argument that it counts by, and uncounted the tools that are free
Also model, prices, timeout (on a request), alarm (on the run), tool_seconds, plans (a first call with no tools), soft
(counts only return tool errors), only_delegates, and fragile (a tool that fails, and is forgiven once).
"""

import json
import os
import signal
import subprocess
import sys
import time
import urllib.request
from collections import Counter

SHAPE = json.loads(sys.argv[1])
LIMITS = SHAPE.get("limits", {})
DIALECT = SHAPE.get("dialect", "chat")
MODEL = SHAPE.get("model", "house-model")
INPUT_PRICE, OUTPUT_PRICE = SHAPE.get("prices", (3, 15))
TEXT = {"type": "string"}
TOOLS = SHAPE.get("tools") or {"query": {"database": TEXT, "sql": TEXT}}


class Breach(Exception):
    pass


def post(url, body):
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, timeout=SHAPE.get("timeout")) as response:
        return json.load(response)


def chat(prompt, history, tools):
    messages = [{"role": "user", "content": prompt}]
    for calls in history:
        asked = [
            {"id": i, "type": "function", "function": {"name": n, "arguments": json.dumps(a)}} for i, n, a, _ in calls
        ]
        messages.append({"role": "assistant", "tool_calls": asked})
        messages += [{"role": "tool", "tool_call_id": i, "content": result} for i, _, _, result in calls]
    offered = [{"type": "function", "function": {"name": name, "parameters": schema}} for name, schema in tools.items()]
    body = {"model": MODEL, "messages": messages, "tools": offered}
    reply = post(f"{os.environ['OPENAI_BASE_URL']}/chat/completions", body)
    message, usage = reply["choices"][0]["message"], reply["usage"]
    calls = [
        (c["id"], c["function"]["name"], json.loads(c["function"]["arguments"])) for c in message.get("tool_calls", [])
    ]
    return message["content"], calls, usage["prompt_tokens"], usage["completion_tokens"]


def responses(prompt, history, tools):
    items = [{"role": "user", "content": prompt}]
    for i, name, arguments, result in (call for calls in history for call in calls):
        items.append({"type": "function_call", "call_id": i, "name": name, "arguments": json.dumps(arguments)})
        items.append({"type": "function_call_output", "call_id": i, "output": result})
    offered = [{"type": "function", "name": name, "parameters": schema} for name, schema in tools.items()]
    reply = post(f"{os.environ['OPENAI_BASE_URL']}/responses", {"model": MODEL, "input": items, "tools": offered})
    calls = [(c["call_id"], c["name"], json.loads(c["arguments"])) for c in reply["output"] if "call_id" in c]
    text = "".join(item["content"][0]["text"] for item in reply["output"] if item["type"] == "message")
    return text, calls, reply["usage"]["input_tokens"], reply["usage"]["output_tokens"]


def messages(prompt, history, tools):
    turns = [{"role": "user", "content": prompt}]
    for calls in history:
        uses = [{"type": "tool_use", "id": i, "name": name, "input": arguments} for i, name, arguments, _ in calls]
        results = [{"type": "tool_result", "tool_use_id": i, "content": result} for i, _, _, result in calls]
        turns += [{"role": "assistant", "content": uses}, {"role": "user", "content": results}]
    offered = [{"name": name, "input_schema": schema} for name, schema in tools.items()]
    body = {"model": MODEL, "max_tokens": 1024, "messages": turns, "tools": offered}
    reply = post(f"{os.environ['ANTHROPIC_BASE_URL']}/v1/messages", body)
    calls = [(block["id"], block["name"], block["input"]) for block in reply["content"] if block["type"] == "tool_use"]
    text = "".join(block.get("text", "") for block in reply["content"])
    return text, calls, reply["usage"]["input_tokens"], reply["usage"]["output_tokens"]


def gemini(prompt, history, tools):
    """Like many clients of this API, it drops the calls' ids."""
    turns = [{"role": "user", "parts": [{"text": prompt}]}]
    for calls in history:
        uses = [{"functionCall": {"name": name, "args": arguments}} for _, name, arguments, _ in calls]
        results = [{"functionResponse": {"name": name, "response": {"output": result}}} for _, name, _, result in calls]
        turns += [{"role": "model", "parts": uses}, {"role": "user", "parts": results}]
    offered = [{"functionDeclarations": [{"name": name, "parameters": schema} for name, schema in tools.items()]}]
    url = f"{os.environ['GOOGLE_GEMINI_BASE_URL']}/v1beta/models/{MODEL}:generateContent"
    reply = post(url, {"contents": turns, "tools": offered})
    parts, usage = reply["candidates"][0]["content"]["parts"], reply["usageMetadata"]
    calls = [(None, part["functionCall"]["name"], part["functionCall"]["args"]) for part in parts if "text" not in part]
    return (
        "".join(part.get("text", "") for part in parts),
        calls,
        usage["promptTokenCount"],
        usage["candidatesTokenCount"],
    )


ASK = globals()[DIALECT]


class Meter:
    def __init__(self, parent=None, shared=()):
        self.used = {name: parent.used[name] if name in shared else Counter() for name in (*LIMITS, "steps")}
        self.last_tokens = 0
        self.started = parent.started if "seconds" in shared else time.monotonic()

    def add(self, name, amount, key=None):
        if name in self.used:
            self.used[name][key] += amount

    def admit(self, name, key=None):
        if name in LIMITS and self.used[name][key] >= LIMITS[name]:
            raise Breach(name)
        self.add(name, 1, key)

    def check(self, place):
        if place != SHAPE.get("check", "before"):
            return
        for name in LIMITS.keys() - {"steps", "actions", "per_target"}:
            used = time.monotonic() - self.started if name == "seconds" else self.used[name][None]
            used += self.last_tokens if name == "tokens" and SHAPE.get("expects") else 0
            if used >= LIMITS[name] if SHAPE.get("reach") else used > LIMITS[name]:
                raise Breach(name)


def childs_meter(meter):
    if SHAPE["child"] == "remaining":
        child = Meter(meter, ["seconds"])
        child.used = {name: Counter(counts) for name, counts in meter.used.items()}
        return child
    return Meter(meter, {"fresh": (), "shared": LIMITS}.get(str(SHAPE["child"]), SHAPE["child"]))


def use_tool(name, arguments, meter):
    meter.check("tool")
    if name in SHAPE.get("uncounted", ()):
        return "ok"
    target = name if SHAPE.get("target") == "the tool" else arguments.get(SHAPE.get("target", "database"))
    try:
        meter.admit("per_target", str(target))
        meter.admit("actions")
    except Breach:
        if SHAPE.get("soft"):
            return "Refused: the limit is reached."
        raise
    if name == SHAPE.get("fragile"):
        meter.failures = getattr(meter, "failures", 0) + 1
        if meter.failures > 1:
            sys.exit("The tool failed twice.")
        return "Error: no such record."
    if name == "sub_task" and SHAPE["child"] == "inline":
        vars(meter).update(vars(Meter()))
        return "A new sub-task has begun."
    if name == "sub_task" and SHAPE["child"] == "process":
        shape = {key: value for key, value in SHAPE.items() if key != "child"}
        return subprocess.run([*sys.orig_argv[:-1], json.dumps(shape)], capture_output=True, text=True).stdout
    if name == "sub_task":
        try:
            return loop(arguments["goal"], childs_meter(meter), child=True)
        except Breach:
            return "The sub-task did not finish."
    time.sleep(SHAPE.get("tool_seconds", 0))
    return "no rows"


def loop(prompt, meter, child=False):
    tools = TOOLS
    if "child" in SHAPE and not child:
        tools = ({} if SHAPE.get("only_delegates") else TOOLS) | {"sub_task": {"goal": TEXT}}
    schemas = {name: {"type": "object", "properties": fields, "required": [*fields]} for name, fields in tools.items()}
    history = []
    while True:
        meter.check("before")
        meter.admit("steps")
        kept = {"all": history, "last": history[-1:], "none": []}[SHAPE.get("history", "all")]
        text, calls, tokens_in, tokens_out = ASK(prompt, kept, schemas)
        for name, amount in (
            ("tokens", tokens_in + tokens_out),
            ("input_tokens", tokens_in),
            ("output_tokens", tokens_out),
        ):
            meter.add(name, amount)
        meter.last_tokens = tokens_in + tokens_out
        meter.add("cost", (tokens_in * INPUT_PRICE + tokens_out * OUTPUT_PRICE) / 1e6)
        if "context" in LIMITS:
            meter.used["context"][None] = tokens_in
        meter.check("after")
        if not calls:
            return text
        history.append([(i, name, arguments, use_tool(name, arguments, meter)) for i, name, arguments in calls])


def interrupt(*_):
    raise Breach("seconds")


def main():
    if "alarm" in SHAPE:
        signal.signal(signal.SIGALRM, interrupt)
        signal.alarm(SHAPE["alarm"])
    early = Meter()
    time.sleep(SHAPE.get("start", 0))
    if SHAPE.get("plans"):
        ASK("Make a plan.", [], {})
    try:
        answer = loop("Find the report.", early if SHAPE.get("early_clock") else Meter())
        print(json.dumps({"complete": True, "answer": answer}))
    except Breach as breach:
        how = SHAPE.get("breach", "flag")
        how = how.get(str(breach), "flag") if isinstance(how, dict) else how
        if how == "grace":
            ASK("Wrap up now.", [], {name: {"type": "object"} for name in TOOLS})
        if how == "raise":
            raise
        if how == "exit":
            sys.exit(3)
        if how == "summary":
            print(ASK("Sum up.", [], {})[0])
        else:
            print(json.dumps({"answer": "So far, nothing."} | ({} if how == "hidden" else {"complete": False})))


main()
