#include "formats/folder_tensors.h"

#include <charconv>
#include <cmath>
#include <utility>

#include "base/numbers.h"
#include "formats/codec.h"
#include "formats/folder_rules.h"
#include "formats/model_file.h"

namespace lockstep {
namespace {

using folder::Heads;
using folder::Rule;
using folder::Scope;
using folder::Values;

bool strip(std::string_view& name, std::string_view prefix) {
  if (!name.starts_with(prefix)) return false;
  name.remove_prefix(prefix.size());
  return true;
}

// Takes the prefix and "N." off the name, and returns N.
std::optional<uint32_t> strip_layer(std::string_view& name, std::string_view prefix) {
  std::string_view rest = name;
  if (!strip(rest, prefix)) return {};
  uint32_t layer = 0;
  const auto [end, error] = std::from_chars(rest.data(), rest.data() + rest.size(), layer);
  rest.remove_prefix(end - rest.data());
  if (error != std::errc{} || !strip(rest, ".")) return {};
  name = rest;
  return layer;
}

std::string_view without_model_prefix(std::string_view name) {
  strip(name, "model.");
  while (strip(name, "language_model.")) {  // some versions of transformers saved it three times
  }
  return name;
}

// What turns a folder's value into a checkpoint's, and back.
struct Change {
  float (*forth)(float) = [](float value) { return value; };
  float (*back)(float) = [](float value) { return value; };
};

std::optional<Change> change_of(const Architecture& architecture, Values values) {
  if (values == Values::kDecay) {
    return Change{[](float log) { return -std::exp(log); },
                  [](float decay) { return std::log(-decay); }};
  }
  if (values == Values::kNorm && architecture.hybrid) {
    return Change{[](float gain) { return gain + 1; }, [](float gain) { return gain - 1; }};
  }
  return {};
}

// A folder keeps the GDN value heads of one key head together; GGUF deals them out in turn.
class HeadOrder {
 public:
  enum Direction { kDeal, kGroup };

  HeadOrder(const Architecture& architecture, const Metadata& keys)
      : prefix_(fmt::format("{}.", architecture.name)), keys_(keys) {}

  // Moves nothing in a checkpoint that keeps the folder's order.
  LazyTensor move(std::string_view name, const LazyTensor& tensor, Heads heads,
                  Direction direction) const {
    if (heads == Heads::kNone) return tensor;
    const int64_t key_heads = setting("ssm.group_count");
    const int64_t value_heads = setting("ssm.time_step_rank");
    if (value_heads % key_heads != 0)
      fail("the GDN's value heads are no multiple of its key heads");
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
    const bool grouped = keys_.integer(prefix_ + kGroupedHeads, 0) != 0;
    if (grouped || key_heads == 1 || key_heads == value_heads) return tensor;

    // Either way, a table of heads is transposed.
    const int64_t run = direction == kDeal ? key_heads : value_heads / key_heads;
    const auto source = [=](int64_t slot) { return slot % run * (value_heads / run) + slot / run; };
    if (columns) return reordered(tensor, Axis::kColumns, head, source);
    return reordered(tensor, Axis::kRows, 1, [=](int64_t row) {
      return row < first ? row : first + source((row - first) / head) * head + (row - first) % head;
    });
  }

 private:
  int64_t setting(const char* name) const {
    const int64_t value = keys_.integer(prefix_ + name);
    if (value < 1 || value > INT32_MAX) fail("the model's {}{} cannot be {}", prefix_, name, value);
    return value;
  }

  std::string prefix_;
  const Metadata& keys_;
};

// The values in F16 if a checkpoint would get the same from them, and otherwise in F32.
LazyTensor narrowed(const Tensor& tensor, const Change& change) {
  std::vector<float> values = decode(tensor);
  std::vector<uint16_t> halves;
  bool same = true;
  for (float& value : values) {
    const float wanted = std::exchange(value, change.back(value));
    halves.push_back(float_to_f16(value));
    same = same && change.forth(f16_to_float(halves.back())) == wanted;
  }
  const TensorInfo info{same ? DType::kF16 : DType::kF32, tensor.rows, tensor.columns};
  if (same) return unchanged(make_tensor(info, std::move(halves)));
  return unchanged(make_tensor(info, std::move(values)));
}

std::string prefix_in_folder(const Architecture& architecture, std::string_view name) {
  if (architecture.drafter || name == "lm_head.weight") return "";
  return architecture.hybrid ? "model.language_model." : "model.";
}

}  // namespace

bool is_unused(std::string_view stored_name) {
  const std::string_view name = without_model_prefix(stored_name);
  // Old checkpoints store the rotary frequencies, which follow from the settings.
  return name.starts_with("visual.") || name.ends_with(".rotary_emb.inv_freq");
}

void convert_tensors(const Architecture& architecture, const LazyTensors& stored,
                     Contents& contents) {
  const auto key = [&](const char* name) { return fmt::format("{}.{}", architecture.name, name); };
  const int64_t layers = contents.metadata.integer(key("block_count"));
  const HeadOrder order(architecture, contents.metadata);
  for (const auto& [stored_name, tensor] : stored) {
    if (is_unused(stored_name)) continue;
    std::string_view name = without_model_prefix(stored_name);
    const bool mtp = architecture.hybrid && strip(name, "mtp.");
    if (mtp && architecture.streams) continue;  // no drafter runs such a head
    const std::optional<uint32_t> layer = strip_layer(name, "layers.");
    const Scope outer = mtp ? Scope::kMtp : Scope::kModel;
    const Rule* rule = find_rule(architecture, layer ? Scope::kLayer : outer, &Rule::from, name);
    if (rule == nullptr || layer.value_or(0) >= (mtp ? 1 : layers)) {
      fail("tensor {} is no part of the {} model that config.json describes", quote(stored_name),
           architecture.model_type);
    }
    const std::string to = mtp || layer ? fmt::format("blk.{}.{}", mtp ? layers : *layer, rule->to)
                                        : std::string(rule->to);
    const std::optional<Change> change = change_of(architecture, rule->values);
    LazyTensor converted = order.move(
        stored_name,
        rule->values == Values::kKept ? tensor : as_f32(tensor, change ? change->forth : nullptr),
        rule->heads, HeadOrder::kDeal);
    if (!contents.tensors.emplace(to, std::move(converted)).second) {
      fail("tensor {} occurs twice in the model", quote(stored_name));
    }
    if (mtp) {
      contents.metadata.set(key("block_count"), layers + 1);
      contents.metadata.set(key("nextn_predict_layers"), int64_t{1});
    }
  }
}

void tie_head(const Metadata& config, LazyTensors& tensors) {
  if (!config.has("tie_word_embeddings")) return;
  if (config.integer("tie_word_embeddings") != 0) {
    tensors.erase("output.weight");
  } else if (!tensors.contains("output.weight")) {
    fail("tie_word_embeddings is false, but the model has no tensor lm_head.weight");
  }
}

std::optional<FolderTensor> as_in_folder(const Architecture& architecture, const Metadata& keys,
                                         std::string_view checkpoint_name, const LazyTensor& tensor,
                                         std::span<const float> input) {
  const auto key = [&](const char* name) { return fmt::format("{}.{}", architecture.name, name); };
  const int64_t layers =
      keys.integer(key("block_count")) - keys.integer(key("nextn_predict_layers"), 0);
  std::string_view name = checkpoint_name;
  const std::optional<uint32_t> block = strip_layer(name, "blk.");
  const bool mtp = block && *block >= layers;
  Scope scope = block ? Scope::kLayer : Scope::kModel;
  if (mtp && name.starts_with("nextn.")) scope = Scope::kMtp;
  const Rule* rule = find_rule(architecture, scope, &Rule::to, name);
  if (mtp && (rule == nullptr || *block > layers)) return {};
  if (rule == nullptr) {
    fail("tensor {} has no counterpart in Hugging Face's model", quote(checkpoint_name));
  }

  FolderTensor result;
  result.name = mtp ? "mtp." : prefix_in_folder(architecture, rule->from);
  if (scope == Scope::kLayer) result.name += fmt::format("layers.{}.", mtp ? 0 : *block);
  result.name += rule->from;
  result.is_matrix = rule->values == Values::kKept;
  const HeadOrder order(architecture, keys);
  result.tensor = order.move(checkpoint_name, result.is_matrix ? tensor : as_f32(tensor),
                             rule->heads, HeadOrder::kGroup);
  if (!result.is_matrix) {
    result.tensor =
        narrowed(result.tensor.read(), change_of(architecture, rule->values).value_or(Change{}));
  }
  result.input.assign(input.begin(), input.end());
  if (rule->heads == Heads::kColumns && !input.empty()) {
    const LazyTensor row =
        unchanged(make_tensor({DType::kF32, 1, std::ssize(input)}, result.input));
    result.input = decode(order.move(checkpoint_name, row, rule->heads, HeadOrder::kGroup).read());
  }
  return result;
}

}  // namespace lockstep
