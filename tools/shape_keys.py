"""The settings and the tokenizer of shape_model.py's files, under GGUF's keys."""

import numpy as np
from shape_tables import (
    CONV_WIDTH,
    DRAFTER,
    GDN_DIM,
    GDN_KEY_HEADS,
    HEAD_DIM,
    INDEX_DIM,
    INDEX_HEADS,
    NGRAM_HEADS,
    NGRAM_LAYER,
    SHAPES,
    STREAM_RANK,
    STREAMS,
    Shape,
)

FILE_TYPES = {"q8_0": 7, "q4_k_m": 15, "q6_k": 18, "iq4_xs": 30}
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def byte_tokens() -> list[str]:
    """The 256 bytes in byte-level BPE's printable spelling."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    shifted = iter(range(256, 512))
    return [chr(b if b in printable else next(shifted)) for b in range(256)]


def stream_keys(shape: Shape) -> dict[str, object]:
    sizes = shape.ngram_sizes()
    return {
        "hyper_connection.count": STREAMS,
        "hyper_connection.low_rank": STREAM_RANK,
        "attention.indexer.head_count": INDEX_HEADS,
        "attention.indexer.key_length": INDEX_DIM,
        "attention.indexer.top_k": 2048,
        "attention.compress_ratios": [4 * (layer % 4 == 3) for layer in range(shape.layers)],
        "embedding_length_per_layer_input": shape.hidden // NGRAM_HEADS,
        "ple.layers": [NGRAM_LAYER],
        "ple.ngram_size": 3,
        "ple.heads_per_ngram": NGRAM_HEADS // 2,
        "ple.conv_kernel": CONV_WIDTH,
        "ple.eos_token_id": shape.vocab - len(SPECIAL_TOKENS),
        "ple.layer_multipliers": np.array([23703573157769, 20109073645365, 8052911324071], "u8"),
        "ple.head_vocab_sizes": np.array(sizes, "u8"),
        "ple.head_offsets": np.cumsum([0, *sizes[:-1]], dtype="u8"),
    }


def metadata(size: str, shape: Shape, mix: str, mtp: bool = False) -> dict[str, object]:
    fillers = shape.vocab - 257 - len(SPECIAL_TOKENS)
    tokens = byte_tokens() + ["th"] + [f"\u0120w{i}" for i in range(fillers)] + SPECIAL_TOKENS
    model: dict[str, object] = {
        "block_count": shape.layers + mtp,
        "context_length": 262144,
        "embedding_length": shape.hidden,
        "feed_forward_length": shape.ffn,
        "attention.head_count": shape.q_heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": HEAD_DIM,
        "attention.value_length": HEAD_DIM,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "rope.freq_base": 1e7,
        "ssm.conv_kernel": CONV_WIDTH,
        "ssm.state_size": GDN_DIM,
        "ssm.group_count": GDN_KEY_HEADS,
        "ssm.time_step_rank": shape.gdn_value_heads,
        "ssm.inner_size": shape.gdn_value_heads * GDN_DIM,
        "full_attention_interval": 4,
    }
    if shape.experts:
        del model["feed_forward_length"]
        model |= {"expert_count": shape.experts, "expert_used_count": shape.experts_used}
        model |= {f"expert_{kind}feed_forward_length": shape.ffn for kind in ("", "shared_")}
    if shape.ngram_rows:
        model |= stream_keys(shape)
    if mtp:
        model["nextn_predict_layers"] = 1
    return {
        "general.architecture": shape.architecture,
        "general.name": f"random-{size}-{mix}",
        "general.file_type": FILE_TYPES.get(mix, 1),
        "general.quantization_version": 2,
        **{f"{shape.architecture}.{key}": value for key, value in model.items()},
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen35",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.merges": ["t h"],
        "tokenizer.ggml.token_type": [3 if t in SPECIAL_TOKENS else 1 for t in tokens],
        "tokenizer.ggml.eos_token_id": shape.vocab - 1,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }


def drafter_metadata(mix: str) -> dict[str, object]:
    model = {
        "block_count": 5,
        "context_length": 262144,
        "embedding_length": 5120,
        "feed_forward_length": 17408,
        "attention.head_count": 32,
        "attention.head_count_kv": 8,
        "attention.key_length": 128,
        "attention.value_length": 128,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.causal": False,
        "attention.sliding_window": 2048,
        "attention.sliding_window_pattern": [True] * 5,
        "rope.freq_base": 1e7,
        "block_size": 8,
        "conv_kernel_size": 2,
        "conv_group_size": 16,
        "selector_rank": 256,
        "selector_top_k": 16,
        "target_layers": [6, 20, 34, 48, 62],
    }
    return {
        **{
            key: value
            for key, value in metadata("27b", SHAPES["27b"], mix).items()
            if "qwen35." not in key
        },
        "general.architecture": "dflash",
        "general.name": f"random-{DRAFTER}-{mix}",
        "tokenizer.ggml.mask_token_id": 248070,
        **{f"dflash.{key}": value for key, value in model.items()},
    }
