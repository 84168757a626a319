"""The prefix cache's settings, its identity on the disk, and `bench` with it."""

import json
import os
import re
import shutil

import pytest
from safetensors import safe_open

STORY = "The ferry leaves the north pier at seven, and passengers with bicycles board first. " * 8
SMALL = "--max-tokens", 4, "--temperature", 0, "--think", "off", "--context", 1024, "--threads", 1
MISS = {"reused_tokens": 0, "matched_tokens": 0, "evicted_tokens": 0} | dict.fromkeys(
    ("tier", "first_difference")
)


@pytest.fixture
def ask(lockstep, tmp_path):
    def run(model, *flags, text=STORY, program=lockstep):
        return program.json("run", model, text, *SMALL, "--cache-dir", tmp_path / "cache", *flags)

    return run


def change_in_place(path, old, new):
    """Keeps the file's inode, size and time of modification."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(file.read().rindex(old))
        file.write(new)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_second_run_starts_from_the_disk(ask, lockstep, gguf):
    cold, warm = ask(gguf), ask(gguf)
    plain = lockstep.json("run", gguf, STORY, *SMALL)
    assert cold["cache"] == plain["cache"] == MISS
    assert warm["logprobs"] == cold["logprobs"] == plain["logprobs"]
    read = len(warm["prompt_tokens"]) - warm["cache"]["reused_tokens"]
    assert warm["cache"]["tier"] == "disk" and 0 < read <= 128
    timings = warm["timings"]
    assert timings["prefill_tokens_per_second"] * timings["prefill_seconds"] == pytest.approx(read)

    edited = ask(gguf, text=STORY[:300] + "!" + STORY[300:])
    common = len(os.path.commonprefix([edited["prompt_tokens"], cold["prompt_tokens"]]))
    assert edited["cache"]["first_difference"] == {"token": common, "message": 0}


def test_what_changes_no_bit_keeps_the_entries(ask, gguf):
    ask(gguf)
    flags = "--threads", 2, "--context", 512, "--prefill-chunk", 64, "--draft-width", 3
    assert ask(gguf, *flags, "--temperature", 1)["cache"]["tier"] == "disk"


def test_what_could_change_a_bit_misses(ask, lockstep, folder_copy, pocket, tmp_path):
    drafter = shutil.copytree(pocket / "dflash2", tmp_path / "d", copy_function=shutil.copyfile)
    routes = lockstep.json("info", folder_copy, "--context", 64)["routes"]
    usable = [route["name"] for route in routes if route["usable"]]
    (sidecar := tmp_path / "sidecar.so").touch()
    rebuilt = type(lockstep)(shutil.copy(lockstep.path, tmp_path))
    with open(rebuilt.path, "ab") as file:
        file.write(b"\0")

    def identities(*flags, **options):
        assert ask(folder_copy, *flags, text="Hello", **options)["cache"] == MISS
        return len(list((tmp_path / "cache").iterdir()))

    settings = [
        (),
        ("--kv", "f16"),
        ("--quant", "q8_0"),
        ("--attention-sidecar", sidecar),
        ("--draft", "off"),
        ("--draft", drafter),
        ("--draft", drafter, "--draft-quant", "none"),
        *[("--disable-route", name) for name in usable[:1]],
    ]
    counts = [identities(*flags) for flags in settings] + [identities(program=rebuilt)]
    for folder, flags in (folder_copy, ()), (drafter, ("--draft", drafter)):
        for name, old, new in ("config.json", b" ", b"\t"), ("model.safetensors", b"<", b"="):
            change_in_place(folder / name, old, new)
            counts.append(identities(*flags))
    assert counts == list(range(1, len(counts) + 1))
    assert identities() == counts[-1]


def test_a_shard_in_a_folder_below_is_part_of_the_identity(ask, folder_copy):
    (shard := folder_copy / "below" / "weights.bin").parent.mkdir()
    (folder_copy / "model.safetensors").rename(shard)
    with safe_open(shard, "np") as file:
        index = {"weight_map": dict.fromkeys(file.keys(), "below/weights.bin")}
    (folder_copy / "model.safetensors.index.json").write_text(json.dumps(index))
    assert [ask(folder_copy)["cache"]["tier"] for _ in range(2)] == [None, "disk"]
    change_in_place(shard, b"<", b"=")
    assert ask(folder_copy)["cache"] == MISS


def test_contradictions(lockstep, gguf, tmp_path):
    folder = "--cache-dir", tmp_path / "cache"
    for verb in "serve", "run", "info":
        assert "--cache on" in lockstep.error(verb, gguf, "--cache", "off", *folder, code=2)
        assert "needs --cache-dir" in lockstep.error(verb, gguf, "--cache-disk", "1G", code=2)
    assert "--cache on" in lockstep.error("bench", gguf, *folder, code=2)
    assert "--cache on" in lockstep.error("bench", gguf, "--turn", 8, code=2)

    once = "run", gguf, "Hello", *SMALL
    none = "--cache-memory", 0, "--cache-host-memory", "1KiB"
    assert "written from memory" in lockstep.error(*once, *folder, *none)
    assert str(gguf) in lockstep.error(*once, "--cache-dir", gguf)
    lockstep.output(*once, "--cache", "off", env={"LOCKSTEP_CACHE_DIR": str(folder[1])})
    assert not folder[1].exists()


def test_info_shows_the_plan_and_leaves_the_folder_alone(lockstep, gguf, tmp_path):
    (config := tmp_path / "c.toml").write_text(f'cache_dir = "{tmp_path}/c"\ncache_disk = "1GB"')
    info = "info", gguf, "--context", 1024, "--device", "cpu"
    cache = lockstep.json(*info, "--cache-dir", tmp_path / "c")["cache"]
    assert cache["cells"] > 0 and (cache["host_bytes"], cache["disk_bytes"]) == (0, 32 << 30)

    chosen = *info, "--config", config, "--cache-memory", f"{7 * cache['checkpoint_bytes'] >> 10}K"
    cache = lockstep.json(*chosen, env={"LOCKSTEP_CACHE_HOST_MEMORY": "5MB"})["cache"]
    assert (cache["cells"], cache["host_bytes"], cache["disk_bytes"]) == (3, 5e6, 1e9)
    assert re.search(rf"cache +device 3 checkpoints .* in {tmp_path}/c\n", lockstep.output(*chosen))
    assert lockstep.json(*info, "--cache", "off")["cache"] is None
    assert not (tmp_path / "c").exists()


def test_the_chat_reads_only_what_is_new(terminal, gguf):
    def second_turn(*flags):
        chat = terminal("run", gguf, *SMALL, *flags)
        chat.prompt()
        chat.say(STORY)
        bar = r"\r\x1b\[K(\[[= ]*\] +\d+%  reading the prompt)?"  # shown after half a second
        shown = re.sub(bar, "", chat.say("Hello!"))
        chat.type("/exit\r")
        assert chat.wait() == 0
        counts = re.search(r"read (\d+) tokens at \S+ tok/s(?: \(after (\d+))?", shown).groups(0)
        return shown.split("read")[0], *map(int, counts)

    text, read, reused = second_turn()
    assert second_turn("--cache", "off") == (text, read + reused, 0)
    assert read < 128 < reused


def test_bench_times_turns(lockstep, gguf, tmp_path):
    cases = "bench", gguf, "--prefill", 130, "--decode", 0, "--depth", 200, "--repeat", 2
    off = lockstep.json(*cases)
    on = lockstep.json(*cases, "--cache", "on", "--cache-dir", tmp_path, "--turn", 100)
    assert (off["cache"], off["turns"]) == (None, [])
    (result,) = on["results"]
    assert result["digest"] == off["results"][0]["digest"]
    turns = [(turn["restart"], turn["reused_tokens"], turn["tier"]) for turn in on["turns"]]
    assert turns == [(False, 192, "device"), (True, 192, "disk")]
    assert all(turn["first_token_ms"] == max(turn["samples"]) for turn in on["turns"])
    assert not list(tmp_path.iterdir())
