// What the back ends share of attention with an indexer, which ops/attention.h specifies.
#pragma once

#include "ops/attention.h"

namespace lockstep {

inline constexpr int kPageBlocks = kPageTokens / kIndexBlock;
static_assert(kPageBlocks == kMaxTreeRows, "a log has room for the block that each row may end");

constexpr bool ends_block(int position) { return position % kIndexBlock == kIndexBlock - 1; }

// What the row at a position sees. Its keys are numbered through the blocks that it picked, and
// then through the positions after all complete blocks.
struct Sight {
  int complete;  // blocks
  int picked;    // of those
  int keys;

  constexpr Sight(const IndexerShape& indexer, int position)
      : complete((position + 1) / kIndexBlock),
        picked(complete < indexer.blocks ? complete : indexer.blocks),
        keys(position + 1 - (complete - picked) * kIndexBlock) {}

  constexpr bool drops() const { return picked < complete; }

  // Only a row that drops blocks needs any `picks`.
  constexpr int position_of(int key, const int* picks) const {
    if (!drops()) return key;
    const int index = key / kIndexBlock;
    return (index < picked ? picks[index] : complete) * kIndexBlock + key % kIndexBlock;
  }
};

// As check_format, and also fails if an indexer's heads are too small for the rotation.
void check_attention(const AttentionSpec& spec);

}  // namespace lockstep
