// hipfire's own names for the tensors of an MTP head.
#pragma once

#include <string_view>

namespace lockstep::hfqm {

struct MtpName {
  std::string_view stored;
  std::string_view in_folder;
};

inline constexpr MtpName kMtpNames[] = {
    {"shared_head_norm", "mtp.norm.weight"},
    {"enorm", "mtp.pre_fc_norm_embedding.weight"},
    {"hnorm", "mtp.pre_fc_norm_hidden.weight"},
    {"attn_norm", "mtp.layers.0.input_layernorm.weight"},
    {"attn_post_norm", "mtp.layers.0.post_attention_layernorm.weight"},
    {"attn_q_norm", "mtp.layers.0.self_attn.q_norm.weight"},
    {"attn_k_norm", "mtp.layers.0.self_attn.k_norm.weight"},
    {"eh_proj", "mtp.fc.weight"},
    {"wq", "mtp.layers.0.self_attn.q_proj.weight"},
    {"wk", "mtp.layers.0.self_attn.k_proj.weight"},
    {"wv", "mtp.layers.0.self_attn.v_proj.weight"},
    {"wo", "mtp.layers.0.self_attn.o_proj.weight"},
    {"ffn_gate", "mtp.layers.0.mlp.gate_proj.weight"},
    {"ffn_up", "mtp.layers.0.mlp.up_proj.weight"},
    {"ffn_down", "mtp.layers.0.mlp.down_proj.weight"},
};

}  // namespace lockstep::hfqm
