"""HFQM files in NumPy, written from the format's description and sharing nothing with src/."""

import hashlib
import json
import math
import struct
import zlib
from dataclasses import dataclass, field

import gguf
import numpy as np
from safetensors.torch import load_file

F16, F32, Q8, Q4_K, MQ4, BF16, MQ4V2 = 1, 2, 3, 4, 13, 16, 44
GROUPS = {Q8: 32, Q4_K: 256, MQ4: 256, MQ4V2: 256}
MTP_NAMES = {
    "norm": "shared_head_norm",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "fc": "eh_proj",
    "layers.0.input_layernorm": "attn_norm",
    "layers.0.post_attention_layernorm": "attn_post_norm",
    **{f"layers.0.self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **{f"layers.0.self_attn.{part}_proj": f"w{part}" for part in "qkvo"},
    **{f"layers.0.mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}


def signs(state):
    found = []
    for _ in range(256):
        state = (1103515245 * state + 12345) % 2**31
        found.append(1 if state >> 16 & 1 else -1)
    return np.array(found)


HADAMARD = np.array([[(-1) ** (i & j).bit_count() for j in range(256)] for i in range(256)])
ROTATION = signs(1042)[:, None] * HADAMARD * signs(42) / 16


@dataclass
class Stored:
    kind: int
    shape: tuple
    data: bytes


def symmetric_step(spans):
    steps = np.array([1, 9 / 7, 12 / 7, 2])[:, None, None, None] * abs(spans).max(-1)[..., None]
    steps = (steps / 15).astype("<f2").astype(float)
    codes = np.clip(np.floor(spans / np.where(steps == 0, 1, steps) + 0.5), -8, 7)
    best = ((steps * codes - spans) ** 2).sum(-1, keepdims=True).argmin(0)
    return np.take_along_axis(steps, best[None], 0)[0]


def encode_rotated(values, kind, symmetric):
    header = "<f4" if kind == MQ4 else "<f2"
    spans = (values.reshape(-1, 256) @ ROTATION.T).reshape(
        -1, *(1, 256) if kind == MQ4 else (2, 128)
    )
    low, high = spans.min(-1, keepdims=True), spans.max(-1, keepdims=True)
    step = (symmetric_step(spans) if symmetric else (high - low) / 15).astype(header)
    offset = (-8 * step if symmetric else low).astype(header)
    codes = np.floor((spans - offset) / np.where(step == 0, 1, step) + 0.5)
    codes = np.clip(codes, 0, 15).astype(np.uint8).reshape(-1, 256)
    headers = np.concatenate([step, offset], -1).view(np.uint8).reshape(-1, 8)
    return np.hstack([headers, codes[:, ::2] | codes[:, 1::2] << 4])


def encode(values, kind, symmetric=False):
    if kind in (MQ4, MQ4V2):
        data = encode_rotated(values, kind, symmetric)
    elif kind == Q8:
        data = gguf.quantize(values.reshape(-1, 32), gguf.GGMLQuantizationType.Q8_0)
    elif kind == BF16:
        data = (values.astype("<f4").view("<u4") >> 16).astype("<u2")
    else:
        data = values.astype({F16: "<f2", F32: "<f4"}[kind])
    return Stored(kind, values.shape, data.tobytes())


def decode(stored):
    raw = np.frombuffer(stored.data, np.uint8)
    if stored.kind in (MQ4, MQ4V2):
        groups = raw.reshape(-1, 136)
        header = groups[:, :8].copy().view("<f4" if stored.kind == MQ4 else "<f2").astype(float)
        codes = np.stack([groups[:, 8:] & 15, groups[:, 8:] >> 4], -1)
        spans = codes.reshape(len(groups), header.shape[1] // 2, -1)
        values = (header[:, ::2, None] * spans + header[:, 1::2, None]).reshape(-1, 256) @ ROTATION
    else:
        name = {F16: "F16", F32: "F32", BF16: "BF16", Q8: "Q8_0", Q4_K: "Q4_K"}[stored.kind]
        values = gguf.dequantize(raw, gguf.GGMLQuantizationType[name])
    return values.reshape(stored.shape).astype(np.float32)


def sidecar(name):
    return name.removesuffix(".weight") + ".awq_scale.weight"


@dataclass
class Image:
    architecture: int
    metadata: dict
    tensors: dict = field(default_factory=dict)

    def add(self, name, values, kind, scales=None, symmetric=False):
        if scales is not None:
            self.tensors[sidecar(name)] = encode(scales, F16)
            values = values * decode(self.tensors[sidecar(name)])
        self.tensors[name] = encode(values, kind, symmetric)

    def values(self):
        """The tensors that the image stands for."""
        found = {name: decode(stored) for name, stored in self.tensors.items()}
        return {
            name: values / found.get(sidecar(name), np.float32(1))
            for name, values in found.items()
            if ".awq_scale." not in name
        }

    def pack(self, alignment=4096):
        count = len(self.tensors)
        head = json.dumps(self.metadata).encode() + struct.pack("<I", count)
        index = [
            struct.pack(f"<H{len(name)}sBB", len(name), name.encode(), each.kind, len(each.shape))
            + struct.pack(f"<{len(each.shape)}I", *each.shape)
            + struct.pack("<IQ", GROUPS.get(each.kind, 0), len(each.data))
            for name, each in self.tensors.items()
        ]
        head += b"".join(index)
        start = math.ceil((32 + len(head)) / alignment) * alignment
        head = struct.pack("<4sIIIQQ", b"HFQM", 1, self.architecture, count, 32, start) + head
        return head.ljust(start, b"\0") + b"".join(each.data for each in self.tensors.values())


def unpack(raw):
    magic, version, architecture, count, at, start = struct.unpack_from("<4sIIIQQ", raw)
    assert (magic, version, at, start % 4096) == (b"HFQM", 1, 32, 0)
    at += json.JSONDecoder().raw_decode(raw[at:start].decode("latin-1"))[1]
    image = Image(architecture, json.loads(raw[32:at]))

    def take(layout):
        nonlocal at
        at += struct.calcsize(layout)
        return struct.unpack_from(layout, raw, at - struct.calcsize(layout))

    assert take("<I") == (count,)
    for _ in range(count):
        name, kind, rank = take(f"<{take('<H')[0]}sBB")
        *shape, group, size = take(f"<{rank}IIQ")
        assert group == GROUPS.get(kind, 0)
        image.tensors[name.decode()] = Stored(kind, tuple(shape), raw[start : start + size])
        start += size
    return image


def bundle(trunk, head):
    return trunk + head + b"HFBNDMTP" + struct.pack("<Q", len(trunk))


def unbundle(raw):
    """The trunk, and the MTP head or None."""
    magic, offset = struct.unpack("<8sQ", raw[-16:])
    return unpack(raw), unpack(raw[offset:]) if magic == b"HFBNDMTP" else None


def overlaid(raw, metadata):
    text = json.dumps(metadata).encode()
    footer = struct.pack("<QI", len(text), 1) + hashlib.sha256(text).digest() + b"HFQMDOV1"
    return raw[:7] + b"\x80" + raw[8:] + text + footer


def folder_values(folder):
    return {
        name: each.float().numpy() for name, each in load_file(folder / "model.safetensors").items()
    }


def folder_metadata(folder):
    def member(name):
        path = folder / f"{name}.json"
        return json.loads(path.read_text()) if path.exists() else None

    metadata = {name: member(name) for name in ("config", "tokenizer_config", "generation_config")}
    if (template := folder / "chat_template.jinja").exists():
        metadata["tokenizer_config"]["chat_template"] = template.read_text()
    return metadata | {"tokenizer": json.dumps(member("tokenizer") or {})}


def kind_in(mix, name, values):
    if "conv1d" in name:
        return Q8
    if values.ndim != 2:
        return F16
    wide = {"xt": [], "xts": [], "pro": ["lm_head", "out_proj"]}.get(mix, ["lm_head"])
    if values.shape[1] % 256 or any(part in name for part in ["embed_tokens", *wide]):
        return Q8
    return MQ4 if mix == "v1" else MQ4V2


def scales_in(mix, name, columns):
    """XTS shares scales among the readers of an input. Version 1 here gives each its own."""
    if mix not in ("xts", "v1") or "layers" not in name:
        return None
    reads = f"{name.rsplit('.', 2)[0]} {columns}" if mix == "xts" else name
    return np.exp(np.random.default_rng(zlib.crc32(reads.encode())).normal(0, 0.3, columns))


def quantize(metadata, tensors, mix, architecture=5):
    """The trunk and the MTP head of a model in one of hipfire's mixes: v1, xt, xts, base, pro."""
    trunk, head = Image(architecture, metadata), Image(21, {"arch": "qwen35_mtp_head"})
    for name, values in tensors.items():
        kind = kind_in(mix, name, values)
        if name.startswith("mtp."):
            head.add(MTP_NAMES[name[4:-7]], values, F32 if kind == F16 else MQ4)
        else:
            scales = scales_in(mix, name, values.shape[-1]) if kind in (MQ4, MQ4V2) else None
            trunk.add(name, values, kind, scales, mix == "xts")
    return trunk, head


def as_in_folder(trunk, head):
    in_head = head.values() if head else {}
    return trunk.values() | {
        f"mtp.{name}.weight": in_head[own] for name, own in MTP_NAMES.items() if own in in_head
    }
