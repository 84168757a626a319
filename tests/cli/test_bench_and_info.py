import collections
import statistics

import pytest
from gguf import GGUFReader


@pytest.fixture(scope="module")
def report(lockstep, gguf):
    cases = "--prefill", 0, "--decode", 8, "--depth", "0,200", "--lanes", "1,3"
    return lockstep.json("bench", gguf, *cases, "--prefill-chunk", 128, "--kv", "f16")


def test_bench_figures_agree(report, gguf):
    assert report["file_bytes"] == gguf.stat().st_size
    assert report["plan"]["lanes"] == 3 and 208 < report["plan"]["context"] < 256
    assert len(report["results"]) == 4
    for result in report["results"]:
        steps_a_second = 1000 / result["ms_per_step"]
        assert len(result["samples"]) == 3
        assert result["tokens_per_second"] == statistics.median(result["samples"])
        assert result["tokens_per_second"] == pytest.approx(result["lanes"] * steps_a_second)
        share = result["bytes_per_step"] * steps_a_second / report["bandwidth_bytes_per_second"]
        assert result["bandwidth_share"] == pytest.approx(share)


def test_lane_0_is_the_same_among_others(report):
    alone, among, deep_alone, deep_among = report["results"]
    assert alone["digest"] == among["lane_0_digest"] != among["digest"]
    assert deep_alone["digest"] == deep_among["lane_0_digest"] != alone["digest"]


def test_bytes_a_step(report, gguf):
    weights = sum(t.n_bytes for t in GGUFReader(gguf).tensors if not t.name.startswith("blk.4."))
    state = report["plan"]["state_bytes"] / 3
    kv_a_token = 2 * 2 * 256 * 2  # keys and values, heads, head size, FP16
    mean_length = statistics.mean(range(2, 10))
    assert report["results"][0]["bytes_per_step"] == weights + 2 * state + mean_length * kv_a_token


def test_prefill_counts_only_what_is_past_the_depth(lockstep, gguf):
    case = "--prefill", 128, "--decode", 0, "--depth", 96, "--prefill-chunk", 64, "--repeat", 1
    (result,) = lockstep.json("bench", gguf, *case)["results"]
    assert (result["kind"], result["length"], result["depth"]) == ("prefill", 128, 96)
    # Half of the second step, the third, and the fourth, which has 32 rows.
    assert result["tokens_per_second"] * result["ms_per_step"] / 1000 == pytest.approx(128 / 2.5)


def test_the_table_has_the_same_digest(lockstep, gguf, report):
    table = lockstep.output("bench", gguf, "--prefill", 0, "--decode", 8, "--kv", "f16")
    row = table.splitlines()[-1].split()
    assert row[:4] == ["decode", "8", "0", "1"] and row[-1] == report["results"][0]["digest"]
    assert report["device"] in table


def test_bench_under_a_schema(lockstep, gguf, report, tmp_path):
    (path := tmp_path / "schema.json").write_text('{"type": "array", "minItems": 1000}')
    case = "bench", gguf, "--prefill", 0, "--decode", 8, "--kv", "f16", "--schema", path
    held = lockstep.json(*case)
    assert held["schema"] == str(path) and report["schema"] is None
    assert held["results"][0]["digest"] != report["results"][0]["digest"]
    path.write_text('{"const": 1}')
    assert "completed --schema too soon" in lockstep.error(*case)


def test_cases_that_cannot_be_measured(lockstep, gguf):
    assert "nothing" in lockstep.error("bench", gguf, "--prefill", 0, "--decode", 0, code=2)
    assert "context of 513" in lockstep.error("bench", gguf, "--context", 100, code=2)
    assert "--lanes must be" in lockstep.error("bench", gguf, "--lanes", "1,,2", code=2)
    assert "262144" in lockstep.error("bench", gguf, "--depth", 2**24, "--lanes", 256)


def test_info_describes_the_file(lockstep, gguf):
    info = lockstep.json("info", gguf, "--context", 1024)
    expected = collections.Counter()
    for tensor in GGUFReader(gguf).tensors:
        expected[tensor.tensor_type.name] += tensor.n_bytes
    assert {group["type"]: group["bytes"] for group in info["tensor_types"]} == expected
    assert info["architecture"] == "qwen35"
    sizes = info["sizes"]
    assert sizes["attention"] == {"layers": 1, "query_heads": 4, "kv_heads": 2, "head_size": 256}
    assert sizes["gated_delta"] == {"layers": 3, "key_heads": 2, "value_heads": 6, "head_size": 128}
    assert info["plan"]["kv_bytes"] - info["drafter"]["kv_bytes"] == 1024 * 2 * 2 * 256 * 34 // 32

    text = lockstep.output("info", gguf, "--context", 1024)
    assert info["ops"] and all(op["op"] in text and op["route"] in text for op in info["ops"])


def test_info_follows_quant_and_memory(lockstep, folder):
    plain = lockstep.json("info", folder, "--device", "cpu", "--device-memory", "100MB")
    assert plain["file_bytes"] == (folder / "model.safetensors").stat().st_size
    assert 90e6 < plain["plan"]["total_bytes"] <= 100e6
    assert plain["tensor_types"][0]["type"] == "BF16"
    small = lockstep.json("info", folder, "--quant", "IQ4_XS", "--context", 64)
    assert small["tensor_types"][0]["type"] == "IQ4_XS"
    assert small["parameters"] == plain["parameters"]


def test_disabled_routes_are_not_taken(lockstep, gguf):
    before = lockstep.json("info", gguf, "--context", 64)
    names = [route["name"] for route in before["routes"] if route["usable"]]
    if not names:
        pytest.skip("this device has no tuned route")
    after = lockstep.json("info", gguf, "--context", 64, "--disable-route", ",".join(names).upper())
    assert not any(route["usable"] for route in after["routes"])
    assert after["ops"] != before["ops"]
