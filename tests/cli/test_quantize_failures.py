"""`quantize` fails early where it can, holds little memory, and leaves nothing behind."""

import json
import math
import os
import pty
import re
import resource
import shutil
import signal
import struct
import subprocess
import sys
import termios
import time
from pathlib import Path

import pytest
from support import peak

Q8 = "--quant", "q8_0"


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


@pytest.fixture
def hollow(folder, tmp_path):
    """Makes a Llama of any size whose weights are a hole in its file."""

    def make(layers, inner, width=1024):
        path = tmp_path / "hollow"
        path.mkdir()
        shutil.copyfile(folder / "tokenizer.json", path / "tokenizer.json")
        config = {
            "model_type": "llama",
            "num_hidden_layers": layers,
            "hidden_size": width,
            "intermediate_size": inner,
            "num_attention_heads": width // 128,
            "max_position_embeddings": 512,
        }
        (path / "config.json").write_text(json.dumps(config))
        layer = {f"self_attn.{part}_proj": [width, width] for part in "qkvo"}
        layer |= {f"mlp.{part}_proj": [inner, width] for part in ("gate", "up")}
        layer |= {"mlp.down_proj": [width, inner]}
        layer |= {"input_layernorm": [width], "post_attention_layernorm": [width]}
        shapes = {f"layers.{i}.{name}": s for i in range(layers) for name, s in layer.items()}
        header, end = {}, 0
        for name, shape in (shapes | {"embed_tokens": [2048, width], "norm": [width]}).items():
            offsets = [end, end := end + 2 * math.prod(shape)]
            header[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
        text = json.dumps(header).encode()
        with open(path / "model.safetensors", "wb") as file:
            file.write(struct.pack("<Q", len(text)) + text)
            file.truncate(file.tell() + end)
        return path

    return make


def wait_until(process, name, condition):
    """Returns once the process's file of that name in /proc meets the condition."""
    deadline = time.monotonic() + 60
    while not condition(Path(f"/proc/{process.pid}/{name}").read_text()):
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.parametrize(
    "name, flags, cause",
    [
        ("m.gguf", (), "--quant is required"),
        ("m.gguf", ("--quant", "q4_0"), "q8_0|iq4_xs|q4_k_m|q6_k|mq4v2"),
        ("m.GGUF", ("--quant", "mq4v2"), "should end in .mq4"),
        ("m.mq4-xts", Q8, "should end in .gguf"),
        ("m.safetensors", Q8, "should end in .gguf"),
        ("m.gguf", (*Q8, "--calibrate-tokens", 1), "--calibrate-tokens must be"),
    ],
)
def test_wrong_commands(lockstep, folder, out, name, flags, cause):
    assert cause in lockstep.error("quantize", folder, out / name, *flags, code=2)
    assert not list(out.iterdir())


def test_the_output_is_checked_before_a_download(lockstep, out):
    os.mkfifo(out / "pipe")
    for path, cause in [
        (out / "absent" / "m.gguf", "No such file"),
        (out, "Is a directory"),
        (out / "pipe", "no regular file"),
        (out / "pipe" / "m.gguf", "Not a directory"),
        (out / ("m" * 300), "too long"),
    ]:
        assert cause in lockstep.error("quantize", "owner/repo", path, *Q8, "--force")
    assert list(out.iterdir()) == [out / "pipe"]


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write anywhere")
def test_a_folder_that_is_read_only(lockstep, folder, out):
    out.chmod(0o555)
    assert "Permission denied" in lockstep.error("quantize", folder, out / "m.gguf", *Q8)


def test_a_file_is_replaced_only_by_force(lockstep, folder_copy):
    path = folder_copy / "m.gguf"
    path.write_text("precious")
    assert "--force" in lockstep.error("quantize", folder_copy, path, *Q8)
    flags = *Q8, "--force", "--calibrate", path
    assert "calibration text" in lockstep.error("quantize", folder_copy, path, *flags)
    assert path.read_text() == "precious"
    lockstep.output("quantize", folder_copy, path, *Q8, "--force")
    assert path.read_bytes().startswith(b"GGUF")


def test_the_source_is_never_replaced(lockstep, folder_copy, out):
    (out / "link.gguf").hardlink_to(folder_copy / "model.safetensors")
    for path in folder_copy / "config.json", out / "link.gguf":
        assert "is the source" in lockstep.error("quantize", folder_copy, path, *Q8, "--force")


def test_sources_that_are_refused(lockstep, quantized, folder, folder_copy, gguf, pocket, out):
    def cause(source, *flags, **options):
        return lockstep.error("quantize", source, out / "m.gguf", *Q8, *flags, **options)

    assert "quantised already" in cause(gguf)
    assert "quantised already" in cause(quantized(folder, "mq4v2"))
    assert "drafter" in cause(pocket / "dflash2", "--calibrate", "-", stdin=b"text")
    assert "tokens" in cause(folder, "--calibrate", "-", stdin=b"Too short.")
    assert "UTF-16" in cause(folder, "--calibrate", "-", stdin="text".encode("utf-16"))
    assert "absent.txt" in cause(folder, "--calibrate", out / "absent.txt")
    tokenizer = json.loads((folder_copy / "tokenizer.json").read_text())
    tokenizer["pre_tokenizer"]["pretokenizers"].insert(0, {"type": "Digits"})
    (folder_copy / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert "pre-tokenizer" in cause(folder_copy)
    (folder_copy / "tokenizer.json").unlink()
    assert "no tokenizer" in cause(folder_copy)
    assert not list(out.iterdir())


def test_too_little_disk(lockstep, hollow, out):
    inner, width = 1 << 16, 1 << 13
    layers = shutil.disk_usage(out).free // (3 * inner * width) + 2
    if layers > 256:
        pytest.skip("the disk has room for a model of any size")
    source = hollow(layers, inner, width)
    assert "its disk has" in lockstep.error("quantize", source, out / "m.gguf", *Q8)


@pytest.mark.parametrize("mix", ["q8_0", "mq4v2"])
def test_a_late_failure_keeps_the_earlier_file(lockstep, folder_copy, out, mix):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    (out / "m").write_text("earlier")
    command = "quantize", folder_copy, out / "m", "--quant", mix, "--force"
    assert "File too large" in lockstep.error(*command, preexec_fn=limit_files)
    with open(folder_copy / "model.safetensors", "r+b") as file:
        file.seek(1 << 22)
        file.write(b"\xff" * 4096)
    assert "NaN" in lockstep.error(*command)
    assert [(file.name, file.read_text()) for file in out.iterdir()] == [("m", "earlier")]


def test_ctrl_c_leaves_nothing(lockstep, hollow, out):
    process = lockstep.start("quantize", hollow(64, 4096), out / "m.gguf", *Q8)
    wait_until(process, "io", lambda counts: int(counts.split()[3]) >= 1 << 20)  # bytes written
    assert not (out / "m.gguf").exists()
    process.send_signal(signal.SIGINT)
    assert process.communicate()[0] == b"" and process.returncode == 130
    assert not list(out.iterdir())


def test_a_file_that_appears_meanwhile_is_kept(lockstep, hollow, out):
    # A terminal whose output is suspended holds the program at its progress bar.
    screen, line = pty.openpty()
    termios.tcflow(line, termios.TCOOFF)
    command = lockstep.command("quantize", hollow(1, 1024), out / "m.gguf", *Q8)
    process = subprocess.Popen(command, stderr=line, env=lockstep.environment)
    wait_until(process, "maps", lambda mapped: "model.safetensors" in mapped)
    (out / "m.gguf").write_text("another's")
    termios.tcflow(line, termios.TCOON)
    os.close(line)
    with open(screen, "rb") as shown:
        assert any(b"File exists" in text for text in shown)
        assert process.wait(60) == 1
    assert [file.read_text() for file in out.iterdir()] == ["another's"]


def test_progress_and_memory_that_does_not_grow_with_the_model(terminal, hollow, out):
    command = "quantize", hollow(20, 4096), out / "m.gguf", *Q8  # 640 MiB
    shown = terminal(*command, under=(sys.executable, peak.__file__))
    assert re.search(r"\] +[1-9]\d*% +quantising", shown.expect("bits per weight"))
    assert int(shown.expect(r"peak MiB: \d+\r").split()[-1]) < 350
    assert shown.wait() == 0
    (out / "m.gguf").unlink()
