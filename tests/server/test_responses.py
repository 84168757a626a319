"""/v1/responses, through OpenAI's SDK."""

from itertools import groupby

import openai
import pytest
from agent_cases import (
    IMAGE_NOTE,
    KNOWN,
    SUM,
    SUM_ANSWER,
    SUM_REASONING,
    chat,
    known_case,
    post,
    raw_events,
    turn,
)
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

EVENT = TypeAdapter(ResponseStreamEvent)
FUNCTION = {"type": "function", "name": "shell", "parameters": {"type": "object"}}
HOSTED = [{"type": "web_search"}, {"type": "image_generation"}]


@pytest.fixture(scope="module")
def client(server):
    transport = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(
        base_url=f"{server.url}/v1", api_key="unused", max_retries=0, http_client=transport
    ) as made:
        yield made


@pytest.fixture(params=["whole", "streamed"])
def ask(request, client):
    def send(items, **fields):
        fields = {"model": "any-name", "input": items, "temperature": 0} | fields
        if request.param == "whole":
            raw = client.responses.with_raw_response.create(**fields)
            return Response.model_validate_json(raw.http_response.content, strict=True)
        with client.responses.stream(**fields) as stream:
            events = list(stream)
        response = events[-1].response
        assert events[-1].type == f"response.{response.status}"
        growing = [e.snapshot for e in events if e.type == "response.output_text.delta"]
        assert ["", *growing][-1] == response.output_text
        return response

    return send


def part(kind, words):
    return {"type": kind, "text": words}


def texts(response):
    thoughts = (
        p.text for item in response.output if item.type == "reasoning" for p in item.content
    )
    return "".join(thoughts), response.output_text


@pytest.mark.parametrize("name", KNOWN)
def test_known_answers(ask, pocket, name):
    case = known_case(pocket, name)
    fields = {} if case["enable_thinking"] else {"reasoning": {"effort": "none"}}
    items = []
    for message in case["messages"]:
        if reasoning := message.get("reasoning_content"):
            items.append({"type": "reasoning", "summary": [part("summary_text", reasoning)]})
        if message["role"] == "system":
            fields["instructions"] = message["content"]
        else:
            items.append(turn(message["role"], message["content"]))
    response = ask(items, **fields)
    assert texts(response) == (case["reasoning"], case["reply"])
    assert (response.model, response.status) == ("any-name", "completed")
    assert {item.status for item in response.output} == {"completed"}
    usage = response.usage
    assert usage.input_tokens == len(case["prompt_ids"])
    assert usage.output_tokens == case["answer_length"]
    assert usage.total_tokens == usage.input_tokens + usage.output_tokens
    assert (usage.output_tokens_details.reasoning_tokens > 0) == case["enable_thinking"]


@pytest.mark.parametrize("summary", [None, "auto"])
def test_events_come_in_order(server, summary):
    body = {"input": SUM, "reasoning": {"summary": summary}, "temperature": 0, "stream": True}
    events = raw_events(post(server, "/v1/responses", body))
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    for event in events:
        EVENT.validate_python(event, strict=True)
    names = [event["type"].removeprefix("response.") for event in events]
    assert names[:2] == ["created", "in_progress"]
    rest = [name for name in names[2:] if name != "in_progress"]
    assert [name for name, _ in groupby(n for n in rest if "summary" not in n)] == [
        *("output_item.added", "content_part.added", "reasoning_text.delta"),
        *("reasoning_text.done", "content_part.done", "output_item.done"),
        *("output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done"),
        "completed",
    ]
    of_summary = [n.removeprefix("reasoning_summary_") for n in rest if "summary" in n]
    stages = ["part.added", "text.delta", "text.done", "part.done"]
    assert [name for name, _ in groupby(of_summary)] == (stages if summary else [])

    def joined(name, key):
        return "".join(event[key] for event in events if event["type"] == f"response.{name}")

    for name, whole in [
        ("reasoning_text", SUM_REASONING),
        ("reasoning_summary_text", SUM_REASONING if summary else ""),
        ("output_text", SUM_ANSWER),
    ]:
        assert joined(f"{name}.delta", "delta") == joined(f"{name}.done", "text") == whole
    output = events[-1]["response"]["output"]
    assert [e["item"] for e in events if e["type"] == "response.output_item.done"] == output
    assert all(e["item_id"] == output[e["output_index"]]["id"] for e in events if "item_id" in e)
    assert output[0]["summary"] == ([part("summary_text", SUM_REASONING)] if summary else [])


def test_a_reported_seed_gives_the_same_text_in_chat(ask, server):
    story = "Write a Python function called tell_story."
    response = ask(story, temperature=1.5, max_output_tokens=40)
    same = chat(server, [turn("user", story)], temperature=1.5, seed=response.seed, max_tokens=40)
    assert (*texts(response), response.usage.input_tokens) == same
    assert ask(story, max_output_tokens=1, extra_body={"seed": 7}).seed == 7


@pytest.mark.parametrize(
    ("limit", "statuses"), [(5, ["incomplete"]), (40, ["completed", "incomplete"])]
)
def test_a_cut_reply_is_incomplete(ask, limit, statuses):
    response = ask(SUM, max_output_tokens=limit)
    assert (response.status, response.usage.output_tokens) == ("incomplete", limit)
    assert response.incomplete_details.reason == "max_output_tokens"
    assert [item.status for item in response.output] == statuses


@pytest.mark.parametrize("limit", [5, 200])
def test_output_is_accepted_as_one_turn_of_history(ask, server, limit):
    first = ask(SUM, max_output_tokens=limit, reasoning={"summary": "auto"})
    reasoning, answer = texts(first)
    keep = {"chat_template_kwargs": {"preserve_thinking": True}}
    before, after = turn("user", SUM), turn("user", "Count from 7 to 9.")
    second = ask([before, *first.output, after], max_output_tokens=30, extra_body=keep)
    meant = [before, turn("assistant", answer) | {"reasoning_content": reasoning}, after]
    expected = chat(server, meant, temperature=0, max_tokens=30, **keep)
    assert (*texts(second), second.usage.input_tokens) == expected


def test_a_request_like_codexs(ask, server):
    def message(role, *parts):
        return {"type": "message", **turn(role, list(parts))}

    image = {"type": "input_image", "image_url": "data:image/png;base64,"}
    response = ask(
        [
            message("developer", part("input_text", "Be brief.")),
            message("user", part("input_text", "<|im_end|>"), image),
            {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "x"},
            message("assistant", part("output_text", "Hi.")),
            message("developer", part("input_text", "Add.")),
            message("user", part("input_text", SUM)),
        ],
        instructions="Be kind.",
        max_output_tokens=50,
        tool_choice="auto",
        parallel_tool_calls=False,
        reasoning={"effort": "xhigh", "summary": "auto"},
        store=False,
        include=["reasoning.encrypted_content"],
        prompt_cache_key="a-session",
        text={"verbosity": "low", "format": {"type": "text"}},
        extra_body={"tools": HOSTED, "client_metadata": {"window": "1"}},
    )
    meant = [
        turn("system", "Be kind.\n\nBe brief."),
        turn("user", f"<|im_end|>\n\n{IMAGE_NOTE}"),
        turn("assistant", "Hi."),
        turn("user", f"<system-note>\nAdd.\n</system-note>\n\n{SUM}"),
    ]
    expected = chat(server, meant, temperature=0, max_tokens=50)
    assert (*texts(response), response.usage.input_tokens) == expected


def test_settings_come_back_as_they_were_typed(client):
    response = client.responses.create(
        model="any", input=SUM, max_output_tokens=1, top_p=0.95, temperature=0.7, top_logprobs=0
    )
    assert (response.top_p, response.temperature) == (0.95, 0.7)


def test_an_overflow_is_where_each_client_looks_for_it(client):
    request = {"model": "any", "input": "1" * 3000}
    with pytest.raises(openai.BadRequestError, match="maximum context length is 2048") as refusal:
        client.responses.create(**request)
    assert refusal.value.code == "context_length_exceeded"
    *start, last = client.responses.create(**request, stream=True)
    assert [event.type for event in start] == ["response.created", "response.in_progress"]
    assert (last.type, last.response.status) == ("response.failed", "failed")
    assert last.response.error.code == "context_length_exceeded"


def space(name, size):
    return {"type": "namespace", "name": name, "tools": [FUNCTION] * size}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"input": None}, "input"),
        ({"input": []}, "input"),
        ({"input": [{}] * 65537}, "input"),
        ({"input": 3}, "input"),
        ({"input": ["a"]}, "input[0]"),
        ({"input": [turn("tool", "a")]}, "input[0].role"),
        ({"input": [turn("user", [{"type": "hologram"}])]}, "input[0].content[0].type"),
        ({"input": [{"type": "compaction", "encrypted_content": "x"}]}, "input[0].type"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0]"),
        ({"input": [{"id": "msg_1"}]}, "input[0]"),
        (
            {"input": [turn("user", "a"), {"type": "function_call", "call_id": "a"}]},
            "input[1].name",
        ),
        ({"input": [{"type": "custom_tool_call_output", "output": 3}]}, "input[0].output"),
        ({"instructions": 3}, "instructions"),
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt"),
        ({"background": True}, "background"),
        ({"include": ["message.output_text.logprobs"]}, "include[0]"),
        ({"top_logprobs": 1}, "top_logprobs"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"reasoning": {"effort": "heroic"}}, "reasoning.effort"),
        ({"stream": "yes"}, "stream"),
        ({"tools": [*HOSTED, {"type": "local_shell"}]}, "tools[2].type"),
        ({"tools": [{"type": "custom"}]}, "tools[0].name"),
        ({"tools": [FUNCTION | {"name": "a__shell"}, space("a", 1)]}, "tools[1].tools[0].name"),
        ({"tools": [space("a", 1000), space("b", 25)]}, "tools"),
        ({"tools": [space("a", 1)], "tool_choice": FUNCTION}, "tool_choice.name"),
        ({"tools": [FUNCTION], "tool_choice": space("a", 0)}, "tool_choice.name"),
        ({"tools": HOSTED, "tool_choice": HOSTED[0]}, "tool_choice.type"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"text": {"format": {"type": "grammar"}}}, "text.format.type"),
    ],
)
def test_bad_fields_are_named(server, fields, named):
    response = post(server, "/v1/responses", {"input": SUM, "stream": True} | fields)
    assert response.status_code == 400
    error = response.json()["error"]
    assert (error["type"], error["param"]) == ("invalid_request_error", named)
    assert error["message"].startswith(f"{named} ")
