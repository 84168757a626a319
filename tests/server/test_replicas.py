"""Two real replicas behind Debian's HAProxy, with the configuration that we ship."""

import csv
import json
import re
import signal
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
from agent_cases import turn
from wire import ENDLESS, LONG_CONTEXT, PATIENCE, SHORT, Wire, complete, events, fetch

CONFIGURATION = (Path(__file__).parents[2] / "deploy" / "haproxy.cfg").read_text()
BUFFER = int(re.search(r"tune\.bufsize (\d+)", CONFIGURATION)[1])
PATHS = "/v1/chat/completions", "/v1/responses", "/v1/messages"
SEEDED = SHORT | {"temperature": 1, "logprobs": 1, "max_tokens": 24}
SYSTEM = "Answer in a few words. " * 12  # more than a page of the cache


class Balancer:
    """HAProxy, on loopback sockets that it inherits."""

    def __init__(self, replicas, folder):
        self.replicas = replicas
        with (
            socket.create_server(("127.0.0.1", 0)) as front,
            socket.create_server(("127.0.0.1", 0)) as admin,
        ):
            self.port, self.admin = front.getsockname()[1], admin.getsockname()
            addresses = {"bind": f"fd@{front.fileno()}", "stats socket": f"fd@{admin.fileno()}"}
            addresses |= {f"server {n}": f"127.0.0.1:{r.port}" for n, r in replicas.items()}
            text = re.sub(
                r"(?m)^ +(bind|stats socket|server \S+) \S+",
                lambda line: f"{line[1]} {addresses[line[1]]}",
                CONFIGURATION,
            )
            (folder / "haproxy.cfg").write_text(text)
            self.process = subprocess.Popen(
                ["/usr/sbin/haproxy", "-dW", "-f", folder / "haproxy.cfg"],
                pass_fds=[front.fileno(), admin.fileno()],
                env={"HAPROXY_UNPRIVILEGED": "1"},
            )

    def command(self, line):
        with socket.create_connection(self.admin, PATIENCE) as admin:
            admin.sendall(f"{line}\n".encode())
            return admin.makefile().read()

    def statistic(self, replica, name):
        rows = csv.DictReader(self.command("show stat").splitlines())
        return next(row[name] for row in rows if row["svname"] == replica)

    def route(self, session):
        """The replica that answers a session."""
        return replica_of(fetch(self, "POST", "/v1/completions", SHORT, {"session-id": session}))

    def sessions(self, replica):
        """Some that the replica answers."""
        found = [name for name in "stuvwxyz" if self.route(name) == replica]
        assert found
        return found


def replica_of(response):
    assert response.status == 200, response.body
    return response.getheader("x-lockstep-replica")


@pytest.fixture
def start(start_server, tmp_path):
    with ExitStack() as stack:

        def balanced(*flags):
            started = Balancer({name: start_server(*flags) for name in "ab"}, tmp_path)
            stack.enter_context(started.process)
            stack.callback(started.process.kill)
            return started

        yield balanced


def converse(balancer, path, number, mark):
    """The replicas that answer its turns. The first two conversations outgrow HAProxy's buffer."""
    # Only the mark tells conversations apart, and the body's first bytes change with each turn.
    question = f"日本 C:\\users/{number}" if mark in ("text", "parts") else "Hello"
    part = {"type": "input_text" if path == "/v1/responses" else "text", "text": question}
    history = [{"content": [part], "role": "user"} if mark == "parts" else turn("user", question)]
    fields = {"model": "m", "cache_salt": f"{path} {mark} {number}"}
    if path == "/v1/messages":
        fields["system"] = SYSTEM
    else:
        history.insert(0, turn("system", SYSTEM))
    if mark == "prompt_cache_key":
        fields[mark] = str(number)
    headers = {mark: number} if mark.endswith("-id") else {}
    names = (
        ("max_output_tokens", "input") if path == "/v1/responses" else ("max_tokens", "messages")
    )

    replicas = []
    for seed, padding in enumerate([0, 300_000, BUFFER] if number < 2 else [0, 0]):
        text = json.dumps({"seed": seed} | fields | dict(zip(names, (1, history), strict=True)))
        text = text[:-2].replace("/", "\\/") + " " * padding + "]}"
        response = fetch(balancer, "POST", path, text.encode(), headers)
        replicas.append(replica_of(response))
        assert (response.json["cache"]["reused_tokens"] > 0) == (seed > 0), (path, mark, replicas)
        history += turn("assistant", "Yes."), turn("user", "And then?")
    return replicas


def test_conversations_stay_on_their_replica(start):
    balancer = start()
    headers = "x-claude-code-session-id", "session-id", "x-openwebui-chat-id"
    for path, header in zip(reversed(PATHS), headers, strict=True):
        for mark in header, "prompt_cache_key", "text", "parts":
            routes = {frozenset(converse(balancer, path, number, mark)) for number in range(7)}
            assert routes == {frozenset("a"), frozenset("b")}, (path, mark)


def test_a_drained_replica_finishes_its_stream_and_gets_no_more(start):
    balancer = start("--lanes", 1, *LONG_CONTEXT)
    drained, sessions = balancer.replicas["a"], balancer.sessions("a")
    chat = {"messages": [turn("user", "Hello")], "max_tokens": 1, "stream": True}
    with Wire(balancer) as wire:
        with Wire(balancer) as blocker:
            blocker.send("POST", "/v1/completions", ENDLESS, {"session-id": sessions[0]})
            drained.wait_for_metrics(lanes_used=1)
            stream = wire.send("POST", PATHS[0], chat, {"session-id": sessions[0]}).begin()
            assert stream.read(7) == b"data: {"  # the first event is not held back
            drained.wait_for_metrics(queued=1)
            balancer.command("set server replicas/a state drain")
            assert {balancer.route(session) for session in sessions} == {"b"}
            drained.process.terminate()
            drained.wait_until(lambda: balancer.statistic("a", "status") == "DOWN")
        # The lane is free only if HAProxy passes on that the blocker's client has left.
        *_, last, done = events(stream.read())
    assert (json.loads(last)["choices"][0]["finish_reason"], done) == ("length", "[DONE]")
    assert drained.process.wait(PATIENCE) == 0


@pytest.mark.parametrize("read", [True, False], ids=["queued", "unread"])
def test_a_killed_replicas_requests_get_the_same_tokens_on_the_other(start, read):
    """The kernel closes a connection whose request was read, and resets any other."""
    balancer = start("--lanes", 1, *LONG_CONTEXT)
    doomed, sessions, others = (
        balancer.replicas["a"],
        balancer.sessions("a"),
        balancer.sessions("b"),
    )
    bodies = [SEEDED | {"seed": n, "ignored": "a" * 500_000 * n} for n in range(3)]
    expected = [fetch(doomed, "POST", "/v1/completions", body).json["choices"] for body in bodies]
    assert expected[0] != expected[1]

    with ExitStack() as stack:
        complete(stack.enter_context(Wire(doomed)), ENDLESS)
        doomed.wait_for_metrics(lanes_used=1)
        if not read:
            doomed.process.send_signal(signal.SIGSTOP)
        wires = [stack.enter_context(Wire(balancer)) for _ in bodies]
        for wire, body in zip(wires, bodies, strict=True):
            wire.send("POST", "/v1/completions", body, {"session-id": sessions[0]})
        doomed.wait_until(lambda: balancer.statistic("a", "scur") == "3")
        if read:
            doomed.wait_for_metrics(queued=3)
        doomed.stop()
        responses = [wire.response() for wire in wires]
    assert [replica_of(response) for response in responses] == ["b"] * 3
    assert [response.json["choices"] for response in responses] == expected
    assert {balancer.route(session) for session in sessions + others} == {"b"}
