// Attention with an indexer. Its drafts are tested with the others, in attention_drafts_test.cc.
#include <limits>

#include "base/error.h"
#include "ops/attention_fixture.h"
#include "support/targets.h"

namespace lockstep::testing::attention {
namespace {

class SparseAttentionTest : public DeviceTest {
 protected:
  // A prompt and a reply of each length, in mixed steps.
  void expect_right_together(const AttentionSpec& spec, std::initializer_list<int> lengths,
                             int stride) {
    Layer layer(device(), spec, {64, 1, 4, 200, 12, kMaxDrafts});
    std::vector<Sequence> sequences;
    for (const int length : lengths) {
      for (const bool replies : {false, true}) {
        sequences.emplace_back(layer.sequence(random, length)).replies = replies;
      }
    }
    layer.finish_together(random, sequences, 40);
    for (const Sequence& sequence : sequences) layer.expect_right(sequence, stride);
  }

  // A prompt and a reply go on for `rows` from each start, over a past of `distinct` pages.
  void expect_right_from(const AttentionSpec& spec, std::initializer_list<int> starts, int distinct,
                         int rows, int context) {
    const int lanes = 2 * static_cast<int>(starts.size());
    Layer layer(device(), spec, {128, 1, lanes, context, distinct + lanes, kMaxDrafts});
    const std::vector<int32_t> pages = layer.fill_pages(random, distinct);
    std::vector<int32_t> past(std::max(starts) / kPageTokens);
    for (size_t i = 0; i < past.size(); ++i) past[i] = pages[i % distinct];
    std::vector<Sequence> sequences;
    for (const int start : starts) {
      for (const bool replies : {false, true}) {
        sequences.emplace_back(layer.sequence(random, rows, past, start)).replies = replies;
      }
    }
    layer.finish_together(random, sequences, rows);
    for (const Sequence& sequence : sequences) layer.expect_right(sequence);
  }

  Random random{7};
};

TEST_P(SparseAttentionTest, MatchesTheDefinitionInMixedSteps) {
  for_each_spec({indexed({4, 2, 256, true}, {4, 128, 5}), indexed({9, 3, 64}, {3, 64, 1}),
                 indexed({2, 1, 128, true}, {8, 256, 17}), indexed({19, 1, 64, true}, {2, 32, 3}),
                 indexed({2, 1, 96, true}, {5, 96, 2})},
                [&](const AttentionSpec& spec) { expect_right_together(spec, {9, 90}, 3); });
}

// With one head, half of the blocks score zero, and these rows pick more than half.
TEST_P(SparseAttentionTest, PicksTheEarlierOfBlocksThatScoreZero) {
  expect_right_together(attention_spec(indexed({2, 1, 64, true}, {1, 32, 20})), {130}, 3);
}

TEST_P(SparseAttentionTest, TheIndexersNormsAreOptionalAndItsRotationHasTheGain) {
  AttentionSpec spec = attention_spec(indexed({2, 1, 64, true}, {2, 32, 3}));
  spec.rotation_gain = 1.5F;
  spec.index_key_norm = spec.index_query_norm = {};
  expect_right_together(spec, {50}, 1);
}

// The first rows of the first start drop nothing.
TEST_P(SparseAttentionTest, HoldsForFlashNext) {
  const AttentionSpec spec = attention_spec(indexed({24, 2, 256, true}, {4, 128, 512}));
  expect_right_from(spec, {2048}, 2, 6, 4096);
}

// These rows have room for more partial sums than a back end keeps at once.
TEST_P(SparseAttentionTest, TakesManyRowsOfReplies) {
  const AttentionShape shape = indexed({64, 4, 256, true}, {1, 64, IndexerShape::kMaxBlocks});
  Layer layer(device(), attention_spec(shape), {64, 1, 3, 100, 3, kMaxDrafts});
  std::vector<Sequence> sequences(3);
  std::vector<Piece> pieces;
  for (Sequence& sequence : sequences) {
    sequence = layer.sequence(random, 12);
    sequence.replies = true;
    pieces.push_back({&sequence, 12});
  }
  layer.step(pieces);
  for (const Sequence& sequence : sequences) layer.expect_right(sequence, 2);
}

TEST_P(SparseAttentionTest, PicksAmongManyDistinctBlocks) {
  const AttentionSpec spec = attention_spec(indexed({1, 1, 64, true}, {2, 32, 70}));
  expect_right_from(spec, {640}, 10, 9, 1000);
}

// Each stored key comes hundreds of times, so the cut falls among equal scores.
TEST_P(SparseAttentionTest, HoldsAtALargeDepth) {
  const AttentionSpec spec =
      attention_spec(indexed({1, 1, 64, true}, {2, 32, IndexerShape::kMaxBlocks}));
  expect_right_from(spec, {40'000}, 3, 3, 262'144);
}

// The context is so long that the scores of few rows fill a back end's scratch.
TEST_P(SparseAttentionTest, ARowHasTheSameBitsInAnyStepAtAnyCapacity) {
  const std::unique_ptr<Device> other = open_device({.threads = 3, .routes_off = {}});
  for_each_spec({indexed({3, 1, 64, true}, {2, 32, 18})}, [&](const AttentionSpec& spec) {
    Layer small(device(), spec, {kPageTokens, 1, 1, 140, 8});
    Layer large(*other, spec, {256, 1, 6, 1 << 23, 16, kMaxDrafts});
    for (const bool replies : {false, true}) {
      SCOPED_TRACE(replies ? "a reply" : "a prompt");
      const std::vector<float> inputs = attention_rows(random, spec.shape, replies ? 90 : 140);
      Sequence alone = small.sequence(inputs);
      alone.replies = replies;
      small.finish(alone);

      large.free_all_pages();
      Sequence earlier = large.sequence(std::vector(3 * kPageTokens * spec.shape.input_width(),
                                                    std::numeric_limits<float>::quiet_NaN()));
      large.finish(earlier);
      large.free_all_pages();
      std::vector<Sequence> crowd{large.sequence(inputs)};
      crowd[0].replies = replies;
      for (int lane = 1; lane < 6; ++lane) {
        crowd.emplace_back(large.sequence(random, 4 * lane)).replies = lane % 2 == 0;
      }
      large.finish_together(random, crowd, 100, kPageTokens);
      EXPECT_TRUE(same_bits(crowd[0].outputs, alone.outputs));
    }
  });
}

TEST_P(SparseAttentionTest, RefusesIndexersPastTheLimits) {
  const std::unique_ptr<Backend> backend = device().open(kLayerCapacity);
  const auto refusal = [&](IndexerShape indexer, bool causal = true) -> std::string {
    try {
      backend->make_attention(attention_spec({2, 1, 64, false, KvFormat::kQ8, causal, indexer}));
    } catch (const Error& error) {
      return error.what();
    }
    return "none";
  };
  EXPECT_EQ(refusal({9, 64, 4}), "an indexer may have 1 to 8 heads, and this has 9");
  EXPECT_EQ(refusal({0, 64, 4}), "an indexer may have 1 to 8 heads, and this has 0");
  EXPECT_EQ(refusal({1, 72, 4}),
            "an indexer's heads must be a multiple of 32 up to 256, and these have 72");
  EXPECT_EQ(refusal({1, 288, 4}),
            "an indexer's heads must be a multiple of 32 up to 256, and these have 288");
  EXPECT_EQ(refusal({1, 64, 1025}), "an indexer may pick 1 to 1024 blocks, and this picks 1025");
  EXPECT_EQ(refusal({1, 64, 4}, false), "an indexer needs causal attention");
  EXPECT_EQ(refusal({1, 32, 4}),
            "an indexer's heads of 32 are smaller than the 64 values that turn with the position");
}

LOCKSTEP_ON_EVERY_TARGET(SparseAttentionTest);

}  // namespace
}  // namespace lockstep::testing::attention
