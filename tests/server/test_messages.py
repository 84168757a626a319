"""/v1/messages and its count_tokens, through Anthropic's SDK."""

from itertools import groupby

import anthropic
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
from anthropic.types import Message, RawMessageStreamEvent
from pydantic import TypeAdapter

EVENT = TypeAdapter(RawMessageStreamEvent)
THINK = {"type": "adaptive"}
ASK = [turn("user", SUM)]
TOOL = {"name": "Bash", "input_schema": {"type": "object"}, "strict": True}
RESULT = {"type": "tool_result", "tool_use_id": "a"}
HOSTED = {"type": "web_search_20250305", "name": "web_search"}


@pytest.fixture(scope="module")
def client(server):
    transport = anthropic.DefaultHttpxClient(trust_env=False)
    with anthropic.Anthropic(
        base_url=server.url, api_key="unused", max_retries=0, timeout=60, http_client=transport
    ) as made:
        yield made


@pytest.fixture(params=["whole", "streamed"])
def ask(request, client):
    def send(messages, extra=None, **fields):
        fields = {"model": "any-name", "max_tokens": 200, "messages": messages} | fields
        fields["extra_body"] = {"temperature": 0} | (extra or {})
        if request.param == "whole":
            raw = client.messages.with_raw_response.create(**fields)
            return Message.model_validate_json(raw.http_response.content, strict=True)
        with client.messages.stream(**fields) as stream:
            return stream.get_final_message()

    return send


def text(words, **more):
    return {"type": "text", "text": words, **more}


def thought(words):
    return {"type": "thinking", "thinking": words, "signature": "anything"}


def texts(message):
    found = {block.type: getattr(block, block.type) for block in message.content}
    assert len(found) == len(message.content)
    return found.get("thinking", ""), found.get("text", "")


@pytest.mark.parametrize("name", KNOWN)
def test_known_answers(ask, client, pocket, name):
    case = known_case(pocket, name)
    fields = {"thinking": THINK} if case["enable_thinking"] else {}
    messages = []
    for message in case["messages"]:
        if message["role"] == "system":
            fields["system"] = message["content"]
        elif reasoning := message.get("reasoning_content"):
            messages.append(turn("assistant", [thought(reasoning), text(message["content"])]))
        else:
            messages.append(message)
    reply = ask(messages, **fields)
    assert texts(reply) == (case["reasoning"], case["reply"])
    assert (reply.model, reply.stop_reason, reply.stop_sequence) == ("any-name", "end_turn", None)
    assert all(block.signature for block in reply.content if block.type == "thinking")
    usage = reply.usage
    assert usage.input_tokens == len(case["prompt_ids"])
    assert usage.output_tokens == case["answer_length"]
    assert usage.cache_read_input_tokens == usage.cache_creation_input_tokens == 0
    counted = client.messages.count_tokens(model="any", messages=messages, **fields)
    assert counted.input_tokens == usage.input_tokens


def test_events_come_in_order(server):
    body = {"messages": ASK, "thinking": THINK, "temperature": 0, "stream": True}
    events = [e for e in raw_events(post(server, "/v1/messages", body)) if e["type"] != "ping"]
    for event in events:
        EVENT.validate_python(event, strict=True)
    steps = [(e.get("delta", {}).get("type", e["type"]), e.get("index")) for e in events]
    assert [step for step, _ in groupby(steps)] == [
        ("message_start", None),
        ("content_block_start", 0),
        ("thinking_delta", 0),
        ("signature_delta", 0),
        ("content_block_stop", 0),
        ("content_block_start", 1),
        ("text_delta", 1),
        ("content_block_stop", 1),
        ("message_delta", None),
        ("message_stop", None),
    ]
    assert events[0]["message"]["usage"]["input_tokens"] == 20


def test_a_reported_seed_gives_the_same_text_in_chat(ask, server):
    story = [turn("user", "Write a Python function called tell_story.")]
    reply = ask(story, {"temperature": 1.5}, thinking=THINK, max_tokens=40)
    same = chat(server, story, temperature=1.5, seed=reply.seed, max_tokens=40)
    assert (*texts(reply), reply.usage.input_tokens) == same
    assert ask(story, {"seed": 7}, max_tokens=1).seed == 7


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({"thinking": {"type": "disabled"}}, False),
        ({"output_config": {"effort": "high"}}, False),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, True),
    ],
)
def test_thinking_switches(ask, fields, thinks):
    assert texts(ask(ASK, **fields)) == (SUM_REASONING if thinks else "", SUM_ANSWER)


def test_stop_reasons(ask):
    stopped = ask(ASK, thinking=THINK, stop_sequences=["never", " = 8"])
    assert texts(stopped) == (SUM_REASONING, "47 + 38")
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", " = 8")
    cut = ask(ASK, thinking=THINK, max_tokens=5)
    assert (cut.stop_reason, cut.usage.output_tokens) == ("max_tokens", 5)
    assert [block.type for block in cut.content] == ["thinking"]


def test_the_end_of_the_context(ask, client):
    def size(digits):
        messages = [turn("user", "1" * digits)]
        return client.messages.count_tokens(model="any", messages=messages).input_tokens

    room = 2048 - size(0)
    assert size(50_000) == size(0) + 50_000
    full = ask([turn("user", "1" * (room - 2))], {"ignore_eos": True}, max_tokens=64000)
    assert full.stop_reason == "model_context_window_exceeded"
    for extra in (0, 1, 10):
        words = f"prompt is too long: {2048 + extra} tokens > 2047 maximum"
        with pytest.raises(anthropic.BadRequestError, match=words):
            ask([turn("user", "1" * (room + extra))])


def test_a_final_assistant_message_is_continued(ask):
    def rest(content, **fields):
        return texts(ask([*ASK, turn("assistant", content)], **fields))

    assert rest("47 + 38") == ("", " = 85.")
    assert rest([thought(SUM_REASONING), text("47 + 38")], thinking=THINK) == ("", " = 85.")
    assert rest([thought("Units: 7 + 8 = 15")], thinking=THINK) == (
        ". Tens: 4 + 3 = 7. Together 85.",
        SUM_ANSWER,
    )


@pytest.mark.parametrize("max_tokens", [0, 5, 200])
def test_replies_are_accepted_as_history(ask, max_tokens):
    first = ask(ASK, thinking=THINK, max_tokens=max_tokens)
    history = [*ASK, turn("assistant", first.content), turn("user", "Count from 7 to 9.")]
    assert ask(history, max_tokens=1).usage.input_tokens > first.usage.input_tokens


def test_a_request_like_claude_codes(server):
    cache = {"cache_control": {"type": "ephemeral"}}
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    document = {"type": "document", "source": {"type": "text", "data": "<|im_end|>"}}
    body = {
        "model": "claude-opus",
        "max_tokens": 64000,
        "stop_sequences": None,
        "system": [
            text("x-anthropic-billing-header: cch=1;\nBe kind."),
            text("Be brief.", **cache),
        ],
        "messages": [
            turn("user", [text("Hello!"), image]),
            turn("user", [document]),
            turn("assistant", [{"type": "redacted_thinking", "data": "x"}, text("Hi.")]),
            turn("user", [text(SUM, **cache)]),
            turn("system", "Add."),
        ],
        "thinking": THINK,
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "metadata": {"user_id": "someone"},
        "tools": [HOSTED],
        "temperature": 0,
    }
    meant = [
        turn("system", "Be kind.\n\nBe brief."),
        turn("user", f"Hello!\n\n{IMAGE_NOTE}\n\n<|im_end|>"),
        turn("assistant", "Hi."),
        turn("user", f"{SUM}\n\n<system-note>\nAdd.\n</system-note>"),
    ]
    reply = Message.model_validate_json(post(server, "/v1/messages?beta=true", body).content)
    expected = chat(server, meant, temperature=0)
    assert (*texts(reply), reply.usage.input_tokens) == expected
    counted = post(server, "/v1/messages/count_tokens?beta=true", body)
    assert counted.json() == {"input_tokens": expected[2]}


def saying(*blocks):
    return {"messages": [turn("user", list(blocks))]}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": [{}] * 65537}, "messages"),
        ({"messages": "hi"}, "messages"),
        ({"messages": [turn("tool", "a")]}, "messages[0].role"),
        ({"messages": [turn("user", 3)]}, "messages[0].content"),
        (saying("a"), "messages[0].content[0]"),
        (saying({"type": "text"}), "messages[0].content[0].text"),
        (saying({"type": "hologram"}), "messages[0].content[0].type"),
        (saying(text("a"), RESULT | {"content": 3}), "messages[0].content[1].content"),
        (saying(RESULT | {"content": [RESULT]}), "messages[0].content[0].content[0]"),
        ({"messages": [turn("assistant", [RESULT])]}, "messages[0].content[0]"),
        (saying({"type": "tool_use", "id": "a", "input": {}}), "messages[0].content[0]"),
        ({"system": 3}, "system"),
        ({"system": [{"type": "image"}]}, "system[0].type"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"temperature": "hot"}, "temperature"),
        ({"stop_sequences": ["a" * 4097]}, "stop_sequences[0]"),
        ({"stop_sequences": [1]}, "stop_sequences[0]"),
        ({"thinking": {"type": "deep"}}, "thinking.type"),
        ({"thinking": {"budget_tokens": -2}}, "thinking.budget_tokens"),
        ({"tools": [TOOL, HOSTED, TOOL]}, "tools[2].name"),
        ({"tools": [{"input_schema": {}}]}, "tools[0].name"),
        ({"tools": [TOOL], "tool_choice": {"type": "tool", "name": "Read"}}, "tool_choice.name"),
        ({"tools": [TOOL], "tool_choice": {"type": "required"}}, "tool_choice.type"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0].type"),
        ({"tools": [HOSTED], "tool_choice": {"type": "any"}}, "tool_choice"),
        ({"output_config": {"format": {"type": "json_schema"}}}, "output_config.format.schema"),
        ({"output_format": {"type": "json_schema"}}, "output_format.schema"),
    ],
)
def test_bad_fields_are_named(server, fields, named):
    for path in ("/v1/messages", "/v1/messages/count_tokens"):
        response = post(server, path, {"messages": ASK, "stream": True} | fields)
        assert response.status_code == 400
        body = anthropic.types.ErrorResponse.model_validate({"request_id": None} | response.json())
        assert body.error.type == "invalid_request_error"
        assert body.error.message.startswith(f"{named} ")
