"""Whole models in HFQM files, against `transformers` with the weights that NumPy decodes."""

import json
import subprocess
import sys

import gguf as gguf_package
import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from support import hfqm
from test_against_transformers import EXACT, assert_continues_as, reference_logprobs
from transformers import AutoModelForCausalLM, AutoTokenizer

OUT = "model.language_model.layers.0.linear_attn.out_proj.weight"


def untied(folder):
    """The metadata and tensors of the pocket model, given a head of its own."""
    config = json.loads((folder / "config.json").read_text())
    config["tie_word_embeddings"] = config["text_config"]["tie_word_embeddings"] = False
    (folder / "config.json").write_text(json.dumps(config))
    tensors = hfqm.folder_values(folder)
    tensors["lm_head.weight"] = tensors["model.language_model.embed_tokens.weight"]
    return hfqm.folder_metadata(folder), tensors


def reference(folder, trunk):
    save_file(trunk.values(), folder / "model.safetensors", {"format": "pt"})
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def assert_computes_as(model, lockstep, path, cases):
    """On the CPU a quantised matrix takes 8-bit activations, which leave a deviation of 0.06 even
    with Q8 weights. The 4-bit weights themselves move these log-probabilities by more than 1."""
    prompt = cases["recall_long"]["messages"][0]["content"][:600]
    flags = "--raw", "--max-tokens", 24, "--top-logprobs", 20, *EXACT
    reply = lockstep.json("run", path, prompt, *flags)
    errors = [
        entry["logprob"] - row[entry["token"]].item()
        for row, top in zip(reference_logprobs(model, reply), reply["top_logprobs"], strict=True)
        for entry in top
    ]
    assert len(errors) == 24 * 20 and np.sqrt(np.mean(np.square(errors))) < 0.08


def assert_holds(decoded, original):
    assert decoded.keys() == original.keys()
    for name, values in original.items():
        assert decoded[name].size == values.size
        error = np.linalg.norm(decoded[name].reshape(values.shape) - values)
        assert error <= (0.2 if values.ndim == 2 else 1e-5) * np.linalg.norm(values), name


def test_a_hybrid_in_f32(lockstep, folder_copy, cases, tmp_path):
    tensors = {n: hfqm.encode(v, hfqm.F32) for n, v in hfqm.folder_values(folder_copy).items()}
    trunk = hfqm.Image(5, hfqm.folder_metadata(folder_copy), tensors)
    (tmp_path / "m.hfq").write_bytes(trunk.pack())
    assert_continues_as(reference(folder_copy, trunk), lockstep, tmp_path / "m.hfq", cases)


@pytest.mark.parametrize("mix", ["v1", "xt", "xts", "base", "pro"])
def test_each_mix(lockstep, folder_copy, cases, tmp_path, mix):
    trunk, _ = hfqm.quantize(*untied(folder_copy), mix)
    (tmp_path / "m.mq4").write_bytes(trunk.pack())
    assert_computes_as(reference(folder_copy, trunk), lockstep, tmp_path / "m.mq4", cases)


@pytest.mark.parametrize("drafter", ["mtp", "dflash1", "dflash2"])
def test_drafters_guess_well_and_change_nothing(lockstep, pocket, folder, cases, tmp_path, drafter):
    trunk, head = hfqm.quantize(hfqm.folder_metadata(folder), hfqm.folder_values(folder), "xts")
    (tmp_path / "m").write_bytes(hfqm.bundle(trunk.pack(), head.pack()))
    if drafter != "mtp":
        source, drafter = pocket / drafter, tmp_path / "drafter.hfq"
        image, _ = hfqm.quantize(hfqm.folder_metadata(source), hfqm.folder_values(source), "v1", 20)
        drafter.write_bytes(image.pack())
    prompt = cases["recall_long"]["messages"][0]["content"][:200]
    flags = prompt, "--max-tokens", 32, *EXACT
    plain = lockstep.json("run", tmp_path / "m", *flags, "--draft", "off")
    drafted = lockstep.json("run", tmp_path / "m", *flags, "--draft", drafter, "--draft-width", 3)
    assert plain["prompt_tokens"] == lockstep.json("run", folder, *flags)["prompt_tokens"]
    assert drafted["tokens"] == plain["tokens"]
    assert drafted["accepted_tokens"] >= len(plain["tokens"]) / 4


def test_what_we_write_is_the_folder_again(lockstep, folder, folder_copy, cases, tmp_path):
    path = tmp_path / "m.mq4"
    text = tmp_path / "calibration.txt"
    text.write_text((folder.parent / "reference" / "heldout.txt").read_text()[:3000])
    lockstep.output("quantize", folder, path, "--quant", "mq4v2", "--calibrate", text)
    trunk, head = hfqm.unbundle(path.read_bytes())
    assert (trunk.architecture, head.architecture) == (5, 21)
    for name, member in hfqm.folder_metadata(folder).items():
        written = trunk.metadata[name]
        assert (
            json.loads(written) == json.loads(member) if name == "tokenizer" else written == member
        )
    assert_holds(hfqm.as_in_folder(trunk, head), hfqm.folder_values(folder))
    model = reference(folder_copy, trunk)
    assert_computes_as(model, lockstep, path, cases)

    # The scales follow each column's input, in Hugging Face's order of heads.
    inputs = []
    projection = model.model.layers[0].linear_attn.out_proj
    projection.register_forward_pre_hook(lambda _, given: inputs.append(given[0][0]))
    with torch.no_grad():
        model(
            AutoTokenizer.from_pretrained(folder)(text.read_text(), return_tensors="pt").input_ids
        )
    scales = hfqm.decode(trunk.tensors[hfqm.sidecar(OUT)])
    assert np.corrcoef(np.log(scales), inputs[0].square().mean(0).log().numpy())[0, 1] > 0.9


def test_what_we_write_from_gguf(lockstep, gguf, folder, folder_copy, cases, tmp_path):
    reader = gguf_package.GGUFReader(gguf)
    writer = gguf_package.GGUFWriter(tmp_path / "m.gguf", "qwen35")
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, gguf_package.dequantize(tensor.data, tensor.tensor_type))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    lockstep.output("quantize", tmp_path / "m.gguf", tmp_path / "m.mq4", "--quant", "mq4v2")
    trunk, head = hfqm.unbundle((tmp_path / "m.mq4").read_bytes())
    assert trunk.metadata["source"] == "gguf" and "tokenizer" not in trunk.metadata
    assert_holds(hfqm.as_in_folder(trunk, head), hfqm.folder_values(folder))
    assert_computes_as(reference(folder_copy, trunk), lockstep, tmp_path / "m.mq4", cases)


def test_what_we_write_of_a_drafter(lockstep, pocket, folder, tmp_path):
    lockstep.output("quantize", pocket / "dflash2", tmp_path / "d.hfq", "--quant", "mq4v2")
    drafter, head = hfqm.unbundle((tmp_path / "d.hfq").read_bytes())
    assert (drafter.architecture, head) == (20, None)
    assert_holds(drafter.values(), hfqm.folder_values(pocket / "dflash2"))
    flags = "--max-tokens", 32, "--draft", tmp_path / "d.hfq", "--draft-width", 3, *EXACT
    assert lockstep.json("run", folder, "Hello", *flags)["accepted_tokens"] > 0


def test_the_shape_script(lockstep, pocket, tmp_path):
    script, path = pocket.parents[2] / "tools" / "shape_model.py", tmp_path / "tiny.mq4"
    subprocess.run([sys.executable, script, "tiny", "mq4v2", path, "--mtp"], check=True)
    trunk, _ = hfqm.unbundle(path.read_bytes())
    down = trunk.values()["model.language_model.layers.0.mlp.down_proj.weight"]
    assert down.std() * np.sqrt(down.shape[1]) == pytest.approx(1, abs=0.15)
    reply = lockstep.json("run", path, "hi", "--max-tokens", 4, "--draft", "mtp", *EXACT)
    assert len(reply["tokens"]) == 4
