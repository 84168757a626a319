"""A client that writes bytes as given, and reads responses with Python's own parser."""

import http.client
import json
import socket

PATIENCE = 60  # seconds before something that must happen counts as a hang

# A completion that goes on until it is cancelled, given LONG_CONTEXT.
ENDLESS = {"prompt": [1, 2, 3], "max_tokens": 200_000, "ignore_eos": True}
SHORT = {"prompt": [1, 2, 3], "max_tokens": 8, "ignore_eos": True, "temperature": 0}
LONG_CONTEXT = "--context", 200_000


def encode(method, path, body=None, headers=None, version="1.1"):
    """A request's bytes. A header whose value is None is left out."""
    if isinstance(body, dict):
        body = json.dumps(body).encode()
    fields = {"Host": "localhost", "Content-Length": body and len(body)} | (headers or {})
    lines = [f"{name}: {value}" for name, value in fields.items() if value is not None]
    head = "\r\n".join([f"{method} {path} HTTP/{version}", *lines, "", ""])
    return head.encode("latin-1") + (body or b"")


class Wire:
    """One connection to a server that the test started."""

    def __init__(self, server):
        self.socket = socket.create_connection(("127.0.0.1", server.port), PATIENCE)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.socket.close()

    def makefile(self, mode):
        # Unbuffered, so that reading one response takes nothing of the next.
        return Exact(self.socket.makefile(mode, buffering=0))

    def write(self, data):
        self.socket.sendall(data)
        return self

    def send(self, *request, **options):
        return self.write(encode(*request, **options))

    def begin(self, method=None):
        """The response, of which only the head has been read."""
        response = http.client.HTTPResponse(self, method=method)
        response.begin()
        return response

    def response(self, method=None):
        response = self.begin(method)
        response.body = response.read()
        if response.body and response.getheader("Content-Type") == "application/json":
            response.json = json.loads(response.body.decode())
        return response

    def is_closed(self):
        """Waits for the server to close the connection, or to send something."""
        return self.socket.recv(1) == b""


class Exact:
    """An unbuffered file whose read(n) waits for all n bytes."""

    def __init__(self, file):
        self.file = file
        self.readline, self.flush, self.close = file.readline, file.flush, file.close

    def read(self, count=-1):
        if count < 0:
            return self.file.readall()
        data = b""
        while len(data) < count and (part := self.file.read(count - len(data))):
            data += part
        return data


def fetch(server, method, path, body=None, headers=None):
    with Wire(server) as wire:
        return wire.send(method, path, body, headers).response(method)


def complete(wire, request):
    return wire.send("POST", "/v1/completions", request)


def events(stream):
    """The data of each server-sent event."""
    return [line[6:] for line in stream.decode().split("\n") if line.startswith("data: ")]
