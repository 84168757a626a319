"""Agents' traffic, and how much of it the engine has to read."""

import json
import random
from os.path import commonprefix

from agent_cases import turn
from apis import Chat, Messages, function
from cache_cases import ask, prose

TOOLS = [function("Read", path="string"), function("Bash", command="string")]
TURNS = 30
# For about ten checkpoints, far fewer than the traffic makes.
BUDGET = "--cache-memory", "24MiB", "--cache-host-memory", "4MiB"


def step(number, words):
    """A thought, a call and its result."""
    arguments = json.dumps({"path": f"file{number}"})
    call = {"id": f"call{number}", "function": {"name": "Read", "arguments": arguments}}
    return [
        turn("assistant", "")
        | {"reasoning_content": prose(f"why{number}", 12), "tool_calls": [call]},
        turn("tool", prose(number, words)) | {"tool_call_id": call["id"]},
    ]


def main_turns():
    """Each request's history, in Chat's form. A question drops the reasoning since the last."""
    chance = random.Random(1)
    history = [turn("system", prose("system", 200)), turn("user", prose("first", 30))]
    for number in range(TURNS):
        yield history
        if number in (4, 5, 11, 14, 22, 27):
            answer = turn("assistant", prose(f"answer{number}", 20)) | {
                "reasoning_content": "Done."
            }
            history = [*history, answer, turn("user", prose(f"question{number}", 15))]
        else:
            history = history + step(number, chance.randrange(5, 60))
        if chance.random() < 0.4:
            history = [*history, turn("system", f"{TURNS - number} turns are left.")]


def side_requests(number):
    """A title after each turn, and after some a sub-agent's short life."""
    yield [turn("system", "Name the topic."), turn("user", prose(f"title{number}", 60))], []
    if number % 4 == 2:
        history = [turn("system", prose("helper", 60)), turn("user", prose(f"task{number}", 40))]
        for more in range(3):
            yield history, TOOLS[:1]
            history = history + step(f"{number}.{more}", 30)


def as_messages(message):
    if message["role"] == "tool":
        result = {"tool_use_id": message["tool_call_id"], "content": message["content"]}
        return [turn("user", [{"type": "tool_result"} | result])]
    blocks = [{"type": "text", "text": message["content"]}]
    if thought := message.get("reasoning_content"):
        blocks.insert(0, {"type": "thinking", "thinking": thought, "signature": "s"})
    for call in message.get("tool_calls", []):
        name, arguments = call["function"].values()
        blocks.append(
            {"type": "tool_use", "id": call["id"], "name": name, "input": json.loads(arguments)}
        )
    return [turn(message["role"], blocks)]


def as_responses(message):
    if message["role"] == "tool":
        output = {"call_id": message["tool_call_id"], "output": message["content"]}
        return [{"type": "function_call_output"} | output]
    items = [turn(message["role"], message["content"])]
    if thought := message.get("reasoning_content"):
        items.insert(0, {"type": "reasoning", "summary": [{"text": thought}]})
    for call in message.get("tool_calls", []):
        items.append({"type": "function_call", "call_id": call["id"]} | call["function"])
    return items


def send(api, history, tools):
    billing = f"x-anthropic-billing-header: cc_version=2.1; cch={random.getrandbits(20):05x};"
    (system, *rest), fields = history, {"limit": 2, "enable_thinking": True}
    if isinstance(api, Chat):
        return api.ask([turn("system", billing), *history], tools, **fields)
    if isinstance(api, Messages):
        texts = billing, system["content"]
        mark = {"cache_control": {"type": "ephemeral"}}
        fields["system"] = [{"type": "text", "text": text} | mark for text in texts]
    else:
        fields["instructions"] = system["content"]
    convert = as_messages if isinstance(api, Messages) else as_responses
    return api.ask([entry for message in rest for entry in convert(message)], tools, **fields)


def test_each_turn_of_an_agent_reads_little_more_than_what_is_new(start_server, kind):
    server = start_server("--context", 8192, *BUDGET)
    earlier = [[]]

    def excess(history, tools):
        """The tokens read, beyond those that follow the longest prefix that was seen before."""
        body = Chat.fields(tools, None, False, None) | {"messages": history}
        prompt = ask(server, body, path="/tokenize")["tokens"]
        new = len(prompt) - max(len(commonprefix([prompt, other])) for other in earlier)
        earlier.append(prompt)
        before = server.tokens_read()
        reply = send(api, history, tools)
        read = server.tokens_read() - before
        assert (reply.prompt_tokens, reply.cached_tokens) == (len(prompt), len(prompt) - read)
        return read - new

    with kind.connect(server) as client:
        api = kind(client, streamed=True)
        excesses = []
        for number, history in enumerate(main_turns()):
            excesses.append(excess(history, TOOLS))
            for side in side_requests(number):
                excess(*side)
        print(f"read beyond the new ones: {excesses}")
        assert max(excesses) <= 128
        first_title = send(api, *next(side_requests(0)))
        assert first_title.cache["evicted_tokens"] > 0, "the budget held everything"


def test_an_edit_late_in_a_long_prompt_reads_little_of_what_precedes_it(start_server):
    server = start_server("--context", 8192)
    text = prose("document", 6000)
    at = len(text) * 9 // 10
    bodies = [
        {"messages": [turn("user", each)], "max_tokens": 1}
        for each in (text, f"{text[:at]} (edited) {text[at:]}")
    ]
    original, edited = (ask(server, body, path="/tokenize")["tokens"] for body in bodies)
    shared = len(commonprefix([original, edited]))
    assert shared > 2 * 2048
    _, reply = (ask(server, body, path="/v1/chat/completions") for body in bodies)
    read = len(edited) - reply["cache"]["reused_tokens"]
    server.wait_until(lambda: server.tokens_read() == len(original) + read)
    before_edit = read - (len(edited) - shared)
    print(f"an edit at {shared} of {len(original)} tokens read {before_edit} before it")
    assert before_edit <= 2048
    assert reply["cache"]["first_difference"] == {"token": shared, "message": 0}
