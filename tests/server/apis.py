"""The three APIs behind one interface, each through its official SDK, streamed or not.

Every response and event is validated strictly against the SDK's types, and a stream's result is
what the SDK's own accumulator makes of it.
"""

import json
from dataclasses import dataclass, field

import anthropic
import openai
from agent_cases import turn
from anthropic.types import Message, RawMessageStreamEvent
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

MESSAGE_EVENT = TypeAdapter(RawMessageStreamEvent)
RESPONSE_EVENT = TypeAdapter(ResponseStreamEvent)
OPTIONS = {"api_key": "none", "max_retries": 0, "timeout": 60}


def openai_client(server):
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{server.url}/v1", http_client=http, **OPTIONS)


def anthropic_client(server):
    http = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(base_url=server.url, http_client=http, **OPTIONS)


def function(name, **properties):
    """A tool in no API's form. Each property is a schema, or the name of a type."""
    schemas = {k: {"type": v} if isinstance(v, str) else v for k, v in properties.items()}
    parameters = {"type": "object", "properties": schemas, "required": list(schemas)}
    return {"name": name, "description": "A tool.", "parameters": parameters}


WEATHER = function("get_weather", city="string")
FORECAST = function("get_forecast", city="string", days="integer", metric="boolean")


@dataclass
class Reply:
    """Two are equal if the model did the same."""

    reasoning: str
    text: str
    calls: list  # names and arguments, which are None if the client could not take them for whole
    finish: str  # "stop", "calls" or "cut"
    prompt_tokens: int
    tokens: int
    reasoning_tokens: int
    ids: list = field(compare=False)
    history: list = field(compare=False)  # to send back
    events: list = field(compare=False)
    cached_tokens: int = field(compare=False)
    cache: dict = field(compare=False)


def whole(arguments):
    try:
        return json.loads(arguments)
    except json.JSONDecodeError:
        return None


def whole_input(usage):
    """The size of a prompt, from the usage of Messages."""
    return usage.input_tokens + usage.cache_creation_input_tokens + usage.cache_read_input_tokens


class Api:
    def __init__(self, client, streamed):
        self.client, self.streamed = client, streamed

    def ask(self, history, tools=(), choice=None, single=False, schema=None, limit=200, **extra):
        """`choice` is "auto", "none", "required" or a tool's name. `extra` goes in as it is."""
        history = [turn("user", history)] if isinstance(history, str) else history
        body = {"temperature": 0, "enable_thinking": False}
        body |= self.fields(tools, choice, single, schema) | extra
        return self.send(history, limit, {k: v for k, v in body.items() if v is not None})


class Chat(Api):
    format_field = "response_format"
    connect = staticmethod(openai_client)

    @staticmethod
    def fields(tools, choice, single, schema):
        named = {"type": "function", "function": {"name": choice}}
        wanted = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        return {
            "tools": [{"type": "function", "function": tool} for tool in tools],
            "tool_choice": choice if choice in (None, "auto", "none", "required") else named,
            "parallel_tool_calls": not single,
            "response_format": schema and wanted,
        }

    def allowed(self, mode, *names):
        tools = [{"type": "function", "function": {"name": name}} for name in names]
        return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}

    def results(self, results):
        return [turn("tool", text) | {"tool_call_id": call} for call, text in results]

    def send(self, history, limit, body):
        create = self.client.chat.completions.with_raw_response.create
        asked = {"model": "m", "messages": history, "max_tokens": limit, "extra_body": body}
        events = []
        if self.streamed:
            state = ChatCompletionStreamState()
            for chunk in create(
                **asked, stream=True, stream_options={"include_usage": True}
            ).parse():
                events.append(chunk.to_dict())
                state.handle_chunk(ChatCompletionChunk.model_validate(events[-1], strict=True))
            reply = state.current_completion_snapshot
        else:
            content = create(**asked).http_response.content
            reply = ChatCompletion.model_validate_json(content, strict=True)
        message, usage = reply.choices[0].message, reply.usage
        calls = message.tool_calls or []
        return Reply(
            getattr(message, "reasoning_content", ""),
            message.content or "",
            [(call.function.name, whole(call.function.arguments)) for call in calls],
            {"stop": "stop", "tool_calls": "calls", "length": "cut"}[
                reply.choices[0].finish_reason
            ],
            usage.prompt_tokens,
            usage.completion_tokens,
            usage.completion_tokens_details.reasoning_tokens,
            [call.id for call in calls],
            [message],
            events,
            usage.prompt_tokens_details.cached_tokens,
            events[-1]["cache"] if self.streamed else reply.cache,
        )


class Responses(Api):
    format_field = "text.format"
    connect = staticmethod(openai_client)

    @staticmethod
    def fields(tools, choice, single, schema):
        named = {"type": "function", "name": choice}
        return {
            "tools": [{"type": "function"} | tool for tool in tools],
            "tool_choice": choice if choice in (None, "auto", "none", "required") else named,
            "parallel_tool_calls": not single,
            "text": schema and {"format": {"type": "json_schema", "name": "a", "schema": schema}},
        }

    def allowed(self, mode, *names):
        tools = [{"type": "function", "name": name} for name in names]
        return {"type": "allowed_tools", "mode": mode, "tools": tools}

    def results(self, results):
        kind = {"type": "function_call_output"}
        return [kind | {"call_id": call, "output": text} for call, text in results]

    def send(self, history, limit, body):
        asked = {"model": "m", "input": history, "max_output_tokens": limit, "extra_body": body}
        events = []
        if self.streamed:
            with self.client.responses.stream(**asked) as stream:
                events = [event.to_dict(warnings=False) for event in stream]
            for event in events:
                RESPONSE_EVENT.validate_python(event, strict=True)
            reply = Response.model_validate(events[-1]["response"], strict=True)
        else:
            raw = self.client.responses.with_raw_response.create(**asked)
            reply = Response.model_validate_json(raw.http_response.content, strict=True)
        calls = [item for item in reply.output if item.type.endswith("_call")]
        return Reply(
            "".join(item.content[0].text for item in reply.output if item.type == "reasoning"),
            reply.output_text,
            [(call.name, self.arguments(call, events)) for call in calls],
            "cut" if reply.status == "incomplete" else "calls" if calls else "stop",
            reply.usage.input_tokens,
            reply.usage.output_tokens,
            reply.usage.output_tokens_details.reasoning_tokens,
            [call.call_id for call in calls],
            reply.output,
            events,
            reply.usage.input_tokens_details.cached_tokens,
            reply.cache,
        )

    def arguments(self, call, events):
        completed = call.status == "completed"
        text = call.arguments if call.type == "function_call" else call.input
        if self.streamed:
            assert (
                "".join(e.get("delta", "") for e in events if e.get("item_id") == call.id) == text
            )
            done = [e["item"]["id"] for e in events if e["type"] == "response.output_item.done"]
            assert (call.id in done) == completed
        if not completed:
            return None
        return json.loads(text) if call.type == "function_call" else text


class Messages(Api):
    format_field = "output_config.format"
    connect = staticmethod(anthropic_client)

    @staticmethod
    def fields(tools, choice, single, schema):
        modes = {None: "auto", "auto": "auto", "none": "none", "required": "any"}
        chosen = {"type": modes[choice]} if choice in modes else {"type": "tool", "name": choice}
        keys = {"parameters": "input_schema"}
        return {
            "tools": [{keys.get(key, key): tool[key] for key in tool} for tool in tools],
            "tool_choice": chosen | {"disable_parallel_tool_use": single},
            "output_config": schema and {"format": {"type": "json_schema", "schema": schema}},
        }

    def results(self, results):
        blocks = [
            {"type": "tool_result", "tool_use_id": id, "content": text} for id, text in results
        ]
        return [turn("user", blocks)]

    def send(self, history, limit, body):
        asked = {"model": "m", "messages": history, "max_tokens": limit, "extra_body": body}
        events = []
        if self.streamed:
            with self.client.messages.stream(**asked) as stream:
                events = [
                    event.to_dict(warnings=False)
                    for event in stream
                    if "_" in event.type and event.type != "input_json"
                ]
                reply = stream.get_final_message()
            for event in events:
                MESSAGE_EVENT.validate_python(event, strict=True)
        else:
            raw = self.client.messages.with_raw_response.create(**asked)
            reply = Message.model_validate_json(raw.http_response.content, strict=True)
        calls = {i: block for i, block in enumerate(reply.content) if block.type == "tool_use"}
        return Reply(
            "".join(block.thinking for block in reply.content if block.type == "thinking"),
            "".join(block.text for block in reply.content if block.type == "text"),
            [(call.name, self.arguments(call, index, events)) for index, call in calls.items()],
            {"end_turn": "stop", "tool_use": "calls", "max_tokens": "cut"}[reply.stop_reason],
            whole_input(reply.usage),
            reply.usage.output_tokens,
            reply.usage.output_tokens_details.thinking_tokens,
            [call.id for call in calls.values()],
            [turn("assistant", reply.content)],
            events,
            reply.usage.cache_read_input_tokens,
            events[-2]["cache"] if self.streamed else reply.cache,
        )

    def arguments(self, call, index, events):
        if not self.streamed:
            return call.input or None  # every tool of these tests has arguments
        deltas = (e["delta"] for e in events if "delta" in e and e.get("index") == index)
        arguments = whole("".join(delta["partial_json"] for delta in deltas))
        assert arguments in (None, call.input)
        return arguments


KINDS = Chat, Responses, Messages
