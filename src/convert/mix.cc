#include "convert/mix.h"

#include <charconv>

#include "formats/ngram_table.h"
#include "formats/quantize.h"

namespace lockstep {
namespace {

bool is_matrix(std::string_view name, const TensorInfo& info) {
  return info.rows > 1 && name.ends_with(".weight") && !name.ends_with("_conv1d.weight") &&
         !is_routing(name);
}

// Tables whose rows are looked up, and heads.
bool spans_vocabulary(std::string_view name) {
  return name == "token_embd.weight" || name == "output.weight" ||
         name == "selector_predecessor.weight" || name == "selector_successor.weight" ||
         name.ends_with(".nextn.embed_tokens.weight") ||
         name.ends_with(".nextn.shared_head_head.weight");
}

int64_t block_of(std::string_view name) {
  int64_t block = 0;
  std::from_chars(name.data() + name.find('.') + 1, name.data() + name.size(), block);
  return block;
}

// What the choice among GGUF's types depends on.
class GgufChooser {
 public:
  GgufChooser(const Checkpoint& checkpoint, DType base, bool calibrated)
      : base_(base),
        calibrated_(calibrated),
        head_(checkpoint.tensors().contains("output.weight") ? "output.weight"
                                                             : "token_embd.weight") {
    const Metadata& keys = checkpoint.metadata();
    const std::string family = keys.string("general.architecture");
    blocks_ = keys.integer(family + ".block_count");
    const int64_t heads = keys.integer(family + ".attention.head_count");
    few_kv_heads_ = keys.integer(family + ".attention.head_count_kv", heads) <= heads / 4;
  }

  DType choose(std::string_view name) const {
    if (base_ == DType::kQ8_0 || base_ == DType::kQ6_K) return base_;
    if (name == head_) return DType::kQ6_K;
    const bool values = name.ends_with(".attn_v.weight") || name.ends_with(".attn_qkv.weight");
    if (!values && name.find(".ffn_down") == std::string_view::npos) return base_;

    const int64_t block = block_of(name);
    const int64_t eighth = blocks_ / 8;
    if (base_ == DType::kIQ4_XS) {
      const bool wider = values ? few_kv_heads_ : block < eighth && !calibrated_;
      return wider ? DType::kQ5_K : base_;
    }
    // The first and the last eighth of the blocks, and every third between them.
    if (block < eighth || block >= 7 * blocks_ / 8 || (block - eighth) % 3 == 2)
      return DType::kQ6_K;
    return values && few_kv_heads_ && blocks_ == kBlocksOf70B ? DType::kQ5_K : base_;
  }

 private:
  static constexpr int64_t kBlocksOf70B = 80;

  DType base_;
  bool calibrated_;
  std::string_view head_;
  int64_t blocks_ = 0;  // with an MTP head's
  bool few_kv_heads_ = false;
};

// A type with blocks of 32 that is at least as exact.
DType with_short_blocks(DType type) {
  if (type == DType::kIQ4_XS) return DType::kIQ4_NL;
  return type == DType::kQ4_K || type == DType::kQ5_K ? DType::kQ5_1 : DType::kQ8_0;
}

DType fitted(DType wanted, const TensorInfo& info) {
  for (const DType type : {wanted, with_short_blocks(wanted)}) {
    if (info.columns % traits(type).block_values == 0) return type;
  }
  return info.type;
}

}  // namespace

MixedTypes choose_types(const Checkpoint& checkpoint, const Mix& mix, bool calibrated) {
  const GgufChooser gguf(checkpoint, mix.type, calibrated);
  MixedTypes mixed{.tensors = with_whole_table(checkpoint)};
  for (auto& [name, info] : mixed.tensors) {
    if (!is_matrix(name, info)) continue;
    const DType wanted = mix.is_gguf()            ? gguf.choose(name)
                         : spans_vocabulary(name) ? DType::kQ8_0
                                                  : mix.type;
    info.type = fitted(wanted, info);
    if (info.type != wanted) ++mixed.fallbacks;
  }
  return mixed;
}

}  // namespace lockstep
