"""The pocket model in a mix of GGUF's rarer types, against the values that `gguf` decodes."""

import itertools

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, GGUFReader, GGUFWriter, dequantize, quantize
from gguf import GGMLQuantizationType as Type

ENCODED = Type.Q4_0, Type.Q4_1, Type.Q5_0, Type.Q5_1
# The package cannot encode these, so they get random codes. For each, its tensor and the places of
# its FP16 scales among a block's pairs of bytes.
RANDOM = {
    "blk.0.ffn_up.weight": (Type.Q2_K, [40, 41]),
    "blk.1.ffn_down.weight": (Type.Q3_K, [54]),
    "blk.2.ffn_gate.weight": (Type.IQ3_S, [0]),
}
WIDENED = {Type.Q4_0: Type.Q4_1, Type.Q5_0: Type.Q5_1, Type.Q3_K: Type.Q6_K, Type.IQ3_S: Type.Q5_K}


def random_blocks_like(values, kind, scales):
    shape = values.size // 256, GGML_QUANT_SIZES[kind][1]
    blocks = np.random.default_rng(kind).integers(0, 256, shape, np.uint8)
    blocks.view("<f2")[:, scales] = 1
    blocks.view("<f2")[:, scales] = values.std() / dequantize(blocks, kind).std()
    return blocks.reshape(len(values), -1)


def write_like(source, path, tensors):
    writer = GGUFWriter(path, "qwen35")
    for key, field in source.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), *field.types)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture(scope="module")
def files(gguf, tmp_path_factory):
    """The mix, and the same values in F32."""
    source, kinds, mix = GGUFReader(gguf), itertools.cycle(ENCODED), {}
    for tensor in source.tensors:
        values = dequantize(tensor.data, tensor.tensor_type)
        if tensor.name in RANDOM:
            kind, scales = RANDOM[tensor.name]
            mix[tensor.name] = random_blocks_like(values, kind, scales), kind
        else:
            kind = Type.F32 if tensor.tensor_type == Type.F32 else next(kinds)
            mix[tensor.name] = quantize(values, kind), kind
    decoded = {name: (dequantize(*stored), Type.F32) for name, stored in mix.items()}
    folder = tmp_path_factory.mktemp("types")
    return (
        write_like(source, folder / "mix.gguf", mix),
        write_like(source, folder / "f32.gguf", decoded),
    )


def test_the_mix_predicts_as_its_values_do(lockstep, files, pocket):
    mix, decoded = files
    text = "--text", pocket / "reference" / "heldout.txt", "--context", 128, "--windows", 2

    def divergence(*model):
        report = lockstep.json("eval", *model, "--reference", decoded, *text)
        return report["comparison"]["kl_mean"]["value"]

    # Quantised weights make a back end round its activations, which Q8_0 measures. Other weights in
    # the random tensors' places would give a thousand times as much.
    assert divergence(mix) < 2 * divergence(decoded, "--quant", "Q8_0")


def test_info_shows_what_widening_costs(lockstep, files, gguf):
    tensors, expected = GGUFReader(files[0]).tensors, {}
    for narrow, wide in WIDENED.items():
        group = [tensor for tensor in tensors if tensor.tensor_type == narrow]
        values, size = GGML_QUANT_SIZES[wide]
        stored = sum(tensor.n_bytes for tensor in group)
        loaded = sum(tensor.n_elements for tensor in group) // values * size
        expected[narrow.name] = {
            "to": wide.name,
            "tensors": len(group),
            "stored_bytes": stored,
            "bytes": loaded,
            "added_bytes": loaded - stored,
        }
    info = lockstep.json("info", files[0], "--context", 64)
    assert {group.pop("from"): group for group in info["widened"]} == expected
    assert info["drafter"]["name"] == "MTP"

    text = lockstep.output("info", files[0], "--context", 64)
    rows = [line.split()[:3] for line in text.splitlines()]
    assert all([name, row["to"], str(row["tensors"])] in rows for name, row in expected.items())
    assert lockstep.json("info", gguf, "--context", 64)["widened"] == []
