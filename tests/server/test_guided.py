"""Structured output and thinking budgets, on all three APIs."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import anthropic
import jsonschema
import openai
import pytest
from agent_cases import SUM, SUM_REASONING, post, turn
from apis import FORECAST, WEATHER, Chat, Messages, function
from pydantic import BaseModel

SCHEMA = {
    "type": "object",
    "properties": {
        "sum": {"type": "integer", "minimum": 10, "maximum": 99},
        "unit": {"anyOf": [{"enum": ["m", "°C"]}, {"type": "null"}]},
        "words": {"type": "array", "items": {"$ref": "#/$defs/word"}, "minItems": 1, "maxItems": 2},
    },
    "required": ["sum", "unit", "words"],
    "additionalProperties": False,
    "$defs": {"word": {"type": "string", "pattern": "^[a-z]{2,6}$"}},
}
ONE = "What is the weather in Paris?"


@pytest.mark.parametrize(("streamed", "thinking"), [(False, False), (True, True)])
def test_the_schema_holds_for_the_answer_only(api, thinking):
    reply = api.ask(SUM, schema=SCHEMA, limit=400, enable_thinking=thinking)
    jsonschema.validate(json.loads(reply.text), SCHEMA)
    assert (reply.reasoning, reply.finish) == (SUM_REASONING if thinking else "", "stop")


@pytest.mark.parametrize("streamed", [False])
def test_a_schema_leaves_room_for_a_call(api):
    first = api.ask(ONE, [WEATHER], schema=SCHEMA)
    assert first.calls == [("get_weather", {"city": "Paris"})]
    history = [turn("user", ONE), *first.history, *api.results([(first.ids[0], "21")])]
    jsonschema.validate(json.loads(api.ask(history, [WEATHER], "none", schema=SCHEMA).text), SCHEMA)


@pytest.mark.parametrize("streamed", [False])
def test_json_object(api):
    wanted = {"type": "json_object"}
    for key in reversed(api.format_field.split(".")):
        wanted = {key: wanted}
    reply = api.ask('Repeat: {"size": 12}', **wanted)
    assert isinstance(json.loads(reply.text), dict)
    assert api.ask(SUM, limit=8, **wanted).text.lstrip().startswith("{")


def test_every_choice_of_a_completion_has_the_format(server):
    body = {"prompt": "size = ", "n": 3, "seed": 1, "temperature": 1, "max_tokens": 200}
    body["response_format"] = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
    texts = {choice["text"] for choice in post(server, "/v1/completions", body).json()["choices"]}
    assert len(texts) > 1
    for text in texts:
        jsonschema.validate(json.loads(text), SCHEMA)


def test_a_refused_schema_names_the_field_and_the_keyword(api):
    schema = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
    with pytest.raises((openai.BadRequestError, anthropic.BadRequestError)) as refusal:
        api.ask(SUM, schema=schema)
    message = refusal.value.response.json()["error"]["message"]
    assert message.startswith(f"{api.format_field} ") and "uniqueItems" in message


class Place(BaseModel):
    city: Literal["Paris", "Oslo"]
    sunny: bool


def test_the_sdks_parse_helpers(apis):
    sdk, claude = apis[Chat, False].client, apis[Messages, False].client
    shared = {"model": "m", "extra_body": {"temperature": 0, "enable_thinking": False}}
    ask = {"messages": [turn("user", ONE)], "max_tokens": 200} | shared
    place = sdk.chat.completions.parse(**ask, response_format=Place).choices[0].message.parsed
    assert isinstance(place, Place)
    assert sdk.responses.parse(**shared, input=ONE, text_format=Place).output_parsed == place
    assert claude.messages.parse(**ask, output_format=Place).parsed_output == place

    tools = [openai.pydantic_function_tool(Place, name="get_weather")]
    with sdk.chat.completions.stream(**ask, tools=tools) as stream:
        [call] = stream.get_final_completion().choices[0].message.tool_calls
    assert call.function.parsed_arguments.city == "Paris"
    [item] = sdk.responses.parse(**shared, input=ONE, tools=tools).output
    assert item.parsed_arguments == call.function.parsed_arguments


@pytest.mark.parametrize("streamed", [True])
def test_a_budget_closes_the_reasoning_and_the_answer_follows(api):
    free = api.ask(SUM, enable_thinking=True)
    assert api.ask(SUM, enable_thinking=True, max_think_tokens=free.reasoning_tokens) == free
    assert api.ask(SUM, enable_thinking=True, max_think_tokens=-1) == free
    held = api.ask(SUM, enable_thinking=True, max_think_tokens=8, schema=SCHEMA)
    start = api.ask(SUM, enable_thinking=True, limit=8).reasoning
    assert held.reasoning.startswith(start) and "Tens" not in held.reasoning
    assert 8 < held.reasoning_tokens < held.tokens
    jsonschema.validate(json.loads(held.text), SCHEMA)
    budget = {"type": "enabled", "budget_tokens": 8}
    assert api.ask(SUM, enable_thinking=None, thinking=budget, schema=SCHEMA) == held


def test_guided_replies_are_the_same_with_drafts_and_among_others(start_server, pocket):
    strict = function("get_weather", city={"enum": ["Lima", "Oslo"]}) | {"strict": True}
    cases = [
        (SUM, {"schema": SCHEMA}),
        (SUM, {"schema": SCHEMA, "enable_thinking": True, "temperature": 1, "seed": 3}),
        (SUM, {"enable_thinking": True, "max_think_tokens": 9}),
        (ONE, {"tools": [strict], "enable_thinking": True}),
        (ONE, {"tools": [WEATHER, FORECAST], "choice": "get_forecast"}),
        ("What is the weather in Paris and Oslo?", {"tools": [WEATHER], "single": True}),
    ]

    def replies(at_once, *flags):
        server = start_server(*flags)
        with Chat.connect(server) as client, ThreadPoolExecutor(at_once) as pool:
            ask = Chat(client, streamed=False).ask
            found = list(pool.map(lambda case: ask(case[0], limit=80, **case[1]), cases))
        return found, server.metrics()["lockstep_accepted_tokens_total"] > 0

    alone, drafted = replies(1, "--draft", "off")
    assert not drafted
    assert replies(4, "--draft", "mtp", "--draft-width", 4) == (alone, True)
    tree = "--draft", pocket / "dflash2", "--draft-width", 8, "--draft-branches", 4
    assert replies(4, *tree) == (alone, True)
