#include "formats/folder_rules.h"

#include <algorithm>
#include <span>

namespace lockstep::folder {
namespace {

constexpr Rule kModelRules[] = {
    {"embed_tokens.weight", "token_embd.weight"},
    {"norm.weight", "output_norm.weight", Values::kNorm},
    {"lm_head.weight", "output.weight"},
};

constexpr Rule kMtpRules[] = {
    {"fc.weight", "nextn.eh_proj.weight"},
    {"pre_fc_norm_embedding.weight", "nextn.enorm.weight", Values::kNorm},
    {"pre_fc_norm_hidden.weight", "nextn.hnorm.weight", Values::kNorm},
    {"norm.weight", "nextn.shared_head_norm.weight", Values::kNorm},
};

constexpr Rule kDrafterRules[] = {
    {"fc.weight", "fc.weight"},
    {"hidden_norm.weight", "enc.output_norm.weight", Values::kNorm},
    {"norm.weight", "output_norm.weight", Values::kNorm},
    {"candidate_selector.hidden_projection.weight", "selector_hidden.weight"},
    {"candidate_selector.predecessor_codebook", "selector_predecessor.weight"},
    {"candidate_selector.successor_codebook", "selector_successor.weight"},
};

constexpr Rule kLayerRules[] = {
    {"input_layernorm.weight", "attn_norm.weight", Values::kNorm},
    {"self_attn.q_proj.weight", "attn_q.weight"},
    {"self_attn.k_proj.weight", "attn_k.weight"},
    {"self_attn.v_proj.weight", "attn_v.weight"},
    {"self_attn.o_proj.weight", "attn_output.weight"},
    {"self_attn.q_norm.weight", "attn_q_norm.weight", Values::kNorm},
    {"self_attn.k_norm.weight", "attn_k_norm.weight", Values::kNorm},
    {"mlp.gate_proj.weight", "ffn_gate.weight"},
    {"mlp.up_proj.weight", "ffn_up.weight"},
    {"mlp.down_proj.weight", "ffn_down.weight"},
};

constexpr Rule kPlainLayerRules[] = {
    {"post_attention_layernorm.weight", "ffn_norm.weight", Values::kNorm},
    {"self_attn.q_proj.bias", "attn_q.bias", Values::kF32},
    {"self_attn.k_proj.bias", "attn_k.bias", Values::kF32},
    {"self_attn.v_proj.bias", "attn_v.bias", Values::kF32},
};

constexpr Rule kDrafterLayerRules[] = {
    {"post_attention_layernorm.weight", "ffn_norm.weight", Values::kNorm},
    {"attention_conv.base_kernel", "attn_conv_base", Values::kF32},
    {"attention_conv.kernel_projection.weight", "attn_conv_proj.weight"},
    {"mlp_conv.base_kernel", "ffn_conv_base", Values::kF32},
    {"mlp_conv.kernel_projection.weight", "ffn_conv_proj.weight"},
};

constexpr Rule kHybridLayerRules[] = {
    {"post_attention_layernorm.weight", "post_attention_norm.weight", Values::kNorm},
    {"linear_attn.in_proj_qkv.weight", "attn_qkv.weight", Values::kKept, Heads::kRowsAfterKeys},
    {"linear_attn.in_proj_z.weight", "attn_gate.weight", Values::kKept, Heads::kRows},
    {"linear_attn.in_proj_a.weight", "ssm_alpha.weight", Values::kKept, Heads::kOneRowEach},
    {"linear_attn.in_proj_b.weight", "ssm_beta.weight", Values::kKept, Heads::kOneRowEach},
    {"linear_attn.conv1d.weight", "ssm_conv1d.weight", Values::kF32, Heads::kRowsAfterKeys},
    {"linear_attn.A_log", "ssm_a", Values::kDecay, Heads::kOneColumnEach},
    {"linear_attn.dt_bias", "ssm_dt.bias", Values::kF32, Heads::kOneColumnEach},
    {"linear_attn.norm.weight", "ssm_norm.weight", Values::kF32},
    {"linear_attn.out_proj.weight", "ssm_out.weight", Values::kKept, Heads::kColumns},
};

}  // namespace

const Rule* find_rule(const Architecture& architecture, Scope scope, std::string_view Rule::* side,
                      std::string_view name) {
  const auto among = [&](std::span<const Rule> rules) -> const Rule* {
    const auto found = std::ranges::find(rules, name, side);
    return found == rules.end() ? nullptr : &*found;
  };
  if (scope == Scope::kMtp) return among(kMtpRules);
  if (scope == Scope::kModel)
    return architecture.drafter ? among(kDrafterRules) : among(kModelRules);
  if (const Rule* rule = among(kLayerRules)) return rule;
  if (architecture.drafter) return among(kDrafterLayerRules);
  return architecture.hybrid ? among(kHybridLayerRules) : among(kPlainLayerRules);
}

}  // namespace lockstep::folder
