#include "formats/gguf_writer.h"

#include <algorithm>
#include <array>
#include <type_traits>
#include <utility>

#include "base/numbers.h"
#include "formats/contents.h"
#include "formats/model_file.h"
#include "formats/ngram_table.h"

namespace lockstep {
namespace {

constexpr uint32_t kVersion = 3;
constexpr size_t kAlignment = 32;  // what holds without the key general.alignment

template <class T>
void append(std::string& bytes, const T& value) {
  if constexpr (std::is_same_v<T, std::string>) {
    append<uint64_t>(bytes, value.size());
    bytes += value;
  } else {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
  }
}

GgufKind integer_kind(std::string_view key, bool list) {
  for (const char* truth : {".add_bos_token", ".attention.causal", ".attention.recurrent_layers",
                            ".attention.sliding_window_pattern"}) {
    if (key.ends_with(truth)) return GgufKind::kBool;
  }
  for (const char* wide :
       {".ple.layer_multipliers", ".ple.head_vocab_sizes", ".ple.head_offsets"}) {
    if (key.ends_with(wide)) return GgufKind::kU64;
  }
  return list || key == "general.sampling.top_k" ? GgufKind::kI32 : GgufKind::kU32;
}

void append_integer(std::string& bytes, std::string_view key, GgufKind kind, int64_t value) {
  if (kind == GgufKind::kBool) return append<uint8_t>(bytes, value != 0);
  if (kind == GgufKind::kU64) return append(bytes, value);
  if (!(kind == GgufKind::kI32 ? std::in_range<int32_t>(value) : std::in_range<uint32_t>(value))) {
    fail("the model's setting {} is {}, which GGUF cannot hold", key, value);
  }
  append(bytes, static_cast<uint32_t>(value));
}

template <class T>
std::string store_items(std::string_view key, std::span<const T> items, bool list) {
  const GgufKind kind = std::is_same_v<T, int64_t>  ? integer_kind(key, list)
                        : std::is_same_v<T, double> ? GgufKind::kF32
                                                    : GgufKind::kString;
  std::string bytes;
  if (list) append(bytes, GgufKind::kList);
  append(bytes, kind);
  if (list) append<uint64_t>(bytes, items.size());
  for (const T& item : items) {
    if constexpr (std::is_same_v<T, int64_t>) {
      append_integer(bytes, key, kind, item);
    } else if constexpr (std::is_same_v<T, double>) {
      append(bytes, static_cast<float>(item));
    } else {
      append(bytes, item);
    }
  }
  return bytes;
}

template <class T>
std::string store(std::string_view key, const T& value) {
  return store_items<T>(key, {&value, 1}, false);
}

template <class T>
std::string store(std::string_view key, const std::vector<T>& values) {
  return store_items<T>(key, values, true);
}

// The innermost axis comes first.
std::vector<int64_t> extents_of(std::string_view name, const TensorInfo& info,
                                const Metadata& keys) {
  if (name.ends_with("_exps.weight")) {
    const int64_t experts =
        checked_size(keys, keys.string("general.architecture") + ".expert_count");
    if (info.rows % experts != 0) fail("tensor {} does not hold {} experts", quote(name), experts);
    return {info.columns, info.rows / experts, experts};
  }
  // A drafter's convolution has a set of taps for before its sublayer, and one for after.
  if (name.ends_with("_conv_base") && info.rows % 2 == 0) return {info.columns, info.rows / 2, 2};
  if (info.rows == 1) return {info.columns};
  return {info.columns, info.rows};
}

// A Llama GGUF has rotary pair i of a head in outputs 2i and 2i + 1.
Tensor in_file_order(std::string_view name, const Tensor& tensor, const Metadata& keys) {
  const bool query = name.find(".attn_q.") != std::string_view::npos;
  const bool key = name.find(".attn_k.") != std::string_view::npos;
  if (keys.string("general.architecture") != "llama" || !(query || key)) return tensor;
  const int64_t heads = keys.integer("llama.attention.head_count");
  const bool bias = name.ends_with(".bias");
  const int64_t head = (bias ? tensor.columns : tensor.rows) /
                       (query ? heads : keys.integer("llama.attention.head_count_kv", heads));
  const int64_t rotary = keys.integer("llama.rope.dimension_count", head);
  const auto source = [=](int64_t output) {
    const int64_t i = output % head;
    return i >= rotary ? output : output - i + i / 2 + i % 2 * (rotary / 2);
  };
  return reordered(unchanged(tensor), bias ? Axis::kColumns : Axis::kRows, 1, source).read();
}

struct Entry {
  std::string name;
  TensorInfo info;
  std::vector<int64_t> extents;
};

// Block 2 comes before block 10, so that a load reads the file from its start to its end.
std::vector<Entry> list_tensors(const Checkpoint& checkpoint, const GgufEncoding& encoding) {
  std::vector<Entry> entries;
  for (const auto& [name, info] : with_whole_table(checkpoint)) {
    entries.push_back({name,
                       {encoding.type(name), info.rows, info.columns},
                       extents_of(name, info, checkpoint.metadata())});
  }
  std::ranges::sort(entries, {}, [](const Entry& entry) {
    constexpr std::string_view kBlock = "blk.";
    const std::string_view name = entry.name;
    return std::pair(name.starts_with(kBlock) ? name.find('.', kBlock.size()) : 0, name);
  });
  return entries;
}

std::string header_of(const StoredKeys& keys, std::span<const Entry> entries) {
  std::string bytes;
  append(bytes, kGgufMagic);
  append(bytes, kVersion);
  append<uint64_t>(bytes, entries.size());
  append<uint64_t>(bytes, keys.size());
  // A reader that goes through the keys once needs the architecture before the keys named after it.
  for (const bool general : {true, false}) {
    for (const auto& [key, value] : keys) {
      if (key.starts_with("general.") != general) continue;
      append(bytes, key);
      bytes += value;
    }
  }
  uint64_t offset = 0;
  for (const auto& [name, info, extents] : entries) {
    append(bytes, name);
    append(bytes, static_cast<uint32_t>(extents.size()));
    for (const int64_t extent : extents) append(bytes, extent);
    append(bytes, info.type);
    append(bytes, offset);
    offset += round_up(info.size_bytes(), kAlignment);
  }
  return bytes;
}

}  // namespace

StoredKeys store_keys(const Metadata& metadata) {
  StoredKeys keys;
  for (const auto& entry : metadata.values()) {
    keys[entry.first] =
        std::visit([&](const auto& value) { return store(entry.first, value); }, entry.second);
  }
  return keys;
}

void write_gguf(const Checkpoint& checkpoint, StoredKeys keys, const GgufEncoding& encoding,
                const std::function<void(std::span<const std::byte>)>& sink) {
  const auto pad = [&](size_t written) {
    static constexpr std::array<std::byte, kAlignment> kZeros{};
    sink(std::span(kZeros).first(round_up(written, kAlignment) - written));
  };
  std::erase_if(keys, [](const auto& entry) {
    return entry.first.starts_with("split.") || entry.first == "general.alignment";
  });
  const std::vector<Entry> entries = list_tensors(checkpoint, encoding);
  const std::string header = header_of(keys, entries);
  sink(std::as_bytes(std::span(header)));
  pad(header.size());
  for (const Entry& entry : entries) {
    const auto write = [&](const Tensor& rows) {
      const DType type = entry.info.type;
      sink(rows.type == type ? rows.bytes : encoding.encode(entry.name, rows, type).bytes);
    };
    if (entry.name == kNgramTable) {
      for (const std::string& part : ngram_table_parts(checkpoint)) {
        for_each_table_slice(checkpoint.read(part), write);
      }
    } else {
      write(in_file_order(entry.name, checkpoint.read(entry.name), checkpoint.metadata()));
    }
    pad(entry.info.size_bytes());
  }
}

}  // namespace lockstep
