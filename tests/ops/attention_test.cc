#include "ops/attention.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <string>

#include "base/error.h"
#include "ops/attention_fixture.h"
#include "support/targets.h"
#include "support/values.h"

namespace lockstep::testing::attention {
namespace {

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

class AttentionTest : public DeviceTest {
 protected:
  // A prompt and a reply of each length, in mixed steps.
  void expect_right_together(const AttentionSpec& spec, std::initializer_list<int> lengths,
                             int stride) {
    Layer layer(device(), spec);
    std::vector<Sequence> sequences;
    for (const int length : lengths) {
      sequences.push_back(layer.sequence(random, length));
      sequences.emplace_back(layer.sequence(random, length)).replies = true;
    }
    layer.finish_together(random, sequences, 70);
    for (const Sequence& sequence : sequences) layer.expect_right(sequence, stride);
  }

  // The same rows as a prompt and as a reply.
  static void expect_right_both_ways(Layer& layer, const std::vector<float>& inputs, int stride = 1,
                                     double tolerance = kAttentionTolerance) {
    for (const bool replies : {false, true}) {
      Sequence sequence = layer.sequence(inputs);
      sequence.replies = replies;
      layer.finish(sequence);
      layer.expect_right(sequence, stride, tolerance);
    }
  }

  // Each of `ends` is a multiple of a page. A reply crosses it in three ways, which must agree: as
  // single rows, as a chain, and as a chain in a crowded step. A prompt crosses it too. The past is
  // `distinct` pages, each many times in a row.
  void expect_right_across(const AttentionSpec& spec, std::initializer_list<int> ends, int distinct,
                           int stride) {
    constexpr int kCrowdPages = 3;
    const int lanes = static_cast<int>(ends.size());
    Layer layer(device(), spec,
                {.rows = 256,
                 .outputs = 1,
                 .slots = lanes + 1,
                 .context = std::max(ends) + 3,
                 .pages = distinct + 2 * lanes + kCrowdPages,
                 .drafts = 5});
    const std::vector<int32_t> pages = layer.fill_pages(random, distinct);
    std::vector<int32_t> past(std::max(ends) / kPageTokens);
    for (size_t i = 0; i < past.size(); ++i) past[i] = pages[i * distinct / past.size()];
    std::vector<Sequence> prompts;
    prompts.reserve(lanes);
    for (const int end : ends) {
      prompts.push_back(layer.sequence(random, kPageTokens + 3, past, end - kPageTokens));
      layer.step({{&prompts.back(), kPageTokens - 3}});
    }
    std::vector<Sequence> singly = prompts;
    for (Sequence& sequence : singly) sequence.replies = true;
    std::vector<Sequence> chained = singly;
    std::vector<Sequence> crowded = singly;
    const auto pieces_of = [](std::vector<Sequence>& sequences, int rows) {
      std::vector<Piece> pieces;
      pieces.reserve(sequences.size());
      for (Sequence& sequence : sequences) pieces.push_back({&sequence, rows});
      return pieces;
    };

    while (layer.rows_left(singly[0]) > 0) layer.step(pieces_of(singly, 1));
    layer.step(pieces_of(chained, 6));
    Sequence crowd = layer.sequence(random, kCrowdPages * kPageTokens);
    std::vector<Piece> pieces = pieces_of(crowded, 6);
    pieces.push_back({&crowd, layer.rows_left(crowd)});
    layer.step(pieces);
    layer.step(pieces_of(prompts, 6));

    for (int i = 0; i < lanes; ++i) {
      SCOPED_TRACE(::testing::Message() << "from position " << singly[i].start);
      layer.expect_right(prompts[i], 2 * stride);
      layer.expect_right(singly[i], stride);
      EXPECT_TRUE(same_bits(chained[i].outputs, singly[i].outputs));
      EXPECT_TRUE(same_bits(crowded[i].outputs, singly[i].outputs));
    }
  }

  Random random{7};
};

TEST_P(AttentionTest, MatchesTheDefinitionInMixedSteps) {
  for_each_spec(
      {{24, 4, 256, true},
       {9, 3, 64},
       {15, 5, 64},
       {2, 2, 128},
       {8, 1, 128, true},
       {4, 2, 96, true},
       {3, 3, 32}},
      [&](const AttentionSpec& spec) { expect_right_together(spec, {1, 17, 64, 131}, 5); });
}

TEST_P(AttentionTest, TakesManyQueryHeadsToAKvHead) {
  for_each_spec({{9, 1, 256, true}, {24, 2, 64}, {50, 2, 64, true}, {71, 1, 64}},
                [&](const AttentionSpec& spec) { expect_right_together(spec, {2, 70}, 5); });
}

TEST_P(AttentionTest, WithoutCausalityAPromptSeesItsWholeChunk) {
  for_each_spec({{6, 1, 256, true}, {9, 3, 64}, {2, 1, 96}}, [&](AttentionSpec spec) {
    spec.shape.causal = false;
    expect_right_together(spec, {5, 40, 140}, 3);
  });
}

TEST_P(AttentionTest, AppliesTheRotationsGain) {
  for_each_spec({{2, 1, 256, true}, {2, 1, 64}}, [&](AttentionSpec spec) {
    spec.rotation_gain = 1.14F;
    expect_right_together(spec, {20}, 1);
  });
}

TEST_P(AttentionTest, RefusesRotatedKeysForOtherHeads) {
  const std::unique_ptr<Backend> backend = device().open(kLayerCapacity);
  for (const int size : {96, 128}) {
    try {
      backend->make_attention(attention_spec({2, 1, size, false, KvFormat::kK3V8}));
      ADD_FAILURE() << "took heads of " << size;
    } catch (const Error& error) {
      EXPECT_EQ(error.what(), "the KV format k3v8 needs attention heads of 256, and these have " +
                                  std::to_string(size));
    }
  }
}

TEST_P(AttentionTest, EachNormAndTheRotationAreOptional) {
  for_each_spec({{4, 2, 128, true}, {2, 1, 32, true}}, [&](const AttentionSpec& whole) {
    std::vector<AttentionSpec> specs(4, whole);
    specs[0].query_norm = {};
    specs[1].key_norm = {};
    specs[2].frequencies.clear();
    specs[3].frequencies.resize(3);
    for (const AttentionSpec& spec : specs) {
      Layer layer(device(), spec);
      expect_right_both_ways(layer, attention_rows(random, spec.shape, 17));
    }
  });
}

TEST_P(AttentionTest, HoldsAcrossPagesAndSplits) {
  for_each_spec({{6, 1, 256, true}, {6, 2, 64}}, [&](const AttentionSpec& spec) {
    expect_right_across(spec, {64, 256, 1024, 1088, 2048, 4096}, 32, 21);
  });
}

TEST_P(AttentionTest, HoldsAtALargeDepth) {
  for_each_spec({{2, 1, 256, true}}, [&](const AttentionSpec& spec) {
    expect_right_across(spec, {8192, 32768}, 32, 21);
  });
}

TEST_P(AttentionTest, HoldsAtALargeDepthOfAMillion) {
  AttentionSpec spec = attention_spec({1, 1, 64, true});
  spec.rotation_gain = 1.14F;
  expect_right_across(spec, {1 << 20}, 16, 67);
}

TEST_P(AttentionTest, IgnoresWhatAnEarlierSequenceLeftInAPage) {
  for_each_spec({{6, 1, 256, true}, {9, 3, 64}, {2, 1, 96}}, [&](const AttentionSpec& spec) {
    Layer layer(device(), spec);
    const std::vector<float> inputs = attention_rows(random, spec.shape, 100);
    for (const bool replies : {false, true}) {
      // The cuts are the same each time.
      const auto run = [&] {
        layer.free_all_pages();
        std::vector<Sequence> sequences{layer.sequence(inputs)};
        sequences[0].replies = replies;
        Random cuts(3);
        layer.finish_together(cuts, sequences, 30);
        return sequences[0];
      };
      const Sequence clean = run();
      layer.expect_right(clean, 7);
      for (const float poison : {kNan, std::numeric_limits<float>::infinity()}) {
        layer.free_all_pages();
        Sequence earlier =
            layer.sequence(std::vector<float>(2 * kPageTokens * spec.shape.input_width(), poison));
        layer.finish(earlier);
        EXPECT_TRUE(same_bits(run().outputs, clean.outputs)) << poison << ", replies " << replies;
      }
    }
  });
}

TEST_P(AttentionTest, HoldsForSharpSoftmaxes) {
  for_each_spec({{6, 1, 256, true}, {9, 3, 64, true}}, [&](AttentionSpec spec) {
    // Scores spread far past the range of exp in FP32. Their rounding errors grow with them.
    constexpr float kSharpness = 32;
    for (float& gain : spec.query_norm.gain) gain *= kSharpness;
    Layer layer(device(), spec);
    expect_right_both_ways(layer, attention_rows(random, spec.shape, 300), 5, kSharpness * 1e-3);
  });
}

TEST_P(AttentionTest, StoresZerosAndHugeValuesAsTheFormatSays) {
  for_each_spec({{2, 1, 256}, {2, 1, 64}, {2, 1, 32}}, [&](const AttentionSpec& spec) {
    const int width = spec.shape.input_width();
    const int size = spec.shape.head_size;
    std::vector<float> inputs = attention_rows(random, spec.shape, 40);
    std::fill_n(&inputs[2 * width - 2 * size], 2 * size, 0.0F);
    for (int i = 21 * width - size; i < 21 * width; ++i) inputs[i] *= 1e5F;
    Layer layer(device(), spec);
    expect_right_both_ways(layer, inputs);
  });
}

// Queries shrink as the keys grow, so the scores stay near 1. The last gamma is the largest.
TEST_P(AttentionTest, RotatedKeysMayBeFarLongerOrShorterThanUsual) {
  const AttentionSpec spec = attention_spec({1, 1, 256, false, KvFormat::kK3V8});
  Layer layer(device(), spec);
  for (const auto& [key_factor, query_factor] :
       {std::pair{1e-3F, 1e3F}, {5e3F, 4e-4F}, {1e6F, 1e-4F}}) {
    SCOPED_TRACE(key_factor);
    std::vector<float> inputs = attention_rows(random, spec.shape, 17);
    const float factors[] = {query_factor, key_factor, 1};
    for (size_t i = 0; i < inputs.size(); ++i) inputs[i] *= factors[i / 256 % 3];
    // Queries this small are subnormal in FP16, where a score's error grows with the key's length.
    const double length = std::min(16 * key_factor, rotated_keys::kLargestGamma);
    expect_right_both_ways(layer, inputs, 1, kAttentionTolerance + 0x1p-25 * length);
  }
}

TEST_P(AttentionTest, ARowHasTheSameBitsInAnyStepAtAnyCapacity) {
  const std::unique_ptr<Device> other = open_device({.threads = 3, .routes_off = {}});
  for_each_spec(
      {{12, 2, 256, true}, {9, 3, 64}, {2, 2, 128}, {2, 1, 96}}, [&](const AttentionSpec& spec) {
        Layer small(device(), spec,
                    {.rows = kPageTokens, .outputs = 1, .slots = 1, .context = 200, .pages = 8});
        Layer large(*other, spec,
                    {.rows = 512,
                     .outputs = 1,
                     .slots = 32,
                     .context = 262144,
                     .pages = 48,
                     .drafts = kMaxDrafts});
        for (const bool replies : {false, true}) {
          SCOPED_TRACE(replies ? "a reply" : "a prompt");
          const std::vector<float> inputs = attention_rows(random, spec.shape, replies ? 70 : 200);
          const auto begin = [&](Layer& layer) {
            Sequence sequence = layer.sequence(inputs);
            sequence.replies = replies;
            return sequence;
          };
          Sequence alone = begin(small);
          small.finish(alone);

          large.free_all_pages();
          Sequence whole = begin(large);
          large.finish(whole);
          EXPECT_TRUE(same_bits(whole.outputs, alone.outputs));

          std::vector<Sequence> crowd{begin(large)};
          for (int lane = 1; lane < 32; ++lane) {
            crowd.emplace_back(large.sequence(random, 1 + lane / 3)).replies = lane % 2 == 0;
          }
          large.finish_together(random, crowd, 100, kPageTokens);
          EXPECT_TRUE(same_bits(crowd[0].outputs, alone.outputs));
        }
      });
}

LOCKSTEP_ON_EVERY_TARGET(AttentionTest);

}  // namespace
}  // namespace lockstep::testing::attention
