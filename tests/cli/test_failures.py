"""Each failure is one line that names its cause; `lockstep.error` checks the form."""

import json
import random
import struct

import pytest


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


@pytest.mark.parametrize(
    "damage, cause",
    [
        (lambda data: b"", "empty"),
        (lambda data: data[:1000], "truncated"),
        (lambda data: data[:-1000], "truncated"),
        (lambda data: b"JUNK" + data[4:], "GGUF"),
        (lambda data: data[:4] + struct.pack("<I", 9) + data[8:], "version"),
        (lambda data: data[:8] + struct.pack("<Q", 2**60) + data[16:], "tensors; the limit"),
        (lambda data: data.replace(b"qwen35", b"mamba9"), "mamba9"),
    ],
)
def test_a_damaged_gguf(lockstep, gguf, tmp_path, damage, cause):
    (path := tmp_path / "model.gguf").write_bytes(damage(gguf.read_bytes()))
    assert cause in lockstep.error("run", path, "Hi").replace(str(tmp_path), "")


def test_random_damage_never_crashes(lockstep, gguf, tmp_path):
    data, rng = gguf.read_bytes(), random.Random(1)
    tensors = data.index(b"token_embd.weight")
    for _ in range(30):
        damaged = bytearray(data)
        damaged[rng.choice([0, tensors]) + rng.randrange(1500)] = rng.randrange(256)
        (path := tmp_path / "model.gguf").write_bytes(damaged)
        done = lockstep("run", path, "Hi", "--max-tokens", 1, "--context", 64, "--quiet")
        assert (done.returncode, done.stderr.count("\n")) in [(0, 0), (1, 1)], done.stderr


def test_a_damaged_folder(lockstep, folder_copy):
    weights = folder_copy / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1000])
    assert "truncated" in lockstep.error("run", folder_copy, "Hi")
    (folder_copy / "config.json").write_text('{"model_type": "mixtral"}')
    assert "mixtral" in lockstep.error("run", folder_copy, "Hi")


def test_a_model_without_a_template_runs_raw(lockstep, folder_copy):
    (folder_copy / "chat_template.jinja").unlink()
    edit_json(folder_copy / "tokenizer_config.json", lambda c: c.pop("chat_template", None))
    assert "--raw" in lockstep.error("run", folder_copy, "Hi")
    assert lockstep.json("run", folder_copy, "def", "--raw", "--max-tokens", 1)["tokens"]


def test_a_model_that_does_not_fit(lockstep, folder):
    line = lockstep.error("run", folder, "Hi", "--device-memory", "2MiB")
    assert "2.0 MiB" in line and "weights" in line


def test_a_long_prompt_is_refused_before_the_load(lockstep, gguf):
    line = lockstep.error("run", gguf, "Hi " * 99, "--context", 64, "--device-memory", "1MB")
    assert "prompt" in line and "64" in line


def test_what_the_device_lacks(lockstep, gguf):
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    assert "cannot use CUDA" in lockstep.error("info", gguf, "--device", "cuda", env=hidden)
    assert "no route 'warp'" in lockstep.error("info", gguf, "--disable-route", "warp")


@pytest.mark.parametrize("name", ["pocket", "absent/a.GGUF", "models/qwen", "./a/b", "/a/b/c"])
def test_a_mistyped_path_is_not_downloaded(lockstep, tmp_path, name):
    (tmp_path / "models").mkdir()
    assert f"no such file or folder: '{name}'" in lockstep.error("info", name, cwd=tmp_path)


def test_a_name_that_is_not_in_the_cache(lockstep, tmp_path):
    env = {"HF_HUB_CACHE": tmp_path}
    line = lockstep.error("info", "owner/repo", env=env, cwd=tmp_path)
    assert "not a file or folder" in line and "HF_HUB_OFFLINE" in line
    assert "HF_HUB_OFFLINE" in lockstep.error("pull", "owner/repo:Q8_0", env=env)


@pytest.mark.parametrize(
    "encoding, cause", [("utf-16", "UTF-16"), ("utf-16-be", "UTF-16"), ("latin-1", "UTF-8")]
)
def test_a_prompt_in_another_encoding(lockstep, gguf, encoding, cause):
    line = lockstep.error("run", gguf, stdin="crème".encode(encoding))
    assert "standard input" in line and cause in line


def test_text_that_cannot_be_read_or_written(lockstep, gguf, tmp_path):
    assert "UTF-8" in lockstep.error("run", gguf, b"cr\xe8me")
    assert "No such file" in lockstep.error("run", gguf, "--prompt-file", tmp_path / "absent")
    assert "directory" in lockstep.error("run", gguf, "--prompt-file", tmp_path)
    assert "limit of 16.0 MiB" in lockstep.error("run", gguf, "--prompt-file", "/dev/zero")
    with open("/dev/full", "w") as full:
        assert "No space left" in lockstep.error("run", gguf, "Hi", "--quiet", stdout=full)
