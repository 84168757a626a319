#include "formats/folder_tensors.h"

#include <charconv>
#include <cmath>

#include "formats/model_file.h"

namespace lockstep {
namespace {

enum class Values {
  kKept,
  kF32,
  kNorm,   // F32, with the hybrids' 1 added
  kDecay,  // F32, -exp
};

// Where a tensor has GDN value heads.
enum class Heads { kNone, kRows, kRowsAfterKeys, kColumns, kOneRowEach, kOneColumnEach };

struct Rule {
  std::string_view from;
  std::string_view to;
  Values values = Values::kKept;
  Heads heads = Heads::kNone;
};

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

const Rule* find_rule(std::span<const Rule> rules, std::string_view name) {
  for (const Rule& rule : rules) {
    if (rule.from == name) return &rule;
  }
  return nullptr;
}

bool strip(std::string_view& name, std::string_view prefix) {
  if (!name.starts_with(prefix)) return false;
  name.remove_prefix(prefix.size());
  return true;
}

// Takes "layers.N." off the name and returns N.
std::optional<uint32_t> strip_layer(std::string_view& name) {
  std::string_view rest = name;
  if (!strip(rest, "layers.")) return {};
  uint32_t layer = 0;
  const auto [end, error] = std::from_chars(rest.data(), rest.data() + rest.size(), layer);
  rest.remove_prefix(end - rest.data());
  if (error != std::errc{} || !strip(rest, ".")) return {};
  name = rest;
  return layer;
}

class Converter {
 public:
  Converter(const Architecture& architecture, Contents& contents)
      : architecture_(architecture), contents_(contents), layers_(setting("block_count")) {}

  void add(std::string_view stored_name, const LazyTensor& tensor) {
    std::string_view name = stored_name;
    strip(name, "model.");
    strip(name, "language_model.");
    // Old checkpoints store the rotary frequencies, which follow from the settings.
    if (name.starts_with("visual.") || name.ends_with(".rotary_emb.inv_freq")) return;

    const bool mtp = architecture_.hybrid && strip(name, "mtp.");
    const std::optional<uint32_t> layer = strip_layer(name);
    const Rule* rule = layer ? find_layer_rule(name) : find_outer_rule(name, mtp);
    if (rule == nullptr || layer.value_or(0) >= (mtp ? 1 : layers_)) {
      fail("tensor {} is no part of the {} model that config.json describes", quote(stored_name),
           architecture_.model_type);
    }
    const std::string to = mtp || layer ? fmt::format("blk.{}.{}", mtp ? layers_ : *layer, rule->to)
                                        : std::string(rule->to);
    LazyTensor converted = with_values(tensor, rule->values);
    if (rule->heads != Heads::kNone)
      converted = with_heads_dealt(stored_name, converted, rule->heads);
    if (!contents_.tensors.emplace(to, std::move(converted)).second) {
      fail("tensor {} occurs twice in the model", quote(stored_name));
    }
    if (mtp) {
      contents_.metadata.set(key("block_count"), layers_ + 1);
      contents_.metadata.set(key("nextn_predict_layers"), int64_t{1});
    }
  }

 private:
  std::string key(std::string_view name) const {
    return fmt::format("{}.{}", architecture_.name, name);
  }
  int64_t setting(std::string_view name) const { return contents_.metadata.integer(key(name)); }

  const Rule* find_outer_rule(std::string_view name, bool mtp) const {
    if (mtp) return find_rule(kMtpRules, name);
    return architecture_.drafter ? find_rule(kDrafterRules, name) : find_rule(kModelRules, name);
  }

  const Rule* find_layer_rule(std::string_view name) const {
    if (const Rule* rule = find_rule(kLayerRules, name)) return rule;
    if (architecture_.drafter) return find_rule(kDrafterLayerRules, name);
    return architecture_.hybrid ? find_rule(kHybridLayerRules, name)
                                : find_rule(kPlainLayerRules, name);
  }

  LazyTensor with_values(const LazyTensor& tensor, Values values) const {
    if (values == Values::kKept) return tensor;
    if (values == Values::kDecay) return as_f32(tensor, [](float log) { return -std::exp(log); });
    if (values == Values::kNorm && architecture_.hybrid) {
      return as_f32(tensor, [](float gain) { return gain + 1; });
    }
    return as_f32(tensor);
  }

  // A folder keeps the value heads of one key head together; GGUF deals them out in turn.
  LazyTensor with_heads_dealt(std::string_view name, const LazyTensor& tensor, Heads heads) const {
    const int64_t key_heads = setting("ssm.group_count");
    const int64_t value_heads = setting("ssm.time_step_rank");
    const bool single = heads == Heads::kOneRowEach || heads == Heads::kOneColumnEach;
    const bool columns = heads == Heads::kColumns || heads == Heads::kOneColumnEach;
    const int64_t head = single ? 1 : setting("ssm.inner_size") / value_heads;
    const int64_t first =
        heads == Heads::kRowsAfterKeys ? 2 * key_heads * setting("ssm.state_size") : 0;
    const int64_t extent = columns ? tensor.info.columns : tensor.info.rows;
    if (extent != first + value_heads * head) {
      fail("tensor {} has {} {}, but config.json implies {}", quote(name), extent,
           columns ? "columns" : "rows", first + value_heads * head);
    }
    if (key_heads == 1 || key_heads == value_heads) return tensor;

    const auto source = [=](int64_t slot) {
      return slot % key_heads * (value_heads / key_heads) + slot / key_heads;
    };
    if (columns) return reordered(tensor, Axis::kColumns, head, source);
    return reordered(tensor, Axis::kRows, 1, [=](int64_t row) {
      return row < first ? row : first + source((row - first) / head) * head + (row - first) % head;
    });
  }

  const Architecture& architecture_;
  Contents& contents_;
  int64_t layers_;  // without MTP
};

}  // namespace

void convert_tensors(const Architecture& architecture, const LazyTensors& stored,
                     Contents& contents) {
  Converter converter(architecture, contents);
  for (const auto& [name, tensor] : stored) converter.add(name, tensor);
}

}  // namespace lockstep
