"""`bench --compare`. A fake program prints the figures, so that no test depends on a timing."""

import json
import os
import select
import shutil
import signal
import sys

import pytest

PATIENCE = 120  # seconds
FAKE = """
import json, pathlib, sys
home = pathlib.Path(sys.argv[0]).parent
with open(home / "calls", "a+") as calls:
    print(json.dumps(sys.argv), file=calls)
    calls.seek(0)
    turn = sum(json.loads(call)[0] == sys.argv[0] for call in calls) - 1
step = STEPS[min(turn, len(STEPS) - 1)]
exec(step) if isinstance(step, str) else print(json.dumps(step))
"""


@pytest.fixture
def sides(gguf, tmp_path):
    """A command whose sides take these steps, the warm-up's first: a report, or code to run."""

    def make(a, b):
        (tmp_path / "calls").write_text("")
        for name, steps in ("a", a), ("b", b):
            (tmp_path / name).write_text(f"#!{sys.executable} -IS\nSTEPS = {steps!r}{FAKE}")
            (tmp_path / name).chmod(0o755)
        programs = "--program-a", tmp_path / "a", "--program-b", tmp_path / "b"
        return "bench", gguf, "--compare", *programs

    return make


def calls(folder):
    return [json.loads(line) for line in (folder / "calls").read_text().splitlines()]


def decode(speed, **more):
    return {"results": [{"kind": "decode", "length": 8, "tokens_per_second": speed} | more]}


def runs(*speeds):
    """After a warm-up whose figure would spoil any mean."""
    return [decode(speed) for speed in (1, *speeds)]


def test_order_and_arithmetic(lockstep, sides, tmp_path):
    a, b = runs(100, 104, 101, 102), runs(120, 130, 125, 121)
    report = lockstep.json(*sides(a, b), "--blocks", 2)
    assert "".join(call[0][-1] for call in calls(tmp_path)) == "ba" + "abba" * 2
    assert [(run["side"], run["warm_up"]) for run in report["runs"]] == [
        (side, i < 2) for i, side in enumerate("BA" + "ABBA" * 2)
    ]
    assert [run["report"] for run in report["runs"] if run["side"] == "B"] == b
    (result,) = report["results"]
    assert result["ratios"] == pytest.approx([1.2, 1.25, 125 / 101, 121 / 102])
    assert result["ratio"] == pytest.approx((1.2 * 1.25 * 125 / 101 * 121 / 102) ** 0.25)
    assert result["ratio"] == pytest.approx(result["b"]["mean"] / result["a"]["mean"])
    assert result["a"]["figures"] == [100, 104, 101, 102]
    assert (result["a"]["drift"], result["b"]["drift"]) == pytest.approx((0.04, 10 / 120))
    assert (result["depth"], result["lanes"], result["same_output"]) == (0, 1, None)


@pytest.mark.parametrize(
    "a, b, verdict",
    [
        ((100, 100), (100, 100), "inconclusive"),
        ((100, 121), (133.1, 133.1), "inconclusive"),  # both are 21%
        ((100, 121), (133.2, 133.2), "faster"),
        ((121, 100), (91, 91), "inconclusive"),
        ((121, 100), (90, 90), "slower"),
        ((100, 100), (95, 140), "inconclusive"),
    ],
)
def test_verdicts(lockstep, sides, a, b, verdict):
    assert lockstep.json(*sides(runs(*a), runs(*b)))["results"][0]["verdict"] == verdict


@pytest.mark.parametrize(
    "a, b, same",
    [("xxx", "xxx", True), ("xxx", "yyy", False), ("xxy", "xxy", False), ("xxx", [None], None)],
)
def test_digests(lockstep, sides, a, b, same):
    steps = ([decode(1, digest=digest) for digest in side] for side in (a, b))
    assert lockstep.json(*sides(*steps))["results"][0]["same_output"] is same


def test_every_kind_of_case_is_matched_by_its_sizes(lockstep, sides):
    def report(gain, order):
        rows = [
            {"kind": "prefill", "length": 8, "depth": 64, "tokens_per_second": 1000 / gain},
            {"kind": "decode", "length": 8, "lanes": 2, "tokens_per_second": 50, "digest": "x"},
            {"kind": "decode", "length": 8, "tokens_per_second": 30 * gain, "forced": True}
            | {"round": {"ms": 10 / gain**2}},
        ]
        turns = [
            {"length": 5, "depth": 9, "restart": restart, "first_token_ms": ms}
            for restart, ms in [(False, 8 / gain), (True, 8 * gain)]
        ]
        return [{"results": rows[::order], "turns": turns[::order]}]

    table = lockstep.output(*sides(report(1, 1), report(2, -1)))
    assert [" ".join(row.split()) for row in table.splitlines()[-6:]] == [
        "prefill 8 64 1 1000.0 500.0 tok/s 0.500 0.0% 0.0% - slower",
        "decode, forced 8 0 1 30.0 60.0 tok/s 2.000 0.0% 0.0% - faster",
        "decode 8 0 2 50.0 50.0 tok/s 1.000 0.0% 0.0% same inconclusive",
        "round, forced 8 0 1 10.000 2.500 ms 4.000 0.0% 0.0% - faster",
        "turn 5 9 1 8.000 4.000 ms 2.000 0.0% 0.0% - faster",
        "turn, restart 5 9 1 8.000 16.000 ms 0.500 0.0% 0.0% - slower",
    ]


def test_warnings(lockstep, sides):
    more = decode(1) | {"turns": [{"length": 5, "first_token_ms": 1}]}
    warns = f"print('warning: no effect', file=sys.stderr); print({json.dumps(more)!r})"
    assert lockstep(*sides(runs(), [warns])).stderr.splitlines() == [
        "warning: side B: no effect",
        "warning: turn 5, depth 0, lanes 1 is left out: not every run has it",
    ]


def test_flags_and_hashes_of_each_side(lockstep, sides, gguf, folder, pocket, tmp_path):
    drafts = decode(1) | {"drafter": {"model": str(pocket / "dflash2")}}
    common = "--lanes", 2, "--kv=q8", "--quiet", "--json", "--model-b", folder
    further = ["--lanes=4", "--schema", "$(a b); *"]
    report = json.loads(lockstep.output(*sides(runs(), [drafts]), *common, "--", *further))
    b, a = calls(tmp_path)[:2]
    assert a[1:] == ["bench", str(gguf), "--lanes", "2", "--kv", "q8", "--quiet=true", "--json"]
    assert b[1:] == ["bench", str(folder), "--kv", "q8", "--quiet=true", *further, "--json"]
    assert (report["a"]["command"], report["b"]["command"]) == (a, b)
    for name in "build_hash", "model_hash", "drafter_hash":
        assert report["a"][name] != report["b"][name]

    copy = shutil.copyfile(gguf, tmp_path / "copy.gguf")
    for same in True, False:
        report = lockstep.json(*sides(runs(), runs()), "--model-b", copy)
        assert (report["a"]["model_hash"] == report["b"]["model_hash"]) == same
        copy.write_bytes(gguf.read_bytes()[:-1] + bytes([gguf.read_bytes()[-1] ^ 1]))


@pytest.mark.parametrize(
    "step, cause",
    [
        ("sys.exit('info: loading\\nerror: out of memory\\nbye')", "side B: out of memory\n"),
        ("sys.exit('libcuda is absent')", "side B: it ended with code 1: libcuda is absent"),
        ("import os; os.kill(os.getpid(), 9)", "side B: signal 9 (Killed) ended it"),
        ("print('a table')", "side B: its output is no report of `bench --json`"),
        ("print('[' * 100000)", "nests more than 32"),
        ("while True: print('x' * 65536)", "printed more than 64"),
        ("open(sys.argv[0], 'a').write('#')", "changed between the runs"),
        ({}, "'results' not found"),
        (decode(0), "no tokens_per_second above 0"),
    ],
)
def test_a_run_that_fails(lockstep, sides, tmp_path, step, cause):
    assert cause in lockstep.error(*sides(runs(), [decode(1), step]))
    assert len(calls(tmp_path)) == 4


def test_what_cannot_be_compared(lockstep, sides, gguf, tmp_path):
    assert "no case in common" in lockstep.error(*sides(runs(), [decode(1, lanes=2)]))
    compare = "bench", gguf, "--compare"
    assert "cannot read" in lockstep.error(*compare, "--program-b", tmp_path / "absent")
    assert "side B: cannot run" in lockstep.error(*compare, "--program-b", gguf)
    assert "side B: --kv must be" in lockstep.error(*compare, "--", "--kv", "q4", code=2)
    assert "belongs before" in lockstep.error(*compare, "--", "--json", code=2)
    assert "--blocks must be" in lockstep.error(*compare, "--blocks", 0, code=2)
    assert "--blocks needs --compare" in lockstep.error("bench", gguf, "--blocks", 2, code=2)
    assert "with --url" in lockstep.error(*compare, "--url", "unused", code=2)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_run_outlives_the_command(lockstep, sides, tmp_path, ending):
    os.mkfifo(tmp_path / "alive")
    alive = os.open(tmp_path / "alive", os.O_RDONLY | os.O_NONBLOCK)
    stays = (
        "import signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN);"
        f"(f := open(home / 'alive', 'wb', 0)).write(b'x'); time.sleep({2 * PATIENCE})"
    )
    with lockstep.start(
        *sides(runs(), [stays]), preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as command:
        assert select.select([alive], [], [], PATIENCE)[0] and os.read(alive, 1) == b"x"
        command.send_signal(ending)
        assert command.wait(PATIENCE) == -ending
    assert select.select([alive], [], [], PATIENCE)[0] and os.read(alive, 1) == b""
    os.close(alive)


def test_a_drafter_against_none(lockstep, gguf, pocket):
    case = "--prefill", 0, "--decode", 4, "--repeat", 1, "--threads", 1, "--json"
    further = "--draft", pocket / "dflash2"
    report = json.loads(lockstep.output("bench", gguf, *case, "--compare", "--", *further))
    (result,) = report["results"]
    assert (result["kind"], result["same_output"]) == ("decode", True)
    for name, drafter in ("a", "off"), ("b", "DFlash2"):
        timed = [run["report"] for run in report["runs"][2:] if run["side"] == name.upper()]
        assert [each["drafter"]["name"] for each in timed] == [drafter] * 2
        assert result[name]["figures"] == [t["results"][0]["tokens_per_second"] for t in timed]
    a, b = report["a"], report["b"]
    assert (a["build_hash"], a["model_hash"]) == (b["build_hash"], b["model_hash"])
    assert a["drafter_hash"] is None and len(b["drafter_hash"]) == 16
