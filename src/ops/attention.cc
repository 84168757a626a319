#include "ops/attention.h"

#include "base/error.h"
#include "ops/indexer.h"
#include "ops/rotated_keys.h"

namespace lockstep {

void check_format(const AttentionShape& shape) {
  if (shape.format == KvFormat::kK3V8 && shape.head_size != rotated_keys::kSize) {
    fail("the KV format k3v8 needs attention heads of {}, and these have {}", rotated_keys::kSize,
         shape.head_size);
  }
  const auto [heads, size, blocks] = shape.indexer;
  if (heads == 0 && size == 0 && blocks == 0) return;
  if (heads < 1 || heads > IndexerShape::kMaxHeads) {
    fail("an indexer may have 1 to {} heads, and this has {}", IndexerShape::kMaxHeads, heads);
  }
  if (size < kKvGroup || size > 256 || size % kKvGroup != 0) {
    fail("an indexer's heads must be a multiple of {} up to 256, and these have {}", kKvGroup,
         size);
  }
  if (blocks < 1 || blocks > IndexerShape::kMaxBlocks) {
    fail("an indexer may pick 1 to {} blocks, and this picks {}", IndexerShape::kMaxBlocks, blocks);
  }
  if (!shape.causal) fail("an indexer needs causal attention");
}

void check_attention(const AttentionSpec& spec) {
  check_format(spec.shape);
  const int size = spec.shape.indexer.head_size;
  if (const auto turned = 2 * std::ssize(spec.frequencies); size > 0 && size < turned) {
    fail("an indexer's heads of {} are smaller than the {} values that turn with the position",
         size, turned);
  }
}

}  // namespace lockstep
