"""Writes the binary seeds. From tests/:  ../.venv/bin/python -m fuzz.make_seeds"""

import json
import struct
from pathlib import Path

import gguf
import numpy as np
from support import hfqm

CORPUS = Path(__file__).parent / "corpus"
SIZES = {
    "num_hidden_layers": 1,
    "hidden_size": 4,
    "num_attention_heads": 2,
    "head_dim": 8,
    "intermediate_size": 4,
    "max_position_embeddings": 64,
}
ROPE = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "rope_type": "llama3"}
LLAMA = SIZES | {
    "model_type": "llama",
    "rope_scaling": ROPE | {"original_max_position_embeddings": 8},
}
HYBRID = SIZES | {
    "model_type": "qwen3_5",
    "layer_types": ["linear_attention"],
    "linear_conv_kernel_dim": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 1,
    "linear_value_head_dim": 1,
    "tie_word_embeddings": True,
}
DRAFTER = SIZES | {
    "model_type": "qwen3",
    "architectures": ["DFlashDraftModel"],
    "dflash_config": {"mask_token_id": 1, "target_layer_ids": [0]},
    "use_sliding_window": True,
    "sliding_window": 8,
    "max_window_layers": 0,
}
GDN = {
    "model.layers.0.linear_attn.conv1d.weight": [8, 1, 4],
    "model.layers.0.linear_attn.out_proj.weight": [2, 4],
    "model.layers.0.linear_attn.A_log": [4],
}
GENERATION = {"eos_token_id": [1, 2], "temperature": 0.5, "top_k": 2}


def write_gguf(name, architecture, keys, tensors):
    writer = gguf.GGUFWriter(CORPUS / "gguf" / name, architecture)
    for key, value in keys.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for tensor, (kind, rows, blocks) in tensors.items():
        kind = gguf.GGMLQuantizationType[kind]
        data = np.ones((rows, blocks * gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
        writer.add_tensor(tensor, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_folder(name, config, shapes, dtype, sharded=False):
    """The header's padding and the data are spaces, so a mutation may change the JSON's length."""
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for tensor, shape in shapes.items():
        start, end = end, end + int(np.prod(shape)) * int(dtype[-2:]) // 8
        header[tensor] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode() + b" " * 64
    index = json.dumps({"weight_map": dict.fromkeys(shapes, "shard")}) if sharded else ""
    parts = [part.encode() for part in (json.dumps(config), json.dumps(GENERATION), index)]
    parts.append(struct.pack("<Q", len(text)) + text + b" " * (end + 64))
    (CORPUS / "safetensors" / name).write_bytes(b"\n%%\n".join(parts))


def write_hfqm():
    table = np.linspace(-1, 1, 256).reshape(1, 256)
    trunk = hfqm.Image(5, {"config": HYBRID, "generation_config": GENERATION, "tokenizer": "{}"})
    for name, shape in GDN.items():
        trunk.add(name, np.ones(shape, np.float32), hfqm.Q8 if "conv1d" in name else hfqm.F16)
    trunk.add("model.embed_tokens.weight", table, hfqm.MQ4V2, np.ones(256))
    head = hfqm.Image(21, {})
    head.add("wq", table, hfqm.MQ4)

    keys = {"block_count": 1, "embedding_length": 2, "attention.head_count": 1, "list": [0.5]}
    keys = {f"llama.{key}": value for key, value in keys.items()}
    metadata = {"gguf_meta": keys | {"general.architecture": "llama"}}
    converted = hfqm.Image(0, metadata)
    for name in ("embed_tokens", "layers.0.self_attn.q_proj"):
        converted.add(f"model.{name}.weight", np.ones((2, 4)), hfqm.F32)

    (CORPUS / "hfqm/hybrid").write_bytes(hfqm.bundle(trunk.pack(1), head.pack(1)))
    (CORPUS / "hfqm/converted").write_bytes(hfqm.overlaid(converted.pack(1), metadata))


if __name__ == "__main__":
    write_gguf(
        "llama",
        "llama",
        {"llama.attention.head_count": 2, "llama.rope.dimension_count": 2, "names": ["a", "b"]},
        {"blk.0.attn_q.weight": ("Q4_0", 4, 1), "blk.0.attn_k.bias": ("F16", 1, 8)},
    )
    write_gguf(
        "hybrid",
        "qwen35",
        {"qwen35.block_count": 2, "qwen35.nextn_predict_layers": 1, "scale": 0.5, "flags": [True]},
        {"a": ("Q4_K", 1, 1), "b": ("Q3_K", 1, 1), "blk.1.c": ("IQ2_XS", 1, 1)},
    )
    write_gguf("bad-part", "qwen3", {"split.count": 2, "split.no": 1, "split.tensors.count": 0}, {})
    write_folder("hybrid", {"text_config": HYBRID}, GDN | {"mtp.norm.weight": [4]}, "BF16")
    write_folder("shards", LLAMA, {"model.norm.weight": [4], "lm_head.weight": [2, 4]}, "F32", True)
    write_folder("drafter", DRAFTER, {"fc.weight": [4, 4]}, "F16")
    write_hfqm()
