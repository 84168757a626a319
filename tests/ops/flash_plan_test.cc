#include "backends/cuda/attention/flash_plan.h"

#include <gtest/gtest.h>

#include <map>
#include <tuple>
#include <vector>

#include "support/values.h"

namespace lockstep::cuda::flash {
namespace {

constexpr int kBlocks = 132;

// Follows the units as the kernel does, and keeps the pages that each head of each row has met.
class Walk {
 public:
  explicit Walk(const AttentionShape& shape) : shape_(shape) {}

  void follow(const Slab& slab) {
    std::map<int, int> turns;
    for (int index = 0; index < slab.units; ++index) {
      const Unit unit = slab.unit(shape_, index);
      if (unit.pages <= 0) continue;
      ASSERT_LT(unit.tile, slab.tiles);
      ASSERT_EQ(unit.turn, turns[unit.tile]++);
      ASSERT_EQ(unit.first_page % kSegmentPages, 0);
      ASSERT_LE(unit.staged_page + unit.pages, slab.pages);
      const Slab::Part& part =
          slab.part_at(&Slab::Part::staged_page, unit.staged_page + unit.pages - 1);
      ASSERT_EQ(part.chunk.first_row, unit.chunk.first_row);
      ASSERT_EQ(part.first_page + unit.staged_page - part.staged_page, unit.first_page);
      ASSERT_NO_FATAL_FAILURE(follow(unit));
    }
  }

  int finished() const { return finished_; }

 private:
  void follow(const Unit& unit) {
    for (int i = 0; i < unit.octets * kOctetRows; ++i) {
      const int octet = unit.first_octet + i / kOctetRows;
      const int row = octet / group_of(shape_) * kOctetRows + i % kOctetRows;
      if (row < unit.chunk.first_row || row >= unit.chunk.end_row) continue;
      const int seen = unit.chunk.keys_seen(shape_, row);
      int& pages = pages_[{row, unit.kv_head, octet}];
      ASSERT_EQ(pages, unit.first_page);
      ASSERT_LE((unit.first_page + unit.clear_pages) * kPageTokens, seen);
      pages += unit.pages;
      if (!unit.last) continue;
      ASSERT_GE(pages * kPageTokens, seen);
      pages = -1;
      ++finished_;
    }
  }

  AttentionShape shape_;
  std::map<std::tuple<int, int, int>, int> pages_;
  int finished_ = 0;
};

TEST(FlashPlan, EveryHeadOfEveryRowMeetsItsPagesOnceAndInOrder) {
  testing::Random random(1);
  const auto below = [&](int end) { return static_cast<int>(random() % end); };
  for (int trial = 0; trial < 100; ++trial) {
    SCOPED_TRACE(trial);
    const int kv_heads = 1 + below(3);
    const AttentionShape shape{
        .query_heads = kv_heads * (1 + below(20)), .kv_heads = kv_heads, .causal = trial % 4 != 0};
    std::vector<Lane> lanes(1 + below(trial % 5 == 0 ? 70 : 3));
    const int first_row = below(20);
    int rows = first_row;
    for (Lane& lane : lanes) {
      lane = {.position = lanes.size() > 3 ? below(100) : below(6) * 4096 + 4000 + below(100),
              .first_row = rows,
              .rows = 1 + below(lanes.size() > 3 ? 10 : 150)};
      rows += lane.rows;
    }

    const int room = kSegmentPages + below(400);
    Walk walk(shape);
    for (SlabPlanner planner(shape, lanes, room, kBlocks); !planner.done();) {
      const Slab slab = planner.next();
      ASSERT_GT(slab.pages, 0);
      ASSERT_LE(slab.pages, room);
      ASSERT_LE(slab.tiles, most_slab_tiles(shape, rows));
      ASSERT_NO_FATAL_FAILURE(walk.follow(slab));
    }
    EXPECT_EQ(walk.finished(), (rows - first_row) * shape.query_heads);
  }
}

TEST(FlashPlan, AShortChunkBehindALongPrefixFillsTheCardOnce) {
  const Lane lane{.position = 100'000, .rows = 50};
  SlabPlanner planner({24, 4, 256}, {&lane, 1}, 12 * kSegmentPages, kBlocks);
  EXPECT_EQ(planner.next().units, kBlocks);
}

}  // namespace
}  // namespace lockstep::cuda::flash
