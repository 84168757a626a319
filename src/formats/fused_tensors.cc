#include "formats/fused_tensors.h"

#include "formats/model_file.h"

namespace lockstep {
namespace {

struct FusedPart {
  std::string_view name;
  int64_t rows;
};

// The tensor `name` is `groups` times over the rows of `first` and then those of `second`.
void split(LazyTensors& tensors, const std::string& name, std::string_view block, int64_t groups,
           FusedPart first, FusedPart second) {
  const LazyTensor fused = tensors.extract(name).mapped();
  const int64_t period = first.rows + second.rows;
  if (fused.info.rows != groups * period) {
    fail("tensor {} has {} rows, but the model's settings imply {}", quote(name), fused.info.rows,
         groups * period);
  }
  int64_t start = 0;
  for (const FusedPart& part : {first, second}) {
    const std::string to = fmt::format("{}{}", block, part.name);
    if (!tensors.emplace(to, strided_rows(fused, start, part.rows, period)).second) {
      fail("tensor {} occurs twice in the model, once within {}", quote(to), quote(name));
    }
    start += part.rows;
  }
}

}  // namespace

void split_fused(const Architecture& architecture, Contents& contents) {
  if (!architecture.experts) return;
  const auto setting = [&](const char* key) {
    return checked_size(contents.metadata, fmt::format("{}.{}", architecture.name, key));
  };
  std::vector<std::string> names;
  for (const auto& [name, tensor] : contents.tensors) names.push_back(name);
  for (const std::string& name : names) {
    const std::string block = name.substr(0, name.find('.', std::size("blk")) + 1);
    if (name == block + "ffn_gate_up_exps.weight") {
      const int64_t rows = setting("expert_feed_forward_length");
      split(contents.tensors, name, block, setting("expert_count"), {"ffn_gate_exps.weight", rows},
            {"ffn_up_exps.weight", rows});
    } else if (name == block + "indexer.qk_proj.weight") {
      const int64_t head = setting("attention.indexer.key_length");
      split(contents.tensors, name, block, 1,
            {"indexer.q_proj.weight", head * setting("attention.indexer.head_count")},
            {"indexer.k_proj.weight", head});
    }
  }
}

}  // namespace lockstep
