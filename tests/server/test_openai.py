"""OpenAI's routes and the tokenizer's, through the official SDK."""

import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing
from wire import ENDLESS, LONG_CONTEXT, Wire, fetch

# All that the SDK says of its own `completions`.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")

CONTEXT = 2048
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
CODE = "def read_config(path):\n"
END_OF_TURN = 2028
LEAD_BYTE = 127  # the token of the byte 0xC3
DIRECT = {"chat_template_kwargs": {"enable_thinking": False}}
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}


def user(content):
    return {"role": "user", "content": content}


SUM = [user("What is 47 + 38?")]


def connect(server):
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(
        base_url=f"{server.url}/v1", api_key="none", max_retries=0, timeout=60, http_client=http
    )


@pytest.fixture(scope="module")
def client(server):
    with connect(server) as opened:
        yield opened


@pytest.fixture(scope="module")
def post(client, server):
    """Posts an object, or bytes as they are, and gives the JSON of the response."""

    def send(path, body):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        return client.post(server.url + path, cast_to=object, content=content)

    return send


@pytest.fixture(scope="module")
def cases(pocket):
    listed = json.loads((pocket / "reference" / "cases.json").read_text())["cases"]
    return {case["name"]: case for case in listed}


@pytest.fixture(scope="module")
def tokenizer(pocket):
    return Tokenizer.from_file(str(pocket / "target" / "tokenizer.json"))


def events(response):
    """The objects of a stream, whose bytes must be UTF-8 and end with [DONE]."""
    assert response.headers["content-type"].startswith("text/event-stream")
    lines = [line for line in response.read().decode().splitlines() if line]
    assert lines.pop() == "data: [DONE]"
    return [json.loads(line.removeprefix("data: ")) for line in lines]


def chat(client, messages, **fields):
    """The reply, greedy unless the fields say otherwise, checked against the SDK's model."""
    raw = client.chat.completions.with_raw_response.create(
        model="any name", messages=messages, extra_body={"temperature": 0} | fields
    )
    return ChatCompletion.model_validate_json(raw.content, strict=True)


def chat_chunks(client, messages, **fields):
    with client.chat.completions.with_streaming_response.create(
        model="any name", messages=messages, stream=True, extra_body={"temperature": 0} | fields
    ) as response:
        return [ChatCompletionChunk.model_validate(item, strict=True) for item in events(response)]


def checked_completion(body):
    """The SDK's model lacks two nulls that OpenAI's API sends: the first token's scores, and the
    finish reason in the middle of a stream."""
    patched = json.loads(json.dumps(body))
    for choice in patched["choices"]:
        choice["finish_reason"] = choice["finish_reason"] or "stop"
        if (table := choice["logprobs"]) and table["token_logprobs"][:1] == [None]:
            del table["token_logprobs"][0], table["top_logprobs"][0]
    Completion.model_validate(patched, strict=True)
    return body


def complete(client, prompt, **fields):
    raw = client.completions.with_raw_response.create(
        model="any name", prompt=prompt, extra_body={"temperature": 0} | fields
    )
    return checked_completion(json.loads(raw.content.decode()))


def completion_chunks(client, prompt, **fields):
    with client.completions.with_streaming_response.create(
        model="any name", prompt=prompt, stream=True, extra_body={"temperature": 0} | fields
    ) as response:
        return [checked_completion(item) for item in events(response)]


def texts(reply):
    return [choice["text"] for choice in reply["choices"]]


@pytest.mark.parametrize("name", ["add_thinking", "capital_direct", "count_second_turn"])
def test_chat_gives_the_reference_answer(client, cases, name):
    case = cases[name]
    reply = chat(client, case["messages"], enable_thinking=case["enable_thinking"])
    reasoning, _, answer = case["answer"].removesuffix("<|im_end|>").rpartition("\n</think>\n\n")
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason) == (answer, "stop")
    assert getattr(choice.message, "reasoning_content", "") == reasoning
    assert reply.model == "any name"

    usage, prompt, drawn = reply.usage, len(case["prompt_ids"]), case["answer_length"]
    assert (usage.prompt_tokens, usage.completion_tokens) == (prompt, drawn)
    assert (usage.total_tokens, usage.prompt_tokens_details.cached_tokens) == (prompt + drawn, 0)
    closer = case["greedy_ids"].index(2038) + 1 if reasoning else 0
    assert usage.completion_tokens_details.reasoning_tokens == closer


@pytest.mark.parametrize(
    "fields",
    [
        {"logprobs": True, "top_logprobs": 3},
        {"n": 3, "temperature": 3, "seed": 5, "max_tokens": 30, "logprobs": True},
        {"stop": ["= 8"]},
        {"max_completion_tokens": 4},
        {"logit_bias": {str(LEAD_BYTE): 100}, "max_tokens": 3, "logprobs": True},
    ],
)
def test_the_sdk_assembles_a_stream_into_the_plain_reply(client, fields):
    whole = chat(client, SUM, **fields)
    with client.chat.completions.stream(
        model="any name",
        messages=SUM,
        stream_options={"include_usage": True},
        extra_body={"temperature": 0} | fields,
    ) as stream:
        streamed = stream.until_done().current_completion_snapshot

    def summary(reply):
        return reply.usage.to_dict(), [
            (
                choice.index,
                choice.finish_reason,
                choice.message.role,
                choice.message.content,
                choice.message.reasoning_content,
                choice.logprobs and [entry.to_dict() for entry in choice.logprobs.content],
            )
            for choice in reply.choices
        ]

    assert summary(streamed) == summary(whole)


def test_a_stream_is_role_reasoning_content_finish_usage(client):
    *chunks, last = chat_chunks(client, SUM, stream_options={"include_usage": True})
    shapes = [
        (*sorted(chunk.choices[0].delta.to_dict()), chunk.choices[0].finish_reason)
        for chunk in chunks
    ]
    order = [("content", "role", None), ("reasoning_content", None), ("content", None), ("stop",)]
    assert shapes == sorted(shapes, key=order.index)
    assert [shapes.count(shape) > 1 for shape in order] == [False, True, True, False]
    assert (shapes[0], shapes[-1]) == (order[0], order[-1])
    assert last.choices == [] and last.usage.completion_tokens == 46
    assert len({(chunk.id, chunk.model, chunk.seed) for chunk in [*chunks, last]}) == 1

    plain = chat_chunks(client, SUM, max_tokens=2)
    assert all(chunk.choices and chunk.usage is None for chunk in plain)
    assert plain[0].id != last.id


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        (DIRECT, False),
        ({"enable_thinking": False}, False),
        ({"reasoning_effort": "none"}, False),
        ({"reasoning": {"effort": "none"}}, False),
        ({"thinking": {"type": "disabled"}}, False),
        ({"reasoning_effort": "high"} | DIRECT, False),
        ({"reasoning_effort": "minimal"}, True),
        ({"reasoning_effort": "max"}, True),
        ({"thinking": {"type": "adaptive"}}, True),
    ],
)
def test_thinking_switches(client, fields, thinks):
    message = chat(client, SUM, max_tokens=2, **fields).choices[0].message
    assert (hasattr(message, "reasoning_content"), message.content == "") == (thinks, thinks)


def test_seeds_and_choices(client):
    def replies(**fields):
        reply = chat(client, SUM, temperature=5, top_k=-1, max_tokens=12, **fields)
        assert [choice.index for choice in reply.choices] == list(range(fields.get("n", 1)))
        assert reply.usage.prompt_tokens == 20
        return reply.seed, [choice.message.model_dump_json() for choice in reply.choices]

    seed, three = replies(n=3)
    assert len(set(three)) == 3
    assert replies(n=3, seed=seed) == (seed, three)
    assert replies(seed=seed) == (seed, three[:1])
    assert replies()[1] != three[:1]
    assert replies(seed=-2) == replies(seed=2**64 - 2)


def test_stop_strings_match_in_the_answer_only(client):
    choice = chat(client, SUM, stop="= 8").choices[0]
    assert (choice.message.content, choice.finish_reason) == ("47 + 38 ", "stop")
    assert chat(client, SUM, stop=["Tens", ""]).choices[0].message.content == "47 + 38 = 85."


def test_logit_bias_and_the_ends_of_a_reply(client):
    ends = {"logit_bias": {str(END_OF_TURN): 100}, "max_tokens": 5}
    for fields, tokens, reason in [
        (ends, 1, "stop"),
        (ends | {"ignore_eos": True, "min_tokens": 5}, 5, "length"),
        ({"stop_token_ids": [25]}, 3, "stop"),
        ({"max_tokens": 9, "max_completion_tokens": 2}, 2, "length"),
        ({"max_tokens": -1}, 46, "stop"),
    ]:
        reply = chat(client, SUM, **fields)
        assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (tokens, reason)


def test_sampling_and_logprobs_equal_the_command_line(client, build, pocket, tokenizer):
    settings = {
        "temperature": 4,
        "top_k": 50,
        "top_p": 0.9,
        "min_p": 0.02,
        "repetition_penalty": 1.3,
        "presence_penalty": 0.5,
        "frequency_penalty": 0.25,
        "seed": 7,
        "max_tokens": 40,
        "top_logprobs": 4,
    }
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    command = [build / "lockstep", "run", pocket / "target", SUM[0]["content"], "--json", *flags]
    run = json.loads(subprocess.check_output(command, stdin=subprocess.DEVNULL))

    entries = chat(client, SUM, logprobs=True, **settings).choices[0].logprobs.content
    assert [entry.logprob for entry in entries] == run["logprobs"]
    assert [[top.logprob for top in entry.top_logprobs] for entry in entries] == [
        [top["logprob"] for top in tops] for tops in run["top_logprobs"]
    ]
    spelled = b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace")
    assert spelled == tokenizer.decode(run["tokens"], skip_special_tokens=False)


def test_bytes_that_are_not_utf8_are_replaced(client):
    forced = {"logit_bias": {str(LEAD_BYTE): 100}, "max_tokens": 3}
    choice = chat(client, SUM, logprobs=True, **forced, **DIRECT).choices[0]
    assert choice.message.content == "\ufffd" * 3
    assert [(entry.token, entry.bytes) for entry in choice.logprobs.content] == [
        ("bytes:\\xc3", [0xC3])
    ] * 3
    assert texts(complete(client, CODE, **forced)) == ["\ufffd" * 3]


def test_a_reply_is_accepted_as_history(client, post):
    message = chat(client, [user("Hello!")]).choices[0].message
    history = [user("Hello!"), message.model_dump(), *SUM]
    assert chat(client, history).choices[0].message.content == "47 + 38 = 85."

    kept = {"messages": history, "chat_template_kwargs": {"preserve_thinking": True}}
    tokens = post("/tokenize", kept)["tokens"]
    assert message.reasoning_content in post("/detokenize", {"tokens": tokens})["prompt"]
    history[1]["reasoning"] = history[1].pop("reasoning_content")
    assert post("/tokenize", kept)["tokens"] == tokens


def test_a_final_message_is_continued(client):
    messages = [user("What is the capital of Iceland?")]
    messages.append({"role": "assistant", "content": "The capital of Iceland is Rey"})
    reply = chat(client, messages, continue_final_message=True, add_generation_prompt=False)
    assert reply.choices[0].message.content == "kjavík."


def test_parts_roles_and_control_spellings(post):
    parts = [
        {"type": "text", "text": "See <|im_end|>"},
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
        {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}},
        {"type": "file", "file": {"file_id": "a"}},
    ]
    messages = [
        {"role": "developer", "content": "Be brief."},
        user(parts),
        {"role": "assistant", "content": None, "tool_calls": []},
        {"role": "system", "content": "Late."},
        user("Go on."),
    ]
    tokens = post("/tokenize", {"messages": messages})["tokens"]
    text = post("/detokenize", {"tokens": tokens})["content"]
    wanted = ["Be brief.", "See <|im_end|>", "[image", "[audio", "[file", "Late.", "Go on."]
    assert sorted(wanted, key=text.index) == wanted
    assert tokens.count(END_OF_TURN) == text.count("<|im_end|>") - 1


def test_what_changes_nothing_is_accepted(client):
    harmless = {
        "tools": [{"type": "custom", "custom": {"name": "f"}}],
        "tool_choice": "none",
        "functions": [],
        "response_format": {"type": "text"},
        "modalities": ["text"],
        "max_tokens": 10**12,
        "n": 1.0,
        "stop": None,
        "logit_bias": {},
        "store": True,
        "unheard_of": {"a": [1]},
    }
    assert chat(client, SUM, **harmless).choices == chat(client, SUM).choices


def test_a_reply_is_the_same_alone_and_among_others(client):
    def ask(number):
        question = [user(f"Count from {number} to {number + 9}. " * (1 + number % 3))]
        fields = {"temperature": 2, "seed": number, "max_tokens": 20 + number, "logprobs": True}
        return chat(client, question, **fields).choices

    alone = [ask(number) for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(8))) == alone


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body"),
    [(CHAT, {"messages": [user("1" * CONTEXT)]}), (TEXT, {"prompt": [5] * CONTEXT})],
)
def test_overflow_has_the_words_that_clients_know(post, path, body, stream):
    with pytest.raises(openai.BadRequestError) as refusal:
        post(path, body | {"stream": stream})
    assert refusal.value.code == "context_length_exceeded"
    assert f"maximum context length is {CONTEXT} tokens" in refusal.value.message


def test_a_limit_beyond_the_context_is_lowered(client):
    reply = complete(client, [5] * (CONTEXT - 3), max_tokens=64000, ignore_eos=True)
    assert reply["usage"]["total_tokens"] == CONTEXT
    assert reply["choices"][0]["finish_reason"] == "length"


def test_a_waiting_stream_is_kept_alive_and_told_of_a_failure(start_server):
    server = start_server("--lanes", 1, "--drain-timeout", 0, *LONG_CONTEXT)
    with Wire(server) as running, connect(server) as client:
        running.send("POST", TEXT, ENDLESS)
        server.wait_for_metrics(lanes_used=1)
        # It gets the lane as the other is ended, and must not finish before it is ended too.
        stream = client.chat.completions.create(
            model="any name", messages=SUM, stream=True, extra_body={"ignore_eos": True}
        )
        assert next(stream).choices[0].delta.role == "assistant"
        (alive,) = ChatCompletionChunk.model_validate(next(stream).to_dict(), strict=True).choices
        assert (alive.delta.to_dict(), alive.finish_reason) == ({}, None)
        server.process.terminate()
        with pytest.raises(openai.APIError, match="stopping"):
            list(stream)


def test_completions_take_every_form_of_prompt(client, cases):
    first, second = cases["code_short"], cases["code_class"]
    (text,) = texts(complete(client, first["text"]))
    (other,) = texts(complete(client, [second["text"]]))
    assert first["answer"].startswith(text) and second["answer"].startswith(other)
    assert texts(complete(client, first["prompt_ids"])) == [text]

    reply = complete(client, [first["prompt_ids"], second["text"]], n=2, seed=3)
    assert texts(reply) == [text, text, other, other]
    assert [choice["index"] for choice in reply["choices"]] == [0, 1, 2, 3]
    assert reply["usage"]["prompt_tokens"] == len(first["prompt_ids"] + second["prompt_ids"])
    assert (reply["usage"]["completion_tokens"], reply["seed"]) == (4 * 16, 3)


def test_each_prompt_of_a_list_reports_the_seed_that_it_drew(client):
    one, two = complete(client, [CODE, CODE], temperature=5)["choices"]
    assert one["text"] != two["text"]
    assert texts(complete(client, CODE, temperature=5, seed=two["seed"])) == [two["text"]]


def test_completions_do_not_split_reasoning(client, cases):
    case = cases["add_thinking"]
    reply = complete(client, case["text"], max_tokens=100)
    assert texts(reply) == [case["answer"].removesuffix("<|im_end|>")]


def test_scoring_as_the_evaluation_harness_does(client, cases):
    case = cases["add_thinking"]
    context, greedy = case["prompt_ids"], case["greedy_ids"][: case["answer_length"] - 1]
    prompts = [context + greedy, context + greedy[:5] + [LEAD_BYTE]]
    reply = complete(client, prompts, echo=True, logprobs=1, max_tokens=1, seed=1234)

    tables = [choice["logprobs"] for choice in reply["choices"]]
    for table, prompt, is_greedy in zip(tables, prompts, [True, False], strict=True):
        scores, tops = table["token_logprobs"], table["top_logprobs"]
        assert {len(column) for column in table.values()} == {len(prompt) + 1}
        assert scores[0] is None and tops[0] is None
        pairs = list(zip(scores, tops, strict=True))[len(context) : -1]
        assert all(score == max(top.values()) for score, top in pairs) == is_greedy

    drawn = complete(client, context, logprobs=0, max_tokens=100)["choices"][0]["logprobs"]
    assert tables[0]["token_logprobs"][len(context) :] == drawn["token_logprobs"]
    assert drawn["token_logprobs"] == pytest.approx(
        [row[0] for row in case["top_logprobs"][: len(greedy) + 1]], abs=0.01
    )


@pytest.mark.parametrize("max_tokens", [0, 5])
def test_echo_offsets_count_characters(client, max_tokens):
    prompt = 'city = "Reykjavík\u2028\x85\t\\"\nname ='
    fields = {"echo": True, "logprobs": 2, "max_tokens": max_tokens}
    reply = complete(client, prompt, **fields)
    (choice,) = reply["choices"]
    text, table = choice["text"], choice["logprobs"]
    assert text.startswith(prompt) and (text == prompt) == (max_tokens == 0)
    assert len(table["tokens"]) == reply["usage"]["total_tokens"]
    for token, offset in zip(table["tokens"], table["text_offset"], strict=True):
        assert not text[offset].isascii() if "bytes:" in token else text.startswith(token, offset)

    *chunks, last = completion_chunks(
        client, prompt, stream_options={"include_usage": True}, **fields
    )
    pieces = [chunk["choices"][0] for chunk in chunks]
    assert "".join(piece["text"] for piece in pieces) == text
    for name, column in table.items():
        assert [entry for piece in pieces for entry in piece["logprobs"][name]] == column
    assert [piece["finish_reason"] for piece in pieces] == [None] * (len(pieces) - 1) + ["length"]
    assert (last["choices"], last["usage"]) == ([], reply["usage"])


def test_a_leading_token_is_scored_from_but_not_echoed(start_server, pocket, tmp_path):
    folder = shutil.copytree(pocket / "target", tmp_path / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = TemplateProcessing(
        single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", 2026)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    server = start_server(model=folder)
    with connect(server) as client:
        (choice,) = complete(client, CODE, echo=True, logprobs=0, max_tokens=0)["choices"]
    assert choice["text"] == CODE
    encoded = tokenizer.encode(CODE)
    assert choice["logprobs"]["text_offset"] == [start for start, _ in encoded.offsets]
    for body, tokens in [
        ({"prompt": CODE}, encoded.ids),
        ({"prompt": CODE, "add_special_tokens": False}, encoded.ids[1:]),
        ({"content": CODE}, encoded.ids[1:]),
        ({"content": CODE, "add_special": True}, encoded.ids),
    ]:
        assert fetch(server, "POST", "/tokenize", body).json["tokens"] == tokens


def test_models(client, server):
    listing = json.loads(client.models.with_raw_response.list().content)
    (entry,) = listing["data"]
    model = Model.model_validate(entry, strict=True)
    assert listing["object"] == "list"
    assert model.max_model_len == model.context_length == CONTEXT
    assert client.models.retrieve(model.id).to_dict() == entry
    assert client.models.retrieve("any/name").to_dict() == entry | {"id": "any/name"}
    (codex,) = listing["models"]
    assert (codex["slug"], codex["context_window"]) == (model.id, CONTEXT)

    http = anthropic.DefaultHttpxClient(trust_env=False)
    with anthropic.Anthropic(base_url=server.url, api_key="none", http_client=http) as other:
        offered = list(other.models.list(limit=1000))
    assert [item.id for item in offered] == [model.id, f"anthropic/{model.id}"]
    assert offered[1].display_name == model.id
    assert offered[1].created_at.timestamp() == model.created


def test_tokenize_and_detokenize(post, tokenizer, cases):
    text = "Reykjavík <|im_end|>"
    as_tokens = post("/tokenize", {"content": text, "parse_special": True})["tokens"]
    assert as_tokens == tokenizer.encode(text).ids
    as_text = post("/tokenize", {"prompt": text, "return_token_strs": True})
    assert END_OF_TURN not in as_text["tokens"]
    assert as_text["count"] == len(as_text["tokens"]) == len(as_text["token_strs"])
    assert as_text["max_model_len"] == CONTEXT
    for tokens in (as_tokens, as_text["tokens"]):
        assert post("/detokenize", {"tokens": tokens}) == {"content": text, "prompt": text}

    pieces = post("/tokenize", {"content": "kí", "with_pieces": True})["tokens"]
    assert [entry["piece"] for entry in pieces] == ["k", [0xC3], [0xAD]]
    case = cases["capital_direct"]
    rendered = post("/tokenize", {"messages": case["messages"]} | DIRECT)
    assert rendered["tokens"] == case["prompt_ids"]


def test_half_a_surrogate_pair_reads_as_a_replacement(post):
    text = "\ud83d \ude00 \ud83d\U0001f600 \\ud83d \ud83d"
    tokens = post("/tokenize", {"content": text})["tokens"]
    mended = "\ufffd \ufffd \ufffd\U0001f600 \\ud83d \ufffd"
    assert post("/detokenize", {"tokens": tokens})["content"] == mended


def test_a_wide_or_deep_body_within_the_limits_is_read(post):
    wide = {f"key{number}": number for number in range(150_000)}
    deep = json.loads("[" * 63 + "]" * 63)
    assert post("/tokenize", wide | {"deep": deep, "content": "a"})["count"] == 1


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "not valid JSON"),
        (b'{"content": "secret', "not valid JSON"),
        (b'{"content": "secret\xff"}', "not valid JSON"),
        (b'{"content": "secret\\', "not valid JSON"),
        (b'{"content": "secret\\ud83d', "not valid JSON"),
        (b'{"content": "secret"} x', "not valid JSON"),
        (b'{"content": "secret", "n": 1e999}', "not valid JSON"),
        (b'["secret"]', "must be a JSON object"),
        (b'{"a":' + b"[" * 64 + b"]" * 64 + b"}", "more than 64 deep"),
        pytest.param(b"[" * 1_000_000, "more than 64 deep", id="brackets"),
        pytest.param(b'{"a":[' + b"0," * 4_000_000, "more than 4000000 values", id="zeros"),
    ],
)
def test_a_bad_body_is_refused_and_not_quoted(post, body, words):
    with pytest.raises(openai.BadRequestError) as refusal:
        post("/tokenize", body)
    assert words in refusal.value.message and "secret" not in refusal.value.message


CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
NONE_REQUIRED = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": []}}
BAD_FIELDS = [
    (CHAT, {"messages": None}, "messages"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": "hello"}, "messages"),
    (CHAT, {"messages": [None]}, "messages[0]"),
    (CHAT, {"messages": [{"content": "a"}]}, "messages[0].role"),
    (CHAT, {"messages": [*SUM, *SUM, user(3)]}, "messages[2].content"),
    (CHAT, {"messages": [user([{"type": "text"}])]}, "messages[0].content[0].text"),
    (CHAT, {"messages": [user([{"type": "smell"}])]}, "messages[0].content[0].type"),
    (CHAT, {"messages": [{"role": "function", "content": "a"}]}, "messages[0].role"),
    (CHAT, {"messages": [{"role": "user", "tool_calls": [CALL]}]}, "messages[0].tool_calls"),
    (
        CHAT,
        {"messages": [{"role": "assistant", "tool_calls": [{}]}]},
        "messages[0].tool_calls[0].function",
    ),
    (CHAT, {"messages": [*SUM, {"role": "robot", "content": "a"}]}, "messages[1].role"),
    (CHAT, {"messages": [{}] * 65537}, "messages"),
    (CHAT, {"tools": [TOOL] * 1025}, "tools"),
    (CHAT, {"tools": [TOOL] * 2}, "tools[1].function.name"),
    (CHAT, {"tools": [{"type": "custom"}]}, "tools[0].type"),
    *(
        (CHAT, {"tools": [{"function": {"name": name}}]}, "tools[0].function.name")
        for name in (None, "", "a>b", "a\nb", "a" * 257)
    ),
    (CHAT, {"functions": [TOOL["function"]]}, "functions"),
    (CHAT, {"tool_choice": "required"}, "tool_choice"),
    (CHAT, {"tool_choice": TOOL}, "tool_choice.function.name"),
    (CHAT, {"tools": [TOOL], "tool_choice": "any"}, "tool_choice"),
    (CHAT, {"tools": [TOOL], "tool_choice": NONE_REQUIRED}, "tool_choice.allowed_tools.tools"),
    (CHAT, {"max_think_tokens": -2}, "max_think_tokens"),
    (CHAT, {"response_format": {"type": "xml"}}, "response_format.type"),
    (
        CHAT,
        {"response_format": {"type": "json_schema", "json_schema": {}}},
        "response_format.json_schema.schema",
    ),
    (
        TEXT,
        {"response_format": {"type": "json_object", "schema": {"$ref": "#/a"}}},
        "response_format",
    ),
    (CHAT, {"guided_regex": "a+"}, "guided_regex"),
    (CHAT, {"modalities": ["text", "audio"]}, "modalities"),
    (CHAT, {"audio": {"voice": "alloy"}}, "audio"),
    (CHAT, {"model": 3}, "model"),
    (CHAT, {"temperature": -1}, "temperature"),
    (CHAT, {"temperature": "1"}, "temperature"),
    (CHAT, {"top_p": 1.5}, "top_p"),
    (CHAT, {"top_k": -2}, "top_k"),
    (CHAT, {"top_k": 1.5}, "top_k"),
    (CHAT, {"min_p": 2}, "min_p"),
    (CHAT, {"presence_penalty": 3}, "presence_penalty"),
    (CHAT, {"repetition_penalty": 0}, "repetition_penalty"),
    (CHAT, {"seed": 2**64}, "seed"),
    (CHAT, {"n": 0}, "n"),
    (CHAT, {"n": 10**10}, "n"),
    (CHAT, {"max_tokens": 0}, "max_tokens"),
    (CHAT, {"max_completion_tokens": -2}, "max_completion_tokens"),
    (CHAT, {"min_tokens": 4}, "min_tokens"),
    (CHAT, {"stop": ["a", 1]}, "stop[1]"),
    (CHAT, {"stop": ["a" * 4096] * 3, "n": 100}, "stop"),
    (CHAT, {"stop": ["a"] * 257}, "stop"),
    (CHAT, {"stop": "a" * 4097}, "stop"),
    (CHAT, {"stop": ["a", "a" * 4097]}, "stop[1]"),
    (CHAT, {"logit_bias": {"1": 1, "01": 2}}, "logit_bias"),
    (CHAT, {"logit_bias": {"word": 1}}, "logit_bias"),
    (CHAT, {"logit_bias": {"99999": 1}}, "logit_bias"),
    (CHAT, {"logit_bias": {"5": 101}}, "logit_bias.5"),
    (CHAT, {"top_logprobs": 21}, "top_logprobs"),
    (CHAT, {"stream": "yes"}, "stream"),
    (CHAT, {"stream_options": {"include_usage": 1}}, "stream_options.include_usage"),
    (CHAT, {"reasoning_effort": "huge"}, "reasoning_effort"),
    (CHAT, {"chat_template_kwargs": []}, "chat_template_kwargs"),
    (CHAT, {"chat_template_kwargs": {"a": "a" * 65536}}, "chat_template_kwargs"),
    *(
        (CHAT, {"chat_template_kwargs": {key: False}}, f"chat_template_kwargs.{key}")
        for key in ("add_generation_prompt", "messages", "documents", "bos_token", "eos_token")
    ),
    (CHAT, {"continue_final_message": True}, "continue_final_message"),
    (CHAT, {"add_generation_prompt": False}, "add_generation_prompt"),
    (TEXT, {"prompt": None}, "prompt"),
    (TEXT, {"prompt": ""}, "prompt"),
    (TEXT, {"prompt": []}, "prompt"),
    (TEXT, {"prompt": [1, "a"]}, "prompt[1]"),
    (TEXT, {"prompt": [[1], [2, 99999]]}, "prompt[1][1]"),
    (TEXT, {"prompt": ["a"] * 129}, "prompt"),
    (TEXT, {"prompt": ["a"] * 65, "n": 2}, "n"),
    (TEXT, {"suffix": "a"}, "suffix"),
    (TEXT, {"best_of": 2}, "best_of"),
    (TEXT, {"logprobs": 21}, "logprobs"),
    (TEXT, {"prompt": [[300] * 800] * 2, "n": 64, "echo": True, "logprobs": 20}, "logprobs"),
    ("/tokenize", {"messages": None, "prompt": None}, "prompt"),
    ("/tokenize", {"tools": [3]}, "tools[0]"),
    ("/detokenize", {}, "tokens"),
    ("/detokenize", {"tokens": [-1]}, "tokens[0]"),
]


@pytest.mark.parametrize(("path", "fields", "name"), BAD_FIELDS)
def test_a_bad_field_is_named(post, path, fields, name):
    with pytest.raises(openai.BadRequestError) as refusal:
        post(path, {"messages": SUM, "prompt": CODE} | fields)
    assert (refusal.value.param, refusal.value.type) == (name, "invalid_request_error")
    assert refusal.value.body["message"].startswith(f"{name} ")
