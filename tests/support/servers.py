"""Servers as real processes, a plain HTTP client for them, and stand-ins that misbehave."""

import contextlib
import http.client
import json
import socket
import threading
from typing import NamedTuple
from urllib.parse import urlsplit

CHAT = {"model": "six-cents", "messages": [{"role": "user", "content": "Go."}]}


def start_server(home, *flags, port=0, **options):
    """Returns the process, with what it announced as ``url`` and ``announced``."""
    process = home.start("serve", "--port", port, "--json", *flags, **options)
    line = process.stdout.readline()
    assert line, process.stderr and process.stderr.read()
    process.announced = json.loads(line)
    process.url = process.announced["url"]
    process.port = urlsplit(process.url).port
    return process


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        return json.loads(self.body)


def ask(url, path, body=None, key=None, headers=None, method=None):
    """A POST if there is a body, which is sent as JSON unless it is bytes."""
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    headers = (
        {"content-type": "application/json"} | ({"authorization": f"Bearer {key}"} if key else {}) | (headers or {})
    )
    with contextlib.closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=120)) as connection:
        connection.request(method or ("GET" if data is None else "POST"), path, data, headers)
        response = connection.getresponse()
        return Answer(response.status, response.headers, response.read())


def chat(url, key, **fields):
    return ask(url, "/v1/chat/completions", CHAT | fields, key)


def http_reply(status, body=b"", *headers):
    head = [f"HTTP/1.1 {status} X", f"content-length: {len(body)}", *headers]
    return "\r\n".join(head).encode() + b"\r\n\r\n" + body


@contextlib.contextmanager
def stand_in(answer):
    """A listener that calls ``answer(connection, request, ended)`` for each request. Gives its URL."""
    ended = threading.Event()

    def talk(connection):
        with connection, connection.makefile("rb") as stream, contextlib.suppress(OSError):
            while line := stream.readline():
                headers = http.client.parse_headers(stream)
                body = stream.read(int(headers.get("content-length", 0)))
                answer(connection, (line.split()[1].decode(), headers, body), ended)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=talk, args=(listening.accept()[0],), daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listening:
        threading.Thread(target=accept, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{listening.getsockname()[1]}"
        finally:
            ended.set()
            listening.shutdown(socket.SHUT_RDWR)


def passed_on(url, request):
    """What the real server at ``url`` replies to a stand-in's request."""
    path, headers, body = request
    answer = ask(url, path, body or None, headers={name.lower(): value for name, value in headers.items()})
    return http_reply(answer.status, answer.body)
