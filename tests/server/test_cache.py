"""The prefix cache through the APIs: what is reused, by whom, and what a reply says of it."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from os.path import commonprefix

import pytest
from agent_cases import post, turn
from apis import WEATHER, Chat, Messages, Responses
from cache_cases import PAGE, ask, fresh_salt, ids, prose, scored
from wire import Wire, complete, events, fetch

NOTHING = {
    "reused_tokens": 0,
    "matched_tokens": 0,
    "evicted_tokens": 0,
    "tier": None,
    "first_difference": None,
}
RULES = prose("rules", 80)
ROUTES = {
    "/v1/chat/completions": {"messages": [turn("user", RULES)], "max_tokens": 1},
    "/v1/completions": {"prompt": RULES, "max_tokens": 1},
    "/v1/responses": {"input": RULES, "max_output_tokens": 1},
    "/v1/messages": {"messages": [turn("user", RULES)], "max_tokens": 1},
}
BILLING = "x-anthropic-billing-header: cc_version=2.1; cch={};"


def prompt_of(server, history):
    return ask(server, {"messages": history, "enable_thinking": False}, path="/tokenize")["tokens"]


def test_a_reply_says_what_was_reused_and_where_its_prompt_differed(server, api):
    salt = fresh_salt()
    start = [turn("system", RULES), turn("user", prose(1, 60)), turn("assistant", "Yes.")]
    history, edited = [*start, turn("user", "Say red.")], [*start, turn("user", "Say blue.")]
    cold, warm, other = (api.ask(h, limit=4, cache_salt=salt) for h in (history, history, edited))

    assert (cold.cached_tokens, cold.cache) == (0, NOTHING)
    assert warm == cold
    assert 0 < warm.prompt_tokens - warm.cached_tokens <= 2 * PAGE
    hit = NOTHING | {"reused_tokens": warm.cached_tokens, "tier": "device"}
    assert warm.cache == hit | {"matched_tokens": warm.prompt_tokens}
    shared = len(commonprefix([prompt_of(server, history), prompt_of(server, edited)]))
    difference = {"token": shared, "message": 3}
    assert other.cache == hit | {"matched_tokens": shared, "first_difference": difference}


def test_message_start_has_the_cached_tokens(apis):
    salt = fresh_salt()
    apis[Messages, True].ask(RULES, limit=1, cache_salt=salt)
    for _ in range(10):  # message_start waits only a second for its lane
        began = time.monotonic()
        warm = apis[Messages, True].ask(RULES, limit=1, cache_salt=salt)
        if time.monotonic() - began < 1:
            break
    usage = warm.events[0]["message"]["usage"]
    assert usage["cache_read_input_tokens"] == warm.cached_tokens > 0
    assert usage["input_tokens"] == warm.prompt_tokens - warm.cached_tokens


def test_a_message_that_began_in_the_queue_is_corrected_at_its_end(start_server):
    server = start_server("--lanes", 1, "--context", 100_000)
    body = {"model": "m", "messages": [turn("user", RULES)], "max_tokens": 1}
    with Messages.connect(server) as client, Wire(server) as busy:
        size = client.messages.create(**body).usage.input_tokens
        complete(busy, scored([1], max_tokens=-1))
        server.wait_for_metrics(lanes_used=1, prompt_tokens_total=size + 1)
        with client.messages.stream(**body) as stream:
            usage = next(stream).message.usage
            assert (usage.input_tokens, usage.cache_read_input_tokens) == (size, 0)
            busy.socket.close()
            usage = stream.get_final_message().usage
    assert usage.cache_read_input_tokens == size - usage.input_tokens > 0


@pytest.mark.parametrize("kind, system_field", [(Messages, "system"), (Responses, "instructions")])
def test_a_difference_is_counted_in_the_clients_own_list(apis, kind, system_field):
    api, salt = apis[kind, False], fresh_salt()

    def call(id):
        if kind is Messages:
            return turn("assistant", [{"type": "tool_use", "id": id, "name": "f", "input": {}}])
        return {"type": "function_call", "call_id": id, "name": "f", "arguments": "{}"}

    def differs_in(system="A", question="A", result="A", last="A"):
        results = api.results([("a", "A"), ("b", result)])
        history = [turn("user", question), call("a"), call("b"), *results, turn("user", last)]
        fields = {system_field: f"Be {system}", "cache_salt": salt}
        return api.ask(history, [WEATHER], limit=1, **fields).cache["first_difference"]

    assert differs_in() is None
    assert differs_in(system="B")["message"] is None
    assert differs_in(question="B")["message"] == 0
    assert differs_in(result="B")["message"] == (3 if kind is Messages else 4)
    assert differs_in(last="B")["message"] == (4 if kind is Messages else 5)


def test_the_billing_line_is_dropped_from_every_system_text(apis, kind):
    api = apis[kind, False]
    line, question = BILLING.format(1), turn("user", "Hello")
    plain = api.ask([turn("system", "Be brief.\nBe kind."), question], limit=2)
    for text in (
        f"{line}\n\nBe brief.\nBe kind.",
        f"Be brief.\n{line}\nBe kind.",
        f"Be brief.\nBe kind.\n{line}",
    ):
        for role in "system", "developer":
            history = [turn(role, text), question, turn(role, line)]
            assert api.ask(history, limit=2) == plain
        if kind is not Chat:
            field = "system" if kind is Messages else "instructions"
            assert api.ask([question], limit=2, **{field: text}) == plain
    quoted = api.ask([turn("system", "Be brief.\nBe kind."), turn("user", f"{line}\nHello")])
    assert quoted.prompt_tokens > plain.prompt_tokens


def test_warm_replies_have_the_bits_of_cold_ones(server, uncached):
    salt, first = fresh_salt(), ids(1, 300)
    prompts = first, first, first + ids(2, 70), first[:200] + [5], first[:200] + [6], first[:257]
    reused = []
    for prompt in prompts:
        warm, cold = (ask(each, scored(prompt, cache_salt=salt)) for each in (server, uncached))
        assert warm["choices"] == cold["choices"]
        assert cold["cache"] == NOTHING
        reused.append(warm["usage"]["prompt_tokens_details"]["cached_tokens"])
    assert reused == [0, 256, 256, 0, 192, 256]


def test_a_reply_enters_the_cache(start_server, uncached):
    server = start_server()
    start = "Once upon a time"
    [reply] = ask(server, scored(start, max_tokens=150, temperature=0))["choices"]
    server.wait_for_metrics(cache_reread_tokens_total=2 * PAGE, lanes_used=0)
    body = scored(start + reply["text"] + " And then")
    warm = ask(server, body)
    assert warm["cache"]["reused_tokens"] == 2 * PAGE
    assert warm["choices"] == ask(uncached, body)["choices"]


def test_scoring_a_prompt_reads_all_of_it(server, uncached):
    body = scored(ids(3, 150), cache_salt=fresh_salt())
    ask(server, body)
    echoed = ask(server, body | {"echo": True})
    assert echoed["cache"] == NOTHING | {"matched_tokens": 150}
    assert echoed["choices"] == ask(uncached, body | {"echo": True})["choices"]


def test_counting_tokens_leaves_the_cache_alone(server):
    body = ROUTES["/v1/messages"] | {"cache_salt": fresh_salt()}
    ask(server, body, path="/v1/messages/count_tokens")
    assert ask(server, body, path="/v1/messages")["cache"] == NOTHING


def test_choices_and_simultaneous_requests_read_a_prefix_once(start_server):
    server = start_server()
    body = scored([ids(4, 200), ids(5, 140)], n=3)
    assert ask(server, body)["usage"]["prompt_tokens_details"] == {"cached_tokens": 0}
    read = 340 + 2 * (8 + 12)
    assert server.tokens_read() == read
    streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
    last = json.loads(events(fetch(server, "POST", "/v1/completions", streamed).body)[-2])
    assert last["usage"]["prompt_tokens"] == 340
    assert last["usage"]["prompt_tokens_details"] == {"cached_tokens": 320}
    assert last["cache"] == NOTHING | {
        "reused_tokens": 320,
        "matched_tokens": 340,
        "tier": "device",
    }
    read += 3 * (8 + 12)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda last: ask(server, scored(ids(6, 650) + [last])), range(6)))
    assert server.tokens_read() == read + 640 + 6 * 11
    server.wait_for_metrics(
        **{
            'cache_hits_total{tier="device"}': 4 + 6 + 5,
            'cache_reused_tokens_total{tier="device"}': 5 * 320 + 5 * 640,
        },
        cache_misses_total=3,
        cache_evicted_tokens_total=0,
    )
    assert server.metrics()['lockstep_cache_bytes{tier="device"}'] > 0


def test_a_client_that_hangs_up_in_its_prompt_resumes_there(start_server):
    server = start_server("--context", 100_000, "--prefill-chunk", 256)
    prompt = ids(7, 90_000)
    with Wire(server) as wire:
        complete(wire, scored(prompt))
        server.wait_until(lambda: server.metrics()["lockstep_prompt_tokens_total"] > 0)
    read = int(server.tokens_read())
    body = scored(prompt[: read + 10])  # the rest would take minutes
    resent = ask(server, body)
    assert resent["cache"]["reused_tokens"] == read
    assert resent["choices"] == ask(server, body | {"cache_salt": "cold"})["choices"]


def test_the_host_serves_what_left_the_device_and_eviction_is_reported(start_server, uncached):
    server = start_server("--cache-memory", "4MiB", "--cache-host-memory", "4MiB")
    bodies = [scored(ids(seed, 70)) for seed in range(8)]
    for body in bodies:
        ask(server, body)
    warm, lost = ask(server, bodies[-2]), ask(server, bodies[0])
    assert (warm["cache"]["tier"], warm["cache"]["reused_tokens"]) == ("host", PAGE)
    assert warm["choices"] == ask(uncached, bodies[-2])["choices"]
    assert lost["cache"] == NOTHING | {"matched_tokens": 70, "evicted_tokens": PAGE}
    server.wait_for_metrics(**{'cache_hits_total{tier="host"}': 1}, cache_evicted_tokens_total=PAGE)
    for tier in "device", "host":
        assert 0 < server.metrics()[f'lockstep_cache_bytes{{tier="{tier}"}}'] <= 4 << 20


def sees_earlier(server, path, bearer=None, plain=None, salt=None):
    headers = {"Authorization": bearer and f"Bearer {bearer}", "x-api-key": plain}
    cache = ask(server, ROUTES[path] | {"cache_salt": salt}, headers, path)["cache"]
    assert cache["reused_tokens"] > 0 or cache == NOTHING
    return cache != NOTHING


@pytest.mark.parametrize("path", ROUTES)
def test_keys_and_salts_share_nothing(start_server, path):
    server = start_server("--api-key", "secret", "--api-key", "secret2")
    for sees, sent in (
        (False, {"bearer": "secret"}),
        (True, {"plain": "secret"}),
        (True, {"bearer": "wrong", "plain": "secret", "salt": ""}),
        (False, {"bearer": "secret2"}),
        (False, {"bearer": "secret", "salt": "2"}),
        (False, {"bearer": "secret", "salt": "pepper"}),
        (False, {"bearer": "secret2", "salt": "pepper"}),
        (True, {"bearer": "secret", "plain": "secret", "salt": "pepper"}),
        (False, {"bearer": "secret", "plain": "secret2"}),
        (True, {"bearer": "secret2", "plain": "secret"}),
    ):
        assert sees_earlier(server, path, **sent) == sees, sent
    assert "secret" not in server.log.read_text() and "pepper" not in server.log.read_text()


def test_keys_that_nobody_asked_for_separate_too(server):
    path, salt = "/v1/completions", fresh_salt()
    for sees in False, True:
        for key in None, "a", "b":
            assert sees_earlier(server, path, bearer=key, salt=salt) == sees


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize("salt", [7, "s" * 1025], ids=["number", "long"])
def test_a_bad_salt_is_refused(server, path, salt):
    response = post(server, path, ROUTES[path] | {"cache_salt": salt})
    assert response.status_code == 400 and "cache_salt" in response.json()["error"]["message"]
