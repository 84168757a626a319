import json
import re
from pathlib import Path

import pytest

VERBS = "run", "bench", "info", "doctor", "verify", "eval", "quantize", "pull", "tokenize"


@pytest.fixture
def config(tmp_path):
    def write(text, encoding="utf-8"):
        (path := tmp_path / "lockstep.toml").write_bytes(text.encode(encoding))
        return path

    return write


def test_flags_override_variables_which_override_the_file(lockstep, gguf, config):
    def context(*flags, **env):
        return lockstep.json("info", gguf, *flags, env=env)["plan"]["context"]

    path = config("context = 100\ntemperature = 0.5\n[run]\ncontext = 150\n")
    assert context("--config", path) == 100
    assert context(LOCKSTEP_CONFIG=path, LOCKSTEP_CONTEXT="") == 100
    assert context("--config", path, LOCKSTEP_CONFIG="absent", LOCKSTEP_CONTEXT="200") == 200
    assert context("--config", path, "--context", 9, "--context=300", LOCKSTEP_CONTEXT="200") == 300
    assert context("--config", config("context = 100\n[info]\ncontext = 400\n")) == 400


def test_a_flag_turns_off_a_switch_and_replaces_a_list(lockstep, gguf, config):
    path = config('json = true\nthink = false\ntemperature = 0\nstop = ["9", "x"]\n')
    count = "run", gguf, "Count from 7 to 21.", "--config", path, "--json=false"
    assert lockstep.output(*count) == "7, 8, \n"
    assert lockstep.output(*count, "--stop", ", 11") == "7, 8, 9, 10\n"


def test_a_file_as_windows_saves_it(lockstep, gguf, config):
    path = config('KV = "F16"\r\nPrefill-Chunk = 128\r\ndevice_memory = "1.5 gb"\r\n', "utf-8-sig")
    plan = lockstep.json("info", gguf, "--config", path, "--context", 256)["plan"]
    assert (plan["kv"], plan["prefill_chunk"]) == ("f16", 128)
    assert "UTF-16" in lockstep.error("info", gguf, "--config", config("kv = 'q8'", "utf-16"))


@pytest.mark.parametrize(
    "text, message",
    [
        ("\ncontxt = 1", ":2: contxt is not a setting; `lockstep run --help`"),
        ("kv = 'q4'", ":1: kv must be one of f16|q8|k3v8|asym3, not 'q4'"),
        ("top_k = 1.5", ":1: top_k must be a whole number"),
        ("threads = [1, 2]", ":1: threads must be one string, number or boolean"),
        ("top_k = 1\ntop-k = 2", "also set as top-k"),
        ("[runs]\nseed = 1", ":1: runs is not a verb"),
        ("[bench]\nseed = 1", ":2: seed is not a setting of this verb"),
        ("kv = f16", ":1: not valid TOML"),
    ],
)
def test_a_bad_file_names_its_line(lockstep, gguf, config, text, message):
    line = lockstep.error("run", gguf, "Hi", "--config", config(text), code=2)
    assert "lockstep.toml:" in line and message in line


@pytest.mark.parametrize(
    "flag, value",
    [
        ("--temperature", "nan"),
        ("--temperature", "0,7"),
        ("--top-p", "1.5"),
        ("--seed", "-1"),
        ("--context", "99999999999"),
        ("--prefill-chunk", "100"),
        ("--prefill-activations", "4"),
        ("--attention-sidecar", ""),
        ("--device-memory", "23"),
        ("--device", "tpu"),
        ("--think", "maybe"),
        ("--stop", ""),
    ],
)
def test_a_bad_value_names_its_source(lockstep, gguf, flag, value):
    assert f"{flag} must be" in lockstep.error("run", gguf, "Hi", flag, value, code=2)
    if value:
        variable = "LOCKSTEP_" + flag[2:].upper().replace("-", "_")
        line = lockstep.error("run", gguf, "Hi", env={variable: value}, code=2)
        assert f"{variable} must be" in line and value in line


def test_k3v8_has_two_names_and_needs_heads_of_256(lockstep, gguf, make_model):
    for name in "k3v8", "ASYM3":
        plan = lockstep.json("info", gguf, "--kv", name, "--context", 64, "--draft", "off")["plan"]
        assert (plan["kv"], plan["kv_bytes"]) == ("k3v8", 64 * 2 * (100 + 272))
    line = lockstep.error("info", make_model("llama")[1], "--kv", "k3v8")
    assert "heads of 256, and these have 64" in line


@pytest.mark.parametrize(
    "key, value", [("prefill_activations", 8), ("attention_sidecar", "libsidecar.so")]
)
def test_what_the_cpu_cannot_honour_is_said_once(lockstep, gguf, config, key, value):
    path = config(f"{key} = {value!r}")
    done = lockstep("info", gguf, "--device", "cpu", "--context", 64, "--config", path, "--json")
    assert re.fullmatch(f"warning: --{key.replace('_', '-')} .*has no effect.*\n", done.stderr)
    assert json.loads(done.stdout)["plan"]["prefill_activations"] == 16


def test_an_unknown_variable_is_named(lockstep, gguf):
    done = lockstep("tokenize", gguf, "a", env={"LOCKSTEP_CONTXT": "1", "LOCKSTEP_SEED": "1"})
    assert done.returncode == 0
    assert re.fullmatch(r"warning: LOCKSTEP_CONTXT is not a setting.*\n", done.stderr)


def test_bad_commands(lockstep, gguf):
    assert "verb" in lockstep.error(code=2)
    assert "chat" in lockstep.error("chat", code=2)
    assert "MODEL" in lockstep.error("run", code=2)
    assert "--seed" in lockstep.error("info", gguf, "--seed", 1, code=2)
    assert "empty" in lockstep.error("run", gguf, stdin=b"\n", code=2)
    assert "not both" in lockstep.error("run", gguf, "Hi", "--prompt-file", "x", code=2)
    assert "owner/repo" in lockstep.error("pull", "qwen", code=2)


@pytest.mark.parametrize("text", ["info", "[a,b]", "a=b", "-5", "--seed"])
def test_a_text_that_looks_like_syntax_is_text(lockstep, gguf, text):
    guard = ["--"] if text.startswith("--") else []
    expected = lockstep.output("tokenize", gguf, stdin=text.encode())
    assert lockstep.output("tokenize", gguf, *guard, text) == expected


def test_the_manual_has_every_flag(lockstep):
    manual = (Path(__file__).parents[2] / "docs" / "cli.md").read_text()
    helps = "".join(lockstep.output(verb, "--help") for verb in VERBS)
    flags = set(re.findall(r"^  (--[a-z-]+)", helps, re.MULTILINE))
    assert len(flags) > 20
    assert {flag for flag in flags if f"`{flag}" not in manual} == set()
    assert re.fullmatch(r"lockstep \d+\.\d+\.\d+\n", lockstep.output("--version"))
