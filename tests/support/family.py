"""Small random models of the families with experts, and what `transformers` computes for them.

    python tests/support/family.py FOLDER
    TEST_FAMILY=FOLDER build/test_engine --gtest_filter='FamilyReference*'

The second needs no Python, so the folder can be taken to a machine with a GPU.
"""

import shutil
import sys
from pathlib import Path

import torch
import transformers
from torch.overrides import TorchFunctionMode

POCKET = Path(__file__).resolve().parent.parent / "data" / "pocket" / "target"
TOKENS = 150  # the indexer keeps 32
SEPARATOR = 2026
CLEAR_LEAD = 0.01

SHARED = {
    "vocab_size": 2048,
    "hidden_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 256,
    "eos_token_id": SEPARATOR,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25},
}
FAMILIES = {
    "qwen3_5_moe": SHARED,
    "qwen4_exp": SHARED
    | {
        "output_gate_type": "sigmoid",
        "hc_lowrank": 32,
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 32,
        "indexer_budget": 32,
        "indexer_compress_ratio": 4,
        "ple_layer_ids": [2],
        "heads_per_ngram": 2,
        "ngram_vocab_size_base": 500,
        "split_ngram_parts": 4,
    },
}


def random_model(family):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(f"{family}_text", **FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, weights in model.named_parameters():
        if name.endswith("linear_attn.norm.weight"):
            weights.normal_(1, 0.3)
        elif weights.dim() == 1 or "conv1d" in name:
            weights.normal_(0, 0.3)
        else:
            weights.normal_(0, 1 if "embed" in name else weights.shape[-1] ** -0.5)
        weights.copy_(weights.bfloat16())
    model.lm_head.weight[SEPARATOR:] = 0  # added tokens and padding
    return model


class Leads(TorchFunctionMode):
    """For each row, the least lead of a chosen expert or block over one that is passed over."""

    def __init__(self, rows):
        super().__init__()
        self.least = torch.full((rows,), torch.inf)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.topk, torch.Tensor.topk) and args[0].shape[-1] > args[1]:
            scores, count = args[0].reshape(len(self.least), -1), args[1]
            best = scores.topk(count + 1).values
            lead = (best[:, -2] - best[:, -1]) / best[:, 0].clamp(min=1e-9)
            self.least = self.least.minimum(lead.where(best[:, -1].isfinite(), torch.inf))
        return function(*args, **kwargs or {})


def tokens_without_near_ties(model):
    """Rounding could turn a near-tie either way, and change the row far more than it errs."""
    tokens, settled = torch.randint(SEPARATOR, (TOKENS,)), 0
    tokens[20::25] = SEPARATOR
    while settled < TOKENS:
        rows = min(TOKENS, settled + 16)
        with Leads(rows) as leads:
            model.model(tokens[None, :rows], use_cache=False)
        near = (leads.least[settled:] < CLEAR_LEAD).nonzero()
        settled = settled + int(near[0]) if len(near) else rows
        if len(near):
            tokens[settled] = torch.randint(SEPARATOR, ())
    return tokens


@torch.no_grad()
def write_model(family, folder):
    model = random_model(family)
    tokens = tokens_without_near_ties(model)
    assert SEPARATOR in tokens

    # After each layer: the residual, or the mean of its streams.
    states, width = [], model.config.hidden_size
    for layer in model.model.layers:
        layer.register_forward_hook(
            lambda _, __, out: states.append(out.reshape(TOKENS, -1, width).mean(1))
        )
    logits = model(tokens[None]).logits[0]

    model.bfloat16().save_pretrained(folder)
    for name in "tokenizer.json", "tokenizer_config.json", "chat_template.jinja":
        shutil.copyfile(POCKET / name, folder / name)
    tokens.int().numpy().tofile(folder / "tokens.i32")
    torch.cat(states, dim=1).numpy().tofile(folder / "states.f32")
    logits.numpy().tofile(folder / "logits.f32")


def write_family(folder):
    for family in FAMILIES:
        write_model(family, folder / family)


if __name__ == "__main__":
    write_family(Path(sys.argv[1]))
