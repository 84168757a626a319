"""`bench --profile` and `--trace`. No check depends on how long anything took."""

import collections
import itertools
import json
import re
import statistics
import subprocess
import sys

import pytest
from gguf import GGUFReader

CPU = "--device", "cpu", "--repeat", 1


def by_op(profile, field, phase="model"):
    sums = collections.Counter()
    for op in profile["ops"]:
        if op["phase"] == phase:
            sums[op["op"]] += op[field]
    return sums


@pytest.fixture(scope="module")
def recorded(lockstep, gguf, tmp_path_factory):
    trace = tmp_path_factory.mktemp("trace") / "trace.json"
    trace.write_text("an earlier one")
    cases = "--prefill", 128, "--decode", 6, "--depth", 64, "--prefill-chunk", 64, "--kv", "f16"
    report = lockstep.json("bench", gguf, *CPU, *cases, "--profile", "--trace", trace)
    return report, json.loads(trace.read_text())["traceEvents"]


def test_a_profile_adds_up(recorded):
    report, _ = recorded
    prefill, decode = (result["profile"] for result in report["results"])
    assert (prefill["steps"], prefill["rows"], decode["steps"], decode["rows"]) == (2, 64, 6, 1)
    for profile in prefill, decode:
        total = profile["total"]
        for field in "calls", "launches", "ms", "gap_ms", "bytes", "flops":
            assert sum(op[field] for op in profile["ops"]) == pytest.approx(total[field])
        assert total["ms"] + total["gap_ms"] + profile["host_ms"] == pytest.approx(profile["ms"])
        assert min(total["ms"], total["gap_ms"], profile["host_ms"]) >= 0
        assert profile["power_watts"] is None
        limit = report["bandwidth_bytes_per_second"] * total["ms"] / 1e3
        assert total["bandwidth_share"] == pytest.approx(total["bytes"] / limit)
        assert total["teraflops"] == pytest.approx(total["flops"] / total["ms"] / 1e9)
        assert total["peak_share"] is report["peak_teraflops"] is None


def test_arithmetic_is_a_share_of_the_peak_that_is_given(lockstep, gguf):
    command = "bench", gguf, *CPU, "--prefill", 64, "--decode", 0, "--profile", "--peak-tflops"
    report = lockstep.json(*command, 0.25)
    profile = report["results"][0]["profile"]
    assert report["peak_teraflops"] == 0.25
    assert {op["op"] for op in profile["ops"] if op["peak_share"] is None} == {
        "embedding",
        "sampler",
    }
    for op in *profile["ops"], profile["total"]:
        assert (op["peak_share"] or 0) == pytest.approx(op["flops"] / (0.25e9 * op["ms"]))

    *_, rate, share = lockstep.output(*command, 0.25).split("of peak\n")[1].split()
    assert float(share.removesuffix("%")) == pytest.approx(400 * float(rate), abs=0.25)
    assert "--peak-tflops" in lockstep.error(*command, 0, code=2)


def test_the_work_is_that_of_the_file(recorded, gguf):
    prefill, decode = recorded[0]["results"]
    matrices = [
        tensor
        for tensor in GGUFReader(gguf).tensors
        if re.fullmatch(r"blk\.[0-3]\.\w+\.weight", tensor.name)
        and len(tensor.shape) == 2
        and "conv" not in tensor.name
    ]
    for result in prefill, decode:
        flops = by_op(result["profile"], "flops")
        products = sum(value for op, value in flops.items() if op.endswith("projection"))
        assert products == 2 * result["profile"]["rows"] * sum(t.n_elements for t in matrices)
    # Only the second of the two chunks draws.
    heads = [by_op(result["profile"], "flops")["head"] for result in (prefill, decode)]
    assert heads[0] == heads[1] / 2
    mean_length = statistics.mean(range(65, 193))
    assert by_op(prefill["profile"], "flops")["attention"] == 64 * mean_length * 4 * 4 * 256
    # The profile counts activations too, and the step's own figure the norms.
    assert decode["profile"]["total"]["bytes"] == pytest.approx(decode["bytes_per_step"], rel=0.05)


def test_a_trace_holds_the_same_steps_and_no_slices_that_overlap(recorded):
    report, events = recorded
    names = {(e["pid"], e.get("tid")): e["args"]["name"] for e in events if e["ph"] == "M"}
    tracks = collections.defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            tracks[names[event["pid"], None], names[event["pid"], event["tid"]]].append(event)
    for slices in tracks.values():
        for one, next_one in itertools.pairwise(slices):
            assert round(1e3 * one["ts"]) + round(1e3 * one["dur"]) <= round(1e3 * next_one["ts"])
    for result in report["results"]:
        title = f"{result['kind']} {result['length']}, depth 64, lanes 1"
        profile = result["profile"]
        assert len(tracks[title, "steps"]) == len(tracks[title, "phases"]) == profile["steps"]
        milliseconds = sum(op["dur"] for op in tracks[title, "ops"]) / 1e3
        assert milliseconds == pytest.approx(profile["steps"] * profile["total"]["ms"])


@pytest.mark.parametrize("drafter", ["mtp", "dflash2"])
def test_a_round_has_three_phases_each_with_its_own_rows(lockstep, gguf, pocket, drafter):
    draft = "--draft", drafter if drafter == "mtp" else pocket / drafter, "--draft-width", 4
    cases = "--prefill", 0, "--decode", 6, "--lanes", 2, "--force-accepted", 2
    (result,) = lockstep.json("bench", gguf, *CPU, *draft, *cases, "--profile")["results"]
    profile = result["profile"]
    assert (profile["steps"], profile["rows"]) == (2, 8)
    # Of a lane's four rows three are committed, and three more are guessed.
    model, commit, guess = (
        by_op(profile, "flops", phase) for phase in ("model", "commit", "draft")
    )
    assert guess["head"] == model["head"] * 3 / 4
    (join,) = (op for op in profile["ops"] if (op["phase"], op["op"]) == ("commit", "projection"))
    rows, columns = map(int, re.match(r"(\d+)x(\d+)", join["shape"]).groups())
    assert commit["projection"] == 2 * 6 * rows * columns


def test_the_text_of_a_model_with_experts_streams_and_ngrams(lockstep, pocket, tmp_path):
    script, model = pocket.parents[2] / "tools" / "shape_model.py", tmp_path / "next.gguf"
    subprocess.run([sys.executable, script, "tiny-next", "q8_0", model], check=True)
    command = "bench", model, *CPU, "--prefill", 0, "--decode", 2, "--lanes", 2
    (plain,) = lockstep.json(*command)["results"]
    text = lockstep.output(*command, "--profile")
    assert plain["profile"] is None and plain["digest"] in text
    assert "decode 2, depth 0, lanes 2: the mean of 2 steps, rows 2, clock " in text
    rows = [re.split("  +", line) for line in text.split("TFLOP/s\n")[1].splitlines()]
    ops = {row[1] for row in rows}
    assert ops > {"experts", "streams", "n-gram lookup", "n-gram injection", "sparse attention"}
    # One count is of the ops' specifications, and the other of the file's tensors.
    mebibytes = float(rows[-1][-3].removesuffix(" MiB"))
    assert mebibytes * 2**20 == pytest.approx(plain["bytes_per_step"], rel=0.02)


def test_refusals(lockstep, gguf, tmp_path):
    assert "cannot write" in lockstep.error("bench", gguf, "--trace", tmp_path / "no" / "t.json")
    assert "cannot write" in lockstep.error("bench", gguf, "--trace", tmp_path)
    trace = "--trace", tmp_path / "t.json"
    assert "--trace has no meaning" in lockstep.error("bench", gguf, *trace, "--compare", code=2)
    turns = "--prefill", 0, "--decode", 0, "--cache", "on", "--turn", 1
    assert "nothing to profile" in lockstep.error("bench", gguf, *turns, *trace, code=2)
    assert "--context" in lockstep.error("bench", gguf, *trace, "--context", 64, code=2)
    assert not list(tmp_path.iterdir())
