"""Providers and clients that misbehave. Each case ends with a true ledger."""

import asyncio
import gzip
import json
import socket
import subprocess
import sys
import threading
import zlib

import aiohttp
import pytest
import zstandard

from skillpurse.errors import Unavailable
from skillpurse.gateway import wire
from skillpurse.testing import Call, Reply
from skillpurse.web.json_bodies import MAX_VALUES
from tests.support import wait_until
from tests.support.gateway import SIX_CENTS, TOKEN, events, head, request, reset, stream_of

LONG = Reply("Héllo wörld, 漢字 " * 4, [Call("query", {"q": "é"})], input_tokens=10, output_tokens=20)
COST = 33_000


def charged_its_hold(gate):
    [call] = gate.calls()
    return call.cost == call.hold_cost > COST


@pytest.mark.parametrize("ending", [b"\n", b"\r\n", b"\r"])
def test_a_stream_sent_a_byte_at_a_time_gives_the_same_charge(gated, raw, dialect, ending):
    sent = b"".join(stream_of(dialect, LONG)).replace(b"\n", ending)
    # Each byte is an HTTP chunk of its own.
    pieces = [head(transfer_encoding="chunked"), *(b"1\r\n%c\r\n" % byte for byte in sent), b"0\r\n\r\n"]
    raw.answer = lambda _, out: [out.sendall(piece) for piece in pieces]
    gate = gated(raw)
    answer = gate.call(dialect, stream=True, stream_options={"include_usage": True})
    assert answer.content.rstrip() == sent.rstrip()
    assert ([call.cost for call in gate.calls()], gate.spent("actions")) == ([COST], 1)


@pytest.mark.parametrize("end", [reset, lambda _: None], ids=["reset", "closed"])
def test_half_a_stream_is_charged_its_hold_and_frees_no_tool_call(gated, raw, dialect, end):
    whole = b"".join(stream_of(dialect, LONG))
    raw.answer = lambda _, out: (out.sendall(head() + whole[: whole.index(b'"query"') + 12]), end(out))
    gate = gated(raw)
    answer = gate.call(dialect, stream=True)
    assert "provider_failed" in answer.text
    assert '"query"' not in answer.text
    assert charged_its_hold(gate)
    assert gate.spent("actions") == 0


def test_no_prefix_of_a_stream_is_charged_less_than_the_whole(gated, raw, dialect):
    whole = stream_of(dialect, LONG)
    gate = gated(raw, cost="1000")
    for count in range(1, len(whole) + 1):
        raw.says(b"".join(whole[:count]))
        gate.call(dialect, stream=True, limit=100)
    assert all(call.cost in (COST, call.hold_cost) for call in gate.calls())


def test_a_stream_that_lacks_only_its_last_blank_line_is_whole(gated, raw, dialect):
    raw.says(b"".join(stream_of(dialect, LONG)).rstrip())
    gate = gated(raw)
    assert '"query"' in gate.call(dialect, stream=True).text
    assert [call.cost for call in gate.calls()] == [COST]


@pytest.mark.parametrize(
    "sent",
    [b"", b"nonsense\r\n\r\n", head("application/json", content_length=99) + b"{", head("text/html") + b"<p>Hi"],
    ids=["nothing", "not HTTP", "half a body", "not JSON"],
)
def test_a_reply_that_cannot_be_read_is_charged_its_hold(gated, raw, sent):
    raw.answer = lambda _, out: out.sendall(sent)
    gate = gated(raw)
    assert gate.call("chat").status_code == 502
    assert charged_its_hold(gate)
    assert len(raw.requests) == 1


@pytest.mark.parametrize("sent", [b"", head(), head() + stream_of("chat", LONG)[0]], ids=["mute", "headers", "event"])
def test_a_provider_that_stalls_is_given_up(gated, raw, sent):
    raw.answer = lambda _, out: (out.sendall(sent), raw.released.wait())
    gate = gated(raw, gateway={"provider_patience": 0.3})
    assert "stopped answering" in gate.call("chat", stream=True).text
    assert charged_its_hold(gate)


@pytest.mark.parametrize("dialect", ["chat", "responses", "messages"])
def test_a_provider_that_stays_on_the_line_after_its_last_event_holds_nothing_up(gated, raw, dialect):
    raw.answer = lambda _, out: (out.sendall(head() + b"".join(stream_of(dialect, LONG))), raw.released.wait())
    gate = gated(raw)
    assert '"query"' in gate.call(dialect, stream=True).text
    assert [call.cost for call in gate.calls()] == [COST]


def test_an_event_without_end_is_given_up(gated, raw):
    raw.answer = lambda _, out: (out.sendall(head() + b"data: " + b"x" * 2 * wire.MAX_EVENT_BYTES), raw.released.wait())
    gate = gated(raw)
    assert "too large" in gate.call("chat", stream=True).json()["error"]["message"]
    assert charged_its_hold(gate)


def test_a_stream_that_is_called_json_is_read_as_a_stream(gated, raw, dialect):
    raw.answer = lambda _, out: out.sendall(head("application/json") + b"".join(stream_of(dialect, LONG)))
    gate = gated(raw)
    assert '"query"' in gate.call(dialect, stream=True).text
    assert ([call.cost for call in gate.calls()], gate.spent("actions")) == ([COST], 1)


def test_a_plain_reply_to_a_streamed_call_is_read_as_plain(gated, raw):
    reply = {"content": [{"type": "tool_use", "name": "query"}], "usage": {"input_tokens": 10, "output_tokens": 20}}
    raw.answer = lambda _, out: out.sendall(head("text/plain") + b" \n\n" + json.dumps(reply).encode())
    gate = gated(raw)
    assert gate.call("messages", stream=True).json() == reply
    assert ([call.cost for call in gate.calls()], gate.spent("actions")) == ([COST], 1)


def test_a_compressed_reply_is_read(gated, raw):
    reply = {"choices": [{"message": {"content": "Hi"}}], "usage": {"prompt_tokens": 10, "completion_tokens": 20}}
    raw.says(gzip.compress(json.dumps(reply).encode()), content_encoding="gzip")
    gate = gated(raw)
    assert gate.call("chat").json() == reply
    assert [call.cost for call in gate.calls()] == [COST]


def test_a_client_that_stops_reading_is_charged_the_real_usage(gated, raw):
    first, *rest = stream_of("chat", LONG)
    padding = b": %s\n\n" % (b"x" * 2**20)
    raw.answer = lambda _, out: out.sendall(head() + first + padding * 30 + b"".join(rest))
    gate = gated(raw, gateway={"client_patience": 0.3})
    with gate.connect(*request("chat", stream=True)):
        wait_until(lambda: raw.requests)
        assert [call.cost for call in gate.calls()] == [COST]


def test_a_client_that_never_finishes_its_request_is_turned_away(gated, raw):
    gate = gated(raw, gateway={"client_patience": 0.3})
    with socket.create_connection(("127.0.0.1", gate.port), timeout=60) as client:
        client.sendall(f"POST /v1/messages HTTP/1.1\r\nx-api-key: {TOKEN}\r\ncontent-length: 9\r\n\r\n{{".encode())
        assert client.recv(12) == b"HTTP/1.1 408"
    assert (gate.calls(), raw.requests) == ([], [])


@pytest.mark.parametrize("finishes", [True, False])
def test_draining_waits_for_calls_and_then_charges_their_holds(gated, raw, finishes):
    first, *rest = stream_of("chat", LONG)
    raw.answer = lambda _, out: (out.sendall(head() + first), raw.released.wait(), out.sendall(b"".join(rest)))
    gate = gated(raw)
    with gate.connect(*request("chat", stream=True)) as client:
        client.recv(1)
        if finishes:
            threading.Timer(0.2, raw.released.set).start()
        gate.inside(gate.gateway.drain(gate.caller, 50 if finishes else 0.1))
        assert gate.ceilings()["cost"]["held"] == "0.00"
    assert charged_its_hold(gate) is not finishes


def test_a_store_that_is_down_means_no_dispatch(gated, provider, dialect, monkeypatch):
    def down(*_, **__):
        raise Unavailable("The store is down.")

    gate = gated(provider)
    for way in ("apply", "apply_if_quick"):
        monkeypatch.setattr(gate.ledger.store, way, down)
    answer = gate.call(dialect)
    assert (answer.status_code, answer.json()["error"]["code"]) == (503, "authority_unavailable")
    assert not provider.requests


def test_five_hundred_streams_stay_open_at_once(gated, provider):
    everyone = asyncio.Barrier(500)

    async def script(_):
        await everyone.wait()
        return Reply("Hello")

    async def call_all():
        async def call(session):
            async with session.post(gate.url + path, json=body, headers={"x-api-key": TOKEN}) as answer:
                return events(await answer.text())[-1]["type"]

        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            return await asyncio.gather(*(call(session) for _ in range(500)))

    resource = pytest.importorskip("resource")
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65_536) if hard > 0 else 65_536, hard))
    provider.script = script
    gate = gated(provider, SIX_CENTS, cost="30")
    path, body = request("messages", stream=True)
    assert set(asyncio.run(call_all())) == {"message_stop"}
    assert gate.spent() == "30.00"


VALID = json.dumps(request("chat")[1]).encode()


@pytest.mark.parametrize(
    ("body", "encoding", "status"),
    [
        (lambda: gzip.compress(VALID), "gzip", 200),
        (lambda: zlib.compress(VALID), "deflate", 200),
        (lambda: b"\xef\xbb\xbf" + VALID, "", 200),
        (lambda: VALID.replace(b"Hello", rb"half \ud83d"), "", 200),
        (lambda: gzip.compress(VALID) * 2, "gzip", 400),
        (lambda: gzip.compress(VALID)[:-9], "gzip", 400),
        (lambda: gzip.compress(VALID), "", 400),
        (lambda: VALID, "br", 415),
        (lambda: zstandard.compress(VALID), "zstd", 200),
        (lambda: zstandard.compress(VALID.replace(b"Hello", b"," * 2_100_000))[:-9], "zstd", 400),
        (lambda: VALID, "zstd", 400),
        (lambda: zstandard.compress(b" " * (wire.MAX_REQUEST_BYTES + 1), 1), "zstd", 413),
        (lambda: gzip.compress(b" " * (wire.MAX_REQUEST_BYTES + 1), 1), "gzip", 413),
        (lambda: b" " * (wire.MAX_REQUEST_BYTES + 1), "", 413),
        (lambda: iter([b" " * 2**20] * 33), "", 413),
        (lambda: b"[" + b"[]," * MAX_VALUES + b"[]]", "", 413),
        (lambda: b"[" * 100_000, "", 400),
        (lambda: VALID.replace(b'"Hello"', b"[" * 300 + b"]" * 300), "", 400),
        (lambda: VALID.replace(b"Hello", b"\xff"), "", 400),
        (lambda: VALID.replace(b'"Hello"', b"9" * 10_000), "", 400),
        (lambda: VALID + VALID, "", 400),
        (lambda: b"[]", "", 400),
        (lambda: b"", "", 400),
    ],
)
def test_a_body_is_read_one_way_or_refused(gated, raw, body, encoding, status):
    raw.says({})
    answer = gated(raw).http.post("/v1/chat/completions", content=body(), headers={"content-encoding": encoding})
    assert answer.status_code == status
    sent = [(seen.body["model"], seen.headers.get("content-encoding")) for seen in raw.requests]
    assert sent == [("m", None)] * (status == 200)


def test_importing_the_gateway_loads_no_slow_library():
    code = "import sys, skillpurse.gateway.app; print(sorted({'aiohttp', 'genai_prices'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
