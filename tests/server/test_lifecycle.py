"""Starting, queueing, clients that leave, the metrics that show it, and stopping."""

import json
import signal
import subprocess
from contextlib import ExitStack

import pytest
from wire import ENDLESS, LONG_CONTEXT, PATIENCE, SHORT, Wire, complete, events, fetch

CHAT = {"model": "any", "max_tokens": 4, "messages": [{"role": "user", "content": "Hello"}]}


@pytest.fixture
def refusal(build):
    """Runs `serve` on a model that does not exist, so that it cannot get as far as serving."""

    def run(*flags, code=2, env=None):
        command = [build / "lockstep", "serve", "/no/such/model", "--port", "0", *map(str, flags)]
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=PATIENCE, env=env or {}
        )
        assert done.returncode == code and done.stderr.count("\n") == 1, done.stderr
        return done.stderr

    return run


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1"])
def test_listening_beyond_loopback_needs_a_key(refusal, host):
    assert "--api-key" in refusal("--host", host)


@pytest.mark.parametrize(
    "flag, value",
    [
        ("--api-key", ""),
        ("--api-key", " "),
        ("--host", "example.com"),
        ("--port", "65536"),
        ("--lanes", "0"),
        ("--allow-host", "http://example.com"),
        ("--allow-origin", "example.com"),
        ("--allow-origin", "https://*.example.com"),
        ("--max-body", "1000"),
    ],
)
def test_settings_are_checked_before_the_model_is_read(refusal, flag, value):
    assert f"{flag} must be" in refusal(flag, value)


def test_an_empty_key_in_the_environment_is_an_error(refusal):
    assert "LOCKSTEP_API_KEY is empty" in refusal(env={"LOCKSTEP_API_KEY": ""})


def test_the_port_is_taken_before_the_model_is_read(refusal, server):
    assert f"cannot listen on {server.url}" in refusal("--port", server.port, code=1)


def test_the_model_has_a_name_and_the_plan_is_logged(server, start_server, pocket):
    def name(server):
        return fetch(server, "GET", "/v1/models").json["data"][0]["id"]

    assert name(server) == "target"
    assert name(start_server(model=pocket / "pocket-IQ4_XS.gguf")) == "pocket-IQ4_XS"
    named = start_server("--model-name", "a/b", "--lanes", 3, "--swap-memory", 0)
    assert name(named) == "a/b"
    assert "context 2048, lanes 3" in named.log.read_text()
    assert "KV pool: 160 pages" in named.log.read_text()


def test_metrics_add_up(start_server):
    server = start_server("--lanes", 2)
    fetch(server, "POST", "/v1/completions", SHORT | {"n": 2})
    fetch(server, "POST", "/v1/completions", SHORT | {"stream": True})
    fetch(server, "POST", "/v1/completions", b"{")
    for path in "/a", "/b":
        fetch(server, "GET", path)
    server.wait_for_metrics(
        lanes=2,
        lanes_used=0,
        queued=0,
        kv_pages=128,  # 64 of them are added for the cache
        kv_pages_used=0,
        kv_pages_swapped=0,
        prompt_tokens_total=9,
        generated_tokens_total=24,
    )
    samples = server.metrics()
    for route, status, count in (
        ("/v1/completions", 200, 2),
        ("/v1/completions", 400, 1),
        ("other", 404, 2),
    ):
        assert samples[f'lockstep_requests_total{{route="{route}",status="{status}"}}'] == count
    for histogram, count in ("time_to_first_token", 3), ("time_between_tokens", 21):
        name = f"lockstep_{histogram}_seconds"
        buckets = [value for key, value in samples.items() if key.startswith(f"{name}_bucket")]
        assert buckets == sorted(buckets)
        assert samples[f'{name}_bucket{{le="+Inf"}}'] == samples[f"{name}_count"] == count
        assert samples[f"{name}_sum"] > 0


def test_a_full_queue_refuses_and_then_recovers(start_server):
    server = start_server("--lanes", 1, "--queue", 1, *LONG_CONTEXT)
    with Wire(server) as waiting:
        with Wire(server) as running:
            complete(running, ENDLESS)
            server.wait_for_metrics(lanes_used=1)
            complete(waiting, SHORT)
            server.wait_for_metrics(queued=1)
            refused = fetch(server, "POST", "/v1/chat/completions", CHAT | {"stream": True})
            assert (refused.status, refused.json["error"]["code"]) == (503, "server_is_overloaded")
            refused = fetch(server, "POST", "/v1/messages", CHAT)
            assert (refused.status, refused.json["error"]["type"]) == (529, "overloaded_error")
            assert fetch(server, "POST", "/v1/messages/count_tokens", CHAT).status == 200
        assert waiting.response().status == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_place(start_server, stream):
    server = start_server("--lanes", 1, *LONG_CONTEXT)
    with Wire(server) as reading:
        complete(reading, ENDLESS | {"stream": stream, "prompt": [7] * 190_000})
        server.wait_for_metrics(lanes_used=1)
        with Wire(server) as queued:
            complete(queued, ENDLESS | {"stream": stream})
            server.wait_for_metrics(queued=1)
        server.wait_for_metrics(queued=0, lanes_used=1)
    server.wait_for_metrics(lanes_used=0, kv_pages_used=0, generated_tokens_total=0)

    with Wire(server) as decoding:
        complete(decoding, ENDLESS | {"stream": stream})
        server.wait_until(lambda: server.metrics()["lockstep_generated_tokens_total"] > 0)
    server.wait_for_metrics(lanes_used=0, kv_pages_used=0)
    # A request is counted after its lane is given up.
    server.wait_for_metrics(**{'requests_total{route="/v1/completions",status="499"}': 3})
    assert fetch(server, "POST", "/v1/completions", SHORT).status == 200


def test_a_stream_whose_text_is_held_back_is_kept_alive(start_server):
    server = start_server(*LONG_CONTEXT)
    (space,) = fetch(server, "POST", "/tokenize", {"content": " "}).json["tokens"]
    blank = {"max_tokens": 200_000, "thinking": {"type": "adaptive"}, "logit_bias": {space: 100}}
    with Wire(server) as wire:
        stream = wire.send("POST", "/v1/messages", CHAT | blank | {"stream": True}).begin()
        received = b""
        while b"event: ping" not in received:
            received += stream.read(1) or pytest.fail(f"no ping in {received}")
        assert b"content_block" not in received


def test_a_large_body_gives_up_its_turn_once_it_is_queued_or_answered(start_server):
    server = start_server("--lanes", 4, *LONG_CONTEXT)
    large = {"ignored": "a" * 300_000}
    with ExitStack() as stack:
        for _ in range(3):
            complete(stack.enter_context(Wire(server)), ENDLESS | large)
        server.wait_for_metrics(lanes_used=3)
        bodies = [{"content": "a" * 300_000}, large] * 4
        wires = [stack.enter_context(Wire(server)).send("POST", "/tokenize", b) for b in bodies]
        assert [wire.response().status for wire in wires] == [200, 400] * 4


def test_more_replies_than_can_ever_be_open_name_their_field(start_server):
    server = start_server("--lanes", 2, "--queue", 1)
    for fields, name in ({"n": 4}, "n"), ({"prompt": ["a"] * 4}, "prompt"):
        response = fetch(server, "POST", "/v1/completions", SHORT | fields)
        assert (response.status, response.json["error"]["param"]) == (400, name)
    assert fetch(server, "POST", "/v1/completions", SHORT | {"n": 3}).status == 200


def test_a_queued_stream_is_kept_alive(start_server):
    server = start_server("--lanes", 1, "--idle-timeout", 1, *LONG_CONTEXT)
    with ExitStack() as stack:
        complete(stack.enter_context(Wire(server)), ENDLESS)
        server.wait_for_metrics(lanes_used=1)
        queued = stack.enter_context(Wire(server))  # only now, or it could be dropped as idle
        stream = queued.send("POST", "/v1/messages", CHAT | {"stream": True}).begin()
        received = b""
        while b"event: ping" not in received.partition(b"message_start")[2]:
            received += stream.read(1) or pytest.fail(f"no ping in {received}")
        server.wait_for_metrics(queued=1)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_open_requests_finish(start_server, number):
    server = start_server("--lanes", 1, *LONG_CONTEXT)
    with ExitStack() as stack:
        idle, running, whole, streamed = (stack.enter_context(Wire(server)) for _ in range(4))
        expected = complete(idle, SHORT).response().json["choices"]
        complete(running, ENDLESS)
        server.wait_for_metrics(lanes_used=1)
        complete(whole, SHORT)
        complete(streamed, SHORT | {"stream": True})
        server.wait_for_metrics(queued=2)

        server.process.send_signal(number)
        server.wait_for_log("stopping")
        assert idle.is_closed()
        with pytest.raises(ConnectionRefusedError):
            Wire(server)
        running.socket.close()
        response = whole.response()
        assert response.json["choices"] == expected and response.will_close
        assert events(streamed.response().body)[-1] == "[DONE]"
        assert server.process.wait(PATIENCE) == 0


@pytest.mark.parametrize("signals, timeout", [(2, 3600), (1, 0)])
def test_a_second_signal_or_the_timeout_ends_open_requests(start_server, signals, timeout):
    server = start_server("--lanes", 1, "--drain-timeout", timeout, *LONG_CONTEXT)
    with Wire(server) as sending, Wire(server) as whole, Wire(server) as streamed:
        sending.send("POST", "/tokenize", None, {"Content-Length": 100})
        complete(whole, ENDLESS)
        server.wait_for_metrics(lanes_used=1)
        complete(streamed, ENDLESS | {"stream": True})
        server.wait_for_metrics(queued=1)
        for _ in range(signals):
            server.process.terminate()
            server.wait_for_log("stopping")
        assert sending.response().status == whole.response().status == 503
        data = [json.loads(event) for event in events(streamed.response().body) if "error" in event]
        assert "stopping" in data[0]["error"]["message"]
        assert server.process.wait(PATIENCE) == 1


def test_an_idle_connection_is_no_open_request(start_server):
    server = start_server("--drain-timeout", 0)
    with Wire(server) as idle:
        assert idle.send("GET", "/health").response().status == 200
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
