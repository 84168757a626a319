#include "formats/folder_config.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "formats/folder_family.h"
#include "formats/json_settings.h"
#include "formats/model_file.h"

namespace lockstep {
namespace {

// GGUF stores numbers as F32, and a model must compute the same from either container.
double single(double value) { return static_cast<float>(value); }

double positive(const Metadata& config, std::string_view key, std::optional<double> fallback = {}) {
  const double value = single(config.number(key, fallback));
  if (value <= 0 || !std::isfinite(value)) fail("{} is {}, not a positive number", key, value);
  return value;
}

void require_silu(const Metadata& config, std::string_view key) {
  const std::string name = config.string(key, "silu");
  if (name != "silu" && name != "swish") fail("{} = {} is not supported", key, quote(name));
}

void refuse_other_maths(const Architecture& architecture, const Metadata& config) {
  for (const char* key : {"quantization_config", "quantization"}) {
    if (!section(config, key).values().empty()) {
      fail("{} is not supported: use the 16-bit model, with --quant if need be, or a GGUF file",
           key);
    }
  }
  require_silu(config, "hidden_act");
  if (!architecture.streams) require_silu(config, "output_gate_type");
  for (const char* key : {"attention_bias", "mlp_bias"}) {
    // Both put a bias on a layer's output. Qwen2's biases of q, k and v have no setting.
    if (architecture.name != "qwen2") require_setting(config, key, 0);
  }
  if (!architecture.experts) require_setting(config, "num_experts", 0);
  require_setting(config, "rope_interleaved", 0);
  if (architecture.drafter) return;
  require_setting(config, "is_causal", 1);
  if (architecture.hybrid) require_setting(config, "attn_output_gate", 1);
  if (config.integer("use_sliding_window", 0) != 0 && config.has("sliding_window") &&
      !config.has("layer_types") &&
      config.integer("max_window_layers", 0) < config.integer("num_hidden_layers")) {
    fail("use_sliding_window is not supported");
  }
}

// Older files name the key `type`.
std::string rope_type(const Metadata& rope, std::string_view fallback) {
  return rope.string("rope_type", rope.string("type", fallback));
}

// The factor by which Llama 3 divides each rotary frequency.
Tensor llama3_frequency_divisors(const Metadata& rope, double base, int64_t rotary) {
  const double factor = positive(rope, "factor");
  const double low = positive(rope, "low_freq_factor");
  const double high = positive(rope, "high_freq_factor");
  const double context = positive(rope, "original_max_position_embeddings");
  if (high <= low) fail("high_freq_factor must be above low_freq_factor");
  std::vector<float> divisors(rotary / 2);
  for (size_t i = 0; i < divisors.size(); ++i) {
    const double turns = context * std::pow(base, -2.0 * i / rotary) / (2 * std::numbers::pi);
    const double kept = std::clamp((turns - low) / (high - low), 0.0, 1.0);
    divisors[i] = 1 / (kept + (1 - kept) / factor);
  }
  return make_tensor({DType::kF32, 1, rotary / 2}, std::move(divisors));
}

class Converter {
 public:
  Converter(const Architecture& architecture, const Metadata& config)
      : architecture_(architecture), config_(config) {}

  Contents convert() && {
    contents_.metadata.set("general.architecture", std::string(architecture_.name));
    const int64_t layers = checked_size(config_, "num_hidden_layers");
    const int64_t width = checked_size(config_, "hidden_size");
    const int64_t heads = checked_size(config_, "num_attention_heads");
    const int64_t head_size = checked_size(
        config_, "head_dim", architecture_.head_size > 0 ? architecture_.head_size : width / heads);
    set("block_count", layers);
    set("context_length", config_.integer("max_position_embeddings"));
    set("embedding_length", width);
    if (architecture_.experts) {
      set_all(folder::expert_keys(config_));
    } else {
      set("feed_forward_length", checked_size(config_, "intermediate_size"));
    }
    set("attention.head_count", heads);
    set("attention.head_count_kv", checked_size(config_, "num_key_value_heads", heads));
    set("attention.key_length", head_size);
    set("attention.value_length", head_size);
    set("attention.layer_norm_rms_epsilon", positive(config_, "rms_norm_eps", 1e-6));
    convert_rope(head_size);
    if (architecture_.hybrid) convert_gated_delta();
    if (architecture_.drafter) {
      convert_drafter(section(config_, "dflash_config", config_));
      convert_windows(layers);
    } else {
      const std::vector<int64_t> recurrent = convert_layer_types(layers);
      if (architecture_.streams) set_all(folder::stream_keys(config_, recurrent));
    }
    return std::move(contents_);
  }

 private:
  void set(std::string_view key, Metadata::Value value) {
    contents_.metadata.set(fmt::format("{}.{}", architecture_.name, key), std::move(value));
  }

  void set_all(const Metadata& keys) {
    for (const auto& [key, value] : keys.values()) set(key, value);
  }

  void convert_rope(int64_t head_size) {
    // Version 4 of transformers writes rope_scaling and the top level; version 5, rope_parameters.
    const Metadata rope =
        section(config_, "rope_scaling", section(config_, "rope_parameters", config_));
    if (!architecture_.hybrid) require_setting(rope, "partial_rotary_factor", 1);
    const bool quarter = architecture_.hybrid && !architecture_.streams;  // transformers' default
    const double share = rope.number("partial_rotary_factor", quarter ? 0.25 : 1);
    if (share <= 0 || share > 1) fail("partial_rotary_factor is {}, outside 0 to 1", share);
    const auto rotary = static_cast<int64_t>(head_size * share);
    if (rotary < 2 || rotary % 2 != 0) fail("{} values of a head cannot rotate in pairs", rotary);
    const double base = positive(rope, "rope_theta", 10000);
    set("rope.freq_base", base);
    set("rope.dimension_count", rotary);

    const std::string type =
        rope_type(section(config_, "rope_scaling"), rope_type(rope, "default"));
    if (architecture_.drafter && type != "default") {
      fail("rope_type = {} is not supported in a drafter", quote(type));
    }
    if (type == "llama3") {
      contents_.tensors["rope_freqs.weight"] =
          unchanged(llama3_frequency_divisors(rope, base, rotary));
    } else if (type == "linear") {
      set("rope.scaling.type", type);
      set("rope.scaling.factor", positive(rope, "factor"));
    } else if (type == "yarn") {
      convert_yarn(rope);
    } else if (type != "default") {
      fail("rope_type = {} is not supported", quote(type));
    }
  }

  void convert_yarn(const Metadata& rope) {
    for (const char* key : {"truncate", "extrapolation_factor", "attn_factor", "mscale"}) {
      require_setting(rope, key, 1);
    }
    require_setting(rope, "mscale_all_dim", 0);
    set("rope.scaling.type", std::string("yarn"));
    set("rope.scaling.factor", positive(rope, "factor"));
    set("rope.scaling.original_context_length",
        rope.integer("original_max_position_embeddings", rope.integer("max_position_embeddings")));
    for (const auto& [from, to] : {std::pair{"attention_factor", "rope.scaling.yarn_attn_factor"},
                                   {"beta_fast", "rope.scaling.yarn_beta_fast"},
                                   {"beta_slow", "rope.scaling.yarn_beta_slow"}}) {
      if (rope.has(from)) set(to, positive(rope, from));
    }
  }

  void convert_gated_delta() {
    const int64_t key_heads = checked_size(config_, "linear_num_key_heads");
    const int64_t value_heads = checked_size(config_, "linear_num_value_heads");
    if (value_heads % key_heads != 0) {
      fail("linear_num_value_heads is no multiple of linear_num_key_heads");
    }
    set("ssm.conv_kernel", checked_size(config_, "linear_conv_kernel_dim"));
    set("ssm.state_size", checked_size(config_, "linear_key_head_dim"));
    set("ssm.group_count", key_heads);
    set("ssm.time_step_rank", value_heads);
    set("ssm.inner_size", value_heads * checked_size(config_, "linear_value_head_dim"));
    set("full_attention_interval", attention_interval());
  }

  int64_t attention_interval() const {
    return architecture_.hybrid ? checked_size(config_, "full_attention_interval", 4) : 1;
  }

  const std::vector<std::string>& layer_types(int64_t layers) const {
    const std::vector<std::string>& types = config_.strings("layer_types");
    if (std::ssize(types) != layers)
      fail("layer_types lists {} of {} layers", types.size(), layers);
    return types;
  }

  bool is_recurrent(const std::string& type) const {
    if (architecture_.hybrid && type == "linear_attention") return true;
    // Each version of transformers has a name of its own for attention with an indexer.
    const bool indexed = type == "indexed_attention" || type == "qwen_sparse_attention";
    if (type == "full_attention" || (indexed && architecture_.streams)) return false;
    fail("layer type {} is not supported", quote(type));
  }

  // Returns which layers are GDNs, and lists them only where the interval does not give them.
  std::vector<int64_t> convert_layer_types(int64_t layers) {
    const int64_t interval = attention_interval();
    std::vector<int64_t> regular(layers);
    for (int64_t i = 0; i < layers; ++i) regular[i] = (i + 1) % interval != 0;
    if (!config_.has("layer_types")) return regular;
    std::vector<int64_t> recurrent;
    for (const std::string& type : layer_types(layers)) recurrent.push_back(is_recurrent(type));
    if (recurrent != regular) set("attention.recurrent_layers", recurrent);
    return recurrent;
  }

  void convert_drafter(const Metadata& settings) {
    require_setting(settings, "input_embedding_scale", 1);
    require_setting(settings, "sample_from_anchor", 0);
    set("block_size", checked_size(settings, "block_size", 16));
    contents_.metadata.set("tokenizer.ggml.mask_token_id", settings.integer("mask_token_id"));
    // GGUF names the layer that a tapped stream enters, and config.json the one that it leaves.
    std::vector<int64_t> taps = settings.integers("target_layer_ids");
    for (int64_t& tap : taps) {
      if (tap < 0 || tap > kMaxSetting) fail("target_layer_ids holds {}, which is no layer", tap);
      ++tap;
    }
    set("target_layers", std::move(taps));
    for (const char* key : {"conv_kernel_size", "conv_group_size", "selector_rank",
                            "selector_top_k", "vocab_size", "num_target_layers"}) {
      if (settings.has(key)) set(key, checked_size(settings, key));
    }
    if (settings.has("is_causal")) set("attention.causal", settings.integer("is_causal"));
    for (const auto& [from, to] : {std::pair{"output_multiplier", "logit_scale"},
                                   {"final_logit_softcapping", "final_logit_softcapping"}}) {
      if (settings.has(from)) set(to, single(settings.number(from)));
    }
  }

  void convert_windows(int64_t layers) {
    std::vector<int64_t> sliding(layers);
    if (config_.has("layer_types")) {
      std::ranges::transform(layer_types(layers), sliding.begin(), [](const std::string& type) {
        if (type == "sliding_attention") return 1;
        if (type != "full_attention") fail("layer type {} is not supported", quote(type));
        return 0;
      });
    } else if (config_.integer("use_sliding_window", 0) != 0) {
      const int64_t full = std::clamp<int64_t>(config_.integer("max_window_layers", 28), 0, layers);
      std::fill(sliding.begin() + full, sliding.end(), 1);
    }
    if (std::ranges::count(sliding, 1) == 0) return;
    set("attention.sliding_window", checked_size(config_, "sliding_window"));
    set("attention.sliding_window_pattern", std::move(sliding));
  }

  const Architecture& architecture_;
  const Metadata& config_;
  Contents contents_;
};

}  // namespace

Metadata text_config(const Metadata& config) {
  Metadata text = section(config, "text_config", config);
  // The head belongs to the outer model.
  for (const char* key : {"tie_word_embeddings", "model_type"}) {
    if (config.has(key)) text.set(key, config.values().at(key));
  }
  return text;
}

const Architecture& architecture_of(const Metadata& config) {
  const std::string type = config.string("model_type");
  const bool named =
      config.has("architectures") && config.strings("architectures")[0].starts_with("DFlash");
  if (!named && section(config, "dflash_config").values().empty()) {
    return find_folder_architecture(type);
  }
  if (type != "qwen3") fail("a drafter of model_type {} is not supported (qwen3 is)", quote(type));
  return kDflash;
}

Contents convert_config(const Architecture& architecture, const Metadata& config) {
  refuse_other_maths(architecture, config);
  return Converter(architecture, config).convert();
}

void add_sampling_defaults(const Metadata& generation, Metadata& keys) {
  for (const auto& [from, to] : {std::pair{"temperature", "temp"},
                                 {"top_p", "top_p"},
                                 {"min_p", "min_p"},
                                 {"repetition_penalty", "penalty_repeat"}}) {
    if (generation.has(from)) {
      keys.set(fmt::format("general.sampling.{}", to), single(generation.number(from)));
    }
  }
  if (generation.has("top_k")) keys.set("general.sampling.top_k", generation.integer("top_k"));
  if (generation.integer("do_sample", 1) == 0) keys.set("general.sampling.temp", 0.0);
}

void add_end_tokens(const Metadata& settings, Metadata& keys) {
  constexpr const char* kFrom = "eos_token_id";
  constexpr const char* kTo = "tokenizer.ggml.eos_token_ids";
  if (!settings.has(kFrom)) return;
  const auto* one = std::get_if<int64_t>(&settings.values().at(kFrom));
  std::vector<int64_t> ids = one != nullptr ? std::vector{*one} : settings.integers(kFrom);
  if (keys.has(kTo)) std::ranges::copy(keys.integers(kTo), std::back_inserter(ids));
  std::ranges::sort(ids);
  ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
  keys.set(kTo, std::move(ids));
}

}  // namespace lockstep
