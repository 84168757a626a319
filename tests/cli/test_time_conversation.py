"""The script that times a long conversation. Its counts are checked, and no time."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoTokenizer

TOOL = Path(__file__).resolve().parents[2] / "tools" / "time_conversation.py"


@pytest.fixture
def timed(build, pocket):
    def run(*flags, server=(), model=pocket / "target"):
        command = [sys.executable, TOOL, model, "--lockstep", build / "lockstep", *flags]
        command += ["--", "--threads", 1, "--context", 2048, *server]
        return subprocess.run([str(part) for part in command], capture_output=True, text=True)

    return run


def requests_of(done):
    """Each request's name, and its tokens that were cached and read."""
    assert done.returncode == 0, done.stderr
    rows = re.findall(r"^(.+): \d+ ms; (\d+) tokens cached, (\d+) read", done.stdout, re.MULTILINE)
    return [(name, int(cached), int(read)) for name, cached, read in rows]


def test_each_turn_reads_only_its_own_end_also_after_a_restart(timed, pocket, tmp_path):
    rows = requests_of(timed("--tokens", 900, "--turn", 100, "--turns", 2, "--restart", tmp_path))
    names = ["first message", "next turn", "next turn", "next turn after a restart"]
    assert [name for name, _, _ in rows] == names

    tokenizer = AutoTokenizer.from_pretrained(pocket / "target")
    empty = [{"role": "user", "content": ""}]
    frame = tokenizer.apply_chat_template(empty, add_generation_prompt=True)["input_ids"]
    assert rows[0][1:] == (0, 900 + len(frame))
    for (_, *before), (_, cached, read) in zip(rows, rows[1:], strict=False):
        assert 100 < cached + read - sum(before) < 130
        assert sum(before) - 128 <= cached <= sum(before)
    assert list(tmp_path.iterdir()) == []


def test_flags_reach_the_server(timed):
    rows = requests_of(timed("--tokens", 300, "--turns", 1, server=["--cache", "off"]))
    assert [cached for _, cached, _ in rows] == [0, 0]


def test_another_reply_streams_beside_the_first_message(timed):
    done = timed("--tokens", 300, "--turns", 0, "--beside", server=["--context", 65536])
    assert [name for name, _, _ in requests_of(done)] == ["first message"]
    assert re.search(r"^the other reply's longest wait: \d+ ms$", done.stdout, re.MULTILINE)


def test_a_reply_that_was_not_beside_it_gives_no_figure(timed):
    done = timed("--tokens", 1900, "--beside", server=["--lanes", 1])
    assert done.returncode == 1 and "longest wait" not in done.stdout
    assert "the other reply filled its context" in done.stderr


def test_a_failure_gives_the_servers_reason(timed, tmp_path):
    done = timed("--tokens", 3000)
    assert done.returncode == 1
    assert re.search(r"/v1/chat/completions refused: .*2,?048", done.stderr)

    done = timed(model=tmp_path / "absent.gguf")
    assert done.returncode == 1
    assert "absent.gguf" in done.stderr and done.stderr.endswith("the server did not start\n")
