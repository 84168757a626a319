import json
import os
import re
import signal
import struct

import pytest

SUM = "What is 47 + 38?"
CODE = "def read_config(path):\n"
GREEDY = "--temperature", 0
PLAIN = "--draft", "off"


def test_the_pocket_model_gives_the_reference_tokens(lockstep, folder, cases):
    for case in cases.values():
        length = case["answer_length"]
        flags = "--raw", "--kv", "f16", "--max-tokens", length, *GREEDY
        reply = lockstep.json("run", folder, *flags, stdin=case["text"].encode())
        sure = next((i for i in range(length) if case["margins"][i] < 0.1), length)
        assert reply["prompt_tokens"] == case["prompt_ids"]
        assert reply["tokens"][:sure] == case["greedy_ids"][:sure]
        expected = [top[0] for top in case["top_logprobs"][:sure]]
        assert reply["logprobs"][:sure] == pytest.approx(expected, abs=0.05)


def test_a_pipe_gets_the_answer_alone(lockstep, gguf):
    done = lockstep("run", gguf, SUM, "--think", "on", *GREEDY)
    assert (done.returncode, done.stdout) == (0, "47 + 38 = 85.\n")
    drafter, summary = done.stderr.splitlines()
    assert "drafter: MTP" in drafter and "tok/s" in summary
    assert lockstep("run", gguf, SUM, "--quiet").stderr == ""


def test_json_has_the_documented_fields(lockstep, folder, cases):
    case = cases["add_thinking"]
    reply = lockstep.json("run", folder, SUM, "--think", "on", "--seed", 7, *GREEDY, *PLAIN)
    timings, logprobs = reply.pop("timings"), reply.pop("logprobs")
    assert reply == {
        "prompt_tokens": case["prompt_ids"],
        "tokens": case["greedy_ids"][: case["answer_length"]],
        "text": "47 + 38 = 85.",
        "reasoning": "Units: 7 + 8 = 15. Tens: 4 + 3 = 7. Together 85.",
        "finish_reason": "stop",
        "seed": 7,
        "rounds": case["answer_length"] - 1,
        "drafted_tokens": 0,
        "accepted_tokens": 0,
        "cache": {
            "reused_tokens": 0,
            "matched_tokens": 0,
            "evicted_tokens": 0,
            "tier": None,
            "first_difference": None,
        },
    }
    assert len(logprobs) == case["answer_length"]
    assert all(struct.unpack("f", struct.pack("f", value))[0] == value for value in logprobs)
    assert len(timings) == 5 and all(value > 0 for value in timings.values())


def test_system_message_and_thinking_off(lockstep, folder, cases):
    case = cases["capital_direct"]
    system, user = (message["content"] for message in case["messages"])
    reply = lockstep.json("run", folder, user, "--system", system, "--think", "OFF", *GREEDY)
    assert reply["prompt_tokens"] == case["prompt_ids"]
    assert (reply["reasoning"], reply["text"]) == ("", "The capital of Iceland is Reykjavík.")


def test_top_logprobs(lockstep, folder, cases):
    case = cases["code_short"]
    flags = "--raw", "--max-tokens", 2, "--top-logprobs", 3, *GREEDY
    first, _ = lockstep.json("run", folder, CODE, *flags)["top_logprobs"]
    assert [entry["token"] for entry in first] == case["top_ids"][0][:3]
    expected = case["top_logprobs"][0][:3]
    assert [entry["logprob"] for entry in first] == pytest.approx(expected, abs=0.1)


def test_the_ways_a_reply_ends(lockstep, gguf):
    count = "run", gguf, "Count from 7 to 21.", "--think", "off", *GREEDY
    stopped = lockstep.json(*count, "--stop", "never", "--stop", ", 10")
    assert (stopped["text"], stopped["finish_reason"]) == ("7, 8, 9", "stop")
    cut = lockstep.json(*count, "--max-tokens", 4)
    assert (len(cut["tokens"]), cut["finish_reason"]) == (4, "length")
    full = lockstep(*count, "--json", "--context", len(cut["prompt_tokens"]) + 4)
    assert json.loads(full.stdout)["tokens"] == cut["tokens"]
    assert json.loads(full.stdout)["finish_reason"] == "length"
    assert "context is full" in full.stderr


@pytest.fixture
def sample(lockstep, gguf):
    def draw(*flags, prompt=CODE):
        reply = lockstep.json("run", gguf, prompt, "--raw", "--max-tokens", 32, *flags)
        for varying in "timings", "rounds", "drafted_tokens", "accepted_tokens":
            del reply[varying]
        return reply

    return draw


def test_a_reported_seed_gives_the_same_reply(sample):
    first = sample()
    assert sample("--seed", first["seed"]) == first
    assert sample()["seed"] != first["seed"]
    assert sample("--seed", 1)["tokens"] != sample("--seed", 2**64 - 1)["tokens"]


def test_threads_and_chunks_change_no_bit(sample, cases):
    prompt = cases["recall_long"]["text"]
    one = sample("--seed", 1, "--threads", 1, "--prefill-chunk", 64, prompt=prompt)
    assert sample("--seed", 1, "--threads", 2, "--prefill-chunk", 192, prompt=prompt) == one


def test_sampling_defaults_are_the_models_own(sample):
    hot = "--seed", 3, "--temperature", 3
    assert sample(*hot) == sample(*hot, "--top-k", 20, "--top-p", 0.95)
    assert sample(*hot) != sample(*hot, "--top-k", 0)


@pytest.mark.parametrize("narrowest", [("--top-k", 1), ("--top-p", 0), ("--min-p", 1)])
def test_the_narrowest_truncation_is_greedy(sample, narrowest):
    assert sample("--temperature", 2, *narrowest)["tokens"] == sample(*GREEDY)["tokens"]


@pytest.mark.parametrize("penalty", ["repetition", "presence", "frequency"])
def test_a_penalty_lessens_repeats(sample, penalty):
    def distinct(*flags):
        return len(set(sample("--max-tokens", 96, *GREEDY, *flags)["tokens"]))

    assert distinct(f"--{penalty}-penalty", 2) > distinct()


def test_a_prompt_is_the_same_however_it_is_saved(lockstep, gguf, tmp_path):
    def tokens(*arguments, **options):
        return lockstep.json("run", gguf, "--max-tokens", 1, *arguments, **options)["prompt_tokens"]

    text = "Repeat this: crème\nbrûlée\n"
    windows = text.replace("\n", "\r\n").encode("utf-8-sig")
    (path := tmp_path / "prompt.txt").write_bytes(windows)
    clean = tokens(text, "--raw")
    assert tokens("--prompt-file", path, "--raw") == clean
    assert tokens("--prompt-file", "-", "--raw", stdin=windows) == clean
    assert tokens("--raw", stdin=text.replace("\n", "\r").encode()) == clean
    assert tokens(stdin=windows) == tokens(text.rstrip())


def test_tokenize(lockstep, folder, gguf, cases):
    case = cases["repeat_unicode"]
    printed = lockstep.output("tokenize", gguf, case["text"], "--raw")
    assert printed == " ".join(map(str, case["prompt_ids"])) + "\n"
    as_text = lockstep.json("tokenize", folder, stdin=b"a<|im_end|>")
    assert "".join(as_text["pieces"]) == "a<|im_end|>"
    assert len(as_text["tokens"]) == len(as_text["pieces"]) > 2
    assert lockstep.json("tokenize", folder, "") == {"tokens": [], "pieces": []}


def test_a_closed_pipe_ends_quietly(lockstep, endless):
    # Python ignores SIGPIPE, and here the program inherits that.
    with lockstep.start(*endless, "Hello", "--quiet", restore_signals=False) as process:
        process.stdout.read(1)
        process.stdout.close()
        assert process.stderr.read() == b""
        assert process.wait() == -signal.SIGPIPE


def test_ctrl_c_ends_a_single_reply(lockstep, endless):
    with lockstep.start(*endless, "Hello") as process:
        os.read(process.stdout.fileno(), 1)
        process.send_signal(signal.SIGINT)
        rest, log = process.communicate()
    assert process.returncode == 130
    assert rest.endswith(b"\n") and b"tok/s" in log


def test_a_schema_binds_the_answer_and_not_the_thinking(lockstep, gguf, tmp_path):
    schema = {"type": "object", "properties": {"sum": {"enum": [7]}}, "required": ["sum"]}
    path = tmp_path / "schema.json"
    path.write_text(json.dumps(schema | {"additionalProperties": False}), encoding="utf-8-sig")
    command = "run", gguf, "What is 3 + 4?", "--temperature", 0, "--max-tokens", 200
    reply = lockstep.json(*command, "--schema", path)
    assert json.loads(reply["text"]) == {"sum": 7}
    assert reply["reasoning"] == lockstep.json(*command)["reasoning"] != ""

    path.write_text('{"$ref": "other.json"}')
    assert re.search(r"schema\.json: .*\$ref", lockstep.error(*command, "--schema", path))


def test_a_budget_closes_the_thinking(lockstep, gguf):
    command = "run", gguf, "What is 31 + 47?", "--temperature", 0, "--max-tokens", 100
    free, bounded = lockstep.json(*command), lockstep.json(*command, "--max-think-tokens", 4)
    assert bounded["tokens"][:4] == free["tokens"][:4]
    assert "Tens" in free["reasoning"]
    assert "Tens" not in bounded["reasoning"]
    assert bounded["text"]
