"""What the tests of Messages and Responses share."""

import json

import httpx

KNOWN = ["add_thinking", "capital_direct", "count_second_turn", "repeat_unicode"]
SUM = "What is 47 + 38?"
SUM_REASONING = "Units: 7 + 8 = 15. Tens: 4 + 3 = 7. Together 85."
SUM_ANSWER = "47 + 38 = 85."
IMAGE_NOTE = "[image omitted: this model reads only text]"


def turn(role, content):
    return {"role": role, "content": content}


def known_case(pocket, name):
    """A reference case, with its answer split into `reasoning` and `reply`."""
    cases = json.loads((pocket / "reference" / "cases.json").read_text(encoding="utf-8"))["cases"]
    case = next(case for case in cases if case["name"] == name)
    reasoning, _, reply = case["answer"].removesuffix("<|im_end|>").rpartition("\n</think>\n\n")
    return case | {"reasoning": reasoning, "reply": reply}


def post(server, path, body):
    return httpx.post(server.url + path, json=body, timeout=60, trust_env=False, verify=False)


def raw_events(response):
    """A stream's events, each of which must be named after its type."""
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    events = []
    for block in response.text.removesuffix("\n\n").split("\n\n"):
        name, data = block.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def chat(server, messages, **fields):
    """The reasoning, the answer and the prompt's size, by /v1/chat/completions."""
    response = post(server, "/v1/chat/completions", {"messages": messages, **fields})
    assert response.status_code == 200, response.text
    body = response.json()
    message = body["choices"][0]["message"]
    texts = (message.get(key) or "" for key in ("reasoning_content", "content"))
    return *texts, body["usage"]["prompt_tokens"]
