"""A loopback HTTP proxy that records requests and spoils those it is told to."""

import contextlib
import http.client
import http.server
import socket
import struct
import threading
from typing import NamedTuple

FAULTS = ("fail", "throttle", "stall", "reset", "cut", "short")


class Answer(NamedTuple):
    """What the proxy says in the emulator's place. A header that is None is left out."""

    status: int
    body: bytes = b""
    headers: dict | None = None


class Proxy(http.server.ThreadingHTTPServer):
    """Forwards to the port `upstream`. `fault(request)` is in `FAULTS`, "deny", an `Answer` or None."""

    request_queue_size = 256

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.port = upstream, self.server_address[1]
        self.fault = lambda request: None
        self.requests, self.faults, self.body_bytes = [], [], []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def spoil(self, *faults):
        """Gives the next requests these faults."""
        waiting = iter(faults)
        self.fault = lambda request: next(waiting, None)


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(f"{self.command} {self.path}")
        if fault := self.server.fault(self):
            self.server.faults.append(fault)
        if isinstance(fault, Answer):
            self._respond(fault.status, fault.headers or {}, fault.body)
        elif fault in ("fail", "throttle", "deny"):
            # Real stores quote the request, credentials and all, in their errors.
            echo = f"<Error><Code>Refused</Code><Message>{self.path} {self.headers}</Message></Error>"
            self._respond({"fail": 503, "throttle": 429, "deny": 403}[fault], {}, echo.encode())
        elif fault in ("stall", "reset"):
            self.close_connection = True
            if fault == "stall":
                self.rfile.read(1)  # until the client gives up
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.rfile.close()
            self.connection.close()
        else:
            self._forward(sent, fault)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def do_CONNECT(self):
        """Answers in the place of the host that a client wants a tunnel to, with the server's `tls`."""
        self._respond(200, {"content-length": None}, b"")
        self.request = self.server.tls.wrap_socket(self.connection, server_side=True)
        self.setup()
        self.close_connection = False

    def _forward(self, sent, fault):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.upstream)) as upstream:
            upstream.request(self.command, self.path, sent, dict(self.headers))
            response = upstream.getresponse()
            body = response.read()
        self.server.body_bytes.append(len(body))
        headers = {name.lower(): value for name, value in response.getheaders()}
        for name in ("connection", "transfer-encoding"):
            headers.pop(name, None)
        if self.command != "HEAD":
            # A cut body breaks its promised length. A short one is well-formed HTTP.
            headers["content-length"] = len(body) // 2 if fault == "short" else len(body)
        self.close_connection = fault == "cut"
        self._respond(response.status, headers, body[: len(body) // 2] if fault else body)

    def _respond(self, status, headers, body):
        self.send_response_only(status)
        for name, value in ({"content-length": len(body)} | headers).items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)
