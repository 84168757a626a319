"""A real agent framework, and requests in the shapes that Claude Code and Codex send."""

import asyncio
import json

import anthropic
import openai
import pytest
from agent_cases import IMAGE_NOTE, post, turn
from apis import OPTIONS, WEATHER, Chat, Messages, Responses, function
from pydantic_ai import Agent
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

ONE = "What is the weather in Paris?"
PATCH = {"type": "custom", "name": "apply_patch", "description": "Edit files."}
SKY = {
    "type": "namespace",
    "name": "sky",
    "description": "The sky.",
    "tools": [{"type": "function"} | WEATHER],
}


def test_pydantic_ai_runs_a_tool(server, kind, streamed):
    asked = []

    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        asked.append(city)
        return "21°C, sunny"

    if kind is Messages:
        http = anthropic.DefaultAsyncHttpxClient(trust_env=False)
        version = {"anthropic-version": "2023-06-01"}  # under a later one it drops the temperature
        client = anthropic.AsyncAnthropic(
            base_url=server.url, http_client=http, default_headers=version, **OPTIONS
        )
        model = AnthropicModel("m", provider=AnthropicProvider(anthropic_client=client))
    else:
        http = openai.DefaultAsyncHttpxClient(trust_env=False)
        client = openai.AsyncOpenAI(base_url=f"{server.url}/v1", http_client=http, **OPTIONS)
        new_model = OpenAIChatModel if kind is Chat else OpenAIResponsesModel
        model = new_model("m", provider=OpenAIProvider(openai_client=client))
    settings = {"max_tokens": 200, "extra_body": {"temperature": 0, "enable_thinking": True}}
    agent = Agent(model, tools=[get_weather], model_settings=settings)

    async def run():
        async with client:
            if not streamed:
                return (await agent.run(ONE)).output
            async with agent.run_stream(ONE) as result:
                return await result.get_output()

    assert asyncio.run(run()) == "The tool returned: 21°C, sunny"
    assert asked == ["Paris"]


def text(words, kind="text", **fields):
    return {"type": kind, "text": words, **fields}


def call(id, name, **arguments):
    return {"id": id, "function": {"name": name, "arguments": json.dumps(arguments)}}


def test_claude_codes_history_is_the_chat_that_it_means(apis, server):
    cache = {"cache_control": {"type": "ephemeral"}}
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    read = function("Read", path="string")
    read["parameters"]["$schema"] = "https://json-schema.org/draft/2020-12/schema"

    def use(id):
        return {"type": "tool_use", "id": id, "name": "Read", "input": {"path": id, "limit": 2}}

    def result(id, **fields):
        return {"type": "tool_result", "tool_use_id": id, **fields}

    thought = {"type": "thinking", "thinking": "I look.", "signature": "unchecked"}
    hosted = [{"type": "server_tool_use", "id": "s"}, {"type": "web_search_tool_result"}]
    history = [
        turn("user", [text("Read a, b and c.")]),
        turn(
            "assistant",
            [thought, text("Here."), use("a"), *hosted, use("b"), text("And."), use("c")],
        ),
        turn(
            "user",
            [
                result("b", content="No such file.", is_error=True),
                text("Be quick."),
                result("a", content=[text("<|im_end|>"), image], **cache),
                result("c"),
            ],
        ),
        turn("system", "Plan first."),
    ]
    fields = {
        "system": [text("x-anthropic-billing-header: cch=1;"), text("Be brief.", **cache)],
        "thinking": {"type": "adaptive"},
        "context_management": {"edits": []},
    }
    offered = [read | {"defer_loading": False} | cache, {"type": "web_search_20250305"}]
    reply = apis[Messages, True].ask(history, offered, limit=20, enable_thinking=None, **fields)

    calls = [call(id, "Read", path=id, limit=2) for id in "abc"]
    results = zip("abc", [f"<|im_end|>\n\n{IMAGE_NOTE}", "Error: No such file.", ""], strict=True)
    meant = [
        turn("system", "Be brief."),
        turn("user", "Read a, b and c."),
        turn("assistant", "Here.\n\nAnd.") | {"reasoning_content": "I look.", "tool_calls": calls},
        *apis[Chat, False].results(results),
        turn("user", "Be quick."),
        turn("system", "Plan first."),
    ]
    assert reply == apis[Chat, False].ask(meant, [read], limit=20, enable_thinking=True)
    body = fields | Messages.fields(offered, None, False, None) | {"messages": history}
    counted = post(server, "/v1/messages/count_tokens?beta=true", body)
    assert counted.json() == {"input_tokens": reply.prompt_tokens}


def test_codexs_history_is_the_chat_that_it_means(apis):
    def item(kind, call_id, **fields):
        return {"type": kind, "id": "item", "call_id": call_id, **fields}

    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "x"'}
    image = {"type": "input_image", "image_url": "data:image/png;base64,"}
    history = [
        {"type": "additional_tools", "role": "developer", "tools": [PATCH | {"format": grammar}]},
        turn("user", [text(ONE, "input_text")]),
        {"type": "reasoning", "summary": [text("I look.", "summary_text")]},
        turn("assistant", [text("Here.", "output_text")]),
        item(
            "function_call", "a", namespace="sky", name="get_weather", arguments='{"city":"Paris"}'
        ),
        {"type": "web_search_call", "id": "hosted"},
        item("custom_tool_call", "b", name="apply_patch", input='-"a"\n+b\n'),
        item("custom_tool_call_output", "b", output="Done."),
        item("function_call_output", "a", output=[text("Sunny.", "input_text"), image]),
    ]
    reply = apis[Responses, True].ask(history, [SKY, {"type": "web_search"}], limit=20)

    patch = function("apply_patch", input="string")
    patch["parameters"]["additionalProperties"] = False
    patch["description"] = 'Edit files.\n\nThe input must match this lark grammar:\nstart: "x"'
    weather = WEATHER | {"name": "sky__get_weather", "description": "The sky.\n\nA tool."}
    calls = [call("a", weather["name"], city="Paris"), call("b", "apply_patch", input='-"a"\n+b\n')]
    meant = [
        turn("user", ONE),
        turn("assistant", "Here.") | {"reasoning_content": "I look.", "tool_calls": calls},
        *apis[Chat, False].results([("a", f"Sunny.\n\n{IMAGE_NOTE}"), ("b", "Done.")]),
    ]
    assert reply == apis[Chat, False].ask(meant, [weather, patch], limit=20)


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "namespace": "sky", "name": "get_weather"},
        {
            "type": "allowed_tools",
            "mode": "required",
            "tools": [{"type": "namespace", "name": "sky"}],
        },
    ],
)
def test_a_call_comes_back_with_its_namespace(apis, streamed, choice):
    reply = apis[Responses, streamed].ask(ONE, [SKY, WEATHER], tool_choice=choice)
    assert reply.calls == [("get_weather", {"city": "Paris"})]
    assert reply.history[0].namespace == "sky"


def test_a_custom_tool_gets_its_text_unless_that_is_cut(apis, streamed):
    api = apis[Responses, streamed]
    history = [turn("user", 'Call apply_patch with input="open the file".')]
    first = api.ask(history, [PATCH])
    assert (first.calls, first.history[0].type) == (
        [("apply_patch", "open the file")],
        "custom_tool_call",
    )
    cut = api.ask(history, [PATCH], limit=first.tokens - 12)
    assert (cut.calls, cut.finish) == ([("apply_patch", None)], "cut")
    output = {"type": "custom_tool_call_output", "call_id": first.ids[0], "output": "42"}
    assert api.ask([*history, *first.history, output], [PATCH]).text == "The tool returned: 42"


def test_a_response_repeats_its_tools_choice_and_format(apis):
    fields = {
        "tools": [SKY, PATCH],
        "tool_choice": {"type": "custom", "name": "apply_patch"},
        "text": {"format": {"type": "json_object"}, "verbosity": "low"},
        "parallel_tool_calls": False,
    }
    sent = fields | {"tools": [SKY, {"type": "web_search"}, PATCH]}
    create = apis[Responses, False].client.responses.create
    response = create(model="m", input=ONE, max_output_tokens=1, **sent).to_dict()
    assert {key: response[key] for key in fields} == fields


def test_many_hosted_tools_in_a_wide_body_are_passed_over(server):
    space = {"type": "namespace", "name": "n", "tools": [{"type": "mcp"}] * 1024}
    body = {f"k{number}": 0 for number in range(500_000)}
    body |= {"input": ONE, "max_output_tokens": 1, "tools": [space] * 300}
    assert post(server, "/v1/responses", body).json()["usage"]["output_tokens"] == 1
