"""Prompts with tools, calls and results, against `jinja2` as `transformers` sets it up."""

import copy
import json
import random
import shutil

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

PIECES = [
    *(
        "get",
        "weather",
        "a b",
        "0",
        "é",
        "cre\u0300me",
        "你好",
        "🎉",
        "\u2028",
        "\u3000",
        "\xa0",
        "\x7f",
    ),
    *(" ", "\n", "\n\n", "\r\n", "\t", "\x00", "\x1c", '"', "'", "\\", "<&>", "{{ x }}", "{% y %}"),
    *("<think>", "</think>", "<tool_call>", "</parameter>", "</tool_response>", "<|im_end|>"),
]
NUMBERS = [0, -1, 2**63, -(2**63), 1.0, -0.0, 0.1, 1e15, 1e16, 1e-4, 1e-5, 5e-324, 1.5e300]


def some_text(rng):
    return "".join(rng.choices(PIECES, k=rng.randint(0, 5)))


def some_object(rng, depth):
    return {some_text(rng): some_value(rng, depth) for _ in range(rng.randint(0, 3))}


def some_value(rng, depth):
    makers = [
        lambda: some_text(rng),
        lambda: rng.choice([None, True, False, *NUMBERS]),
        lambda: rng.uniform(-1, 1) * 10 ** rng.randint(-20, 20),
        lambda: [some_value(rng, depth - 1) for _ in range(rng.randint(0, 3))],
        lambda: some_object(rng, depth - 1),
    ]
    return rng.choice(makers if depth else makers[:3])()


def some_tool(rng, name):
    kinds = ["string", "number", ["integer", "null"]]
    properties = {
        some_text(rng): {"type": rng.choice(kinds), "description": some_text(rng)}
        | {rng.choice(["default", "enum", "items"]): some_value(rng, 2)}
        for _ in range(rng.randint(0, 3))
    }
    parameters = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    members = [("description", some_text(rng)), ("parameters", parameters), ("strict", False)]
    members = [("name", name), *rng.sample(members, rng.randint(0, 3))]
    rng.shuffle(members)
    return {"type": "function", "function": dict(members)}


def turn(role, content="", **more):
    return {"role": role, "content": content, **more}


def call(id, arguments, name="f"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def result(id, content):
    return turn("tool", content, tool_call_id=id)


def some_conversation(rng):
    messages = [turn("system", some_text(rng))] * rng.randint(0, 1)
    for _ in range(rng.randint(1, 3)):
        messages.append(turn("user", some_text(rng)))
        for _ in range(rng.randint(0, 3)):
            reply = turn("assistant", some_text(rng))
            if reasoning := some_text(rng):
                reply["reasoning_content"] = reasoning
            ids = [f"{len(messages)}-{n}" for n in range(rng.randint(0, 3))]
            if ids:
                reply["tool_calls"] = [call(id, some_object(rng, 3), some_text(rng)) for id in ids]
            messages += [reply, *(result(id, some_text(rng)) for id in ids)]
    names = rng.sample(["get_weather", "météo", "mcp__a.b-c"], rng.randint(0, 3))
    request = {"messages": messages, "tools": [some_tool(rng, name) for name in names]}
    request["variables"] = rng.choice([{}, {"preserve_thinking": True}])
    return request | rng.choice([{}, {"thinking": True}, {"thinking": False}])


def as_a_client_sends_it(request, rng):
    """With arguments as strings, and each reply's results in any order."""
    sent = copy.deepcopy(request)
    messages = sent["messages"]
    for index, message in enumerate(messages):
        calls = message.get("tool_calls", [])
        for function in (each["function"] for each in calls):
            style = {"ensure_ascii": rng.random() < 0.5, "indent": rng.choice([None, 1])}
            function["arguments"] = json.dumps(function["arguments"], **style)
        results = slice(index + 1, index + 1 + len(calls))
        messages[results] = rng.sample(messages[results], len(calls))
    return sent


def jinja2_prompt(source, request):
    variables = {"enable_thinking": request["thinking"]} if "thinking" in request else {}
    variables |= request["variables"] | {"tools": request["tools"] or None}
    return render_jinja_template(
        [request["messages"]], chat_template=source, add_generation_prompt=True, **variables
    )[0][0]


def check_generated_conversations(probe, folder, count):
    rng = random.Random(1)
    source = (folder / "chat_template.jinja").read_text(encoding="utf-8")
    requests = [some_conversation(rng) for _ in range(count)]
    sent = [as_a_client_sends_it(request, rng) for request in requests]
    # With the spelling changed in the data, only the template's own control tokens are left.
    disarmed = json.loads(json.dumps(requests).replace("<|im_end|>", "<|im-end|>"))
    end = probe(folder, [{"text": "<|im_end|>", "controls": True}])[0]["ids"][0]
    for request, plain, got in zip(requests, disarmed, probe(folder, sent), strict=True):
        assert got.get("text") == jinja2_prompt(source, request), got.get("refusal")
        assert got["ids"].count(end) == jinja2_prompt(source, plain).count("<|im_end|>")


def test_generated_conversations(probe, pocket):
    check_generated_conversations(probe, pocket / "target", 500)


@pytest.fixture
def prompts(probe, pocket, tmp_path):
    """The prompt or the refusal for each conversation, under the pocket's template or another."""

    def render(*conversations, template=None, **more):
        folder = pocket / "target"
        if template:
            folder = tmp_path / "model"
            shutil.copytree(
                pocket / "target", folder, copy_function=shutil.copyfile, dirs_exist_ok=True
            )
            (folder / "chat_template.jinja").write_text(template)
        results = probe(folder, [{"messages": each, **more} for each in conversations])
        return [each.get("text") or each["refusal"] for each in results]

    return render


def calling(*calls):
    return [turn("user", "Q"), turn("assistant", reasoning_content="Why", tool_calls=list(calls))]


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("", {}),
        ("[1]", {}),
        ("nonsense", {}),
        ('{"b": 1, "a": [2, {"c": "x\\u00e', {"b": 1, "a": [2, {"c": "x"}]}),
        ('{"b": 1, "a": tr', {"b": 1}),
        ('{"b": 1, "a": 1e999}', {"b": 1}),
        ('{"b": 1} and more', {"b": 1}),
        ('{"b": "two\nlines", "a": 1,}', {"b": "two\nlines", "a": 1}),
        ('{"b": 1, "a": 2, "b": 3}', {"b": 3, "a": 2}),
    ],
)
def test_broken_arguments_render_as_far_as_they_go(prompts, given, meant):
    got, wanted = prompts(calling(call("1", given)), calling(call("1", meant)))
    assert got == wanted
    assert got.count("<parameter=") == len(meant)


def test_a_string_that_is_cut_anywhere_keeps_its_whole_characters(prompts):
    value = 'a"\\é🎉\nz'
    whole = json.dumps({"k": value})
    cuts = prompts(*(calling(call("1", whole[:end])) for end in range(7, len(whole))))
    shown = {text.split("<parameter=k>\n")[1].split("\n</parameter>")[0] for text in cuts}
    assert shown == {value[:end] for end in range(len(value) + 1)}


def test_no_size_of_arguments_is_refused(prompts):
    deep = '{"a": ' + "[" * 100000 + "]" * 100000 + ', "after": 1}'
    wide = json.dumps({f"k{n}": n for n in range(20000)})
    first, second = prompts(calling(call("1", deep)), calling(call("1", wide)))
    assert "[[null]]" in first
    assert "<parameter=after>" in first
    assert second.count("<parameter=") == 20000


def test_only_results_with_a_call_change_places(prompts):
    start = calling(call("1", {}), call("2", {}))
    between = [turn("system", "Note"), result("9", "Stray")]
    got, wanted = prompts(
        [*start, result("2", "Second"), *between, result("1", "First")],
        [*start, result("", "First"), *between, result("", "Second")],
    )
    assert got == wanted
    assert got.index("First") < got.index("Note") < got.index("Stray") < got.index("Second")


def test_a_late_system_message_changes_no_earlier_text(prompts):
    note = turn("system", "Note")
    messages = [*calling(call("1", {})), note, note, result("1", "Done"), note]
    messages += [*calling(call("2", {}))[1:], note, result("2", "Done")]
    texts = prompts(*(messages[:end] for end in range(1, len(messages) + 1)))
    for before, after in zip(texts, texts[1:], strict=False):
        assert after.startswith(before.removesuffix("<|im_start|>assistant\n<think>\n"))
    assert texts[-1].count("<system-note>") == 4


def test_many_late_system_messages_follow_a_long_question(prompts):
    question = turn("user", " " * 4_000_000 + "x")
    (text,) = prompts([question, *[turn("system", "a")] * 60_000])
    assert text.count("<system-note>") == 60_000


def test_results_repeat_a_name_only_if_a_tool_could_have_it(prompts):
    template = "{% for m in messages %}{{ m.content }}{{ m.name }}"
    template += "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}{% endfor %}"
    usual, long = prompts(
        *([*calling(call("1", {}, "n" * size)), result("1", "A")] for size in (256, 257)),
        template=template,
    )
    assert (usual.count("n" * 256), long.count("n" * 257)) == (2, 1)


def test_an_answer_that_quotes_the_end_of_thinking_stays_whole(prompts):
    answer = "Close it with `</think>` and go on."
    plain, after_reasoning = prompts(
        *(
            [turn("user", "Q"), turn("assistant", before + answer), turn("user", "More")]
            for before in ("", "<think>Why</think>")
        )
    )
    assert f"assistant\n{answer}<|im_end|>" in plain
    assert "Why" not in after_reasoning


def test_a_tool_loop_needs_no_question(prompts):
    loop = [*calling(call("1", {}))[1:], result("1", "Done"), turn("system", "Note")]
    got, wanted = prompts(loop, [turn("user"), *loop])
    assert got == wanted
    assert "Done" in got


def test_a_reply_with_calls_is_not_continued(prompts):
    messages = calling(call("1", {"a": 1}))
    assert prompts(messages, **{"continue": True}) == prompts(messages)


TOOL = {"type": "function", "function": {"name": "f"}}
ALTERNATING = """{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}
{{ raise_exception('Roles must alternate') }}{% endif %}[{{ m.content }}]{% endfor %}"""


def writing_calls(form):
    return (
        "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}"
        + form
        + "{% endfor %}{% endfor %}"
    )


def test_tools_need_a_template_whose_calls_can_be_read(prompts):
    def answer(template):
        return prompts([turn("user", "Q")], template=template, tools=[TOOL])[0]

    assert "has no place for them" in answer(ALTERNATING)
    assert "an unknown way" in answer(writing_calls("[CALL]{{ c.function | tojson }}"))
    readable = writing_calls("<tool_call>\n{{ c.function | tojson }}\n</tool_call>")
    assert answer(readable) == json.dumps([TOOL]) + "Q"


def test_calls_and_results_that_a_template_would_drop_become_text(prompts):
    messages = calling(call("1", '{"a": 1}'), call("2", "", "g"))
    messages += [result("2", "B"), result("1", "A"), turn("user", "More")]
    assert prompts(messages, template=ALTERNATING) == [
        '[Q][<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>\n\n'
        '<tool_call>\n{"name": "g", "arguments": {}}\n</tool_call>]'
        "[<tool_response>\nA\n</tool_response>\n\n<tool_response>\nB\n</tool_response>\n\nMore]"
    ]
