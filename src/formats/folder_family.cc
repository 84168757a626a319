#include "formats/folder_family.h"

#include <algorithm>

#include "formats/model_file.h"
#include "formats/ngram_table.h"

namespace lockstep::folder {
namespace {

void add_indexer_keys(const Metadata& config, std::span<const int64_t> recurrent, Metadata& keys) {
  require_setting(config, "indexer_kv_heads", 1);
  keys.set("attention.indexer.head_count", checked_size(config, "indexer_n_heads"));
  keys.set("attention.indexer.key_length", checked_size(config, "indexer_head_dim"));
  keys.set("attention.indexer.top_k", checked_size(config, "indexer_budget"));
  const int64_t ratio = checked_size(config, "indexer_compress_ratio");
  std::vector<int64_t> ratios;
  for (const int64_t gdn : recurrent) ratios.push_back(gdn != 0 ? 0 : ratio);
  keys.set("attention.compress_ratios", std::move(ratios));
}

void add_ngram_keys(const Metadata& config, int64_t layers, Metadata& keys) {
  const std::vector<int64_t>& ids = config.integers("ple_layer_ids");  // counted from 1
  if (ids.size() > 1) fail("ple_layer_ids with more than one layer is not supported");
  if (ids[0] < 1 || ids[0] > layers)
    fail("ple_layer_ids holds {}, outside 1 to {}", ids[0], layers);
  keys.set("ple.layers", std::vector{ids[0] - 1});

  const int64_t length = checked_size(config, "ngram_size", 3);
  const int64_t heads = checked_size(config, "heads_per_ngram", 8);
  const int64_t width = checked_size(config, "ple_embed_dim", config.integer("hidden_size"));
  const int64_t all_heads = (length - 1) * heads;
  if (all_heads == 0 || width % all_heads != 0) {
    fail("ple_embed_dim is {}, which does not make {} n-gram heads", width, all_heads);
  }
  keys.set("ple.ngram_size", length);
  keys.set("ple.heads_per_ngram", heads);
  keys.set("embedding_length_per_layer_input", width / all_heads);
  keys.set("ple.conv_kernel", checked_size(config, "ple_conv_kernel_size", 4));

  // Of several, transformers takes the first.
  constexpr const char* kEnd = "eos_token_id";
  const bool several =
      config.has(kEnd) && std::holds_alternative<std::vector<int64_t>>(config.values().at(kEnd));
  keys.set("ple.eos_token_id", several ? config.integers(kEnd)[0] : config.integer(kEnd));
  if (config.has("image_token_id"))
    keys.set("ple.image_token_id", config.integer("image_token_id"));
}

// Takes the tensors PREFIX0SUFFIX, PREFIX1SUFFIX and so on, for as long as there is a next.
std::vector<LazyTensor> take_numbered(LazyTensors& stored, std::string_view prefix,
                                      std::string_view suffix) {
  std::vector<LazyTensor> parts;
  while (auto part = stored.extract(fmt::format("{}{}{}", prefix, parts.size(), suffix))) {
    const TensorInfo& info = part.mapped().info;
    if (!parts.empty() &&
        (info.type != parts[0].info.type || info.columns != parts[0].info.columns)) {
      fail("tensor {} differs in type or shape from those before it", quote(part.key()));
    }
    parts.push_back(std::move(part.mapped()));
  }
  return parts;
}

}  // namespace

Metadata expert_keys(const Metadata& config) {
  require_setting(config, "norm_topk_prob", 1);
  require_setting(config, "decoder_sparse_step", 1);
  if (config.has("mlp_only_layers")) fail("mlp_only_layers is not supported");
  Metadata keys;
  for (const auto& [from, to] :
       {std::pair{"num_experts", "expert_count"},
        {"num_experts_per_tok", "expert_used_count"},
        {"moe_intermediate_size", "expert_feed_forward_length"},
        {"shared_expert_intermediate_size", "expert_shared_feed_forward_length"}}) {
    keys.set(to, checked_size(config, from));
  }
  return keys;
}

Metadata stream_keys(const Metadata& config, std::span<const int64_t> recurrent) {
  if (const std::string gate = config.string("output_gate_type", "silu"); gate != "sigmoid") {
    fail("output_gate_type = {} is not supported in this family ('sigmoid' is)", quote(gate));
  }
  Metadata keys;
  keys.set("hyper_connection.count", checked_size(config, "hc_count", 4));
  keys.set("hyper_connection.low_rank", checked_size(config, "hc_lowrank", 320));
  add_indexer_keys(config, recurrent, keys);
  if (config.has("ple_layer_ids")) add_ngram_keys(config, std::ssize(recurrent), keys);
  return keys;
}

void stack_experts(int64_t experts, LazyTensors& stored) {
  std::vector<std::pair<std::string, std::string_view>> sets;  // "...mlp.experts." and a matrix
  for (const std::string_view matrix : {"gate_proj", "up_proj", "down_proj"}) {
    const std::string first = fmt::format("0.{}.weight", matrix);
    const std::string ending = ".mlp.experts." + first;
    for (const auto& [name, tensor] : stored) {
      if (name.ends_with(ending)) sets.emplace_back(name.substr(0, name.rfind(first)), matrix);
    }
  }
  for (const auto& [prefix, matrix] : sets) {
    const std::string suffix = fmt::format(".{}.weight", matrix);
    const std::string all = quote(fmt::format("{}*{}", prefix, suffix));
    std::vector<LazyTensor> parts = take_numbered(stored, prefix, suffix);
    if (std::ssize(parts) != experts) {
      fail("the tensors {} go up to {}, but num_experts is {}", all, parts.size() - 1, experts);
    }
    const auto differs = [&](const LazyTensor& part) {
      return part.info.rows != parts[0].info.rows;
    };
    if (std::ranges::any_of(parts, differs)) fail("the tensors {} differ in shape", all);
    if (!stored.emplace(prefix + std::string(matrix), stacked(std::move(parts))).second) {
      fail("the tensors {} occur twice in the model", all);
    }
  }
}

void take_ngram_table(const Architecture& architecture, Safetensors& stored, Contents& contents) {
  const auto key = [&](const char* name) {
    return fmt::format("{}.ple.{}", architecture.name, name);
  };
  if (!contents.metadata.has(key("layers"))) return;
  const std::string module =
      fmt::format("layers.{}.ple.ple_embedding.", contents.metadata.integers(key("layers"))[0]);
  std::string prefix;  // the same with all that the folder puts before it
  for (const auto& [from, to] : {std::pair{"layer_multipliers", "layer_multipliers"},
                                 {"ngram_heads_vocab_sizes", "head_vocab_sizes"},
                                 {"ngram_heads_offsets", "head_offsets"}}) {
    const std::string ending = module + from;
    const auto found = std::ranges::find_if(
        stored.integers, [&](const auto& entry) { return entry.first.ends_with(ending); });
    if (found == stored.integers.end()) fail("the model lacks the I64 tensor {}", ending);
    prefix = found->first.substr(0, found->first.rfind(from)) + "ngram_embedding.";
    contents.metadata.set(key(to), found->second);
    stored.integers.erase(found);
  }

  if (auto whole = stored.tensors.extract(prefix + "weight")) {
    contents.tensors.emplace(kNgramTable, std::move(whole.mapped()));
    return;
  }
  std::vector<LazyTensor> parts = take_numbered(stored.tensors, prefix + "shard_", ".weight");
  const auto later = stored.tensors.lower_bound(prefix);
  if (parts.empty() || (later != stored.tensors.end() && later->first.starts_with(prefix))) {
    fail("the model lacks the tensor {}ngram_embedding.shard_{}.weight", module, parts.size());
  }
  for (size_t i = 0; i < parts.size(); ++i)
    contents.tensors[ngram_part_name(i)] = std::move(parts[i]);
}

}  // namespace lockstep::folder
