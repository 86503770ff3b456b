"""uvicorn's HTTP/1.1, for clients that offer to switch to another protocol.

Java's HttpClient and ``curl --http2`` offer h2c on every plain connection. A server may ignore the offer, but uvicorn's
parser stops at it and drops the request's body. So such a request is read again without the offer. A WebSocket's
handshake has no body, and reaches the app as it is.
"""

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


class PlainHttp(HttpToolsProtocol):
    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        while True:
            try:
                return self.parser.feed_data(data)
            except httptools.HttpParserError:
                return self.send_400_response("This is not a valid HTTP request.")
            except httptools.HttpParserUpgrade as offer:
                if not self._should_upgrade():
                    return None
                data = self._head_without_offer() + data[offer.args[0] :]
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn's own has

    def _should_upgrade(self) -> bool:
        """uvicorn starts no app for a request of which this is true."""
        return any(name == b"upgrade" and value.lower() != b"websocket" for name, value in self.headers)

    def _head_without_offer(self) -> bytes:
        line = b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        return b"\r\n".join([line, *(b"%s: %s" % one for one in self.headers if one[0] != b"upgrade"), b"\r\n"])
