"""`bench --url` against a mock of another server. tests/server/test_load.py aims it at ours."""

import json
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

PROMPT_TOKENS = 41
PATIENCE = 60


def chunk(text, finish=None):
    return {"choices": [{"index": 0, "text": text, "finish_reason": finish}], "usage": None}


def reply(request, tokens=None, finish="length", per_chunk=3):
    """The events of a reply that depends on the prompt alone."""
    tokens = request["max_tokens"] if tokens is None else tokens
    words = [f" {request['prompt'][:20]}é{i}" for i in range(tokens)]
    return [
        chunk(""),
        *(chunk("".join(words[i : i + per_chunk])) for i in range(0, tokens, per_chunk)),
        chunk("", finish),
        {"choices": [], "usage": {"prompt_tokens": PROMPT_TOKENS, "completion_tokens": tokens}},
        "[DONE]",
    ]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def answer(self, status, body):
        data = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def do_GET(self):
        self.server.heads.append((self.path, self.headers["Authorization"]))
        self.answer(200, self.server.models)

    def do_POST(self):
        peer = self.server
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        peer.heads.append((self.path, self.headers["Authorization"]))
        peer.requests.append(request)
        events = peer.respond(request)
        if isinstance(events, tuple):
            self.answer(*events)
            return
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for event in events:
            if event is None:
                self.close_connection = True
                return
            data = event if isinstance(event, str) else json.dumps(event, ensure_ascii=False)
            stream = peer.frame(data).encode()
            for start in range(0, len(stream), peer.piece_bytes):
                piece = stream[start : start + peer.piece_bytes]
                self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
        self.wfile.write(b"0\r\n\r\n")


class Peer(ThreadingHTTPServer):
    """`respond` gives a status and a body, or events, of which None breaks the connection."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models = {"data": [{"id": "first"}, {"id": "second"}]}
        self.respond = reply
        self.frame = lambda data: f"data: {data}\n\n"
        self.piece_bytes = 1 << 16
        self.heads = []
        self.requests = []

    def handle_error(self, *_):
        """A client hangs up on a bad answer."""


def is_timed(request):
    """Warm-up replies are shorter."""
    return request["max_tokens"] > 16


@pytest.fixture
def peer():
    with Peer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_every_concurrency_sends_the_same_prompts_in_full_waves(lockstep, peer):
    waves = [threading.Barrier(lanes) for lanes in (2, 3)]
    timed = []

    def respond(request):
        if is_timed(request):
            timed.append(request["prompt"])
            waves[len(timed) > 12].wait(PATIENCE)
        return reply(request)

    peer.respond = respond
    flags = "--lanes", "2,3", "--requests", 7, "--decode", 20, "--prefill", 50
    report = lockstep.json("bench", "--url", peer.url, *flags)

    assert len(timed) == 24 and len(set(timed)) == 12 and set(timed[:12]) == set(timed[12:])
    assert {len(prompt.split()) for prompt in timed} == {50}
    assert sum(request["prompt"] in timed for request in peer.requests) == 24
    assert len({request.pop("cache_salt") for request in peer.requests}) == len(peer.requests)
    assert peer.requests[-1] | {"prompt": ""} == {
        "model": "first",
        "prompt": "",
        "max_tokens": 20,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    assert (report["model"], report["requests"], report["reply_tokens"]) == ("first", 12, 20)
    assert report["same_output"] is True
    assert [result["lanes"] for result in report["results"]] == [2, 3]
    for result in report["results"]:
        assert (result["failures"], result["prompt_tokens"]) == (0, PROMPT_TOKENS)
        assert result["goodput"] == pytest.approx(12 * 20 / result["seconds"])


def test_hits_of_a_cache_that_ignores_the_salt_are_reported(lockstep, peer):
    def respond(request):
        events = reply(request)
        events[-2]["usage"]["prompt_tokens_details"] = {"cached_tokens": 16}
        return events

    peer.respond = respond
    done = lockstep("bench", "--url", peer.url, "--decode", 20, "--requests", 2, "--json")
    assert json.loads(done.stdout)["results"][0]["cached_tokens"] == 32
    assert done.returncode == 0 and "32 prompt tokens from its cache" in done.stderr


def test_the_digest_depends_on_the_text_and_not_on_its_framing(lockstep, peer):
    def digest():
        flags = "--decode", 20, "--requests", 2
        return lockstep.json("bench", "--url", peer.url, *flags)["results"][0]["digest"]

    plain = digest()
    peer.piece_bytes = 1
    peer.respond = lambda request: reply(request, per_chunk=7)
    for end in "\r\n", "\r":
        peer.frame = lambda data, end=end: (
            ": ping\n\nevent: x\nid: 1\ndata:" + data.replace(", ", ",\ndata: ") + "\n\n"
        ).replace("\n", end)
        assert digest() == plain
    peer.respond = lambda request: [chunk("!"), *reply(request)]
    assert digest() != plain


def test_the_table_says_when_the_output_differs(lockstep, peer):
    peer.respond = lambda request: [chunk(str(len(peer.requests))), *reply(request)]
    table = lockstep.output("bench", "--url", peer.url, "--lanes", "1,2", "--decode", 20)
    assert table.startswith(f"first at {peer.url}/v1\n")
    assert table.endswith("the output is not the same at every concurrency\n")


def test_times_are_taken_from_chunks_with_text(lockstep, peer):
    """Only bounds that a slow machine cannot break: a pause is never shorter than asked."""

    def respond(request):
        for event in reply(request, per_chunk=5):
            if is_timed(request) and "é" in str(event):
                time.sleep(0.1)
            yield event

    peer.respond = respond
    (result,) = lockstep.json("bench", "--url", peer.url, "--decode", 20)["results"]
    first, between = result["first_token_ms"], result["between_tokens_ms"]
    assert 100 <= first["p50"] == first["p99"]
    assert between["p50"] <= between["p99"]
    decode_ms = 15 / result["request_tokens_per_second"] * 1000  # the tokens of three chunks
    assert between["p50"] + between["p99"] <= decode_ms
    assert 400 <= first["p50"] + decode_ms <= result["seconds"] * 1000


@pytest.mark.parametrize("form", ["http://127.0.0.1:{}/v1/", "localhost:{}"])
def test_url_name_and_key_reach_a_local_server_with_no_proxy(lockstep, peer, closed_url, form):
    env = {"http_proxy": closed_url, "no_proxy": "", "NO_PROXY": "", "LOCKSTEP_API_KEY": "key\r"}
    env["LOCKSTEP_THREADS"] = "2"  # for the other form of the verb
    lockstep.output("bench", "--url", form.format(peer.server_port), "mine", env=env)
    assert set(peer.heads) == {("/v1/completions", "Bearer key")}
    assert {request["model"] for request in peer.requests} == {"mine"}


@pytest.mark.parametrize(
    ("respond", "message"),
    [
        (lambda _: (401, {"error": {"message": "no key"}}), "HTTP 401: no key (see --api-key)"),
        (lambda _: (502, "Bad\ngateway" + " x" * 10**5), "HTTP 502: Bad"),
        (lambda _: (404, ""), "HTTP 404\n"),
        (lambda _: (200, chunk("whole", "length")), "is not a stream"),
        (lambda _: [chunk("a"), {"error": {"message": "lost"}}], "error in the stream: lost"),
        (lambda _: [chunk("a"), None], "transfer closed"),
        (lambda _: [chunk("a"), "[DONE]"], "ends with a finish_reason"),
        (lambda _: [chunk("a", "length")], "no usage"),
        (lambda _: [{"choices": [7], "usage": []}, {"choices": "a"}], "finish_reason"),
        (lambda _: ["{"], "not a JSON object"),
        (lambda _: ["[" * 10**5 + "]" * 10**5], "not a JSON object"),
        (lambda _: ["x" * (2 << 20)], "longer than 1 MiB"),
        (lambda _: iter(lambda: chunk("on and on"), None), "goes on past max_tokens"),
        (lambda r: reply(r, 5, "stop"), "5 tokens, not 16: the server ignores ignore_eos"),
        (lambda r: reply(r, 5), "5 tokens, not 16: the server's context"),
        (lambda r: reply(r, 17), "ignores max_tokens"),
    ],
)
def test_a_server_that_fails_every_request_is_named_with_the_cause(
    lockstep, peer, respond, message
):
    peer.respond = respond
    error = lockstep.error("bench", "--url", peer.url, "--lanes", 2)
    assert f"{peer.url}/v1/completions: " in error and message in error and len(error) < 500


def test_failed_requests_are_reported_and_earn_no_goodput(lockstep, peer):
    def respond(request):
        early = is_timed(request) and request["prompt"].startswith("of ")
        return reply(request, 18, "stop") if early else reply(request)

    peer.respond = respond
    done = lockstep("bench", "--url", peer.url, "--lanes", "4,2", "--decode", 20, "--json")
    assert done.returncode == 1
    assert "1 of 4 requests failed" in done.stderr and "ignores ignore_eos" in done.stderr
    report = json.loads(done.stdout)
    assert report["same_output"] is None
    for result in report["results"]:
        assert (result["failures"], result["digest"]) == (1, None)
        assert result["goodput"] == pytest.approx(3 * 20 / result["seconds"])


@pytest.fixture
def closed_url():
    """A port that the test holds, on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


def test_a_refused_connection_and_an_empty_list_of_models(lockstep, peer, closed_url):
    for name in [], ["mine"]:
        error = lockstep.error("bench", "--url", closed_url, *name)
        assert closed_url in error and "connect" in error
    for peer.models in {"data": []}, {"data": [{"id": 3}]}, "<html>":
        assert "lists no model" in lockstep.error("bench", "--url", peer.url)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "MODEL is required"),
        ("model --requests 4", "--requests needs --url"),
        ("model --api-key k", "--api-key needs --url"),
        ("--url http://{} --depth 4", "--depth has no meaning with --url"),
        ("--url http://{} --device cpu", "--device has no meaning with --url"),
        ("--url http://{} --decode 0", "--decode takes one length"),
        ("--url http://{} --prefill 8,16", "--prefill takes one length"),
        ("--url http://{} --lanes 251,253,255,256,249", "more than 65536 requests"),
        ("--url http://{} --api-key a\x01b", "control character"),
        ("--url ftp://{}", "--url must be like"),
        ("--url http://me:secret@{}", "--url must be like"),
        ("--url http://{}?a=b", "--url must be like"),
    ],
)
def test_usage_errors_send_nothing(lockstep, peer, flags, message):
    arguments = flags.format(f"127.0.0.1:{peer.server_port}").split()
    error = lockstep.error("bench", *arguments, code=2)
    assert message in error and "secret" not in error
    assert not peer.heads
