"""Drafters behind every API, through the official SDKs."""

from concurrent.futures import ThreadPoolExecutor
from itertools import product

import anthropic
import openai
from agent_cases import post, turn

COUNT = "Count from 7 to 21."
ASK = [turn("user", COUNT)]
GREEDY = {"temperature": 0, "enable_thinking": False}
SEEDED = {"temperature": 1, "seed": 5, "presence_penalty": 0.5, "enable_thinking": True}


class Client:
    """Each API's call gives the text, the number of tokens and the `draft` of a reply."""

    def __init__(self, server):
        options = {"api_key": "none", "max_retries": 0, "timeout": 60}
        http = openai.DefaultHttpxClient(trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{server.url}/v1", http_client=http, **options)
        http = anthropic.DefaultHttpxClient(trust_env=False)
        self.anthropic = anthropic.Anthropic(base_url=server.url, http_client=http, **options)

    def chat(self, stream, limit, body):
        create = self.openai.chat.completions.create
        asked = {"model": "m", "messages": ASK, "max_tokens": limit, "extra_body": body}
        if not stream:
            reply = create(**asked)
            return (
                reply.choices[0].message.content or "",
                reply.usage.completion_tokens,
                reply.draft,
            )
        *chunks, last = create(**asked, stream=True, stream_options={"include_usage": True})
        assert chunks[-1].draft == last.draft
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        return text, last.usage.completion_tokens, last.draft

    def responses(self, stream, limit, body):
        reply = self.openai.responses.create(
            model="m", input=COUNT, max_output_tokens=limit, extra_body=body, stream=stream
        )
        if stream:
            reply = list(reply)[-1].response
        return reply.output_text, reply.usage.output_tokens, reply.draft

    def messages(self, stream, limit, body):
        reply = self.anthropic.messages.create(
            model="m", messages=ASK, max_tokens=limit, extra_body=body, stream=stream
        )
        if stream:
            *events, reply, _ = reply
            parts = [event.delta for event in events if event.type == "content_block_delta"]
        else:
            parts = reply.content
        text = "".join(getattr(part, "text", "") for part in parts)
        return text, reply.usage.output_tokens, reply.draft

    def ask_all(self):
        """Several at a time, with limits and stop strings that fall inside a block."""
        stop = {"stop": [", 11"], "stop_sequences": [", 11"]}
        kinds = (100, GREEDY), (100, SEEDED), (10, GREEDY), (11, GREEDY), (100, GREEDY | stop)
        calls = product((self.chat, self.responses, self.messages), (False, True), kinds)
        with self.openai, self.anthropic, ThreadPoolExecutor(4) as pool:
            return list(pool.map(lambda call: call[0](call[1], *call[2]), calls))


def test_every_drafter_gives_the_same_replies_and_its_counts_add_up(start_server, pocket):
    plain = Client(start_server("--draft", "off")).ask_all()
    assert all(draft == {"drafted_tokens": 0, "accepted_tokens": 0} for *_, draft in plain)
    assert plain[0][0].startswith("7, 8, 9, 10, 11") and plain[4][0] == "7, 8, 9, 10"
    for name, flags in [
        ("MTP with lookup", ()),
        ("lookup", ("--draft", "lookup", "--draft-width", 4)),
        ("DFlash from", ("--draft", pocket / "dflash1", "--draft-width", 16)),
        (
            "DFlash2 from",
            ("--draft", pocket / "dflash2", "--draft-width", 8, "--draft-branches", 4),
        ),
    ]:
        server = start_server(*flags)
        assert f"drafter: {name}" in server.log.read_text()
        replies = Client(server).ask_all()
        assert [reply[:2] for reply in replies] == [reply[:2] for reply in plain], name
        assert all(draft["accepted_tokens"] < tokens for _, tokens, draft in replies)
        drafted = sum(draft["drafted_tokens"] for *_, draft in replies)
        accepted = sum(draft["accepted_tokens"] for *_, draft in replies)
        assert 0 < accepted <= drafted, name
        server.wait_for_metrics(
            drafted_tokens_total=drafted,
            accepted_tokens_total=accepted,
            generated_tokens_total=sum(tokens for _, tokens, _ in replies),
        )


def test_the_counts_cover_every_choice(start_server):
    server = start_server("--draft", "mtp", "--draft-width", 4)
    body = {"prompt": "def read_config(path):\n", "max_tokens": 20, "temperature": 0}
    one, three = (post(server, "/v1/completions", body | {"n": n}).json() for n in (1, 3))
    assert one["draft"]["accepted_tokens"] > 0
    assert three["draft"] == {key: 3 * count for key, count in one["draft"].items()}
