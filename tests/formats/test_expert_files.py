"""Mixtures of experts and Flash-Next: against what `transformers` saves and `gguf` reads."""

import json
import re
import shutil
import struct
import subprocess
import sys

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from safetensors.numpy import load_file, save_file
from support import peak
from test_checkpoints import (
    Probe,
    assert_same_values,
    edit_json,
    noise,
    random_blocks,
    relative_error,
    write_gguf,
)

MOE, NEXT = "qwen35moe", "qwen4exp"
TABLE = "per_layer_token_embd.weight"
EXPERTS, KEY_HEADS, VALUE_HEADS = 12, 2, 6
COMMON = {
    "vocab_size": 2048,
    "hidden_size": 256,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": KEY_HEADS,
    "linear_num_value_heads": VALUE_HEADS,
    "num_experts": EXPERTS,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
    "eos_token_id": [2028, 2026],
    "partial_rotary_factor": 0.25,
}
STREAMS = {
    "output_gate_type": "sigmoid",
    "hc_lowrank": 32,
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 64,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [1],
    "heads_per_ngram": 4,
    "ngram_vocab_size_base": 50,
    "split_ngram_parts": 11,
}
# The `gguf` package knows the other names.
STREAM_NAMES = {
    r"^model\.layers": "blk",
    r"^model\.hyper_connection_mixer\.": "output_hc_",
    r"attn_hyper_connection\.": "hc_attn_",
    r"mlp_hyper_connection\.": "hc_ffn_",
    r"_(hc_|input_mix_weight_|block_)(norm|down|up|inject)(_weight)?(?=\.)": r"_\2",
    r"^output_norm": "output_hc_norm",
    r"self_attn\.indexer\.(.)_layernorm": r"indexer.\1_norm",
    r"self_attn\.indexer\.index_": "indexer.",
    r"blk.*ngram_embedding": "per_layer_token_embd",
    r"ple\.(\w+?)(_proj)?\.": r"ple_\1.",
}
HASH_KEYS = {
    "layer_multipliers": "layer_multipliers",
    "head_vocab_sizes": "ngram_heads_vocab_sizes",
    "head_offsets": "ngram_heads_offsets",
}


@pytest.fixture
def probe(build, tmp_path):
    return Probe(build / "probe_formats", tmp_path)


@pytest.fixture
def lockstep(build):
    def run(*arguments, code=0):
        command = [build / "lockstep", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert done.returncode == code, done.stderr
        return done.stderr if code else done.stdout

    return run


@pytest.fixture(scope="module")
def saved(pocket, tmp_path_factory):
    """For each family, a model's state and its folder, which holds the experts singly."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    models = {}
    for family, kind, more in (MOE, "qwen3_5_moe_text", {}), (NEXT, "qwen4_exp_text", STREAMS):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **COMMON | more))
        for parameter in model.parameters():
            torch.nn.init.normal_(parameter, std=0.1)
        path = tmp_path_factory.mktemp(family)
        model.save_pretrained(path)
        for name in "tokenizer.json", "tokenizer_config.json":
            shutil.copyfile(pocket / "target" / name, path / name)
        models[family] = {name: each.numpy() for name, each in model.state_dict().items()}, path
    return models


@pytest.fixture
def edited(saved, tmp_path):
    """A copy of a family's folder, with other settings or after a function of its tensors."""

    def make(family, change=None, **settings):
        path = shutil.copytree(saved[family][1], tmp_path / "edited", dirs_exist_ok=True)
        edit_json(path / "config.json", **settings)
        if change:
            save_file(change(load_file(path / "model.safetensors")), path / "model.safetensors")
        return path

    return make


def dealt(values, axis, first=0):
    """GDN value heads in GGUF's order."""
    keys, heads = np.split(np.moveaxis(values, axis, 0), [first])
    turned = heads.reshape(KEY_HEADS, VALUE_HEADS // KEY_HEADS, -1).swapaxes(0, 1)
    return np.moveaxis(np.concatenate([keys, turned.reshape(heads.shape)]), 0, axis)


def converted(state):
    """A model's parameters under GGUF's names, shapes and conventions."""
    known, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN35MOE, 2), {}
    for name, values in state.items():
        if values.dtype == np.int64:
            continue
        name = re.sub(r"(experts\.\w+_proj)$", r"\1.weight", name).replace(
            "dt_bias", "dt_proj.bias"
        )
        if not (to := known.get_name(name, try_suffixes=(".weight", ".bias"))):
            to = name
            for pattern, replacement in STREAM_NAMES.items():
                to = re.sub(pattern, replacement, to)
        values = values.squeeze()
        if "norm" in to and "ssm_norm" not in to:
            values = values + 1
        elif to.endswith("ssm_a"):
            values = dealt(-np.exp(values), 0)
        elif re.search(r"attn_qkv|ssm_conv1d", to):
            values = dealt(values, 0, 2 * KEY_HEADS * 128)
        elif re.search(r"attn_gate|ssm_(alpha|beta|dt|out)", to):
            values = dealt(values, int("ssm_out" in to))
        if "gate_up" in to:
            for part, half in zip(("gate", "up"), np.split(values, 2, axis=1), strict=True):
                tensors[to.replace("gate_up", part)] = half
        elif "qk_proj" in to:
            for part, rows in zip("qk", np.split(values, [-128]), strict=True):
                tensors[to.replace("qk_", f"{part}_")] = rows
        else:
            tensors[to] = values
    return tensors


def assert_holds(model, tensors):
    values = dict(model.values)
    parts = [values.pop(TABLE.replace(".", f".{i}."), None) for i in range(len(values))]
    if parts[0] is not None:
        values[TABLE] = np.concatenate([part for part in parts if part is not None])
    expected = {name: each.reshape(-1, each.shape[-1]) for name, each in tensors.items()}
    # Libraries differ in the last bits of exp.
    np.testing.assert_array_max_ulp(values.pop("blk.0.ssm_a"), expected.pop("blk.0.ssm_a"), 4)
    assert_same_values(values, expected)


def hash_constants(state):
    prefix = "model.layers.0.ple.ple_embedding."
    return {f"ple.{key}": state[prefix + name].tolist() for key, name in HASH_KEYS.items()}


@pytest.mark.parametrize("family", [MOE, NEXT])
def test_experts_come_stacked_however_a_folder_holds_them(probe, saved, edited, family):
    state, path = saved[family]
    assert any(".experts.11." in name for name in load_file(path / "model.safetensors"))
    assert_holds(probe.load(path), converted(state))
    # As the released folders have them. The n-gram table is in one piece, though.
    for depth in 1, 3:  # the second as in some fine-tunes
        prefix = "model" + ".language_model" * depth
        nested = {re.sub("^model", prefix, name): state[name] for name in state}
        assert_holds(probe.load(edited(family, lambda _, new=nested: new)), converted(state))


def test_an_index_may_be_as_long_as_that_of_single_experts(probe, edited):
    path = edited(MOE)
    places = dict.fromkeys(load_file(path / "model.safetensors"), "all.safetensors")
    (path / "model.safetensors").rename(path / "all.safetensors")
    index = path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": places}).ljust(16 << 20))
    assert "blk.1.ffn_up_exps.weight" in probe.load(path).values
    index.write_text(index.read_text() + " ")
    assert "over the limit of 16" in probe.refusal(path)


def test_the_keys_of_a_folder(probe, saved, edited):
    state, path = saved[NEXT]
    experts = {
        "expert_count": 12,
        "expert_used_count": 3,
        "expert_feed_forward_length": 32,
        "expert_shared_feed_forward_length": 64,
        "feed_forward_length": None,
    }
    streams = hash_constants(state) | {
        "hyper_connection.count": 4,
        "hyper_connection.low_rank": 32,
        "attention.indexer.head_count": 4,
        "attention.indexer.key_length": 128,
        "attention.indexer.top_k": 64,
        "attention.compress_ratios": [0, 4],
        "embedding_length_per_layer_input": 32,
        "ple.layers": [0],
        "ple.ngram_size": 3,
        "ple.heads_per_ngram": 4,
        "ple.conv_kernel": 4,
        "ple.eos_token_id": 2028,
    }
    assert max(streams["ple.layer_multipliers"]) > 2**32
    for family, expected in (MOE, experts), (NEXT, experts | streams):
        keys = probe.load(saved[family][1]).keys
        assert {key: keys.get(f"{family}.{key}") for key in expected} == expected
    for name in "full_attention", "qwen_sparse_attention", None:
        types = name and ["linear_attention", name]
        other = probe.load(edited(NEXT, layer_types=types, full_attention_interval=2)).keys
        assert other[f"{NEXT}.attention.compress_ratios"] == [0, 4]


def test_an_mtp_block_is_a_layer_of_experts_and_flash_next_has_none(probe, saved, edited):
    def with_head(tensors):
        layer = {name.partition("layers.1.")[2]: each for name, each in tensors.items()}
        head = {f"mtp.layers.0.{name}": each for name, each in layer.items() if name}
        return tensors | head | {"mtp.fc.weight": noise(256, 512)}

    model = probe.load(edited(MOE, with_head))
    assert (model.keys[f"{MOE}.block_count"], model.keys[f"{MOE}.nextn_predict_layers"]) == (3, 1)
    one, two = ({n[6:]: v for n, v in model.values.items() if f"blk.{i}." in n} for i in (1, 2))
    assert_same_values(two, one | {"nextn.eh_proj.weight": noise(256, 512)})
    assert_holds(probe.load(edited(NEXT, with_head)), converted(saved[NEXT][0]))


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        (MOE, {"norm_topk_prob": False}, "norm_topk_prob = 0"),
        (MOE, {"mlp_only_layers": [0]}, "mlp_only_layers"),
        (MOE, {"decoder_sparse_step": 2}, "decoder_sparse_step = 2"),
        (MOE, {"output_gate_type": "sigmoid"}, "output_gate_type = 'sigmoid'"),
        (MOE, {"layer_types": ["linear_attention", "indexed_attention"]}, "'indexed_attention'"),
        (MOE, {"num_experts": 13}, "go up to 11, but num_experts is 13"),
        (NEXT, {"output_gate_type": None}, "output_gate_type = 'silu'"),
        (NEXT, {"indexer_kv_heads": 2}, "indexer_kv_heads = 2"),
        (NEXT, {"indexer_n_heads": 3}, "640 rows, but the model's settings imply 512"),
        (NEXT, {"ple_layer_ids": [1, 2]}, "ple_layer_ids with more than one"),
        (NEXT, {"ple_layer_ids": [0]}, "ple_layer_ids holds 0"),
        (NEXT, {"ple_layer_ids": [2]}, "lacks the I64 tensor layers.1.ple"),
        (NEXT, {"ple_layer_ids": []}, "type 'I64'"),
        (NEXT, {"ngram_size": 1}, "ple_embed_dim"),
        (NEXT, {"eos_token_id": None}, "eos_token_id is missing"),
    ],
)
def test_settings_that_the_keys_cannot_say_are_refused(probe, edited, family, settings, cause):
    assert cause in probe.refusal(edited(family, **settings))


@pytest.mark.parametrize(
    ("ending", "change", "cause"),
    [
        ("experts.5.up_proj.weight", None, "up_proj.weight' go up to 4"),
        ("experts.5.up_proj.weight", lambda values: values[1:], "differ in shape"),
        ("experts.5.up_proj.weight", np.float16, "5.up_proj.weight' differs in type"),
        ("shard_7.weight", None, "shard_7.weight"),
        ("layer_multipliers", np.float32, "lacks the I64 tensor"),
    ],
)
def test_a_missing_or_odd_tensor_is_named(probe, edited, ending, change, cause):
    def edit(tensors):
        name = next(name for name in tensors if name.endswith(ending))
        values = tensors.pop(name)
        return tensors | ({name: change(values)} if change else {})

    assert cause in probe.refusal(edited(NEXT, edit))


@pytest.mark.parametrize("kind", [Type.Q4_K, Type.Q5_0])
def test_fused_experts_of_a_gguf_are_split(probe, tmp_path, kind):
    def write(rows):
        def add_keys(writer):
            writer.add_expert_count(3)
            writer.add_expert_feed_forward_length(rows)

        tensors = {"blk.10.ffn_gate_up_exps.weight": blocks}
        return write_gguf(tmp_path / "m.gguf", tensors, MOE, add_keys, kind)

    blocks = random_blocks(kind.name, 3 * 10).reshape(3, 10, -1)
    with np.errstate(all="ignore"):
        gate, up = (half.reshape(15, 512) for half in np.split(gguf.dequantize(blocks, kind), 2, 1))
    expected = {"blk.10.ffn_gate_exps.weight": gate, "blk.10.ffn_up_exps.weight": up}
    assert_same_values(probe.load(write(5)).values, expected)
    assert "30 rows, but the model's settings imply 24" in probe.refusal(write(4))


@pytest.mark.parametrize("kind", [Type.IQ4_NL, Type.Q4_0, Type.Q5_0])
def test_the_table_is_read_row_by_row(probe, tmp_path, kind):
    blocks = random_blocks(kind.name, 5).reshape(16, -1)
    model = probe.load(write_gguf(tmp_path / "m.gguf", {TABLE: blocks}, NEXT, kind=kind))
    with np.errstate(all="ignore"):
        assert_same_values(model.values, {TABLE: gguf.dequantize(blocks, kind)})


def test_quantising_on_load_spares_what_routes_and_the_table(probe, saved):
    types = probe.load(saved[NEXT][1], "IQ4_XS").types
    for name, kind in types.items():
        if re.search(r"gate_inp|inject|indexer|per_layer|conv1d", name):
            assert kind == "F32", name
    assert (types["blk.0.ffn_up_exps.weight"], types["blk.0.ffn_down_exps.weight"]) == (
        "IQ4_XS",
        "IQ4_NL",
    )


@pytest.mark.parametrize("family", [MOE, NEXT])
def test_quantize_writes_what_gguf_reads(lockstep, saved, tmp_path, family):
    state, path = saved[family]
    lockstep("quantize", path, tmp_path / "m.gguf", "--quant", "iq4_xs")
    reader, expected = gguf.GGUFReader(tmp_path / "m.gguf"), converted(state)
    assert {tensor.name for tensor in reader.tensors} == expected.keys()
    for tensor in reader.tensors:
        exact = expected[tensor.name]
        assert tuple(tensor.shape[::-1]) == exact.shape, tensor.name
        plain = exact.ndim == 1 or re.search("gate_inp|inject|indexer|conv1d", tensor.name)
        assert (tensor.tensor_type == Type.F32) == bool(plain), tensor.name
        error = relative_error(gguf.dequantize(tensor.data, tensor.tensor_type), exact)
        assert error < (1e-6 if plain else 0.1), tensor.name
    assert reader.fields[f"{family}.rope.dimension_sections"].contents() == [11, 11, 10, 0]
    for key, values in hash_constants(state).items() if family == NEXT else ():
        field = reader.fields[f"{NEXT}.{key}"]
        assert (field.types[1], field.contents()) == (gguf.GGUFValueType.UINT64, values)


def test_quantize_refuses_what_cannot_work(lockstep, saved, tmp_path):
    _, path = saved[MOE]
    message = lockstep("quantize", path, tmp_path / "m.mq4", "--quant", "mq4v2", code=1)
    assert "cannot hold a mixture of experts" in message
    flags = "--quant", "q8_0", "--calibrate", path / "config.json"
    assert "without --calibrate" in lockstep("quantize", path, tmp_path / "m.gguf", *flags, code=1)
    assert not list(tmp_path.iterdir())


def test_memory_does_not_grow_with_the_table(build, edited, tmp_path):
    path = edited(NEXT)
    places = dict.fromkeys(load_file(path / "model.safetensors"), "rest.safetensors")
    (path / "model.safetensors").rename(path / "rest.safetensors")
    name = next(name for name in places if "shard_10" in name).replace("shard_10", "shard_11")
    index = {"weight_map": places | {name: "hole.safetensors"}}
    (path / "model.safetensors.index.json").write_text(json.dumps(index))

    def peak_mib(size, *arguments):
        record = {"dtype": "F32", "shape": [size // 128, 32], "data_offsets": [0, size]}
        header = json.dumps({name: record}).encode()
        with (path / "hole.safetensors").open("wb") as file:
            file.truncate(file.write(struct.pack("<Q", len(header)) + header) + size)
        command = [sys.executable, peak.__file__, build / "lockstep", *arguments]
        return int(subprocess.check_output(command, timeout=120).split()[-1])

    flags = "--quant", "q8_0", "--threads", "1"
    assert peak_mib(16 << 30, "info", path, *flags, "--device", "cpu", "--context", "256") < 200
    assert peak_mib(256 << 20, "quantize", path, tmp_path / "m.gguf", *flags) < 200
    for file in path / "hole.safetensors", tmp_path / "m.gguf":
        file.unlink()


@pytest.mark.parametrize(("size", "mix"), [("tiny-moe", "q4_k_m"), ("tiny-next", "iq4_xs")])
def test_the_shape_script_splits_a_model_that_runs(lockstep, pocket, tmp_path, size, mix):
    (far := tmp_path / "far").mkdir()
    script = pocket.parents[2] / "tools" / "shape_model.py"
    flags = "--overflow", far, "--first-gb", "0.005"
    subprocess.run([sys.executable, script, size, mix, tmp_path / "m.gguf", *flags], check=True)
    (second,) = far.iterdir()
    for tensor in gguf.GGUFReader(second).tensors:
        if "_exps" in tensor.name or "_hc_" in tensor.name or "inject" in tensor.name:
            values = gguf.dequantize(tensor.data, tensor.tensor_type)
            assert values.std() * np.sqrt(values.shape[-1]) == pytest.approx(1, abs=0.15)
    first = tmp_path / "m-00001-of-00002.gguf"
    flags = "--max-tokens", 4, "--context", 256, "--device", "cpu", "--json"
    assert len(json.loads(lockstep("run", first, "hi", *flags))["tokens"]) == 4
