"""Real servers, each on a port of its own on the loopback interface."""

import os
import re
import subprocess
import time
import urllib.request
from contextlib import ExitStack

import pytest
from apis import KINDS
from prometheus_client.parser import text_string_to_metric_families
from wire import PATIENCE


class Server:
    """`lockstep serve`, once it listens. Later flags override earlier ones."""

    def __init__(self, program, model, flags, log, env=None):
        self.log = log
        clean = {key: value for key, value in os.environ.items() if not key.startswith("LOCKSTEP_")}
        command = [program, "serve", model, "--port", 0, "--context", 2048, "--threads", 1, *flags]
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                [str(part) for part in command],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=clean | (env or {}),
            )
        try:
            self.url, port = self.wait_for_log(r"listening on (http://\S+:(\d+))\n").groups()
        except BaseException:
            self.stop()
            raise
        self.port = int(port)

    def wait_until(self, condition):
        """Polls until the condition gives something true, and returns that."""
        deadline = time.monotonic() + PATIENCE
        while True:
            running = self.process.poll() is None
            if result := condition():
                return result
            assert running and time.monotonic() < deadline, self.log.read_text()[-2000:]
            time.sleep(0.005)

    def wait_for_log(self, pattern):
        return self.wait_until(lambda: re.search(pattern, self.log.read_text()))

    def metrics(self):
        """Each sample's value, under `name` or `name{a="x",b="y"}` with the labels sorted."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"{self.url}/metrics", timeout=PATIENCE) as response:
            text = response.read().decode()
        samples = {}
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                labels = ",".join(
                    f'{key}="{value}"' for key, value in sorted(sample.labels.items())
                )
                samples[f"{sample.name}{{{labels}}}" if labels else sample.name] = sample.value
        return samples

    def wait_for_metrics(self, **wanted):
        """Waits until each metric, named without `lockstep_`, has its value."""

        def reached():
            samples = self.metrics()
            return all(samples[f"lockstep_{name}"] == value for name, value in wanted.items())

        self.wait_until(reached)

    def tokens_read(self):
        """All that were read for requests, once those have ended."""
        self.wait_for_metrics(queued=0, lanes_used=0)
        return self.metrics()["lockstep_prompt_tokens_total"]

    def stop(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture(scope="session")
def server(build, pocket, tmp_path_factory):
    """The pocket model with the default settings and a context of 2048. Tests share it."""
    log = tmp_path_factory.mktemp("server") / "log"
    started = Server(build / "lockstep", pocket / "target", [], log)
    yield started
    died = started.process.poll() is not None
    started.stop()
    assert not died, log.read_text()[-2000:]


@pytest.fixture
def start_server(build, pocket, tmp_path):
    """Starts a server with more flags, which lasts until the test ends."""
    servers = []

    def start(*flags, model=pocket / "target", env=None):
        log = tmp_path / f"server-{len(servers)}.log"
        servers.append(Server(build / "lockstep", model, flags, log, env))
        return servers[-1]

    yield start
    for started in servers:
        started.stop()


@pytest.fixture(scope="session")
def apis(server):
    """Each API of the shared server, under its class and whether it streams."""
    with ExitStack() as stack:
        clients = {kind: stack.enter_context(kind.connect(server)) for kind in KINDS}
        yield {
            (kind, streamed): kind(client, streamed)
            for kind, client in clients.items()
            for streamed in (False, True)
        }


@pytest.fixture(scope="session")
def uncached(build, pocket, tmp_path_factory):
    """Like `server`, but every reply is a cold one."""
    log = tmp_path_factory.mktemp("uncached") / "log"
    started = Server(build / "lockstep", pocket / "target", ["--cache", "off"], log)
    yield started
    started.stop()


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def streamed(request):
    return request.param


@pytest.fixture
def api(apis, kind, streamed):
    return apis[kind, streamed]
