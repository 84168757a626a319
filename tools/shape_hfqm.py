"""The HFQM side of shape_model.py: the same tensors in hipfire's MQ4-XTS mix.

Every matrix but the tables is symmetric MQ4V2, and every projection of a layer has AWQ scales.
"""

import json
import math
import re
import struct
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

# name: (HFQM type id, weights per block, bytes per block)
TYPES = {"f16": (1, 1, 2), "q8_0": (3, 32, 34), "mq4v2": (44, 256, 136)}
TABLES = "token_embd.weight", "selector_predecessor.weight", "selector_successor.weight"
MODEL, DRAFTER, MTP_HEAD = 5, 20, 21
PAGE = 4096

# GGUF's name: (Hugging Face's, hipfire's in an MTP head, the input of a projection)
LAYER = {
    "attn_norm.weight": ("input_layernorm.weight", "attn_norm", ""),
    "post_attention_norm.weight": ("post_attention_layernorm.weight", "attn_post_norm", ""),
    "ffn_norm.weight": ("post_attention_layernorm.weight", "", ""),
    "attn_q_norm.weight": ("self_attn.q_norm.weight", "attn_q_norm", ""),
    "attn_k_norm.weight": ("self_attn.k_norm.weight", "attn_k_norm", ""),
    "attn_q.weight": ("self_attn.q_proj.weight", "wq", "mixer"),
    "attn_k.weight": ("self_attn.k_proj.weight", "wk", "mixer"),
    "attn_v.weight": ("self_attn.v_proj.weight", "wv", "mixer"),
    "attn_output.weight": ("self_attn.o_proj.weight", "wo", "heads"),
    "attn_qkv.weight": ("linear_attn.in_proj_qkv.weight", "", "mixer"),
    "attn_gate.weight": ("linear_attn.in_proj_z.weight", "", "mixer"),
    "ssm_alpha.weight": ("linear_attn.in_proj_a.weight", "", "mixer"),
    "ssm_beta.weight": ("linear_attn.in_proj_b.weight", "", "mixer"),
    "ssm_out.weight": ("linear_attn.out_proj.weight", "", "heads"),
    "ssm_conv1d.weight": ("linear_attn.conv1d.weight", "", ""),
    "ssm_dt.bias": ("linear_attn.dt_bias", "", ""),
    "ssm_a": ("linear_attn.A_log", "", ""),
    "ssm_norm.weight": ("linear_attn.norm.weight", "", ""),
    "ffn_gate.weight": ("mlp.gate_proj.weight", "ffn_gate", "ffn"),
    "ffn_up.weight": ("mlp.up_proj.weight", "ffn_up", "ffn"),
    "ffn_down.weight": ("mlp.down_proj.weight", "ffn_down", "gated"),
    "attn_conv_base": ("attention_conv.base_kernel", "", ""),
    "attn_conv_proj.weight": ("attention_conv.kernel_projection.weight", "", ""),
    "ffn_conv_base": ("mlp_conv.base_kernel", "", ""),
    "ffn_conv_proj.weight": ("mlp_conv.kernel_projection.weight", "", ""),
    "nextn.enorm.weight": ("", "enorm", ""),
    "nextn.hnorm.weight": ("", "hnorm", ""),
    "nextn.shared_head_norm.weight": ("", "shared_head_norm", ""),
    "nextn.eh_proj.weight": ("", "eh_proj", ""),
}
OUTER = {
    "token_embd.weight": "embed_tokens.weight",
    "output.weight": "lm_head.weight",
    "output_norm.weight": "norm.weight",
    "enc.output_norm.weight": "hidden_norm.weight",
    "fc.weight": "fc.weight",
    "selector_hidden.weight": "candidate_selector.hidden_projection.weight",
    "selector_predecessor.weight": "candidate_selector.predecessor_codebook",
    "selector_successor.weight": "candidate_selector.successor_codebook",
}


@dataclass(frozen=True)
class Entry:
    name: str
    shape: tuple[int, ...]  # outermost first
    kind: str
    source: str  # GGUF's name of the tensor, or of the matrix that a sidecar belongs to
    scales_of: str = ""  # in a sidecar: the input, so that its readers get equal scales

    def size(self) -> int:
        _, weights, block_bytes = TYPES[self.kind]
        return math.prod(self.shape) // weights * block_bytes


def images(
    table: Iterable[tuple[str, tuple[int, ...], str]], layers: int | None
) -> dict[int, list[Entry]]:
    """The entries of the file's images, by architecture. A drafter has `layers` None."""
    first, prefix = (DRAFTER, "") if layers is None else (MODEL, "model.language_model.")
    found: dict[int, list[Entry]] = {first: []}
    for source, dims, gguf_kind in table:
        kind = "f16" if gguf_kind == "f32" else "q8_0" if source in TABLES else "mq4v2"
        shape, image, reads = dims[::-1], first, ""
        if block := re.fullmatch(r"blk\.(\d+)\.(.*)", source):
            name, in_head, reads = LAYER[block[2]]
            name, reads = f"{prefix}layers.{block[1]}.{name}", reads and f"{block[1]}.{reads}"
            if int(block[1]) == layers:
                name, image = in_head, MTP_HEAD
        else:
            name = ("" if source == "output.weight" else prefix) + OUTER[source]
        if "conv1d" in source:
            shape, kind = (shape[0], 1, shape[1]), "q8_0"
        found.setdefault(image, []).append(Entry(name, shape, kind, source))
        if reads and image == MODEL:
            sidecar = name.removesuffix("weight") + "awq_scale.weight"
            found[image].append(Entry(sidecar, shape[1:], "f16", source, reads))
    return found


def random_mq4v2(columns: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """Symmetric blocks whose weights have mean 0 and a deviation near 1 / sqrt(columns)."""
    centred = np.array([(b & 15 or 8) | (b >> 4 or 8) << 4 for b in range(256)], np.uint8)
    blocks = centred[np.frombuffer(rng.bytes(count * 136), np.uint8)].reshape(count, 136)
    step = (rng.uniform(0.8, 1.2, (count, 2)) / (4.18 * math.sqrt(columns))).astype("<f2")
    blocks[:, :8] = np.stack([step, -8 * step], axis=-1).view(np.uint8).reshape(count, 8)
    return blocks


def awq_scales(entry: Entry) -> np.ndarray:
    rng = np.random.default_rng(zlib.crc32(entry.scales_of.encode()))
    return np.exp(rng.normal(0.0, 0.25, entry.shape))


def as_trained(source: str, values: np.ndarray) -> np.ndarray:
    """A hybrid's vector in Hugging Face's convention."""
    if source.endswith("ssm_a"):
        return np.asarray(np.log(-values))
    return values - 1 if source.endswith("norm.weight") and "ssm_" not in source else values


def write_image(
    out: BinaryIO,
    architecture: int,
    metadata: dict[str, object],
    entries: list[Entry],
    write_tensor: Callable[[Entry], None],
) -> None:
    head = bytearray(json.dumps(metadata).encode()) + struct.pack("<I", len(entries))
    for entry in entries:
        type_id, weights, _ = TYPES[entry.kind]
        rank, group = len(entry.shape), weights if weights > 1 else 0
        head += struct.pack("<H", len(entry.name)) + entry.name.encode()
        head += struct.pack(f"<BB{rank}IIQ", type_id, rank, *entry.shape, group, entry.size())
    head += bytes(-(32 + len(head)) % PAGE)
    out.write(struct.pack("<4sIIIQQ", b"HFQM", 1, architecture, len(entries), 32, 32 + len(head)))
    out.write(head)
    for entry in entries:
        write_tensor(entry)


def write(
    out: BinaryIO,
    fields: dict[str, object],
    found: dict[int, list[Entry]],
    write_tensor: Callable[[Entry], None],
) -> None:
    for architecture, entries in found.items():
        start = out.tell()
        if architecture == MTP_HEAD:
            write_image(out, architecture, {"arch": "qwen35_mtp_head"}, entries, write_tensor)
            out.write(struct.pack("<8sQ", b"HFBNDMTP", start))
        else:
            metadata = {"source": "gguf", "mq4v2.symmetric": 1, "gguf_meta": fields}
            write_image(out, architecture, metadata, entries, write_tensor)
