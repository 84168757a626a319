"""Tool calls: what holds on all three APIs."""

from itertools import groupby

import jsonschema
import pytest
from agent_cases import SUM, SUM_ANSWER, turn
from apis import FORECAST, WEATHER, Chat, Messages, Responses, function

ONE = "What is the weather in Paris?"
TWO = "What is the weather in Paris and Oslo?"
PARIS, OSLO = (("get_weather", {"city": city}) for city in ("Paris", "Oslo"))


def test_a_loop_of_calls_results_and_answer(api, apis):
    def loop(api):
        history = [turn("user", TWO)]
        first = api.ask(history, [WEATHER], enable_thinking=True)
        # Out of order: only the ids say which is which.
        results = [(first.ids[1], "3°C, windy"), (first.ids[0], "21°C, sunny")]
        history += first.history + api.results(results)
        return first, api.ask(history, [WEATHER], enable_thinking=True)

    first, second = loop(api)
    assert (first.calls, first.text, first.finish) == ([PARIS, OSLO], "", "calls")
    assert first.reasoning == "I need to call get_weather and get_weather."
    assert second.text == "The tool returned: 21°C, sunny\nThe tool returned: 3°C, windy"
    assert (second.calls, second.finish) == ([], "stop")
    again = loop(apis[Chat, False])
    assert (first, second) == again
    assert len({*first.ids, *again[0].ids}) == 4


def test_arguments_have_their_types(api):
    reply = api.ask("Give me the forecast for Lima for 5 days in Celsius.", [WEATHER, FORECAST])
    assert reply.calls == [("get_forecast", {"city": "Lima", "days": 5, "metric": True})]


@pytest.mark.parametrize("streamed", [False])
def test_the_choice_overrules_the_model(api):
    tools = [WEATHER, FORECAST]
    assert api.ask(SUM, tools, "auto").text == SUM_ANSWER
    assert api.ask(SUM, tools, "required", limit=40).calls
    assert api.ask(ONE, tools, "none", limit=40).calls == []
    assert api.ask(ONE, tools, "get_forecast", limit=40).calls[0][0] == "get_forecast"
    single = api.ask(TWO, tools, single=True)
    assert (single.calls, single.finish) == ([PARIS], "calls")


@pytest.mark.parametrize("kind", [Chat, Responses])
@pytest.mark.parametrize("streamed", [False])
def test_allowed_tools(api):
    def called(question, mode, *names):
        choice = api.allowed(mode, *names)
        reply = api.ask(question, [WEATHER, FORECAST], limit=40, tool_choice=choice)
        return {name for name, _ in reply.calls}

    assert called(ONE, "auto", "get_weather", "get_forecast") == {"get_weather"}
    assert called(ONE, "auto", "get_forecast") <= {"get_forecast"}
    assert called(SUM, "required", "get_forecast") == {"get_forecast"}
    assert called(SUM, "auto", "get_forecast") == called(ONE, "auto") == set()


@pytest.mark.parametrize("streamed", [False])
def test_only_a_strict_tool_is_held_to_its_schema(api):
    tool = function("get_weather", city={"enum": ["Lima", "Oslo"]})
    assert api.ask(ONE, [tool]).calls == [PARIS]
    [(_, arguments)] = api.ask(ONE, [tool | {"strict": True}]).calls
    jsonschema.validate(arguments, tool["parameters"])


@pytest.mark.parametrize("streamed", [False])
def test_no_schema_fails_a_tool(api):
    odd = {"not": {"$ref": "#/nowhere"}, "pattern": "(?<=a)(", "type": ["string", "null"]}
    tools = [function("get_weather", city=odd) | {"strict": True}, {"name": "rest"}]
    assert api.ask(ONE, tools, "get_weather", limit=60).calls[0][0] == "get_weather"


@pytest.fixture(scope="module")
def lengths(apis):
    """The tokens of one call and of two, without the stop token."""
    return [
        apis[Chat, False].ask(TWO, [WEATHER], single=single).tokens - 1 for single in (True, False)
    ]


def test_a_cut_call_is_never_whole_and_is_accepted_again(api, lengths):
    one, two = lengths
    for limit, calls in [(one, [PARIS]), (two - 8, [PARIS, ("get_weather", None)])]:
        reply = api.ask(TWO, [WEATHER], limit=limit)
        assert (reply.calls, reply.finish) == (calls, "cut")
    results = api.results([(call, "It was cut off.") for call in reply.ids])
    again = api.ask([turn("user", TWO), *reply.history, *results], [WEATHER], limit=1)
    assert again.prompt_tokens > reply.prompt_tokens + reply.tokens


def test_text_may_follow_a_call(api, lengths):
    reply = api.ask(ONE, [WEATHER], limit=lengths[0] + 1, ignore_eos=True)
    assert (reply.calls, reply.text) == ([PARIS], "<|im_end|>")
    api.ask([turn("user", ONE), *reply.history, *api.results([(reply.ids[0], "21")])], limit=1)


def test_chat_names_a_call_once(apis):
    chunks = apis[Chat, True].ask(TWO, [WEATHER]).events
    deltas = [call for c in chunks[:-1] for call in c["choices"][0]["delta"].get("tool_calls", [])]
    calls = [list(group) for _, group in groupby(deltas, lambda delta: delta["index"])]
    assert [first["index"] for first, *_ in calls] == [0, 1]
    for first, *later in calls:
        assert (first["type"], first["function"]["name"]) == ("function", "get_weather")
        assert len(later) > 1
        assert all({*d, *d["function"]} == {"index", "function", "arguments"} for d in later)
    assert apis[Chat, False].ask(ONE, [WEATHER]).history[0].content is None


@pytest.mark.parametrize(
    ("kind", "call"),
    [
        (Messages, ["content_block_start", "content_block_delta", "content_block_stop"]),
        (
            Responses,
            [
                "response.output_item.added",
                "response.function_call_arguments.delta",
                "response.function_call_arguments.done",
                "response.output_item.done",
            ],
        ),
    ],
)
def test_the_events_of_calls_come_in_order(apis, kind, call):
    events = apis[kind, True].ask(TWO, [WEATHER]).events
    places = ((e["type"], e.get("index", e.get("output_index"))) for e in events)
    found = [place for place, _ in groupby(places) if place[1] is not None]
    assert found == [(name, index) for index in (0, 1) for name in call]
