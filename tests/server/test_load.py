"""`bench --url` against our server."""

import json
import subprocess


def bench(build, server, *flags):
    command = [build / "lockstep", "bench", "--url", server.url, *map(str, flags)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_the_output_is_the_same_at_every_concurrency(build, start_server):
    server = start_server("--lanes", 4, "--api-key", "key")
    done = bench(build, server, "--lanes", "1,4,8", "--decode", 40, "--api-key", "key", "--json")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert (report["requests"], report["same_output"]) == (8, True)
    assert len({result["digest"] for result in report["results"]}) == 1
    for result in report["results"]:
        assert result["failures"] == 0 and result["prompt_tokens"] >= 32
        assert result["goodput"] > 0 and result["request_tokens_per_second"] > 0

    refused = bench(build, server)
    assert refused.returncode == 1 and "HTTP 401" in refused.stderr


def test_a_prompt_that_is_too_long_fails_in_the_servers_words(build, server):
    done = bench(build, server, "--prefill", 3000)
    assert done.returncode == 1
    assert "HTTP 400" in done.stderr and "maximum context length is 2048" in done.stderr
