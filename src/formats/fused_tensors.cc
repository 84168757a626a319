#include "formats/fused_tensors.h"

#include "formats/model_file.h"

namespace lockstep {
namespace {

struct FusedPart {
  std::string_view name;
  int64_t rows;
};

// The tensor `name` is `groups` times over the rows of `first` and then those of `second`.
void split(LazyTensors& tensors, const std::string& name, std::string_view prefix, int64_t groups,
           FusedPart first, FusedPart second) {
  const LazyTensor fused = tensors.extract(name).mapped();
  const int64_t period = first.rows + second.rows;
  if (fused.info.rows != groups * period) {
    fail("tensor {} has {} rows, but the model's settings imply {}", quote(name), fused.info.rows,
         groups * period);
  }
  int64_t start = 0;
  for (const FusedPart& part : {first, second}) {
    const std::string to = fmt::format("{}{}", prefix, part.name);
    if (!tensors.emplace(to, strided_rows(fused, start, part.rows, period)).second) {
      fail("tensor {} occurs twice in the model, once within {}", quote(to), quote(name));
    }
    start += part.rows;
  }
}

}  // namespace

void split_fused(const Architecture& architecture, Contents& contents) {
  if (!architecture.hybrid) return;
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
    } else if (name == block + "attn_qkv_gate.weight") {
      const int64_t keys = setting("ssm.group_count") * setting("ssm.state_size");
      const int64_t values = setting("ssm.inner_size");
      split(contents.tensors, name, block, 1, {"attn_qkv.weight", 2 * keys + values},
            {"attn_gate.weight", values});
    } else if (name == block + "ssm_beta_alpha.weight") {
      const int64_t heads = setting("ssm.time_step_rank");
      split(contents.tensors, name, block, 1, {"ssm_beta.weight", heads},
            {"ssm_alpha.weight", heads});
    }
    for (const std::string& sublayer : {block + "hc_attn_", block + "hc_ffn_"}) {
      if (name != sublayer + "down_inject.weight") continue;
      split(contents.tensors, name, sublayer, 1,
            {"down.weight", setting("hyper_connection.low_rank")},
            {"inject.weight", setting("hyper_connection.count")});
    }
  }
}

}  // namespace lockstep
