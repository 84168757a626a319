"""Shapes of request that real clients were seen to send, in words of our own."""

import json

import pytest
from agent_cases import SUM, post, turn

RULES = " ".join(f"Rule {number} is to be brief." for number in range(40))
HOSTED_SEARCH = {"type": "tool_search_tool_regex_20251119", "name": "search"}


def tool(name, **fields):
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    return {"name": name, "input_schema": schema, **fields}


FINDER = tool("find_tools")
WEATHER = tool("get_weather", defer_loading=True)
DEFINITION = json.dumps(
    {
        "type": "function",
        "function": {"name": "get_weather", "parameters": WEATHER["input_schema"]},
    },
    separators=(",", ":"),
)


def found(content):
    """A search for tools, and its result."""
    call = {"type": "tool_use", "id": "a", "name": "find_tools", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": content}
    return [turn("assistant", [call]), turn("user", [result])]


def announced(content):
    return [turn("assistant", "Yes."), turn("user", "Go on."), turn("system", content)]


def change(kind):
    return [{"type": kind, "tool": {"type": "tool_reference", "name": "get_weather"}}]


REFERENCE = [{"type": "tool_reference", "tool_name": "get_weather"}]
LOADS = {"search": found(REFERENCE), "addition": announced(change("tool_addition"))}


def send(server, messages, tools, route="", **fields):
    body = {"messages": messages, "tools": tools, "max_tokens": 1, "temperature": 0} | fields
    response = post(server, f"/v1/messages{route}", body)
    assert response.status_code == 200, response.text
    return response.json()


def count(server, later, *tools):
    return send(server, [turn("user", SUM), *later], tools, "/count_tokens")["input_tokens"]


@pytest.mark.parametrize("how", LOADS)
def test_loading_a_tool_keeps_the_cached_conversation(server, how):
    start, fields = [turn("user", RULES)], {"cache_salt": f"loading by {how}"}
    send(server, start, [FINDER], **fields)
    cache = send(server, start + LOADS[how], [FINDER, WEATHER], **fields)["cache"]
    size = send(server, start, [FINDER], "/count_tokens")["input_tokens"]
    assert cache["reused_tokens"] >= size - 128 > 128


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ([], []),
        (found(REFERENCE), found(DEFINITION)),
        (found(REFERENCE) * 2, found(DEFINITION) + found("get_weather")),
        (announced(change("tool_addition")), announced(f"Tool added: {DEFINITION}")),
        (announced(change("tool_removal")), announced("Tool removed: get_weather")),
    ],
    ids=["never", "once", "twice", "added", "removed"],
)
def test_a_deferred_tool_is_defined_where_it_is_first_loaded(server, sent, meant):
    assert count(server, sent, FINDER, WEATHER) == count(server, meant, FINDER)


@pytest.mark.parametrize("others", [[], [FINDER, HOSTED_SEARCH]], ids=["alone", "hosted"])
def test_a_deferred_tool_that_nothing_can_load_is_listed(server, others):
    assert count(server, [], *others, WEATHER) == count(server, [], *others, tool("get_weather"))


def test_a_loaded_tool_can_be_called(server):
    question = turn("user", "What is the weather in Paris?")
    history = [turn("user", "Hello"), *found(REFERENCE), turn("assistant", "Done."), question]
    choice = {"type": "tool", "name": "get_weather", "disable_parallel_tool_use": True}
    reply = send(server, history, [FINDER, WEATHER], max_tokens=60, tool_choice=choice)
    call = reply["content"][-1]
    assert (call["name"], call["input"]) == ("get_weather", {"city": "Paris"})


def test_a_tool_that_is_added_by_value_is_refused_by_its_field(server):
    block = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": WEATHER}}
    response = post(server, "/v1/messages", {"messages": [turn("user", SUM), *announced([block])]})
    assert response.status_code == 400
    assert "tool.type must be tool_reference" in response.json()["error"]["message"]
