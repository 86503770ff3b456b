"""A client that offers HTTP/2, as Java's does, is answered in HTTP/1.1 at a run's gate and at a server."""

import contextlib
import http.client
import json
from urllib.parse import urlsplit

import pytest

from skillpurse import Task
from tests.support.desk import SIX_CENTS
from tests.support.stores import serve

OFFER = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABk"}


@pytest.fixture(params=["run", "server"])
def gate(request, desk, model):
    desk.create(SIX_CENTS, cost="1")
    if request.param == "run":
        with Task("t").run() as run:
            yield run.url, run.token
    else:
        with serve(desk.home.store, env=model.env) as served:
            yield served.address, served.make_key("agent", "t")


def test_an_offer_of_http2_does_not_lose_the_body(gate, model):
    url, token = gate
    body = json.dumps({"model": "six-cents", "messages": [{"role": "user", "content": "Hello " * 20_000}]}).encode()
    with contextlib.closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)) as connection:
        for sent in (body, iter([body[:9], body[9:]])):  # with a length, then in chunks, on one connection
            connection.request("POST", "/v1/chat/completions", sent, OFFER | {"Authorization": f"Bearer {token}"})
            reply = connection.getresponse()
            assert (reply.status, b"choices" in reply.read()) == (200, True)
    assert len(model.requests) == 2
