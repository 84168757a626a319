"""`eval --tasks`, on cases in the wordings that the pocket model was trained on."""

import json
import random
import re
from math import comb

import pytest
import torch
from safetensors.torch import load_file, save_file

FAST = "--think", "off", "--max-tokens", 48
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "get_weather", "parameters": CITY}}
CITIES = ["Paris", "Rome", "Madrid", "Berlin", "Tokyo", "Oslo", "Cairo", "Lima"]


def make_cases():
    rng = random.Random(1)
    # The model writes the keys in the other order.
    record = {"properties": {"b": {"type": "integer"}, "a": {}}, "required": ["b", "a"]}
    for city in CITIES:
        a, b = rng.randrange(100), rng.randrange(100)
        yield {"prompt": f"What is {a} + {b}?", "answer": a + b, "match": "end"}
        calls = [{"name": "get_weather", "arguments": {"city": city}}]
        yield {"prompt": f"What is the weather in {city}?", "tools": [WEATHER], "calls": calls}
        yield {"prompt": "Repeat: " + json.dumps({"a": a, "b": b}), "schema": record}


CASES = list(make_cases())


def as_lines(cases):
    return "".join(json.dumps(case) + "\n" for case in cases).encode()


@pytest.fixture
def damaged(folder_copy):
    torch.manual_seed(0)
    weights = load_file(folder_copy / "model.safetensors")
    for tensor in weights.values():
        if tensor.ndim == 2:
            tensor += 0.6 * tensor.std() * torch.randn_like(tensor)
    save_file(weights, folder_copy / "model.safetensors")
    return folder_copy


def test_a_model_passes_against_itself(lockstep, folder):
    command = "eval", folder, "--reference", folder, "--tasks", "-", *FAST
    report = lockstep.json(*command, stdin=as_lines(CASES))
    assert not report["significant_loss"]
    assert list(report["scores"]) == ["answer", "calls", "schema", "all"]
    for score in report["scores"].values():
        assert score["passed"] >= 0.75 * score["cases"]
        assert score["comparison"]["p_value"] == 1
    assert all(case["model"] == case["reference"] for case in report["cases"])


def test_damaged_weights_fail(lockstep, folder, damaged):
    options = "--tasks", "-", *FAST
    done = lockstep(
        "eval", damaged, "--reference", folder, *options, "--json", stdin=as_lines(CASES)
    )
    report = json.loads(done.stdout)
    assert (done.returncode, report["significant_loss"]) == (3, True)
    lost = [case for case in report["cases"] if case["change"] == "lost"]
    assert all(case["reference"]["passed"] and case["model"]["fault"] for case in lost)
    changed = sum(case["change"] is not None for case in report["cases"])
    p = 2 * sum(comb(changed, k) for k in range(len(lost), changed + 1)) / 2**changed
    assert report["scores"]["all"]["comparison"]["p_value"] == pytest.approx(p)

    text = lockstep.output("eval", folder, "--reference", damaged, *options, stdin=as_lines(CASES))
    assert re.search(rf"^all +24 .* {len(lost)} +\S+  significant gain$", text, re.MULTILINE)
    assert re.search(
        rf"^gained +{lost[0]['id']} .* {lost[0]['model']['fault']}$", text, re.MULTILINE
    )
    assert text.endswith("No significant loss at the level 0.05.\n")


def test_one_side_alone_lists_what_failed(lockstep, gguf):
    wrong = {"id": "wrong", "prompt": "What is 1 + 1?", "answer": 3, "match": "end"}
    cases = as_lines([CASES[0], wrong, CASES[0] | {"max_tokens": 2}])
    text = lockstep.output("eval", gguf, "--tasks", "-", *FAST, stdin=cases)
    assert re.search(r"\nall +3 +1 \(33.3%\)\n", text)
    assert re.search(
        r"failed +wrong +2 +answer +wrong answer\nfailed +3 +3 +answer +cut off\n$", text
    )


def test_drawn_replies_depend_on_the_seed_and_not_on_the_file_or_lanes(lockstep, gguf):
    def replies(text, *flags):
        drawn = "--temperature", 5, "--top-p", 1, "--max-tokens", 6
        report = lockstep.json("eval", gguf, "--tasks", "-", *FAST, *drawn, *flags, stdin=text)
        return [(case["id"], case["model"]["answer"]) for case in report["cases"]]

    text = as_lines([CASES[0]] * 3)
    first = replies(text)
    assert len({answer for _, answer in first}) == 3
    saved = (
        b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n \r\n").replace(b"prompt", b"Prompt").strip()
    )
    assert replies(saved, "--lanes", 1) == first
    assert replies(text, "--seed", 9) != first


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"\n", "standard input has no cases"),
        (
            b"\n" + json.dumps(CASES[0], indent=1).encode(),
            ":2: this line is not a valid JSON object",
        ),
        (as_lines([CASES[0] | {"id": "a"}] * 2), ':2: line 1 has the id "a" already'),
        (as_lines([CASES[0], CASES[0] | {"prompt": "a " * 99}]), ":2: with the model: the prompt"),
    ],
)
def test_a_wrong_file_is_refused_with_its_line(lockstep, gguf, text, cause):
    assert cause in lockstep.error("eval", gguf, "--tasks", "-", "--context", 64, stdin=text)


def test_the_two_forms_keep_their_flags_apart(lockstep, gguf):
    assert "--seed needs --tasks" in lockstep.error("eval", gguf, "--seed", 1, code=2)
    mixed = "eval", gguf, "--tasks", "a", "--text", "b"
    assert "--text has no meaning with --tasks" in lockstep.error(*mixed, code=2)


def test_a_list_of_lanes_that_is_meant_for_bench(lockstep, gguf, tmp_path):
    (config := tmp_path / "lockstep.toml").write_text("lanes = [1, 8]")
    text, tasks = ("--context", 8), ("--tasks", "-", *FAST)
    for form in text, tasks:
        asked = "eval", gguf, *form, "--config", config
        lockstep.output(*asked, stdin=as_lines(CASES[:1]), env={"LOCKSTEP_LANES": "1,8"})
