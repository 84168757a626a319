"""The program is free of cuDNN, and a tool compares a sidecar with the native route."""

import subprocess
import sys
from pathlib import Path

import pytest

TOOL = Path(__file__).resolve().parents[2] / "tools" / "compare_sidecar.py"

# Stands for `lockstep`, and notes its calls. With a sidecar it is faster, and parts at token 3.
STAND_IN = """
import json, sys
sidecar = "--attention-sidecar" in sys.argv
with open(sys.argv[0] + ".calls", "a") as calls:
    print(sys.argv[1], int(sidecar), file=calls)
    last = calls.tell() if "--unsteady" in sys.argv else 4
print(json.dumps({
    "results": [{"tokens_per_second": 125 if sidecar else 100}],
    "tokens": [1, 2, 9 if sidecar else 3, last],
    "logprobs": [-1, -1.25 if sidecar else -1, -7 * sidecar, -1],
}))
"""


def compare(program, *arguments):
    command = [sys.executable, TOOL, "--lockstep", program, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.fixture
def stand_in(tmp_path):
    path = tmp_path / "lockstep"
    path.write_text(f"#!{sys.executable}{STAND_IN}")
    path.chmod(0o755)
    return path


def test_the_program_neither_links_nor_contains_cudnn(build):
    libraries = subprocess.check_output(["ldd", build / "lockstep"], text=True)
    assert "libc.so" in libraries
    assert "cudnn" not in libraries
    assert b"cudnnBackend" not in (build / "lockstep").read_bytes()


def test_the_comparison_alternates_three_pairs(stand_in):
    done = compare(stand_in, "model", "sidecar")
    assert done.returncode == 0, done.stderr
    calls = stand_in.with_suffix(".calls").read_text().splitlines()
    assert calls == [f"{verb} {side}" for side in (1, 0, 0, 1, 1, 0) for verb in ("bench", "run")]
    agreement = "the first 2 of 4 greedy tokens agree, with log-probabilities within 0.25"
    assert done.stdout.count(agreement) == 3
    assert "median 1.250" in done.stdout


def test_the_comparison_fails_if_a_side_does_not_repeat_itself(stand_in):
    done = compare(stand_in, "model", "sidecar", "--pairs", "2", "--", "--unsteady")
    assert done.returncode == 1
    assert "different tokens" in done.stderr


def test_the_comparison_fails_if_the_sidecar_is_not_used(build, pocket):
    done = compare(build / "lockstep", pocket / "target", "absent.so", "--prefill", "64")
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith("there is nothing to compare")
