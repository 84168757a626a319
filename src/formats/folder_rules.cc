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

// split_fused() takes gate_up apart, and stack_experts() gives gate_proj and up_proj.
constexpr Rule kExpertRules[] = {
    {"mlp.gate.weight", "ffn_gate_inp.weight"},
    {"mlp.experts.gate_up_proj", "ffn_gate_up_exps.weight"},
    {"mlp.experts.gate_proj", "ffn_gate_exps.weight"},
    {"mlp.experts.up_proj", "ffn_up_exps.weight"},
    {"mlp.experts.down_proj", "ffn_down_exps.weight"},
    {"mlp.shared_expert_gate.weight", "ffn_gate_inp_shexp.weight", Values::kF32},
    {"mlp.shared_expert.gate_proj.weight", "ffn_gate_shexp.weight"},
    {"mlp.shared_expert.up_proj.weight", "ffn_up_shexp.weight"},
    {"mlp.shared_expert.down_proj.weight", "ffn_down_shexp.weight"},
};

constexpr Rule kStreamModelRules[] = {
    {"hyper_connection_mixer.hc_norm.weight", "output_hc_norm.weight", Values::kNorm},
    {"hyper_connection_mixer.input_mix_weight_down.weight", "output_hc_down.weight"},
    {"hyper_connection_mixer.input_mix_weight_up.weight", "output_hc_up.weight"},
};

constexpr Rule kStreamLayerRules[] = {
    {"attn_hyper_connection.hc_norm.weight", "hc_attn_norm.weight", Values::kNorm},
    {"attn_hyper_connection.input_mix_weight_down.weight", "hc_attn_down.weight"},
    {"attn_hyper_connection.input_mix_weight_up.weight", "hc_attn_up.weight"},
    {"attn_hyper_connection.block_inject_weight.weight", "hc_attn_inject.weight"},
    {"mlp_hyper_connection.hc_norm.weight", "hc_ffn_norm.weight", Values::kNorm},
    {"mlp_hyper_connection.input_mix_weight_down.weight", "hc_ffn_down.weight"},
    {"mlp_hyper_connection.input_mix_weight_up.weight", "hc_ffn_up.weight"},
    {"mlp_hyper_connection.block_inject_weight.weight", "hc_ffn_inject.weight"},
    {"self_attn.indexer.index_qk_proj.weight", "indexer.qk_proj.weight"},  // for split_fused()
    {"self_attn.indexer.q_layernorm.weight", "indexer.q_norm.weight", Values::kNorm},
    {"self_attn.indexer.k_layernorm.weight", "indexer.k_norm.weight", Values::kNorm},
    {"ple.key_proj.weight", "ple_key.weight"},
    {"ple.value_proj.weight", "ple_value.weight"},
    {"ple.norm_key.weight", "ple_norm_key.weight", Values::kNorm},
    {"ple.norm_query.weight", "ple_norm_query.weight", Values::kNorm},
    {"ple.norm_conv.weight", "ple_norm_conv.weight", Values::kNorm},
    {"ple.conv1d.weight", "ple_conv1d.weight", Values::kF32},
};

}  // namespace

const Rule* find_rule(const Architecture& architecture, Scope scope, std::string_view Rule::* side,
                      std::string_view name) {
  const auto among = [&](std::span<const Rule> rules) -> const Rule* {
    const auto found = std::ranges::find(rules, name, side);
    return found == rules.end() ? nullptr : &*found;
  };
  if (scope == Scope::kMtp) return among(kMtpRules);
  if (architecture.streams) {
    const Rule* rule = scope == Scope::kModel ? among(kStreamModelRules) : among(kStreamLayerRules);
    if (rule != nullptr) return rule;
  }
  if (scope == Scope::kModel)
    return architecture.drafter ? among(kDrafterRules) : among(kModelRules);
  if (const Rule* rule = among(kLayerRules)) return rule;
  if (const Rule* rule = among(kExpertRules); rule && architecture.experts) return rule;
  if (architecture.drafter) return among(kDrafterLayerRules);
  return architecture.hybrid ? among(kHybridLayerRules) : among(kPlainLayerRules);
}

}  // namespace lockstep::folder
