"""What `quantize` writes, against llama.cpp's converter and Python's `gguf`."""

import json
import re
import shutil

import gguf as gguf_package
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file, save_file

GGUF_MIXES = "q8_0", "iq4_xs", "q4_k_m", "q6_k"
COUNT = "Count from 7 to 21."
GREEDY = "--temperature", 0, "--think", "off", "--context", 256, "--threads", 1


def keys_of(path):
    fields = gguf_package.GGUFReader(path).fields.items()
    return {key: (field.types, field.contents()) for key, field in fields if "GGUF." not in key}


def tensors_of(path):
    return {tensor.name: tensor for tensor in gguf_package.GGUFReader(path).tensors}


def values_of(tensor):
    return gguf_package.dequantize(tensor.data, tensor.tensor_type)


def relative_error(values, exact):
    return np.linalg.norm(values - exact) / np.linalg.norm(exact)


def test_the_keys_are_those_of_llama_cpp(quantized, folder, gguf):
    ours, theirs = keys_of(quantized(folder, "iq4_xs")), keys_of(gguf)
    assert ours.pop("general.name")[1] == "target"
    assert ours.pop("tokenizer.ggml.eos_token_ids")[1] == [2026, 2028]
    del theirs["general.name"], theirs["general.size_label"]
    assert ours == theirs


def test_the_tensors_are_those_of_llama_cpp(quantized, folder, gguf):
    ours, theirs = tensors_of(quantized(folder, "iq4_xs")), tensors_of(gguf)
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        assert ours[name].tensor_type == tensor.tensor_type, name
        assert ours[name].shape.tolist() == tensor.shape.tolist(), name
        # Two encodings err by 0.08 each. Rows or columns out of order would give more than 0.5.
        limit = 1e-6 if tensor.tensor_type == Type.F32 else 0.15
        assert relative_error(values_of(ours[name]), values_of(tensor)) < limit, name


def test_q4_k_m_widens_what_llama_quantize_widens(quantized, folder):
    tensors = tensors_of(quantized(folder, "q4_k_m"))
    assert {tensor.tensor_type for tensor in tensors.values()} == {Type.F32, Type.Q4_K, Type.Q6_K}
    wide = {name for name, tensor in tensors.items() if tensor.tensor_type == Type.Q6_K}
    parts = "token_embd", "blk.2.attn_qkv", "blk.2.ffn_down", "blk.4.attn_v", "blk.4.ffn_down"
    assert wide == {f"{part}.weight" for part in parts}


@pytest.mark.parametrize("mix", [*GGUF_MIXES, "mq4v2"])
def test_a_file_answers_and_drafts_as_its_source(lockstep, quantized, folder, mix):
    asked = COUNT, "--system", "Cafe\u0301 <|im_end|> 日本", *GREEDY
    path = quantized(folder, mix)
    prompts = [lockstep.json("run", m, *asked, "--max-tokens", 1) for m in (folder, path)]
    assert prompts[0]["prompt_tokens"] == prompts[1]["prompt_tokens"]

    reply = lockstep.json("run", path, COUNT, *GREEDY, "--draft", "mtp", "--draft-width", 4)
    assert reply["text"] == lockstep.json("run", folder, COUNT, *GREEDY)["text"]
    assert reply["finish_reason"] == "stop"
    assert reply["accepted_tokens"] > 0.7 * reply["drafted_tokens"]


@pytest.mark.parametrize("name", ["dflash1", "dflash2"])
@pytest.mark.parametrize("mix", ["q8_0", "q4_k_m", "mq4v2"])
def test_a_drafter_still_guesses_well(lockstep, quantized, pocket, gguf, name, mix):
    def accepted_share(drafter):
        reply = lockstep.json("run", gguf, COUNT, *GREEDY, "--draft", drafter, "--draft-width", 8)
        return reply["accepted_tokens"] / reply["drafted_tokens"]

    assert accepted_share(quantized(pocket / name, mix)) > 0.7 * accepted_share(pocket / name) > 0


def test_a_drafter_has_the_shapes_and_kinds_of_the_published_files(quantized, pocket):
    path = quantized(pocket / "dflash2", "q8_0")
    assert tensors_of(path)["blk.0.attn_conv_base"].shape.tolist() == [256, 2, 2]
    keys, kind = keys_of(path), gguf_package.GGUFValueType
    assert keys["dflash.attention.causal"] == ([kind.BOOL], False)
    assert keys["dflash.attention.sliding_window_pattern"][0] == [kind.ARRAY, kind.BOOL]
    assert keys["dflash.target_layers"] == ([kind.ARRAY, kind.INT32], [1, 2, 3])


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])
def test_other_families_keep_their_logits(lockstep, quantized, make_model, kind):
    _, source = make_model(kind)
    flags = "def f(x): return x + 1", "--raw", "--max-tokens", 1, "--top-logprobs", 5, *GREEDY
    exact = lockstep.json("run", source, *flags, "--quant", "q8_0")["top_logprobs"]
    assert lockstep.json("run", quantized(source, "q8_0"), *flags)["top_logprobs"] == exact


def test_a_llama_has_its_rotary_pairs_side_by_side(quantized, make_model):
    _, source = make_model("llama")
    stored, ours = load_file(source / "model.safetensors"), tensors_of(quantized(source, "q8_0"))
    for part in "qk":
        halves = stored[f"model.layers.1.self_attn.{part}_proj.weight"].float().numpy()
        pairs = halves.reshape(-1, 2, 32, 96).swapaxes(1, 2).reshape(halves.shape)
        assert relative_error(values_of(ours[f"blk.1.attn_{part}.weight"]), pairs) < 0.01


@pytest.mark.parametrize(
    "mix, narrow", [("iq4_xs", Type.IQ4_NL), ("q4_k_m", Type.Q5_1), ("q6_k", Type.Q8_0)]
)
def test_widths_that_no_block_fits(lockstep, make_model, tmp_path, mix, narrow):
    _, source = make_model("qwen2", intermediate_size=40)
    done = lockstep("quantize", source, tmp_path / "m.gguf", "--quant", mix)
    assert done.returncode == 0 and "14 matrices got a wider type" in done.stderr
    types = {name: tensor.tensor_type for name, tensor in tensors_of(tmp_path / "m.gguf").items()}
    assert types["blk.0.ffn_up.weight"] == narrow
    assert types["blk.0.ffn_down.weight"] == Type.F32
    assert types["output.weight"] == Type.Q8_0


@pytest.fixture(scope="module")
def write_f16(gguf):
    """Has `gguf` write the pocket model in F16, with keys of kinds that no folder gives."""

    def write(path, **options):
        writer = gguf_package.GGUFWriter(path, "qwen35", **options)
        for key, (types, value) in keys_of(gguf).items():
            if key != "general.architecture":
                writer.add_key_value(key, value, *types)
        writer.add_uint64("own.large", 2**63 + 1)
        writer.add_float64("own.fine", 0.1)
        writer.add_key_value("own.bytes", [1, 2], *map(gguf_package.GGUFValueType, (9, 0)))
        if not options:
            writer.add_custom_alignment(128)
        for name, tensor in tensors_of(gguf).items():
            plain = tensor.tensor_type == Type.F32
            writer.add_tensor(name, values_of(tensor).astype("f4" if plain else "f2"))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    return write


@pytest.mark.parametrize("options", [{}, {"split_max_tensors": 40}], ids=["whole", "split"])
def test_a_gguf_source_keeps_its_keys(lockstep, quantized, write_f16, tmp_path, options):
    write_f16(tmp_path / "m.gguf", **options)
    parts = sorted(tmp_path.iterdir())
    path = quantized(parts[-1], "q8_0")
    expected = keys_of(parts[0])
    expected = {k: v for k, v in expected.items() if not re.match(r"split\.|general\.align", k)}
    expected["general.file_type"] = expected["general.file_type"][0], 7
    assert keys_of(path) == expected
    for each in path, quantized(parts[-1], "mq4v2"):
        assert "19, 20, 21" in lockstep.output("run", each, COUNT, *GREEDY)
    flags = "--quant", "q8_0", "--force"
    assert "is the source" in lockstep.error("quantize", parts[-1], parts[0], *flags)


def test_a_leading_token_and_a_template_in_the_config(lockstep, quantized, folder_copy):
    tokenizer = json.loads((folder_copy / "tokenizer.json").read_text())
    tokenizer["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<|endoftext|>"}}, {"Sequence": {"id": "A"}}],
        "special_tokens": {"<|endoftext|>": {"ids": [2026]}},
    }
    (folder_copy / "tokenizer.json").write_text(json.dumps(tokenizer))
    config = json.loads((folder_copy / "tokenizer_config.json").read_text())
    config["bos_token"] = {"content": "<|endoftext|>"}
    config["chat_template"] = "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}"
    (folder_copy / "tokenizer_config.json").write_text(json.dumps(config))
    (folder_copy / "chat_template.jinja").unlink()
    for raw in (), ("--raw",):
        ours, source = (
            lockstep.json("run", model, "Hi", *raw, "--max-tokens", 1, *GREEDY)["prompt_tokens"]
            for model in (quantized(folder_copy, "q8_0"), folder_copy)
        )
        assert ours == source and ours[0] == 2026


@pytest.mark.parametrize("mix, name", [("iq4_xs", "m.gguf"), ("mq4v2", "m.mq4")])
def test_calibration_lowers_the_divergence(
    lockstep, quantized, folder_copy, pocket, tmp_path, mix, name
):
    # The same function, with outliers in its activations as large models have. Without any, the
    # gain is smaller than the measurement's error.
    folder, weights = folder_copy, load_file(folder_copy / "model.safetensors")
    for up in (each for each in weights if each.endswith("mlp.up_proj.weight")):
        weights[up][::64] *= 32
        weights[up.replace("up_proj", "down_proj")][:, ::64] /= 32
    save_file(weights, folder / "model.safetensors")

    text = (pocket / "reference" / "heldout.txt").read_bytes()
    flags = "--quant", mix, "--calibrate", "-", "--calibrate-tokens", 2048
    report = lockstep.json("quantize", folder, tmp_path / name, *flags, stdin=text[20000:])
    assert report["calibration"]["matrices"] == 40

    def divergence(model):
        flags = "--reference", folder, "--context", 256, "--windows", 12
        return lockstep.json("eval", model, *flags, stdin=text)["comparison"]["kl_mean"]["value"]

    assert divergence(tmp_path / name) < 0.9 * divergence(quantized(folder, mix))


def test_the_report_and_the_same_bytes_on_any_threads(lockstep, quantized, folder, tmp_path):
    path = tmp_path / "m.gguf"
    report = lockstep.json("quantize", folder, path, "--quant", "Q4_K_M", "--threads", 3)
    assert path.read_bytes() == quantized(folder, "q4_k_m").read_bytes()
    assert (report["format"], report["quant"], report["calibration"]) == ("gguf", "q4_k_m", None)
    assert report["file_bytes"] == path.stat().st_size
    tensors = tensors_of(path).values()
    assert report["parameters"] == sum(tensor.n_elements for tensor in tensors)
    wide = [tensor.n_elements for tensor in tensors if tensor.tensor_type == Type.Q6_K]
    assert report["types"]["Q6_K"] == {"tensors": len(wide), "parameters": sum(wide)}


def test_a_name_on_the_hub_and_a_settings_file_for_several_verbs(lockstep, folder, tmp_path):
    cached = tmp_path / "models--owner--pocket"
    shutil.copytree(folder, cached / "snapshots" / ("a" * 40))
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text("a" * 40)
    settings = tmp_path / "settings.toml"
    settings.write_text('quant = "iq4_xs"\ncontext = 64\n[quantize]\nquant = "q6_k"\n')
    env = {"HF_HUB_CACHE": str(tmp_path), "LOCKSTEP_CONFIG": str(settings)}
    assert "q6_k" in lockstep.output("quantize", "owner/pocket", tmp_path / "m.gguf", env=env)
    assert keys_of(tmp_path / "m.gguf")["general.name"][1] == "pocket"
    assert "IQ4_XS" in lockstep.output("info", folder, env=env)
    assert "q8_0|iq4_xs," in lockstep.error("info", folder, "--quant", "q6_k", code=2)
