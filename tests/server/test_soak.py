"""A crowd of clients, some of which hang up, on a server that is short of KV memory."""

import http.client
import json
import random
import re
import select
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

CLIENTS = 32
PATIENCE = 120
# What may differ between two answers to one request.
VOLATILE = {"id", "item_id", "created", "created_at", "completed_at", "sequence_number", "draft"}
VOLATILE |= {"cache", "cached_tokens"}
# What a stream sends in pieces.
PIECES = {"text", "content", "reasoning_content", "thinking", "delta"}


def make_request(number, repeats, tokens, **fields):
    """Numbers 0 to 7 cover each route, streamed and not."""
    text = f"Story {number}:" + " and then" * repeats
    turns = [{"role": "user", "content": text}]
    path, body = [
        ("/v1/chat/completions", {"messages": turns, "max_tokens": tokens}),
        ("/v1/completions", {"prompt": text, "max_tokens": tokens}),
        ("/v1/responses", {"input": text, "max_output_tokens": tokens}),
        ("/v1/messages", {"messages": turns, "max_tokens": tokens}),
    ][number % 4]
    fields |= {"model": "m", "temperature": number % 3 / 2, "seed": number}
    return path, body | fields | {"stream": number % 8 < 4}


SHORT = [make_request(number, 2 * number, 5 + number % 9) for number in range(16)]
# Pages are swapped only when several replies grow by more than a page while no other ends.
LONG = [make_request(number, 1, 130, ignore_eos=True) for number in range(8)]
REQUESTS = SHORT + LONG


def leaves(value, path=()):
    if isinstance(value, dict) and "cache_read_input_tokens" in value:
        value["input_tokens"] += value.pop("cache_read_input_tokens")
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if key not in VOLATILE:
                yield from leaves(item, (*path, key))
    else:
        yield path, value


def essence(answer, streamed):
    """Every field of an answer, however a stream was cut into events or kept alive."""
    fields = {}
    for data in re.findall(r"^data: (\{.*)$", answer, re.MULTILINE) if streamed else [answer]:
        event = json.loads(data)
        assert not event.get("error") and event.get("type") != "response.failed", event
        if event.get("type") == "ping":
            continue
        for path, value in leaves(event, (event.get("type"),)):
            joins = path[-1] in PIECES and isinstance(value, str)
            fields[path] = (fields.get(path) or "") + value if joins else value
    return fields


def send(server, request):
    path, body = request
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=PATIENCE)
    connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
    return connection


def ask(server, request):
    with closing(send(server, request)) as connection:
        response = connection.getresponse()
        answer = response.read().decode()
    assert response.status == 200, answer
    return essence(answer, request[1]["stream"])


def hang_up(server, request, chance):
    """Leaves at once, while the request waits or runs, or some way into its stream."""
    with closing(send(server, request)) as connection:
        if request[1]["stream"] and chance.random() < 0.7:
            with connection.getresponse() as response:
                for _ in range(chance.randrange(16)):
                    response.readline()
        else:
            select.select([connection.sock], [], [], chance.choice([0, chance.uniform(0, 1)]))


def crowd(server, alone, seeds):
    def client(seed):
        chance = random.Random(seed)
        in_burst = 40 <= seed % 250 < 56
        number = len(SHORT) + seed % len(LONG) if in_burst else chance.randrange(len(SHORT))
        if seed % 5 == 0:
            hang_up(server, REQUESTS[number], chance)
        else:
            assert ask(server, REQUESTS[number]) == alone[number], REQUESTS[number]

    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(client, seeds))
    server.wait_for_metrics(
        queued=0, lanes_used=0, lanes_stalled=0, kv_pages_used=0, kv_pages_swapped=0
    )


class Process:
    def __init__(self, pid):
        self.folder = Path(f"/proc/{pid}")

    def handles(self):
        """The numbers of threads and of open files."""
        return [len(list((self.folder / name).iterdir())) for name in ("task", "fd")]

    def resident_kib(self):
        return int(re.search(r"VmRSS:\s*(\d+)", (self.folder / "status").read_text())[1])


def test_a_crowd_is_answered_as_each_alone_and_leaves_nothing_behind(start_server):
    memory = "--kv-memory", "640KiB", "--swap-memory", "512KiB"
    # The first round of requests fills this, so that the cache is no part of the growth.
    cache = "--cache-memory", "3MiB", "--cache-host-memory", "3MiB"
    server = start_server("--lanes", 8, "--context", 256, *memory, *cache)
    process = Process(server.process.pid)
    at_start = process.handles()
    alone = [ask(server, request) for request in REQUESTS]
    assert len({str(answer) for answer in alone}) == len(REQUESTS)

    def settle_after(seeds):
        crowd(server, alone, seeds)
        server.wait_until(lambda: process.handles() == at_start)
        return process.resident_kib()

    # Memory counts only once it is touched, so use every lane, with large steps.
    prompts = [[lane + 1] * 60 for lane in range(8)]
    ask(server, ("/v1/completions", {"prompt": prompts, "max_tokens": 2, "stream": False}))
    warm = settle_after(range(500, 600))
    end = settle_after(range(500))
    print(f"resident: {warm} KiB warm, {end} KiB at the end; threads and files: {at_start}")
    assert end - warm < 2048
    metrics = server.metrics()
    assert metrics["lockstep_kv_pages_swapped_out_total"] > 0
    assert any(value > 0 for name, value in metrics.items() if "cache_hits" in name)
    assert any('status="499"' in name for name in metrics), "no hang-up was noticed"
