#include "models/stream_keys.h"

#include <algorithm>

#include "formats/ngram_table.h"

namespace lockstep {
namespace {

constexpr int kStreamGroup = 32;  // what HyperConnection asks of the width

std::vector<int64_t> read_list(const Keys& keys, std::string_view key, int size) {
  const std::vector<int64_t>& list = keys.metadata().integers(keys.name(key));
  if (std::ssize(list) < size) {
    fail("the model's {} has {} entries, but needs {}", keys.name(key), list.size(), size);
  }
  return {list.begin(), list.begin() + size};
}

IndexerShape read_indexer(const Keys& keys, const ModelConfig& config) {
  const int layers = static_cast<int>(config.layers.size());
  const std::vector<int64_t> ratios = read_list(keys, "attention.compress_ratios", layers);
  // Some revisions of llama.cpp's converter write only zeros.
  const bool stated = std::ranges::count(ratios, 0) < layers;
  for (int i = 0; stated && i < layers; ++i) {
    if (config.layers[i] != Mixer::kAttention || ratios[i] == kIndexBlock) continue;
    fail("the model's {} is {} for layer {}, but Lockstep supports only {}",
         keys.name("attention.compress_ratios"), ratios[i], i, kIndexBlock);
  }
  const int heads = keys.integer("attention.indexer.head_count", 1, IndexerShape::kMaxHeads);
  const int size = keys.integer("attention.indexer.key_length", 2 * config.rotation.pairs, 256);
  keys.require_multiple("attention.indexer.key_length", size, kKvGroup);
  const int tokens =
      keys.integer("attention.indexer.top_k", 1, kIndexBlock * IndexerShape::kMaxBlocks);
  keys.require_multiple("attention.indexer.top_k", tokens, kIndexBlock);
  return {.heads = heads, .head_size = size, .blocks = tokens / kIndexBlock};
}

// Finds the table's parts, and checks that they hold every row that a hash can reach.
std::vector<std::string> find_table(const Checkpoint& checkpoint, const NgramLookupSpec& lookup) {
  std::vector<std::string> parts = ngram_table_parts(checkpoint);
  if (parts.empty()) fail("the model lacks the tensor {}", kNgramTable);
  int64_t rows = 0;
  for (const std::string& name : parts) {
    const TensorInfo& part = checkpoint.tensors().at(name);
    if (part.columns != lookup.shape.head_size) {
      fail("the tensor {} has {} columns, but the model's settings call for {}", name, part.columns,
           lookup.shape.head_size);
    }
    rows += part.rows;
  }
  for (int head = 0; head < lookup.shape.all_heads(); ++head) {
    const int64_t size = lookup.sizes[head];
    const int64_t offset = lookup.offsets[head];
    if (size > 0 && offset >= 0 && size <= rows - offset) continue;
    fail("n-gram head {} has {} rows from row {}, which {} with its {} rows cannot hold", head,
         size, offset, kNgramTable, rows);
  }
  return parts;
}

std::optional<Ngrams> read_ngrams(const Checkpoint& checkpoint, const Keys& keys,
                                  const ModelConfig& config) {
  const std::string key = keys.name("ple.layers");
  if (!keys.metadata().has(key) || keys.metadata().integers(key).empty()) return std::nullopt;
  const std::vector<int64_t>& layers = keys.metadata().integers(key);
  if (layers.size() > 1) {
    fail("the model's {} has {} entries, but Lockstep supports only one", key, layers.size());
  }
  if (layers[0] < 0 || layers[0] >= std::ssize(config.layers)) {
    fail("the model's {} is {}, but it has {} layers", key, layers[0], config.layers.size());
  }

  keys.require("ple.conv_kernel", NgramShape::kConvTaps);
  const int length = keys.integer("ple.ngram_size", 2, NgramShape::kMaxLength);
  const int heads = keys.integer("ple.heads_per_ngram", 1, kMaxHeads);
  const NgramShape shape{.length = length,
                         .heads = heads,
                         .head_size = keys.integer("embedding_length_per_layer_input", 1,
                                                   kMaxWidth / (heads * (length - 1)))};
  const NgramLookupSpec lookup{
      .shape = shape,
      .separator = keys.integer("ple.eos_token_id", 0, config.vocabulary - 1),
      .multipliers = read_list(keys, "ple.layer_multipliers", length),
      .sizes = read_list(keys, "ple.head_vocab_sizes", shape.all_heads()),
      .offsets = read_list(keys, "ple.head_offsets", shape.all_heads())};
  return Ngrams{static_cast<int>(layers[0]), lookup, find_table(checkpoint, lookup)};
}

}  // namespace

void read_stream_keys(const Checkpoint& checkpoint, const Keys& keys, ModelConfig& config) {
  keys.require_multiple("embedding_length", config.width, kStreamGroup);
  config.streams = {.count = keys.integer("hyper_connection.count", 2, StreamShape::kMaxStreams),
                    .width = config.width,
                    .rank = keys.integer("hyper_connection.low_rank", 1, kMaxWidth)};
  if (config.count(Mixer::kAttention) > 0) config.attention.indexer = read_indexer(keys, config);
  config.ngrams = read_ngrams(checkpoint, keys, config);
}

}  // namespace lockstep
