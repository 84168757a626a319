"""The released models' shapes, and the tensors that shape_model.py writes for them."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from shape_gguf import Entry


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    ffn: int
    q_heads: int
    kv_heads: int
    gdn_value_heads: int
    tied: bool
    vocab: int = 248320
    experts: int = 0  # `ffn` is then the width of each, and of the shared one
    experts_used: int = 0
    ngram_rows: int = 0  # the least for each head, in a model that has streams and an indexer too

    @property
    def architecture(self) -> str:
        return "qwen4exp" if self.ngram_rows else "qwen35moe" if self.experts else "qwen35"

    def ngram_sizes(self) -> list[int]:
        """The rows of each head: the primes from `ngram_rows` on."""
        numbers = itertools.count(max(2, self.ngram_rows))
        primes = (n for n in numbers if all(n % d for d in range(2, math.isqrt(n) + 1)))
        return list(itertools.islice(primes, NGRAM_HEADS))


SHAPES = {
    "tiny": Shape(4, 256, 512, 2, 1, 32, True, vocab=512),
    "0.8b": Shape(24, 1024, 3584, 8, 2, 16, True),
    "4b": Shape(32, 2560, 9216, 16, 4, 32, True),
    "9b": Shape(32, 4096, 12288, 16, 4, 32, False),
    "27b": Shape(64, 5120, 17408, 24, 4, 48, False),
    "tiny-moe": Shape(4, 256, 256, 2, 1, 32, False, vocab=512, experts=16, experts_used=4),
    "35b-a3b": Shape(40, 2048, 512, 16, 2, 32, False, experts=256, experts_used=8),
    "tiny-next": Shape(
        4, 512, 128, 2, 1, 16, False, vocab=512, experts=16, experts_used=4, ngram_rows=1000
    ),
    "flash-next": Shape(
        48, 2560, 640, 24, 2, 48, False, experts=512, experts_used=10, ngram_rows=20_000_000
    ),
}
DRAFTER = "27b-dflash2"
HEAD_DIM, GDN_DIM, GDN_KEY_HEADS, CONV_WIDTH = 256, 128, 16, 4
STREAMS, STREAM_RANK, INDEX_HEADS, INDEX_DIM, NGRAM_HEADS, NGRAM_LAYER = 4, 320, 4, 128, 16, 1
NGRAM_TABLE = "per_layer_token_embd.weight"
# What `lockstep quantize` takes where blocks of 256 do not fill a row.
SHORT_BLOCKS = {"iq4_xs": "iq4_nl", "q4_k": "q5_1", "q5_k": "q5_1", "q6_k": "q8_0"}


def matrix_type(mix: str, name: str, layer: int, shape: Shape) -> str:
    """The type that the usual GGUF recipe of this name gives a matrix."""
    if mix in ("q8_0", "q6_k", "mq4v2"):
        return mix
    if name == "output" or (name == "token_embd" and shape.tied):
        return "q6_k"
    if mix == "iq4_xs":
        return "q5_k" if name in ("attn_v", "attn_qkv") else "iq4_xs"
    eighth = shape.layers // 8
    wider = layer < eighth or layer >= 7 * shape.layers // 8 or (layer - eighth) % 3 == 2
    return "q6_k" if wider and name.startswith(("attn_v", "attn_qkv", "ffn_down")) else "q4_k"


def matrix(mix: str, name: str, dims: tuple[int, ...], layer: int | None, shape: Shape) -> Entry:
    kind = matrix_type(mix, name, layer or 0, shape)
    if name.startswith("indexer.") or name.endswith("_inject"):
        kind = "bf16"
    elif dims[0] % 256:
        kind = SHORT_BLOCKS.get(kind, kind)
    return f"{name}.weight" if layer is None else f"blk.{layer}.{name}.weight", dims, kind


def tensors(shape: Shape, mix: str, mtp: bool) -> Iterator[Entry]:
    """Every tensor. The n-gram table comes last."""
    hidden, heads = shape.hidden, shape.gdn_value_heads
    value = heads * GDN_DIM
    conv = 2 * GDN_KEY_HEADS * GDN_DIM + value
    query, key = shape.q_heads * HEAD_DIM, shape.kv_heads * HEAD_DIM
    wide, index = STREAMS * hidden, INDEX_HEADS * INDEX_DIM
    for name in ["token_embd"] if shape.tied else ["token_embd", "output"]:
        yield matrix(mix, name, (hidden, shape.vocab), None, shape)
    if shape.ngram_rows:
        yield "output_hc_norm.weight", (wide,), "f32"
        yield matrix(mix, "output_hc_down", (wide, STREAM_RANK), None, shape)
        yield matrix(mix, "output_hc_up", (STREAM_RANK, wide), None, shape)
    else:
        yield "output_norm.weight", (hidden,), "f32"
    for layer in range(shape.layers + mtp):
        plain: dict[str, tuple[int, ...]] = {}
        matrices: dict[str, tuple[int, ...]]
        if not shape.ngram_rows:
            plain |= {"attn_norm.weight": (hidden,), "post_attention_norm.weight": (hidden,)}
        if layer % 4 == 3 or layer == shape.layers:
            plain |= {"attn_q_norm.weight": (HEAD_DIM,), "attn_k_norm.weight": (HEAD_DIM,)}
            matrices = {
                "attn_q": (hidden, 2 * query),
                "attn_k": (hidden, key),
                "attn_v": (hidden, key),
                "attn_output": (query, hidden),
            }
            if shape.ngram_rows:
                plain |= {f"indexer.{part}_norm.weight": (INDEX_DIM,) for part in "qk"}
                matrices["indexer.q_proj"] = (hidden, index)
                matrices["indexer.k_proj"] = (hidden, INDEX_DIM)
        else:
            plain |= {
                "ssm_conv1d.weight": (CONV_WIDTH, conv),
                "ssm_dt.bias": (heads,),
                "ssm_a": (heads,),
                "ssm_norm.weight": (GDN_DIM,),
            }
            matrices = {
                "attn_qkv": (hidden, conv),
                "attn_gate": (hidden, value),
                "ssm_alpha": (hidden, heads),
                "ssm_beta": (hidden, heads),
                "ssm_out": (value, hidden),
            }
        ffn = {
            "ffn_gate": (hidden, shape.ffn),
            "ffn_up": (hidden, shape.ffn),
            "ffn_down": (shape.ffn, hidden),
        }
        if shape.experts:
            plain["ffn_gate_inp.weight"] = (hidden, shape.experts)
            plain["ffn_gate_inp_shexp.weight"] = (hidden,)
            matrices |= {f"{name}_exps": (*dims, shape.experts) for name, dims in ffn.items()}
            matrices |= {f"{name}_shexp": dims for name, dims in ffn.items()}
        else:
            matrices |= ffn
        for part in ("hc_attn", "hc_ffn") if shape.ngram_rows else ():
            plain[f"{part}_norm.weight"] = (wide,)
            matrices[f"{part}_down"] = (wide, STREAM_RANK)
            matrices[f"{part}_up"] = (STREAM_RANK, wide)
            matrices[f"{part}_inject"] = (wide, STREAMS)
        if shape.ngram_rows and layer == NGRAM_LAYER:
            plain |= {f"ple_norm_{part}.weight": (wide,) for part in ("key", "query", "conv")}
            plain["ple_conv1d.weight"] = (CONV_WIDTH, wide)
            matrices |= {"ple_key": (hidden, wide), "ple_value": (hidden, hidden)}
        if layer == shape.layers:
            for norm in "enorm", "hnorm", "shared_head_norm":
                plain[f"nextn.{norm}.weight"] = (hidden,)
            matrices["nextn.eh_proj"] = (2 * hidden, hidden)
        for name, dims in plain.items():
            yield f"blk.{layer}.{name}", dims, "f32"
        for name, dims in matrices.items():
            yield matrix(mix, name, dims, layer, shape)
    if shape.ngram_rows:
        rows = math.ceil(sum(shape.ngram_sizes()) / 128) * 128
        yield matrix(mix, "per_layer_token_embd", (hidden // NGRAM_HEADS, rows), None, shape)


def drafter_tensors(mix: str) -> Iterator[Entry]:
    """The same for the 27B's DFlash2 drafter."""
    shape, kind = SHAPES["27b"], "q4_k" if mix == "q4_k_m" else mix
    hidden, ffn = shape.hidden, shape.ffn
    plain: dict[str, tuple[int, ...]] = {
        "enc.output_norm.weight": (hidden,),
        "output_norm.weight": (hidden,),
    }
    matrices = {
        "fc": (5 * hidden, hidden),
        "selector_hidden": (hidden, 256),
        "selector_predecessor": (256, shape.vocab),
        "selector_successor": (256, shape.vocab),
    }
    for blk in (f"blk.{layer}" for layer in range(5)):
        for part in (f"{blk}.attn", f"{blk}.ffn"):
            plain |= {f"{part}_norm.weight": (hidden,), f"{part}_conv_base": (hidden, 2, 2)}
            matrices[f"{part}_conv_proj"] = (hidden, hidden // 4)
        plain |= {f"{blk}.attn_q_norm.weight": (128,), f"{blk}.attn_k_norm.weight": (128,)}
        matrices |= {
            f"{blk}.attn_q": (hidden, 4096),
            f"{blk}.attn_k": (hidden, 1024),
            f"{blk}.attn_v": (hidden, 1024),
            f"{blk}.attn_output": (4096, hidden),
            f"{blk}.ffn_gate": (hidden, ffn),
            f"{blk}.ffn_up": (hidden, ffn),
            f"{blk}.ffn_down": (ffn, hidden),
        }
    yield from ((name, dims, "f32") for name, dims in plain.items())
    yield from ((f"{name}.weight", dims, kind) for name, dims in matrices.items())
