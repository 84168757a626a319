"""Where a prompt's turns and anchors lie, against where later prompts do part from it."""

import itertools
import os
import random
import shutil

import pytest

SLACK = 16  # tokens
WORDS = [
    "the",
    "file",
    "def f():",
    "42",
    ".",
    "é",
    "e\u0301",
    "你好",
    "\n",
    "<think>",
    "<|im_end|>",
]
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Does a thing. " * 40}}
    for name in ("read", "write")
]
# No control tokens, no reasoning, and the tools after the system text.
PLAIN = """{% for m in messages %}### {{ m.role }}
{{ m.content }}
{% if loop.first and tools %}{{ tools | tojson }}
{% endif %}{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>
{% endfor %}{% endfor %}### assistant
"""


@pytest.fixture(params=[None, PLAIN], ids=["pocket", "plain"])
def lay_out(request, probe, pocket, tmp_path):
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(pocket / "target" / name, tmp_path)
    (tmp_path / "model.safetensors").symlink_to(pocket / "target" / "model.safetensors")
    if request.param:
        (tmp_path / "chat_template.jinja").write_text(request.param)
    return lambda requests: probe(tmp_path, [each | {"layout": True} for each in requests])


def text(rng, size=20):
    return " ".join(["So", *rng.choices(WORDS[:-2] * 9 + WORDS, k=size), rng.choice(WORDS[:5])])


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def shared(one, other):
    return len(os.path.commonprefix([one["ids"], other["ids"]]))


def serves(earlier, later, common):
    reach = shared(earlier, later)
    places = [*earlier["anchors"], len(earlier["ids"])]
    return any(common - SLACK <= place <= reach for place in places)


def as_sent(history, reasoning):
    """With the reasoning of all replies, of those since the last question, or of none."""
    question = max(n for n, message in enumerate(history) if message["role"] == "user")
    first = {"all": 0, "recent": question, "none": len(history)}[reasoning]
    return [
        {key: value for key, value in message.items() if key != "reasoning_content" or n >= first}
        for n, message in enumerate(history)
    ]


def agent_requests(rng, notes, reasoning):
    history = [turn("system", text(rng, 60))]
    for _ in range(4):
        history.append(turn("user", text(rng)))
        for calls in [*rng.choices([1, 2], k=rng.randint(0, 3)), 0]:
            note = [] if notes == "none" else [turn("system", text(rng))]
            yield as_sent(history, reasoning) + note
            history += note if notes == "lasting" else []
            ids = [f"{len(history)}-{n}" for n in range(calls)]
            function = {"name": "read", "arguments": {"path": text(rng)}}
            reply = turn("assistant", text(rng), reasoning_content=text(rng))
            history.append(reply | {"tool_calls": [{"id": id, "function": function} for id in ids]})
            history += [turn("tool", text(rng), tool_call_id=id) for id in ids]


@pytest.mark.parametrize("notes", ["none", "lasting", "passing"])
def test_each_prompt_has_an_anchor_where_the_next_parts(lay_out, notes):
    rng = random.Random(1)
    for reasoning, thinking, keep in itertools.product(["all", "recent", "none"], *[[0, 1]] * 2):
        fixed = {"tools": TOOLS, "thinking": bool(thinking)}
        fixed["variables"] = {"preserve_thinking": bool(keep)}
        sent = [fixed | {"messages": each} for each in agent_requests(rng, notes, reasoning)]
        prompts = lay_out(sent)
        for n, (last, prompt) in enumerate(itertools.pairwise(prompts), 1):
            common = max(shared(earlier, prompt) for earlier in prompts[:n])
            # The last prompt's own, since the cache lets go of those that a prompt passes.
            assert serves(last, prompt, common), (reasoning, thinking, keep, n)
            assert len(prompt["anchors"]) <= (4 if notes == "passing" else 3)
            # Only reasoning that is dropped may take a prompt back beyond the last turn.
            if keep and reasoning != "recent" and notes != "passing":
                assert common >= len(last["ids"]) - SLACK


def test_new_conversations_share_the_system_text_and_the_tools(lay_out):
    rng = random.Random(2)

    def opening(system, tools=TOOLS):
        return {"messages": [turn("system", system), turn("user", text(rng))], "tools": tools}

    for _ in range(10):
        system = text(rng, 400)
        sent = [opening(system), opening(system), opening(system + "s. " + text(rng))]
        first, *others = lay_out([*sent, opening("Other " + system)])
        assert len(first["anchors"]) == 3
        for other in others:
            common = shared(first, other)
            assert common < SLACK or serves(first, other, common)
    assert len(lay_out([opening(system, tools=[])])[0]["anchors"]) == 2


def test_kept_reasoning_needs_no_anchor(probe, pocket):
    messages = [turn("user", "A"), turn("assistant", "B", reasoning_content="C")] * 2
    messages.append(turn("tool", "D"))
    dropped, kept = probe(
        pocket / "target",
        [
            {"messages": messages, "variables": {"preserve_thinking": keep}, "layout": True}
            for keep in (False, True)
        ],
    )
    assert dropped["anchors"] == [dropped["turns"][2], dropped["turns"][4]]
    assert kept["anchors"] == [kept["turns"][4]]
    opener = kept["ids"][0]
    assert [0, *kept["turns"]] == [n for n, token in enumerate(kept["ids"]) if token == opener]


def test_an_edit_is_traced_to_its_message(lay_out):
    rng = random.Random(3)
    *_, messages = agent_requests(rng, "lasting", "all")
    messages.insert(1, turn("developer", text(rng)))
    messages.append(turn("assistant", text(rng)))

    def edited(n):
        content = messages[n]["content"]
        middle = content.index(" ", len(content) // 3)
        change = {"content": content[:middle] + " changed" + content[middle:]}
        return [*messages[:n], messages[n] | change, *messages[n + 1 :]]

    versions = [messages, *map(edited, range(len(messages)))]
    first, *others = lay_out({"messages": m, "tools": TOOLS, "continue": True} for m in versions)
    for n, other in enumerate(others):
        common = shared(first, other)
        assert other["starts"] == sorted(other["starts"], key=lambda start: start[0])
        assert [message for token, message in other["starts"] if token <= common][-1] == n
