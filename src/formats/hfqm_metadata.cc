#include "formats/hfqm_metadata.h"

#include <nlohmann/json.hpp>

#include "formats/hfqm_file.h"
#include "formats/model_file.h"

namespace lockstep::hfqm {
namespace {

using Json = nlohmann::json;

struct Setting {
  const char* gguf;
  const char* config;
  const char* mtp = nullptr;
};

// What hipfire reads of a model's sizes.
constexpr Setting kSettings[] = {
    {"embedding_length", "hidden_size", "n_embd"},
    {"feed_forward_length", "intermediate_size", "n_ff"},
    {"attention.head_count", "num_attention_heads", "n_head"},
    {"attention.head_count_kv", "num_key_value_heads", "n_head_kv"},
    {"attention.key_length", "head_dim", "n_embd_head"},
    {"attention.layer_norm_rms_epsilon", "rms_norm_eps", "rms_norm_eps"},
    {"rope.freq_base", "rope_theta", "rope_theta"},
    {"context_length", "max_position_embeddings"},
    {"ssm.conv_kernel", "linear_conv_kernel_dim"},
    {"ssm.state_size", "linear_key_head_dim"},
    {"ssm.state_size", "linear_value_head_dim"},
    {"ssm.group_count", "linear_num_key_heads"},
    {"ssm.time_step_rank", "linear_num_value_heads"},
    {"full_attention_interval", "full_attention_interval"},
};

Json to_json(const Metadata::Value& value) {
  return std::visit([](const auto& held) { return Json(held); }, value);
}

Json sizes(const Checkpoint& checkpoint, const Architecture& architecture,
           const char* Setting::* name, const char* layers_name) {
  const Metadata& keys = checkpoint.metadata();
  const auto key = [&](const char* part) { return fmt::format("{}.{}", architecture.name, part); };
  Json json;
  for (const Setting& setting : kSettings) {
    const auto found = keys.values().find(key(setting.gguf));
    if (setting.*name != nullptr && found != keys.values().end()) {
      json[setting.*name] = to_json(found->second);
    }
  }
  json[layers_name] =
      keys.integer(key("block_count")) - keys.integer(key("nextn_predict_layers"), 0);
  if (const auto table = checkpoint.tensors().find("token_embd.weight");
      table != checkpoint.tensors().end()) {
    json["vocab_size"] = table->second.rows;
    json["tie_word_embeddings"] = !checkpoint.tensors().contains("output.weight");
  }
  return json;
}

std::string without_mark(std::string text) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
  return text;
}

// Null without the file.
Json companion_object(const Checkpoint& checkpoint, const char* file_name) {
  const std::optional<std::string> stored = checkpoint.companion(file_name);
  if (!stored) return nullptr;
  const std::string text = without_mark(*stored);
  naming_file(file_name, [&] { take_json_object(text); });  // for its limit on nesting
  Json object = Json::parse(text, nullptr, false);
  if (object.is_discarded()) fail("{} is not valid JSON", file_name);
  return object;
}

// Fails here rather than in whoever opens the finished file.
std::string checked_text(const Json& json) {
  std::string text = json.dump(-1, ' ', false, Json::error_handler_t::replace);
  take_json_object(text);
  return text;
}

}  // namespace

std::string model_metadata(const Checkpoint& checkpoint, const Architecture& architecture) {
  Json json;
  json["architecture"] = architecture.drafter ? architecture.name : architecture.model_type;
  json["config"] = companion_object(checkpoint, "config.json");
  if (json["config"].is_null()) {
    json["source"] = "gguf";
    json["config"] = sizes(checkpoint, architecture, &Setting::config, "num_hidden_layers");
    json["config"]["model_type"] = architecture.drafter ? "qwen3" : architecture.model_type;
    for (const auto& [key, value] : checkpoint.metadata().values()) {
      if (!key.starts_with("split.")) json["gguf_meta"][key] = to_json(value);
    }
    return checked_text(json);
  }
  json["tokenizer"] = without_mark(checkpoint.companion("tokenizer.json").value_or("{}"));
  json["tokenizer_config"] = companion_object(checkpoint, "tokenizer_config.json");
  if (const auto source = checkpoint.companion("chat_template.jinja")) {
    json["tokenizer_config"]["chat_template"] = without_mark(*source);
  }
  json["generation_config"] = companion_object(checkpoint, "generation_config.json");
  return checked_text(json);
}

std::string mtp_metadata(const Checkpoint& checkpoint, const Architecture& architecture) {
  Json json = sizes(checkpoint, architecture, &Setting::mtp, "n_layer");
  json["arch"] = "qwen35_mtp_head";
  json["arch_id"] = kMtpHead;
  json["nextn_predict_layers"] = 1;
  json["ffn_kind"] = "dense";
  return checked_text(json);
}

}  // namespace lockstep::hfqm
