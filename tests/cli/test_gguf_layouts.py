"""The ways in which revisions of llama.cpp's converter lay out the same model."""

import subprocess
import sys

import numpy as np
import pytest
from gguf import GGUFReader, GGUFWriter, dequantize

# The first one's rows come first.
MERGES = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),
    "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject"),
}
RATIOS = "qwen4exp.attention.compress_ratios"


class File:
    def __init__(self, path):
        reader = GGUFReader(path)
        self.keys = {
            key: (field.contents(), *field.types)
            for key, field in reader.fields.items()
            if not key.startswith("GGUF.")
        }
        self.architecture = self.keys.pop("general.architecture")[0]
        self.tensors = {each.name: (each.data, each.tensor_type) for each in reader.tensors}

    def pairs(self):
        """The name of each merged tensor, and those of its parts."""
        return [
            (name.replace(first, merged), name, name.replace(first, second))
            for merged, (first, second) in MERGES.items()
            for name in self.tensors
            if name.endswith(f".{first}.weight")
        ]

    def save(self, path):
        writer = GGUFWriter(path, self.architecture)
        for key, value in self.keys.items():
            writer.add_key_value(key, *value)
        for name, (data, kind) in self.tensors.items():
            writer.add_tensor(name, data, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


@pytest.fixture(scope="module")
def files(pocket, gguf, tmp_path_factory):
    paths = {"dense": gguf}
    for size in "tiny-moe", "tiny-next":
        paths[size] = tmp_path_factory.mktemp(size) / "m.gguf"
        script = pocket.parents[2] / "tools" / "shape_model.py"
        subprocess.run([sys.executable, script, size, "iq4_xs", paths[size]], check=True)
    return paths


def answer(lockstep, path):
    flags = "--raw", "--temperature", 0, "--max-tokens", 4, "--top-logprobs", 5, "--context", 256
    return lockstep.json("run", path, "The capital of France is", *flags)["top_logprobs"]


@pytest.mark.parametrize(("model", "kinds"), [("dense", 2), ("tiny-moe", 2), ("tiny-next", 4)])
def test_merged_matrices_give_the_bits_of_separate_ones(lockstep, files, tmp_path, model, kinds):
    file = File(files[model])
    pairs = file.pairs()
    assert len({merged.split(".")[2] for merged, *_ in pairs}) == kinds
    for _, *parts in pairs:
        if len({file.tensors[name][1] for name in parts}) > 1:
            file.tensors |= {name: (dequantize(*file.tensors[name]), None) for name in parts}
    separate = answer(lockstep, file.save(tmp_path / "separate.gguf"))
    for merged, *parts in pairs:
        (first, kind), (second, _) = map(file.tensors.pop, parts)
        file.tensors[merged] = np.concatenate([first, second]), kind
    assert answer(lockstep, file.save(tmp_path / "merged.gguf")) == separate


def test_a_merged_matrix_that_does_not_fit_is_named(lockstep, gguf, tmp_path):
    file = File(gguf)
    beta, kind = file.tensors["blk.0.ssm_beta.weight"]
    file.tensors["blk.0.ssm_beta_alpha.weight"] = beta, kind
    error = lockstep.error("info", file.save(tmp_path / "short.gguf"))
    assert f"ssm_beta_alpha.weight' has {len(beta)} rows" in error
    file.tensors["blk.0.ssm_beta_alpha.weight"] = np.concatenate([beta, beta]), kind
    assert "occurs twice" in lockstep.error("info", file.save(tmp_path / "twice.gguf"))


def test_ratios_that_are_all_zero_are_the_usual_ones(lockstep, files, tmp_path):
    file = File(files["tiny-next"])
    ratios, *types = file.keys[RATIOS]
    file.keys[RATIOS] = [0] * len(ratios), *types
    zeros = file.save(tmp_path / "zeros.gguf")
    assert answer(lockstep, zeros) == answer(lockstep, files["tiny-next"])
    file.keys[RATIOS] = [4] + [0] * (len(ratios) - 1), *types
    assert "is 0 for layer 3" in lockstep.error("info", file.save(tmp_path / "some.gguf"))
