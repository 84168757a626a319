"""A DFlash drafter's folder against a GGUF file that the `gguf` package writes."""

import json
import re
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from test_checkpoints import Probe, assert_same_values, edit_json, write_gguf

NAMES = {
    "hidden_norm": "enc.output_norm",
    "^norm": "output_norm",
    "^layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    r"self_attn\.o_proj": "attn_output",
    r"self_attn\.(.)_proj": r"attn_\1",
    r"self_attn\.(.)_norm": r"attn_\1_norm",
    r"mlp\.(\w+)_proj": r"ffn_\1",
    "attention_conv": "attn_conv",
    "mlp_conv": "ffn_conv",
    r"\.base_kernel": "_base",
    r"\.kernel_projection": "_proj",
    r"candidate_selector\.hidden_projection": "selector_hidden",
    r"candidate_selector\.(\w+)_codebook": r"selector_\1.weight",
}


@pytest.fixture
def probe(build, tmp_path):
    return Probe(build / "probe_formats", tmp_path)


@pytest.fixture
def drafter(pocket, tmp_path):
    """A copy of the DFlash2 drafter, free to change."""
    return shutil.copytree(pocket / "dflash2", tmp_path / "drafter")


def edit_dflash_config(folder, **changes):
    path = folder / "config.json"
    edit_json(path, dflash_config=json.loads(path.read_text())["dflash_config"] | changes)


def convert(folder, path):
    config = json.loads((folder / "config.json").read_text())
    config |= config["dflash_config"]

    def add_keys(writer):
        writer.add_block_count(config["num_hidden_layers"])
        writer.add_embedding_length(config["hidden_size"])
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_head_count(config["num_attention_heads"])
        writer.add_head_count_kv(config["num_key_value_heads"])
        writer.add_key_length(config["head_dim"])
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
        writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])
        writer.add_sliding_window(config["sliding_window"])
        writer.add_sliding_window_pattern([t == "sliding_attention" for t in config["layer_types"]])
        writer.add_mask_token_id(config["mask_token_id"])
        writer.add_array("dflash.target_layers", [i + 1 for i in config["target_layer_ids"]])
        if "is_causal" in config:
            writer.add_causal_attention(config["is_causal"])
        for key in config:
            if key.startswith(("block_size", "conv_", "selector_")):
                writer.add_uint32(f"dflash.{key}", config[key])

    tensors = {}
    for name, tensor in safetensors.torch.load_file(folder / "model.safetensors").items():
        for pattern, replacement in NAMES.items():
            name = re.sub(pattern, replacement, name)
        tensors[name] = tensor.float().numpy()
    return write_gguf(path, tensors, "dflash", add_keys)


@pytest.mark.parametrize("name", ["dflash1", "dflash2"])
def test_a_folder_equals_its_gguf(probe, pocket, tmp_path, name):
    folder = probe.load(pocket / name)
    file = probe.load(convert(pocket / name, tmp_path / "drafter.gguf"))
    assert_same_values(folder.values, file.values)
    assert {key: folder.keys[key] for key in file.keys} == file.keys
    assert ("dflash.attention.causal" in folder.keys) == (name == "dflash2")


def test_settings_come_from_dflash_config_and_then_the_top_level(probe, drafter):
    edit_json(drafter / "config.json", block_size=4, output_multiplier=0.5)
    edit_json(drafter / "config.json", rope_parameters=None, rope_theta=5000)
    edit_dflash_config(drafter, final_logit_softcapping=20)
    keys = probe.load(drafter).keys
    assert keys["dflash.block_size"] == 8
    assert keys["dflash.logit_scale"] == 0.5
    assert keys["dflash.final_logit_softcapping"] == 20
    assert keys["dflash.rope.freq_base"] == 5000


def test_without_layer_types_the_later_layers_slide(probe, drafter):
    edit_json(drafter / "config.json", layer_types=None, max_window_layers=1)
    assert probe.load(drafter).keys["dflash.attention.sliding_window_pattern"] == [0, 1]
    edit_json(drafter / "config.json", use_sliding_window=False)
    assert "dflash.attention.sliding_window" not in probe.load(drafter).keys


@pytest.mark.parametrize(("quant", "codebooks"), [("Q8_0", "Q8_0"), ("IQ4_XS", "IQ4_NL")])
def test_matrices_and_codebooks_are_quantised(probe, drafter, quant, codebooks):
    for name, kind in probe.load(drafter, quant).types.items():
        if name.endswith(("norm.weight", "conv_base")):
            assert kind == "F32", name
        else:
            assert kind == (codebooks if name.endswith("cessor.weight") else quant), name


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"input_embedding_scale": 2}, "input_embedding_scale"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 64}}, "yarn"),
        ({"rope_scaling": {"type": "linear", "factor": 2}, "rope_parameters": None}, "linear"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"model_type": "llama"}, "llama"),
        ({"layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ({"layer_types": ["full_attention"]}, "layer_types"),
        ({"sliding_window": None}, "sliding_window"),
        ({"dflash_config": {"mask_token_id": 1}}, "target_layer_ids"),
        ({"dflash_config": {"target_layer_ids": [1]}}, "mask_token_id"),
        ({"dflash_config": {"mask_token_id": 1, "target_layer_ids": [2**63 - 1]}}, "no layer"),
    ],
)
def test_other_maths_is_refused_by_name(probe, drafter, changes, cause):
    edit_json(drafter / "config.json", **changes)
    assert cause in probe.refusal(drafter)


@pytest.mark.parametrize(
    "name", ["markov_head.markov_w1.weight", "d2t", "layers.0.self_attn.sinks"]
)
def test_an_unknown_tensor_is_refused_by_name(probe, drafter, name):
    path = drafter / "model.safetensors"
    tensors = safetensors.torch.load(path.read_bytes())
    safetensors.torch.save_file(tensors | {name: torch.zeros(4)}, path)
    assert name in probe.refusal(drafter)


def test_another_dialect_is_refused_by_name(probe, tmp_path):
    tensors = {"dflash.fc.weight": np.zeros((2, 2), np.float32)}
    path = write_gguf(tmp_path / "drafter.gguf", tensors, "qwen35-dflash-draft")
    assert "qwen35-dflash-draft" in probe.refusal(path)
