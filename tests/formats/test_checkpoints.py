"""Checkpoints against the `gguf`, `safetensors` and `transformers` packages."""

import json
import re
import shutil
import struct
import subprocess
from dataclasses import dataclass

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from safetensors.numpy import save_file

NATIVE = "F32 F16 BF16 Q4_1 Q5_1 Q8_0 Q2_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS".split()
WIDENED = {"Q4_0": "Q4_1", "Q5_0": "Q5_1", "Q3_K": "Q6_K", "IQ3_S": "Q5_K"}
# The largest scale whose offset, 8 or 16 times as large, FP16 holds. A block begins with its scale.
LARGEST_SCALE = {"Q4_0": 8188, "Q5_0": 4094, "IQ3_S": 4094}
# The package gives Q8_1, which no file stores, an outdated size.
FOREIGN = [kind for kind in Type if kind.name not in [*NATIVE, *WIDENED, "Q8_1"]]

PLAIN = {
    "hidden_size": 96,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}


@dataclass
class Model:
    keys: dict
    types: dict
    values: dict


class Probe:
    def __init__(self, program, scratch):
        self.program = program
        self.values = scratch / "values.f32"

    def run(self, *arguments):
        path, *quant = arguments
        command = [self.program, path, self.values, *quant]
        return subprocess.run(command, capture_output=True, text=True, timeout=60)

    def load(self, *arguments):
        result = self.run(*arguments)
        assert result.returncode == 0, result.stderr
        report = json.loads(result.stdout)
        model = Model(report["keys"], {}, {})
        with self.values.open("rb") as file:
            for name, kind, rows, columns in report["tensors"]:
                model.types[name] = kind
                model.values[name] = np.fromfile(file, "<f4", rows * columns).reshape(rows, columns)
        return model

    def refusal(self, *arguments):
        result = self.run(*arguments)
        assert result.returncode == 1
        assert result.stderr.count("\n") == 1
        return result.stderr


@pytest.fixture
def probe(build, tmp_path):
    return Probe(build / "probe_formats", tmp_path)


@pytest.fixture
def folder(pocket, tmp_path):
    """A copy of the pocket hybrid, free to change."""
    return shutil.copytree(pocket / "target", tmp_path / "target")


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, dtype=np.float32)


def assert_same_values(actual, expected):
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_array_equal(actual[name], np.atleast_2d(values), err_msg=name)


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def edit_json(path, **changes):
    settings = json.loads(path.read_text())
    settings.get("text_config", settings).update(changes)
    path.write_text(json.dumps(settings))


def write_gguf(path, tensors, architecture="qwen3", add_keys=None, kind=None, **options):
    writer = gguf.GGUFWriter(path, architecture, **options)
    if add_keys:
        add_keys(writer)
    for name, data in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_split(directory, count=5, **options):
    directory.mkdir()
    tensors = {f"blk.{i}.ffn_up.weight": noise(i + 1, 7) for i in range(count)}
    write_gguf(directory / "m.gguf", tensors, split_max_tensors=2, **options)
    return tensors, sorted(directory.iterdir())


def write_folder(path, tensors=None, model_type="llama", **settings):
    path.mkdir()
    (path / "config.json").write_text(json.dumps({"model_type": model_type, **PLAIN, **settings}))
    save_file(tensors or {"model.embed_tokens.weight": noise(8, 96)}, path / "model.safetensors")
    return path


def shard(folder):
    """Replaces the weights by three shards of equal values and an index, which it returns."""
    import safetensors.torch

    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    (folder / "model.safetensors").unlink()
    places = {name: f"model-{i % 3 + 1:05}-of-00003.safetensors" for i, name in enumerate(tensors)}
    for file in set(places.values()):
        part = {name: tensors[name] for name in tensors if places[name] == file}
        safetensors.torch.save_file(part, folder / file)
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {"total_size": 0}, "weight_map": places}))
    return index


def random_blocks(name, rows):
    """Rows of 512 values. Every bit is random, but for scales that a widening would refuse."""
    values, size = gguf.GGML_QUANT_SIZES[Type[name]]
    blocks = np.random.default_rng(Type[name]).integers(0, 256, (rows * 512 // values, size), "u1")
    if limit := LARGEST_SCALE.get(name):
        scales = blocks.view("<f2")[:, 0]
        refused = ~(abs(scales) <= limit)
        scales[refused] = np.copysign(limit, scales[refused])
    return blocks.reshape(rows, -1)


@pytest.mark.parametrize("name", [*NATIVE, *WIDENED])
def test_random_blocks_decode_as_in_python(probe, tmp_path, name):
    blocks = random_blocks(name, 4200 if name in WIDENED else 200)  # enough for several threads
    model = probe.load(write_gguf(tmp_path / "m.gguf", {"w": blocks}, kind=Type[name]))
    assert model.types == {"w": WIDENED.get(name, name)}
    with np.errstate(all="ignore"):
        assert_same_values(model.values, {"w": gguf.dequantize(blocks, Type[name])})


@pytest.mark.parametrize("name", LARGEST_SCALE)
def test_a_scale_that_cannot_be_widened_is_refused(probe, tmp_path, name):
    blocks = random_blocks(name, 3)
    for scale in np.nextafter(np.float16(LARGEST_SCALE[name]), np.float16("inf")), np.nan:
        blocks.view("<f2")[2, 0] = scale
        path = write_gguf(tmp_path / "m.gguf", {"w": blocks}, kind=Type[name])
        assert f"'w' has a block of {name} whose scale" in probe.refusal(path)


def test_every_kind_of_key_is_read_in_both_versions(probe, tmp_path):
    scalars = {
        "uint8": 255,
        "int8": -128,
        "uint16": 65535,
        "int16": -32768,
        "uint32": 2**32 - 1,
        "int32": -(2**31),
        "uint64": 2**40,
        "int64": -(2**40),
        "float32": 0.25,
        "float64": 0.1,
        "bool": True,
        "string": "naïve\0text",
    }
    lists = {"integers": [1, -2], "numbers": [0.5, 2.0], "strings": ["a", ""], "flags": [True]}

    def add_keys(writer):
        writer.add_custom_alignment(256)
        for kind, value in scalars.items():
            getattr(writer, f"add_{kind}")(kind, value)
        for key, value in lists.items():
            writer.add_array(key, value)

    tensors = {"a": noise(3), "b": noise(2, 3, 5)}
    path = write_gguf(tmp_path / "m.gguf", tensors, add_keys=add_keys)
    for version in 3, 2:
        path.write_bytes(b"GGUF" + struct.pack("<I", version) + path.read_bytes()[8:])
        model = probe.load(path)
        assert {key: model.keys[key] for key in scalars | lists} == scalars | lists
        assert_same_values(model.values, {"a": tensors["a"], "b": tensors["b"].reshape(6, 5)})


@pytest.mark.parametrize("empty_first", [False, True])
def test_any_part_opens_a_split_model(probe, tmp_path, empty_first):
    tensors, parts = write_split(tmp_path / "split", small_first_shard=empty_first)
    assert len(parts) == 3 + empty_first
    for part in parts:
        model = probe.load(part)
        assert model.keys["general.architecture"] == "qwen3"
        assert_same_values(model.values, tensors)


def test_a_bad_part_is_named(probe, tmp_path):
    _, parts = write_split(tmp_path / "one")
    _, others = write_split(tmp_path / "other", count=6)
    shutil.copy(others[1], parts[1])
    assert f"{parts[1]} is not part 2 of the same model" in probe.refusal(parts[0])
    parts[1].unlink()
    assert f"{parts[1]} is missing" in probe.refusal(parts[2])
    assert "-00003-of-00003.gguf" in probe.refusal(parts[2].rename(tmp_path / "renamed.gguf"))


def test_a_llama_gguf_gets_its_rotary_pairs_back(probe, tmp_path):
    heads = {"q": 6, "k": 2}
    expected, stored = {}, {}
    for role in "qkv":
        for name, shape in (
            ("weight", (heads.get(role, 2) * 16, 32)),
            ("bias", (heads.get(role, 2) * 16,)),
        ):
            values = expected[f"blk.0.attn_{role}.{name}"] = noise(*shape)
            if role in heads:
                values = values.reshape(heads[role], 2, 8, -1).swapaxes(1, 2).reshape(shape)
            stored[f"blk.0.attn_{role}.{name}"] = values

    def add_keys(writer):
        writer.add_head_count(heads["q"])
        writer.add_head_count_kv(heads["k"])

    llama = write_gguf(tmp_path / "llama.gguf", stored, "llama", add_keys)
    assert_same_values(probe.load(llama).values, expected)
    qwen = write_gguf(tmp_path / "qwen.gguf", stored, "qwen2", add_keys)
    assert_same_values(probe.load(qwen).values, stored)


def test_foreign_types_are_named(probe, tmp_path):
    for kind in FOREIGN:
        block = np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
        path = write_gguf(tmp_path / "m.gguf", {"output.weight": block}, kind=kind)
        message = probe.refusal(path)
        assert f"'output.weight' has type {kind.name}," in message
    assert set(re.search(r"\((.*) are\)", message)[1].split(", ")) == {*NATIVE, *WIDENED}


@pytest.mark.parametrize("number", [1013, 1044])
def test_the_numbers_of_rotated_types_mean_nothing_in_gguf(probe, tmp_path, number):
    path = write_gguf(tmp_path / "m.gguf", {"w": random_blocks("IQ4_XS", 1)}, kind=Type.IQ4_XS)
    records = (struct.pack("<QQI", 512, 1, kind) for kind in (Type.IQ4_XS, number))
    path.write_bytes(path.read_bytes().replace(*records))
    assert f"'w' has type number {number}," in probe.refusal(path)


def write_with_prediction_block(path, foreign, kind=Type.IQ2_XXS, predicting=1, **options):
    """A model of 11 blocks with the tensor `foreign` between two F32 ones, which it returns."""

    def add_keys(writer):
        writer.add_block_count(11)
        writer.add_nextn_predict_layers(predicting)
        writer.add_tensor("blk.0.attn_norm.weight", kept["blk.0.attn_norm.weight"])
        blocks = np.zeros((32, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
        writer.add_tensor(foreign, blocks, raw_dtype=kind)

    last = {"blk.10.attn_norm.weight": noise(9)}
    kept = {"blk.0.attn_norm.weight": noise(8)} | last
    write_gguf(path, last, "qwen35", add_keys, **options)
    return kept


def test_foreign_types_are_left_out_of_a_prediction_block(probe, tmp_path):
    path = tmp_path / "m.gguf"
    for kind in FOREIGN:
        kept = write_with_prediction_block(path, "blk.10.ffn_up.weight", kind)
        assert_same_values(probe.load(path).values, kept)


def test_a_tensor_left_out_is_still_checked_and_counted(probe, tmp_path):
    name, path = "blk.10.ffn_up.weight", tmp_path / "m.gguf"
    kept = write_with_prediction_block(path, name, split_max_tensors=1)
    assert_same_values(probe.load(tmp_path / "m-00002-of-00003.gguf").values, kept)
    write_with_prediction_block(path, name)
    whole, record = path.read_bytes(), name.encode() + struct.pack("<IQQ", 2, 256, 32)
    for kind, cause in (Type.IQ2_XS, "does not follow"), (99, "has type number 99"):
        path.write_bytes(whole.replace(record + bytes([Type.IQ2_XXS]), record + bytes([kind])))
        assert cause in probe.refusal(path)


@pytest.mark.parametrize(
    ("name", "predicting"),
    [("blk.9.ffn_up.weight", 1), ("output.weight", 1), ("blk.10.ffn_up.weight", 0)],
)
def test_foreign_types_are_refused_outside_a_prediction_block(probe, tmp_path, name, predicting):
    write_with_prediction_block(tmp_path / "m.gguf", name, predicting=predicting)
    assert f"'{name}' has type IQ2_XXS," in probe.refusal(tmp_path / "m.gguf")


@pytest.mark.parametrize(
    ("architecture", "add_keys", "cause"),
    [
        ("qwen3moe", None, "architecture 'qwen3moe'"),
        ("a\nb\x1b", None, r"architecture 'a\x"),
        ("clip", lambda writer: writer.add_type("mmproj"), "vision projector"),
        ("llama", lambda writer: writer.add_type("adapter"), "'adapter', not a model"),
        ("llama", lambda writer: writer.add_expert_count(8), "mixture of experts"),
    ],
)
def test_a_foreign_model_is_named_before_its_types(probe, tmp_path, architecture, add_keys, cause):
    tensors = {"w": np.zeros((1, 66), np.uint8)}
    path = write_gguf(tmp_path / "m.gguf", tensors, architecture, add_keys, Type.IQ2_XXS)
    assert cause in probe.refusal(path)


@pytest.mark.parametrize("name", ["m.gguf", "model.safetensors", "config.json"])
def test_failed_downloads_are_recognised(probe, pocket, folder, name):
    file = folder / name
    shutil.copy(pocket / "pocket-IQ4_XS.gguf", folder / "m.gguf")
    whole = file.read_bytes()
    for contents, cause in [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\r\noid sha256:0\r\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><html>", "web page"),
        (whole[:200], "truncated"),
        (whole[:-100], "truncated"),
    ]:
        file.write_bytes(contents)
        message = probe.refusal(file if name == "m.gguf" else folder)
        assert cause in message and str(file) in message


def test_a_huge_count_that_fits_the_file_is_refused(probe, tmp_path):
    path = tmp_path / "m.gguf"
    key = struct.pack("<4sIQQQ1s", b"GGUF", 3, 0, 1, 1, b"k")
    for value in struct.pack("<IIQ", 9, 0, 2**33), struct.pack("<IQ", 8, 2**33):
        with path.open("wb") as file:
            file.write(key + value)
            file.truncate(2**34)  # sparse
        assert "corrupt" in probe.refusal(path)
    path.unlink()


def test_the_pocket_folder_equals_its_conversion(probe, pocket):
    ours, theirs = probe.load(pocket / "target"), probe.load(pocket / "pocket-IQ4_XS.gguf")

    def settings(model):
        prefixes = ("qwen35.", "general.architecture", "general.sampling.")
        return {key: value for key, value in model.keys.items() if key.startswith(prefixes)}

    del theirs.keys["qwen35.rope.dimension_sections"]  # matters only for images
    assert settings(ours) == settings(theirs)
    assert ours.keys["tokenizer.ggml.eos_token_ids"] == [2026, 2028]
    assert ours.values.keys() == theirs.values.keys()
    for name, values in theirs.values.items():
        assert ours.values[name].shape == values.shape
        if theirs.types[name] != "F32":
            assert ours.types[name] == "BF16"
            assert relative_error(values, ours.values[name]) < 0.1, name
            continue
        assert ours.types[name] == "F32"
        # Libraries differ in the last bit of exp.
        ulps = 1 if name.endswith("ssm_a") else 0
        np.testing.assert_array_max_ulp(ours.values[name], values, ulps)


def test_shards_behind_the_links_of_a_cache_equal_the_whole(probe, folder, tmp_path):
    whole = probe.load(folder)
    shard(folder)
    snapshot = tmp_path / "models--owner--Pocket-7M" / "snapshots" / "0123abcd"
    snapshot.mkdir(parents=True)
    for file in folder.iterdir():
        (snapshot / file.name).symlink_to(file)
    for path in f"{snapshot}/", snapshot / "model-00002-of-00003.safetensors":
        sharded = probe.load(path)
        assert sharded.keys == whole.keys | {"general.name": "Pocket-7M"}
        assert_same_values(sharded.values, whole.values)


def test_a_bad_shard_is_named(probe, folder):
    index = shard(folder)
    places = json.loads(index.read_text())["weight_map"]
    first = "model-00001-of-00003.safetensors"
    for place, cause in [
        (f"../target/{first}", "not a file inside the folder"),
        (str(folder / first), "not a file inside the folder"),
        ("other.safetensors", "other.safetensors is missing"),
        (first, f"tensor 'extra' in '{first}', which lacks it"),
    ]:
        edit_json(index, weight_map=places | {"extra": place})
        assert cause in probe.refusal(folder)


def test_an_incomplete_folder_says_what_it_lacks(probe, pocket, folder, tmp_path):
    weights = (folder / "model.safetensors").rename(tmp_path / "alone.SafeTensors")
    assert "needs config.json" in probe.refusal(weights)
    assert "neither model.safetensors" in probe.refusal(folder)
    assert "pocket-IQ4_XS.gguf" in probe.refusal(pocket)
    assert "No such file" in probe.refusal(tmp_path / "absent.gguf")


def test_a_config_as_windows_saves_it(probe, folder):
    expected = probe.load(folder).keys
    config = folder / "config.json"
    text = config.read_text()
    config.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert probe.load(folder).keys == expected
    config.write_text(text, encoding="utf-16")
    assert "UTF-16" in probe.refusal(folder)


def test_deep_or_huge_json_is_refused(probe, folder):
    for text, cause in [
        ('{"":' * 100_000 + "1" + "}" * 100_000, "nested too deeply"),
        ('{"model_type":' + "[" * 100_000 + "]" * 100_000 + "}", "model_type is not a string"),
        (" " * 5_000_000 + "{}", "over the limit"),
    ]:
        (folder / "config.json").write_text(text)
        assert cause in probe.refusal(folder)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ({"attention_bias": True}, "attention_bias"),
        ({"attn_output_gate": False}, "attn_output_gate"),
        ({"layer_types": ["sliding_attention"] * 4}, "sliding_attention"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "factor is missing"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4, "truncate": False}}, "truncate"),
        ({"rope_scaling": {"type": "yarn", "factor": 4, "mscale_all_dim": 1}}, "mscale_all_dim"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"num_attention_heads": 0}, "num_attention_heads is 0"),
        ({"linear_num_value_heads": 4}, "config.json implies 4"),
        ({"num_hidden_layers": 3, "layer_types": None}, "layers.3."),
    ],
)
def test_settings_that_change_the_maths_are_refused(probe, folder, changes, cause):
    edit_json(folder / "config.json", **changes)
    assert cause in probe.refusal(folder)


def test_irregular_layers_are_listed(probe, folder):
    edit_json(folder / "config.json", full_attention_interval=2)
    assert probe.load(folder).keys["qwen35.attention.recurrent_layers"] == [1, 1, 1, 0]


def test_a_sliding_window_is_refused_only_in_use(probe, tmp_path):
    path = write_folder(tmp_path / "m", model_type="qwen2", sliding_window=64, max_window_layers=1)
    assert probe.load(path).keys["qwen2.block_count"] == 2
    edit_json(path / "config.json", use_sliding_window=True)
    assert "use_sliding_window" in probe.refusal(path)


def test_generation_defaults(probe, folder):
    generation = folder / "generation_config.json"
    edit_json(generation, do_sample=False, min_p=0.25, repetition_penalty=1.5, eos_token_id=7)
    keys = probe.load(folder).keys
    sampling = [keys[f"general.sampling.{key}"] for key in ("temp", "min_p", "penalty_repeat")]
    assert sampling == [0, 0.25, 1.5]
    assert keys["tokenizer.ggml.eos_token_ids"] == [7, 2026]


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_a_model_saved_by_transformers_has_the_names_of_gguf(probe, tmp_path, family):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(family, vocab_size=64, tie_word_embeddings=False, **PLAIN)
    saved = AutoModelForCausalLM.from_config(config)
    torch.manual_seed(0)
    for parameter in saved.parameters():
        torch.nn.init.normal_(parameter)
    saved.save_pretrained(tmp_path / "m", max_shard_size="200KB")

    model = probe.load(tmp_path / "m")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], 2)
    expected = {
        names.get_name(name, try_suffixes=(".weight", ".bias")): values.numpy()
        for name, values in saved.state_dict().items()
    }
    assert_same_values(model.values, expected)
    head_size = saved.model.layers[0].self_attn.head_dim
    for key, value in [
        (gguf.Keys.LLM.BLOCK_COUNT, 2),
        (gguf.Keys.LLM.CONTEXT_LENGTH, 512),
        (gguf.Keys.Attention.HEAD_COUNT_KV, 2),
        (gguf.Keys.Attention.KEY_LENGTH, head_size),
        (gguf.Keys.Rope.DIMENSION_COUNT, head_size),
        (gguf.Keys.Rope.FREQ_BASE, config.rope_parameters["rope_theta"]),
    ]:
        assert model.keys[key.format(arch=family)] == value


def test_llama3_scaling_divides_the_frequencies_as_transformers_does(probe, tmp_path):
    from transformers import AutoConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    scaling = {
        "rope_type": "llama3",
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 256,
    }
    path = write_folder(tmp_path / "m", head_dim=64, rope_theta=5e5, rope_scaling=scaling)
    expected, _ = ROPE_INIT_FUNCTIONS["llama3"](AutoConfig.from_pretrained(path), "cpu")
    divisors = probe.load(path).values["rope_freqs.weight"][0]
    np.testing.assert_allclose(5e5 ** (-np.arange(32) / 32) / divisors, expected, rtol=1e-5)


def test_linear_scaling_becomes_keys(probe, tmp_path):
    scaling = {"type": "linear", "factor": 4}
    keys = probe.load(write_folder(tmp_path / "m", rope_scaling=scaling)).keys
    assert {name: keys[f"llama.rope.scaling.{name}"] for name in scaling} == scaling


def test_only_the_text_model_is_presented(probe, tmp_path):
    kept = {"model.embed_tokens.weight": noise(8, 96)}
    spare = {"lm_head.weight": noise(8, 96), "model.visual.pos_embed.weight": noise(2, 3)}
    tied = write_folder(tmp_path / "tied", kept | spare, tie_word_embeddings=True)
    assert list(probe.load(tied).values) == ["token_embd.weight"]
    assert "lm_head" in probe.refusal(
        write_folder(tmp_path / "headless", tie_word_embeddings=False)
    )
    stranger = "model.layers.0.mlp.up_proj.bias"
    assert stranger in probe.refusal(write_folder(tmp_path / "odd", kept | {stranger: noise(4)}))
    assert "'mistral'" in probe.refusal(write_folder(tmp_path / "other", model_type="mistral"))


@pytest.mark.parametrize(("quant", "bound"), [("Q8_0", 0.01), ("IQ4_XS", 0.1)])
def test_quantising_the_pocket_folder(probe, pocket, quant, bound):
    exact, ours = probe.load(pocket / "target"), probe.load(pocket / "target", quant)
    theirs = probe.load(pocket / "pocket-IQ4_XS.gguf")
    for name, values in exact.values.items():
        error = relative_error(ours.values[name], values)
        if exact.types[name] == "F32" or name.endswith(("alpha.weight", "beta.weight")):
            assert (ours.types[name], error) == (exact.types[name], 0)
        else:
            assert ours.types[name] == ("Q8_0" if name == "token_embd.weight" else quant)
            assert error < min(bound, relative_error(theirs.values[name], values)), name


def test_quantising_a_gguf_picks_a_type_that_fits_the_width(probe, tmp_path):
    tensors = {str(width): noise(19, width).astype(np.float16) for width in (512, 96, 40)}
    model = probe.load(write_gguf(tmp_path / "m.gguf", tensors), "IQ4_XS")
    assert model.types == {"512": "IQ4_XS", "96": "IQ4_NL", "40": "F16"}
    for name, values in tensors.items():
        assert relative_error(model.values[name], values.astype(np.float32)) < 0.1


def test_what_cannot_be_quantised_is_refused(probe, pocket, tmp_path):
    assert "quantised already" in probe.refusal(pocket / "pocket-IQ4_XS.gguf", "Q8_0")
    path = write_gguf(tmp_path / "m.gguf", {"w": np.full((2, 32), np.nan, np.float32)})
    assert "'w' holds NaN" in probe.refusal(path, "Q8_0")
