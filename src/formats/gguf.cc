#include "formats/gguf.h"

#include "formats/architectures.h"
#include "formats/fused_tensors.h"
#include "formats/gguf_file.h"
#include "formats/model_file.h"

namespace lockstep {
namespace {

// A part's place among the files of one model. A whole file is the one part of one.
struct Split {
  int64_t index = 0;
  int64_t count = 1;
  int64_t tensors = 0;  // in all parts

  bool operator==(const Split&) const = default;
  std::string suffix() const { return fmt::format("-{:05}-of-{:05}", index + 1, count); }
};

Split split_of(GgufFile& file) {
  return naming_file(file.path(), [&] {
    const Metadata& keys = file.metadata();
    const int64_t count = keys.integer("split.count", 0);
    if (count <= 1) return Split{};
    const int64_t index = keys.integer("split.no");
    if (index < 0 || index >= count) fail("split.no is {}, but split.count is {}", index, count);
    return Split{index, count, keys.integer("split.tensors.count")};
  });
}

// Opens part `index` of the set that the file at `path`, whose place is `given`, belongs to.
GgufFile open_part(const std::filesystem::path& path, const Split& given, int64_t index) {
  std::string stem = path.stem().string();
  if (!stem.ends_with(given.suffix())) {
    fail("{} is part {} of {}, so its name must end in {}.gguf for the others to be found",
         path.string(), given.index + 1, given.count, given.suffix());
  }
  stem.resize(stem.size() - given.suffix().size());
  const Split wanted{index, given.count, given.tensors};
  const auto sibling = path.parent_path() / (stem + wanted.suffix() + path.extension().string());
  if (!is_present(sibling)) {
    fail("{} is missing: it is part {} of the model's {}", sibling.string(), index + 1,
         given.count);
  }
  GgufFile part(sibling);
  if (split_of(part) != wanted) {
    fail("{} is not part {} of the same model as {}", sibling.string(), index + 1,
         path.filename().string());
  }
  return part;
}

const Architecture& architecture_of(const Metadata& keys) {
  const std::string name = keys.string("general.architecture", "");
  if (name == "clip") fail("this is a vision projector (clip): give the model's own file");
  const std::string type = keys.string("general.type", "model");
  if (type != "model") fail("this file's type is {}, not a model", quote(type));
  const Architecture& architecture = find_gguf_architecture(keys.string("general.architecture"));
  if (!architecture.experts && keys.integer(name + ".expert_count", 0) > 0) {
    fail("this {} model is a mixture of experts, which is not supported", name);
  }
  return architecture;
}

// The blocks for multi-token prediction come last. The model runs without them, and some
// publishers give them a type that the rest of the file does not use.
std::optional<int64_t> first_prediction_block(const Architecture& architecture,
                                              const Metadata& keys) {
  const int64_t count = keys.integer(fmt::format("{}.nextn_predict_layers", architecture.name), 0);
  if (count <= 0) return std::nullopt;
  const int64_t blocks = keys.integer(fmt::format("{}.block_count", architecture.name));
  return count < blocks ? std::optional(blocks - count) : std::nullopt;
}

// A Llama GGUF has rotary pair i of a head in rows 2i and 2i + 1.
LazyTensor with_pairs_apart(std::string_view name, const LazyTensor& tensor, int64_t heads,
                            const Metadata& keys) {
  const bool bias = name.ends_with(".bias");
  const int64_t outputs = bias ? tensor.info.columns : tensor.info.rows;
  if (heads < 1 || outputs % heads != 0) {
    fail("tensor {} has {} outputs, which do not make {} heads", quote(name), outputs, heads);
  }
  const int64_t head = outputs / heads;
  const int64_t rotary = keys.integer("llama.rope.dimension_count", head);
  if (rotary < 2 || rotary > head || rotary % 2 != 0) {
    fail("tensor {} has heads of {} values, of which {} cannot rotate", quote(name), head, rotary);
  }
  const auto source = [head, half = rotary / 2](int64_t output) {
    const int64_t i = output % head;
    return i >= 2 * half ? output : output - i + 2 * (i % half) + i / half;
  };
  return bias ? reordered(as_f32(tensor), Axis::kColumns, 1, source)
              : reordered(tensor, Axis::kRows, 1, source);
}

}  // namespace

void move_pairs_apart(Contents& contents) {
  const Metadata& keys = contents.metadata;
  const int64_t heads = keys.integer("llama.attention.head_count");
  const int64_t kv_heads = keys.integer("llama.attention.head_count_kv", heads);
  for (auto& [name, tensor] : contents.tensors) {
    const bool query = name.find(".attn_q.") != std::string::npos;
    const bool key = name.find(".attn_k.") != std::string::npos;
    if (query || key) tensor = with_pairs_apart(name, tensor, query ? heads : kv_heads, keys);
  }
}

Contents read_gguf(const std::filesystem::path& path) {
  GgufFile first(path);
  const Split given = split_of(first);
  if (given.index != 0) first = open_part(path, given, 0);

  Contents contents{.metadata = std::move(first.metadata())};
  const auto architecture = naming_file(path, [&] { return architecture_of(contents.metadata); });
  const auto unread =
      naming_file(path, [&] { return first_prediction_block(architecture, contents.metadata); });
  first.add_tensors(contents.tensors, unread);
  int64_t tensors = first.tensor_count();
  for (int64_t index = 1; index < given.count; ++index) {
    const GgufFile part = open_part(path, given, index);
    part.add_tensors(contents.tensors, unread);
    tensors += part.tensor_count();
  }
  if (given.count > 1 && tensors != given.tensors) {
    fail("the parts of {} hold {} tensors, not {}: they come from different models", path.string(),
         tensors, given.tensors);
  }
  if (architecture.name == "llama") naming_file(path, [&] { move_pairs_apart(contents); });
  naming_file(path, [&] { split_fused(architecture, contents); });
  return contents;
}

StoredKeys read_stored_keys(const std::filesystem::path& path) {
  GgufFile file(path);
  const Split given = split_of(file);
  return given.index == 0 ? file.stored_keys() : open_part(path, given, 0).stored_keys();
}

}  // namespace lockstep
