#!/usr/bin/env python3
"""Time a long conversation through `lockstep serve`, as its client sees it.

    time_conversation.py model.gguf --tokens 100000 --beside -- --draft off
    time_conversation.py model.gguf --tokens 100000 --restart /data

It starts the server, sends a first message of about --tokens tokens, and then turns that each add
about --turn more. Every request asks for one token, so its time is that to the first token, with
rendering and tokenising. Arguments after `--` go to the server. Needs only the standard library.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection, HTTPException, HTTPResponse
from pathlib import Path
from typing import Any

Message = dict[str, str]


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    program = Path(__file__).resolve().parent.parent / "build" / "lockstep"
    parser.add_argument("--lockstep", default=str(program), help="the program to run")
    parser.add_argument("--tokens", type=int, default=100_000, help="of the first message")
    parser.add_argument("--turn", type=int, default=200, help="tokens of each later message")
    parser.add_argument("--turns", type=int, default=3, help="later messages; 0 for none")
    parser.add_argument(
        "--beside",
        action="store_true",
        help="stream another reply while the first message is read, and give its longest wait",
    )
    parser.add_argument(
        "--restart",
        type=Path,
        metavar="FOLDER",
        help="cache in a temporary folder in this one, and time one more turn after a restart",
    )
    words = sys.argv[1:]
    cut = words.index("--") if "--" in words else len(words)
    arguments = parser.parse_args(words[:cut])
    if min(arguments.tokens, arguments.turn) < 1 or arguments.turns < 0:
        parser.error("--tokens and --turn must be at least 1, and --turns at least 0")
    return arguments, words[cut + 1 :]


@contextmanager
def serving(command: list[str]) -> Iterator[int]:
    """A server's port. The server stops as on Ctrl-C, so that it finishes its cache's writes."""
    start = time.perf_counter()
    with subprocess.Popen(command, stderr=subprocess.PIPE, errors="replace") as process:
        assert process.stderr
        drain = threading.Thread(target=sys.stderr.writelines, args=[process.stderr])
        try:
            for line in process.stderr:
                sys.stderr.write(line)
                if address := re.search(r"listening on http://\S+:(\d+)$", line):
                    break
            else:
                sys.exit("the server did not start")
            print(f"ready in {time.perf_counter() - start:.2f} s", flush=True)
            drain.start()
            yield int(address[1])
        finally:
            process.terminate()
            process.wait()
            if drain.is_alive():
                drain.join()


@contextmanager
def posted(port: int, route: str, body: dict[str, Any]) -> Iterator[HTTPResponse]:
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", route, json.dumps(body), {"Content-Type": "application/json"})
        with connection.getresponse() as response:
            if response.status != 200:
                sys.exit(f"{route} refused: {json.load(response)['error']['message']}")
            yield response


def message_of(port: int, tokens: int, number: int) -> Message:
    """A message whose text has that many tokens, and differs from those of other numbers."""
    text = "".join(f"Entry {number}.{i}: the square is {i * i}.\n" for i in range(tokens // 4 + 1))
    with posted(port, "/tokenize", {"content": text}) as response:
        ids = json.load(response)["tokens"][:tokens]
    with posted(port, "/detokenize", {"tokens": ids}) as response:
        return {"role": "user", "content": json.load(response)["content"]}


def ask(port: int, name: str, messages: list[Message]) -> None:
    """Times the conversation's next token, and then adds a fixed reply to it."""
    start = time.perf_counter()
    with posted(port, "/v1/chat/completions", {"messages": messages, "max_tokens": 1}) as response:
        usage = json.load(response)["usage"]
    seconds = time.perf_counter() - start
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    read = usage["prompt_tokens"] - cached
    print(
        f"{name}: {seconds * 1000:.0f} ms; {cached} tokens cached, "
        f"{read} read at {read / seconds:.0f} tok/s",
        flush=True,
    )
    messages.append({"role": "assistant", "content": "Noted."})


def texts_of(stream: HTTPResponse) -> Iterator[float]:
    """When each chunk with text came."""
    for line in stream:
        if line.startswith(b"data: {"):
            chunk = json.loads(line.removeprefix(b"data: "))
            if "error" in chunk:
                sys.exit(f"the other reply failed: {chunk['error']['message']}")
            if chunk["choices"][0]["text"]:
                yield time.perf_counter()


def ask_beside_a_reply(port: int, name: str, messages: list[Message]) -> None:
    body = {"prompt": "Entry", "max_tokens": -1, "ignore_eos": True, "seed": 1, "stream": True}
    with posted(port, "/v1/completions", body) as stream, ThreadPoolExecutor(1) as pool:
        texts = texts_of(stream)
        last, longest = next(texts, 0.0), 0.0
        asked = pool.submit(ask, port, name, messages)
        for now in texts:
            last, longest = now, max(longest, now - last)
            if asked.done():
                break
        else:
            sys.exit("the other reply filled its context before the first message was read")
        asked.result()
    print(f"the other reply's longest wait: {longest * 1000:.0f} ms", flush=True)


def time_conversation(arguments: argparse.Namespace, flags: list[str]) -> None:
    command = [arguments.lockstep, "serve", arguments.model, *flags]
    command += ["--host", "127.0.0.1", "--port", "0"]
    with ExitStack() as stack:
        if arguments.restart:
            folder = stack.enter_context(tempfile.TemporaryDirectory(dir=arguments.restart))
            command += ["--cache-dir", folder]
        with serving(command) as port:
            messages = [message_of(port, arguments.tokens, 0)]
            later = [message_of(port, arguments.turn, i + 1) for i in range(arguments.turns + 1)]
            (ask_beside_a_reply if arguments.beside else ask)(port, "first message", messages)
            for message in later[:-1]:
                messages.append(message)
                ask(port, "next turn", messages)
        if arguments.restart:
            with serving(command) as port:
                ask(port, "next turn after a restart", [*messages, later[-1]])


if __name__ == "__main__":
    try:
        time_conversation(*parse_arguments())
    except (OSError, HTTPException) as error:
        sys.exit(str(error))
