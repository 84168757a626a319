"""What streams send while a request waits or a call is held back, in one test: the wait is long."""

import json
from contextlib import ExitStack
from itertools import islice

import httpx
from agent_cases import SUM, turn
from apis import Messages, function


def test_queued_streams_begin_at_once_and_stay_alive(start_server):
    server = start_server("--lanes", 1, "--context", 131072)
    body = {"messages": [turn("user", SUM)], "input": SUM}
    with httpx.Client(base_url=server.url, timeout=60, trust_env=False) as client:
        with ExitStack() as streams:

            def events(path, **fields):
                request = client.stream("POST", path, json=body | {"stream": True} | fields)
                lines = streams.enter_context(request).iter_lines()
                return (json.loads(line[6:]) for line in lines if line.startswith("data: "))

            # An object is sent when it is whole, and the bias keeps this one's string from ending.
            [letter] = client.post("/tokenize", json={"content": "z"}).json()["tokens"]
            note = function("note", entry=function("", text="string")["parameters"])
            forced = Messages.fields([note], "required", False, None)
            endless = events("/v1/messages", **forced, logit_bias={letter: 100}, temperature=0)
            assert next(endless)["type"] == "message_start"
            assert next(endless)["content_block"]["name"] == "note"
            messages, responses = events("/v1/messages"), events("/v1/responses")
            counted = client.post("/v1/messages/count_tokens", json=body).json()

            start, ping = islice(messages, 2)
            assert start["message"]["usage"]["input_tokens"] == counted["input_tokens"]
            assert ping == {"type": "ping"}
            assert [(e["type"], e["sequence_number"]) for e in islice(responses, 3)] == [
                ("response.created", 0),
                ("response.in_progress", 1),
                ("response.in_progress", 2),
            ]
            assert {"type": "ping"} in islice(endless, 3)
        # The only lane is free again once those clients have left.
        assert client.post("/v1/messages", json=body | {"max_tokens": 1}).status_code == 200
