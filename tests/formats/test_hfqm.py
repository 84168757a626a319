"""HFQM files from an independent writer, against its decoder."""

import copy
import json
import shutil
import struct

import numpy as np
import pytest
from safetensors.numpy import save_file
from support import hfqm
from test_checkpoints import PLAIN, Probe, noise

LAYER = "model.language_model.layers.0."
UP = LAYER + "mlp.up_proj.weight"


@pytest.fixture
def probe(build, tmp_path):
    return Probe(build / "probe_formats", tmp_path)


@pytest.fixture
def saved(tmp_path):
    def save(raw, name="model.bin"):
        (tmp_path / name).write_bytes(raw)
        return tmp_path / name

    return save


@pytest.fixture(scope="module")
def xts(pocket):
    folder = pocket / "target"
    return hfqm.quantize(hfqm.folder_metadata(folder), hfqm.folder_values(folder), "xts")


@pytest.fixture
def small(xts):
    """The pocket's settings and one matrix with its sidecar."""
    tensors = {name: xts[0].tensors[name] for name in (UP, hfqm.sidecar(UP))}
    return copy.deepcopy(hfqm.Image(5, {"config": xts[0].metadata["config"]}, tensors))


def assert_close(actual, expected, tolerance=1e-6):
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(
            actual[name], values, rtol=0, atol=tolerance * abs(values).max(), err_msg=name
        )


def test_the_check_values_of_the_format(probe, saved, small):
    for start, bitmap in {
        42: "6f431f7edba4cc7df732616531ea6134acf88f3f38308757889d933fa3258e40",
        1042: "61b35e61a484ab8e3bc0812461c61c51b819d43a93ecf3be71423aeee9af0f39",
    }.items():
        assert np.packbits(hfqm.signs(start) > 0, bitorder="little").tobytes().hex() == bitmap
    checked, rotated_ramp = [0, 1, 2, 3, 255], [-56.25, 53.75, -159.25, -62.75, 12.0]
    assert (hfqm.ROTATION @ np.arange(256))[checked].tolist() == rotated_ramp

    # A group whose only code is a 1 at place i decodes to row i of the rotation.
    groups = [struct.pack("<ff", 1, 0) + (1 << 4 * i).to_bytes(128, "little") for i in checked]
    small.tensors = {UP: hfqm.Stored(hfqm.MQ4, (5, 256), b"".join(groups))}
    rows = probe.load(saved(small.pack())).values["blk.0.ffn_up.weight"]
    assert (rows @ np.arange(256)).tolist() == rotated_ramp


@pytest.mark.parametrize(
    ("kind", "name", "block_bytes", "halves"),
    [
        (hfqm.MQ4V2, "MQ4V2", 136, 4),
        (hfqm.Q4_K, "Q4_K", 144, 2),
        (hfqm.MQ4, "MQ4", 136, 4),
    ],
)
def test_random_blocks(probe, saved, small, kind, name, block_bytes, halves):
    blocks = np.random.default_rng(0).integers(0, 256, (21, block_bytes), np.uint8)
    header = noise(21, 2) if kind == hfqm.MQ4 else noise(21, halves).astype("<f2")
    blocks[:, : 2 * halves] = header.view(np.uint8)
    small.tensors = {UP: hfqm.Stored(kind, (7, 768), blocks.tobytes())}
    if kind != hfqm.Q4_K:
        small.add(hfqm.sidecar(UP), np.exp(noise(768)), hfqm.F16)
    model = probe.load(saved(small.pack()))
    assert model.types == {"blk.0.ffn_up.weight": name}
    assert_close(model.values, {"blk.0.ffn_up.weight": small.values()[UP]})


@pytest.mark.parametrize("kind", [hfqm.F16, hfqm.F32, hfqm.BF16, hfqm.Q8, hfqm.MQ4])
def test_a_convolution_in_any_type(probe, saved, small, kind):
    name = LAYER + "linear_attn.conv1d.weight"
    small.add(name, noise(1280, 1, 4), kind)
    found = probe.load(saved(small.pack())).values["blk.0.ssm_conv1d.weight"]
    assert_close({name: found}, {name: small.values()[name][:, 0]})


def test_a_hybrid_is_its_folder_but_for_the_order_of_heads(probe, saved, xts, pocket, tmp_path):
    folder = shutil.copytree(pocket / "target", tmp_path / "model", copy_function=shutil.copyfile)
    decoded = hfqm.as_in_folder(*xts)
    save_file(decoded, folder / "model.safetensors")
    expected = probe.load(folder)
    model = probe.load(saved(hfqm.bundle(xts[0].pack(), xts[1].pack())))
    assert model.keys == expected.keys | {"qwen35.ssm.grouped_heads": 1}
    assert model.keys["qwen35.nextn_predict_layers"] == 1

    moved = ("ssm_", "attn_qkv", "attn_gate")
    same = [name for name in expected.values if not any(part in name for part in moved)]
    assert model.values.keys() == expected.values.keys()
    assert_close({n: model.values[n] for n in same}, {n: expected.values[n] for n in same})
    for ours, theirs in {"ssm_out": "out_proj", "attn_qkv": "in_proj_qkv"}.items():
        assert_close(
            {ours: model.values[f"blk.0.{ours}.weight"]},
            {ours: decoded[f"{LAYER}linear_attn.{theirs}.weight"]},
        )


def test_a_drafter_has_its_codebooks_unrotated(probe, saved, pocket):
    drafter = hfqm.Image(20, hfqm.folder_metadata(pocket / "dflash2"))
    drafter.add("fc.weight", noise(256, 768), hfqm.MQ4)
    codebook = "candidate_selector.successor_codebook"
    drafter.add(codebook, noise(9, 256), hfqm.MQ4V2, np.exp(noise(256)))
    model = probe.load(saved(drafter.pack()))
    assert model.keys["general.architecture"] == "dflash"
    assert model.types == {"fc.weight": "MQ4", "selector_successor.weight": "F16"}
    expected = dict(zip(model.values, drafter.values().values(), strict=True))
    assert_close(model.values, expected, 2**-11)


def test_a_llama_that_hipfire_converted_from_gguf(probe, saved):
    keys = {"block_count": 1, "embedding_length": 256, "attention.head_count": 4}
    keys = {f"llama.{key}": value for key, value in keys.items()} | {
        "general.architecture": "llama",
        "general.name": 'a "}" \\',
        "tokenizer.ggml.scores": [0.5, 1],
        "tokenizer.ggml.tokens": ["{", "\u0120"],
    }
    image = hfqm.Image(0, {"source": "gguf", "config": PLAIN, "gguf_meta": keys})
    image.add("model.embed_tokens.weight", noise(3, 256), hfqm.Q8)
    image.add("model.layers.0.self_attn.q_proj.weight", noise(512, 256), hfqm.MQ4)
    table, queries = image.values().values()
    for stored in image.tensors.values():
        stored.shape = stored.shape[::-1]
    model = probe.load(saved(image.pack()))
    assert model.keys.items() >= keys.items()
    pairs_apart = queries.reshape(4, 64, 2, 256).swapaxes(1, 2).reshape(512, 256)
    assert_close(model.values, {"token_embd.weight": table, "blk.0.attn_q.weight": pairs_apart})

    image.metadata["gguf_meta"] = json.loads(json.dumps(keys).replace("llama", "qwen35"))
    assert "use the GGUF file itself" in probe.refusal(saved(image.pack()))


@pytest.mark.parametrize("overlay_is_last", [False, True])
def test_an_overlay_replaces_the_metadata(probe, saved, small, xts, overlay_is_last):
    newer = small.metadata | {"generation_config": {"top_k": 7}}
    small.metadata["generation_config"] = {"top_p": 0.5}
    if overlay_is_last:
        raw = hfqm.overlaid(hfqm.bundle(small.pack(), xts[1].pack()), newer)
    else:
        raw = hfqm.bundle(hfqm.overlaid(small.pack(), newer), xts[1].pack())
    keys = probe.load(saved(raw)).keys
    assert keys["general.sampling.top_k"] == 7 and "general.sampling.top_p" not in keys
    assert keys["qwen35.nextn_predict_layers"] == 1


def test_what_the_text_model_can_do_without_is_left_out(probe, saved, small, xts):
    small.tensors["model.visual.proj.weight"] = hfqm.Stored(6, (1, 256), bytes(136))
    head = copy.deepcopy(xts[1])
    head.add("lm_head_draft.vocab_map", noise(8), hfqm.F32)
    assert len(probe.load(saved(hfqm.bundle(small.pack(), head.pack()))).values) == 16
    head.tensors["wq"].kind = 15
    assert len(probe.load(saved(hfqm.bundle(small.pack(), head.pack()))).values) == 1
    assert len(probe.load(saved(small.pack() + b"trailing bytes")).values) == 1


def nested(depth):
    return [nested(depth - 1)] if depth else 0


CHANGES = {
    "type MQ6V2 (id 47)": lambda image: setattr(image.tensors[UP], "kind", 47),
    "type unknown (id 200)": lambda image: setattr(image.tensors[UP], "kind", 200),
    "mixture of experts": lambda image: setattr(image, "architecture", 6),
    "is an MTP head": lambda image: setattr(image, "architecture", 21),
    "has no config": lambda image: image.metadata.pop("config"),
    "nested over 64": lambda image: image.metadata.update(deep=nested(70)),
    "limit of 4194304 items": lambda image: image.metadata.update(long=[0] * 2**22),
    "belong to no matrix": lambda image: image.tensors.pop(UP),
    "type Q8_0 takes none": lambda image: image.add(UP, noise(2, 256), hfqm.Q8),
    "but 128 AWQ scales": lambda image: image.add(hfqm.sidecar(UP), np.ones(128), hfqm.F16),
    "AWQ scale 0": lambda image: image.add(hfqm.sidecar(UP), np.zeros(256), hfqm.F16),
    "shape and type call for": lambda image: setattr(image.tensors[UP], "shape", (513, 256)),
    "needs a multiple of 256": lambda image: setattr(image.tensors[UP], "shape", (1024, 128)),
    "impossible shape": lambda image: setattr(image.tensors[UP], "shape", (2**32 - 1,) * 2),
    "no part of": lambda image: image.add(LAYER + "mlp.gate.weight", noise(2, 256), hfqm.Q8),
}


@pytest.mark.parametrize("message", CHANGES)
def test_a_model_that_is_refused(probe, saved, small, message):
    CHANGES[message](small)
    assert message in probe.refusal(saved(small.pack()))


def patched(raw, at, layout, value):
    return raw[:at] + struct.pack(layout, value) + raw[at + struct.calcsize(layout) :]


DAMAGE = {
    "version 2 is not supported": lambda raw: patched(raw, 4, "<I", 2),
    "over the limit of 65536": lambda raw: patched(raw, 12, "<I", 2**32 - 1),
    "lists 2 tensors and the header 3": lambda raw: patched(raw, 12, "<I", 3),
    "out of order": lambda raw: patched(raw, 16, "<Q", 2**63),
    "truncated": lambda raw: patched(raw, 24, "<Q", 2**64 - 1),
    "not valid JSON": lambda raw: raw.replace(b'"config"', b'"config '),
    "runs into": lambda raw: patched(raw, raw.index(UP.encode()) - 2, "<H", 65535),
    "overlay is missing": lambda raw: hfqm.overlaid(raw, {})[:-1],
    "checksum": lambda raw: hfqm.overlaid(raw, {"was": 1}).replace(b'"was"', b'"now"'),
    "not where the trailer says": lambda raw: raw + b"HFBNDMTP" + struct.pack("<Q", 2**63),
    "without its trailer": lambda raw: hfqm.bundle(raw, raw)[:-100],
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_corrupt_file(probe, saved, small, message):
    assert message in probe.refusal(saved(DAMAGE[message](small.pack())))


def test_a_file_cut_anywhere(probe, saved, small):
    raw = small.pack()
    for size in 4, 31, 32, 500, raw.index(UP.encode()), 4096, len(raw) - 1:
        assert "truncated" in probe.refusal(saved(raw[:size]))


def test_a_folder_of_such_files_names_one(probe, saved, small, tmp_path):
    path = saved(small.pack())
    assert str(path) in probe.refusal(tmp_path)
