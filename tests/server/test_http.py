"""HTTP itself, the guards and the limits."""

import json
import re
import resource
import select
from contextlib import ExitStack
from pathlib import Path

import pytest
from wire import ENDLESS, LONG_CONTEXT, SHORT, Wire, complete, encode, events, fetch

TOKENS = b'{"tokens": [40, 41, 42]}'
POST = b"POST /detokenize HTTP/1.1\r\nHost: localhost\r\n"
CHUNKED = POST + b"Transfer-Encoding: chunked\r\n\r\n"


def error_of(response, status):
    assert response.status == status, response.body
    return response.json["error"]


def test_one_connection_carries_many_requests(server):
    with Wire(server) as wire:
        assert wire.send("GET", "/health?probe=1").response().json == {"status": "ok"}
        head = wire.send("HEAD", "/").response("HEAD")
        page = wire.send("GET", "/").response()
        assert (head.status, int(head.getheader("Content-Length"))) == (200, len(page.body))
        stream = complete(wire, SHORT | {"stream": True}).response()
        assert stream.chunked and events(stream.body)[-1] == "[DONE]"
        assert complete(wire, {"prompt": 5}).response().status == 400
        last = wire.send("GET", "/%68ealth", headers={"Connection": "close"}).response()
        assert last.status == 200 and wire.is_closed()


def test_requests_sent_ahead_are_answered_in_order(server):
    with Wire(server) as wire:
        complete(wire, SHORT).write(b"\r\n").send("GET", "/health").send("GET", "/nowhere")
        assert wire.response().json["usage"]["completion_tokens"] == 8
        assert [wire.response().status for _ in range(2)] == [200, 404]


def test_a_body_may_come_in_chunks_and_in_any_pieces(server):
    expected = fetch(server, "POST", "/detokenize", TOKENS).json
    first, rest = TOKENS[:5], TOKENS[5:]
    request = CHUNKED + b"5;a=b\r\n%s\r\n%x\r\n%s\r\n" % (first, len(rest), rest)
    request += b"0\r\nTrailer-Field: x\r\n\r\n"
    with Wire(server) as wire:
        assert wire.write(request).response().json == expected
        for byte in request:
            wire.write(bytes([byte]))
            select.select([wire.socket], [], [], 0.001)
        assert wire.response().json == expected


def test_a_client_that_asks_is_told_to_continue(server):
    headers = {"Expect": "100-continue", "Content-Length": len(TOKENS)}
    with Wire(server) as wire:
        wire.send("POST", "/detokenize", headers=headers)
        assert wire.socket.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        assert wire.write(TOKENS).response().status == 200
        wire.send("POST", "/detokenize", headers=headers | {"Content-Length": 1 << 40})
        assert wire.socket.recv(12) == b"HTTP/1.1 413"


def test_an_http_1_0_stream_ends_with_its_connection(server):
    with Wire(server) as wire:
        request = SHORT | {"stream": True}
        stream = wire.send("POST", "/v1/completions", request, {"Host": None}, "1.0").response()
    assert not stream.chunked and stream.body.startswith(b"data: {")
    assert events(stream.body)[-1] == "[DONE]"


@pytest.mark.parametrize(
    "request_bytes",
    [
        b"\x16\x03\x01\x02\x00\x01\x00\x01\xfc\x03\x03",
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
        b"GET /health HTTP/1.1\r\n\r\n",
        b"GET /health HTTP/1.1\r\nHost: localhost\r\nHost: example.com\r\n\r\n",
        b"GET /health HTTP/1.1\r\nHost : localhost\r\n\r\n",
        b"GET /health HTTP/1.1\nHost: localhost\n\n",
        encode("GET", "health"),
        encode("GET", "/%zz"),
        encode("GET", "/%4"),
        POST + b"Content-Length: -1\r\n\r\n",
        POST + b"Content-Length: 99999999999999999999999\r\n\r\n",
        POST + b"Content-Length: 1\r\nContent-Length: 2\r\n\r\n{}",
        POST + b"Content-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        POST + b"Transfer-Encoding: gzip\r\n\r\n",
        CHUNKED + b"zz\r\n",
        CHUNKED + b"1;" + b"x" * 100_000,
    ],
    ids=lambda request_bytes: repr(request_bytes[-40:]),
)
def test_malformed_http_is_refused_and_ends_the_connection(server, request_bytes):
    with Wire(server) as wire:
        assert "not valid HTTP" in error_of(wire.write(request_bytes).response(), 400)["message"]
        assert wire.is_closed()


def test_errors_of_routing_speak_the_dialect_of_the_caller(server):
    error = error_of(fetch(server, "GET", "/v1/%ff%0a%22"), 404)
    assert error["message"].endswith('/v1/\ufffd\n"') and error["code"] == "not_found"
    for path, headers in ("/v1/messages/x", {}), ("/v1/x", {"anthropic-version": "2023-06-01"}):
        response = fetch(server, "POST", path, {}, headers)
        assert error_of(response, 404)["type"] == "not_found_error"
        assert response.json["type"] == "error"
    response = fetch(server, "GET", "/v1/chat/completions")
    assert "POST" in error_of(response, 405)["message"] and "POST" in response.getheader("Allow")
    assert fetch(server, "POST", "/tokenize", b"x", {"Content-Encoding": "gzip"}).status == 415


@pytest.mark.parametrize("lines, length", [(1, 40_000), (400, 90), (1, 5_000_000)])
def test_headers_have_a_limit(server, lines, length):
    assert fetch(server, "GET", "/health", headers={"Padding": "x" * 32_000}).status == 200
    headers = {f"Padding-{line}": "x" * length for line in range(lines)}
    assert "32.0 KiB" in error_of(fetch(server, "GET", "/health", None, headers), 431)["message"]


def test_a_body_has_a_limit_however_it_is_sent(start_server):
    server = start_server("--max-body", "1KiB")
    assert fetch(server, "POST", "/detokenize", TOKENS.ljust(1024)).status == 200
    for size in 1025, 20 << 20:  # the client reads only after it has sent all of it
        response = fetch(server, "POST", "/v1/messages", TOKENS.ljust(size))
        assert error_of(response, 413)["type"] == "request_too_large"
    with Wire(server) as wire:
        wire.write(CHUNKED + (b"100\r\n" + b" " * 256 + b"\r\n") * 5)
        assert "--max-body" in error_of(wire.response(), 413)["message"]


def test_a_declared_length_takes_no_memory(start_server):
    server = start_server("--max-body", "64GiB")
    with Wire(server) as wire:
        headers = {"Expect": "100-continue", "Content-Length": 60 << 30}
        assert b"100" in wire.send("POST", "/tokenize", None, headers).socket.recv(100)
        status = Path(f"/proc/{server.process.pid}/status").read_text()
    assert int(re.search(r"VmPeak:\s*(\d+) kB", status)[1]) < 30 << 20


def test_connections_have_a_limit(start_server):
    server = start_server("--max-connections", 2)
    with Wire(server) as first, Wire(server) as second:
        response = fetch(server, "POST", "/v1/completions", SHORT)
        assert error_of(response, 503)["code"] == "server_is_overloaded"
        assert response.getheader("Retry-After")
        with Wire(server) as silent:
            assert "--max-connections" in error_of(silent.response(), 503)["message"]
        for wire in first, second:
            assert wire.send("GET", "/health").response().status == 200
    server.wait_until(lambda: fetch(server, "GET", "/health").status == 200)


def test_clients_wait_while_file_descriptors_lack(start_server):
    server = start_server()
    in_use = len(list(Path(f"/proc/{server.process.pid}/fd").iterdir()))
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (in_use + 10, in_use + 10))
    with ExitStack() as stack:
        wires = [stack.enter_context(Wire(server)).send("GET", "/health") for _ in range(10)]
        server.wait_for_log("new connections must wait")
        for wire in wires:
            with wire:
                assert wire.response().status == 200
    assert server.log.read_text().count("must wait") == 1


def test_silent_and_slow_clients_are_dropped(start_server):
    server = start_server("--idle-timeout", 1, *LONG_CONTEXT)
    with ExitStack() as stack:
        # Each speaks as soon as it has connected, or else it too would count as idle.
        wires = (stack.enter_context(Wire(server)) for _ in range(4))
        idle = next(wires)
        bulky = {"model": "x" * 1000, "logprobs": 20, "n": 4}  # to fill the socket soon
        complete(next(wires), ENDLESS | bulky | {"stream": True})
        stalled = next(wires).write(POST + b"Content-Length: 5\r\n\r\n{")
        slow = next(wires).write(POST + b"Padding: ")
        server.wait_until(lambda: select.select([slow.write(b"x").socket], [], [], 0.1)[0])
        assert slow.response().status == stalled.response().status == 408
        assert idle.is_closed()
        server.wait_for_log("POST /v1/completions 499")
        server.wait_for_metrics(lanes_used=0)


def test_a_key_is_needed_everywhere_but_health(start_server):
    server = start_server("--api-key", "first-key", "--api-key", "second-key\r\n")
    for headers in (
        {"Authorization": "Bearer first-key"},
        {"authorization": "bearer  second-key"},
        {"X-Api-Key": "second-key"},
        {"Authorization": "Bearer other", "x-api-key": "first-key"},
        {"Authorization": "Bearer first-key", "x-api-key": "other"},
    ):
        assert fetch(server, "GET", "/v1/models", None, headers).status == 200
    for headers in (
        {},
        {"Authorization": "Bearer"},
        {"Authorization": "Basic first-key"},
        {"Authorization": "Bearer first-ke", "x-api-key": "first-keyy"},
        {"x-api-key": "FIRST-KEY"},
    ):
        response = fetch(server, "GET", "/v1/models", None, headers)
        assert error_of(response, 401)["code"] == "invalid_api_key"
        assert response.getheader("WWW-Authenticate") == "Bearer"
    for path in "/", "/metrics", "/nowhere", "/health/../metrics":
        assert fetch(server, "GET", path).status == 401
    unsent = fetch(server, "POST", "/v1/messages", None, {"Content-Length": 1000})
    assert error_of(unsent, 401)["type"] == "authentication_error"
    assert fetch(server, "GET", "/health").status == 200
    assert "-key" not in server.log.read_text()


def test_a_key_may_come_from_the_environment(start_server):
    server = start_server(env={"LOCKSTEP_API_KEY": "secret"})
    assert fetch(server, "GET", "/").status == 401
    assert fetch(server, "GET", "/", None, {"x-api-key": "secret"}).status == 200


def test_the_host_must_be_known(server, start_server):
    def status(server, host):
        return fetch(server, "GET", "/health", None, {"Host": host}).status

    for host in (
        "LocalHost:1",
        "localhost.",
        "app.localhost",
        "127.0.0.1:80",
        "[::1]:80",
        "192.0.2.1",
    ):
        assert status(server, host) == 200
    for host in "example.com", "localhost.example.com", "127.0.0.1.example.com", "xlocalhost", "":
        assert status(server, host) == 403
    listed = start_server("--allow-host", "GPU.example:8080,other.example")
    assert status(listed, "gpu.example:1") == status(listed, "other.example") == 200
    assert status(listed, "a.gpu.example") == 403


def test_only_its_own_and_listed_origins_may_call(server, start_server):
    def call(server, origin, method="GET", **headers):
        headers |= {"Origin": origin, "Host": "localhost:8080"}
        response = fetch(server, method, "/v1/models", None, headers)
        return response.status, response.getheader("Access-Control-Allow-Origin")

    assert call(server, "http://localhost:8080") == (200, "http://localhost:8080")
    for origin in "http://localhost:3000", "https://a.example", "null":
        assert call(server, origin) == call(server, origin, "OPTIONS") == (403, None)

    origins = "HTTPS://A.example:443/,http://b.example:3000"
    listed = start_server("--allow-origin", origins, "--api-key", "secret")
    for origin in "https://a.example", "http://b.example:3000":
        assert call(listed, origin, Authorization="Bearer secret") == (200, origin)
        assert call(listed, origin) == (401, origin)
    for origin in "http://a.example", "https://a.example.com", "http://b.example":
        assert call(listed, origin, Authorization="Bearer secret") == (403, None)

    asked = {"Origin": "https://a.example", "Access-Control-Request-Headers": "authorization"}
    preflight = fetch(listed, "OPTIONS", "/v1/messages", None, asked)
    assert preflight.status == 204
    assert preflight.getheader("Access-Control-Allow-Headers") == "authorization"
    assert "POST" in preflight.getheader("Access-Control-Allow-Methods")


def test_the_log_holds_nothing_that_a_client_wrote(start_server):
    server = start_server("--verbose")
    word = "xyzzy"
    chat = {"model": word, "messages": [{"role": "user", "content": word}], "max_tokens": 2}
    for method, path, body in (
        ("POST", f"/v1/chat/completions?{word}", chat),
        ("POST", "/v1/messages", chat | {"messages": [{"role": word, "content": word}]}),
        ("POST", "/v1/completions", json.dumps(word).encode()[:-1]),
        ("GET", f"/v1/models/{word}", None),
        (word, f"/{word}", None),
    ):
        fetch(server, method, path, body, {"Authorization": f"Bearer {word}"})
    log = server.log.read_text()
    assert word not in log
    assert len(re.findall(r"^info: [A-Z]+ \S+ \d{3} [\d.]+ s$", log, re.MULTILINE)) == 5
    assert "POST /v1/chat/completions 200" in log and "OTHER other 404" in log
