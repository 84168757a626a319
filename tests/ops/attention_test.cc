#include "ops/attention.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <string>

#include "ops/attention_reference.h"
#include "support/targets.h"
#include "support/values.h"

namespace lockstep::testing {
namespace {

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr Capacity kCapacity{.rows = 128, .outputs = 1, .slots = 16, .context = 8192, .pages = 96};

struct Sequence {
  int start = 0;  // the position of the first input; its pages already hold those before
  std::vector<int32_t> pages;
  std::vector<float> inputs;
  std::vector<float> outputs;  // so far
};

struct Piece {
  Sequence* sequence;
  int rows;
};

// One layer on a back end, beside its reference.
class Layer {
 public:
  Layer(Device& device, const AttentionSpec& spec, const Capacity& capacity = kCapacity)
      : shape_(spec.shape),
        capacity_(capacity),
        reference_(spec, capacity.pages),
        backend_(device.open(capacity)),
        attention_(backend_->make_attention(spec)),
        in_(backend_->make_rows(capacity.rows, shape_.input_width())),
        out_(backend_->make_operand(shape_.output_width())),
        program_(backend_->make_program(
            [this](const Step& step) { attention_->run(step, *in_, *out_); })),
        free_pages_(capacity.pages) {
    std::iota(free_pages_.begin(), free_pages_.end(), 0);
    std::ranges::shuffle(free_pages_, Random(capacity.pages));
  }

  // A sequence of `inputs` that goes on from position `start` of `past`, a page's start.
  Sequence sequence(std::vector<float> inputs, std::span<const int32_t> past = {}, int start = 0) {
    const int length = start + static_cast<int>(inputs.size() / shape_.input_width());
    Sequence made{start, {past.begin(), past.begin() + start / kPageTokens}, std::move(inputs), {}};
    while (std::ssize(made.pages) * kPageTokens < length) {
      made.pages.push_back(free_pages_.at(taken_pages_++));
    }
    return made;
  }

  // Full pages, each written as a sequence of its own. They give a long past in linear time.
  std::vector<int32_t> fill_pages(Random& random, int count) {
    std::vector<int32_t> pages;
    for (int page = 0; page < count; ++page) {
      Sequence each = sequence(attention_rows(random, shape_, kPageTokens));
      finish(each);
      pages.push_back(each.pages[0]);
    }
    return pages;
  }

  void free_all_pages() { taken_pages_ = 0; }

  void step(const std::vector<Piece>& pieces) {
    Step step;
    std::vector<float> inputs;
    const int width = shape_.input_width();
    for (const auto& [sequence, rows] : pieces) {
      const int position = sequence->start + rows_done(*sequence);
      const float* first = input(*sequence, rows_done(*sequence));
      step.lanes.push_back(
          {.slot = static_cast<int>(step.lanes.size()),
           .position = position,
           .first_row = step.rows(),
           .rows = rows,
           .pages = std::span(sequence->pages).first(divide_up(position + rows, kPageTokens))});
      step.tokens.resize(step.rows() + rows);
      inputs.insert(inputs.end(), first, first + rows * width);
      for (int i = 0; i < rows; ++i) {
        reference_.store(first + i * width, position + i, sequence->pages);
      }
    }
    in_->write(inputs);
    program_->run(step);
    const std::vector<float> outputs = out_->read(step.rows());
    const float* next = outputs.data();
    for (const auto& [sequence, rows] : pieces) {
      sequence->outputs.insert(sequence->outputs.end(), next, next + rows * shape_.output_width());
      next += rows * shape_.output_width();
    }
  }

  int rows_left(const Sequence& sequence) const {
    return static_cast<int>(sequence.inputs.size() / shape_.input_width()) - rows_done(sequence);
  }

  void finish(Sequence& sequence) {
    while (rows_left(sequence) > 0) {
      step({{&sequence, std::min(rows_left(sequence), capacity_.rows)}});
    }
  }

  // Steps of random lanes in random order, with single rows and chunks, until all have ended.
  void finish_together(Random& random, std::vector<Sequence>& sequences, int longest_chunk) {
    std::vector<Sequence*> open;
    open.reserve(sequences.size());
    for (Sequence& sequence : sequences) open.push_back(&sequence);
    while (!open.empty()) {
      std::ranges::shuffle(open, random);
      const size_t lanes = 1 + random() % open.size();
      std::vector<Piece> pieces;
      for (int room = capacity_.rows; pieces.size() < lanes && room > 0;) {
        Sequence* sequence = open[pieces.size()];
        const int wanted = random() % 2 == 0 ? 1 : 1 + static_cast<int>(random() % longest_chunk);
        pieces.push_back({sequence, std::min({wanted, room, rows_left(*sequence)})});
        room -= pieces.back().rows;
      }
      step(pieces);
      std::erase_if(open, [&](const Sequence* sequence) { return rows_left(*sequence) == 0; });
    }
  }

  // Checks the last row and every `stride`th before it.
  void expect_right(const Sequence& sequence, int stride = 1,
                    double tolerance = kAttentionTolerance) {
    const size_t width = shape_.output_width();
    for (int row = rows_done(sequence) - 1; row >= 0; row -= stride) {
      const std::vector<double> expected =
          reference_.attend(input(sequence, row), sequence.start + row, sequence.pages);
      const auto got = std::span(sequence.outputs).subspan(row * width, width);
      ASSERT_LT(relative_error(got, expected), tolerance + operand_allowance(*out_, expected))
          << "at position " << sequence.start + row;
    }
  }

 private:
  int rows_done(const Sequence& sequence) const {
    return static_cast<int>(sequence.outputs.size() / shape_.output_width());
  }
  const float* input(const Sequence& sequence, int row) const {
    return &sequence.inputs[static_cast<size_t>(row) * shape_.input_width()];
  }

  AttentionShape shape_;
  Capacity capacity_;
  AttentionReference reference_;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Attention> attention_;
  std::unique_ptr<Rows> in_;
  std::unique_ptr<Operand> out_;
  std::unique_ptr<Program> program_;
  std::vector<int32_t> free_pages_;
  size_t taken_pages_ = 0;
};

class AttentionTest : public DeviceTest {
 protected:
  // Each of `ends` is a multiple of a page. Rows cross it in three ways, which must agree: as
  // single rows, as a chunk, and as a chunk in a crowded step.
  void expect_right_across(const AttentionSpec& spec, std::initializer_list<int> ends) {
    constexpr int kCrowdPages = 3;
    const int lanes = static_cast<int>(ends.size());
    const int past_pages = std::max(ends) / kPageTokens;
    Layer layer(device(), spec,
                {.rows = 256,
                 .outputs = 1,
                 .slots = lanes + 1,
                 .context = std::max(ends) + 3,
                 .pages = past_pages + 2 * lanes + kCrowdPages});
    const std::vector<int32_t> past = layer.fill_pages(random, past_pages);
    std::vector<Sequence> singly;
    singly.reserve(lanes);
    for (const int end : ends) {
      singly.push_back(layer.sequence(attention_rows(random, spec.shape, kPageTokens + 3), past,
                                      end - kPageTokens));
      layer.step({{&singly.back(), kPageTokens - 3}});
    }
    std::vector<Sequence> chunked = singly;
    std::vector<Sequence> crowded = singly;
    const auto pieces_of = [](std::vector<Sequence>& sequences, int rows) {
      std::vector<Piece> pieces;
      pieces.reserve(sequences.size());
      for (Sequence& sequence : sequences) pieces.push_back({&sequence, rows});
      return pieces;
    };

    while (layer.rows_left(singly[0]) > 0) layer.step(pieces_of(singly, 1));
    layer.step(pieces_of(chunked, 6));
    Sequence crowd = layer.sequence(attention_rows(random, spec.shape, kCrowdPages * kPageTokens));
    std::vector<Piece> pieces = pieces_of(crowded, 6);
    pieces.push_back({&crowd, layer.rows_left(crowd)});
    layer.step(pieces);

    for (int i = 0; i < lanes; ++i) {
      SCOPED_TRACE(::testing::Message() << "from position " << singly[i].start);
      layer.expect_right(singly[i], 21);
      EXPECT_TRUE(same_bits(chunked[i].outputs, singly[i].outputs));
      EXPECT_TRUE(same_bits(crowded[i].outputs, singly[i].outputs));
    }
  }

  Random random{7};
};

TEST_P(AttentionTest, MatchesTheDefinitionInMixedSteps) {
  for_each_spec({{24, 4, 256, true},
                 {9, 3, 64},
                 {15, 5, 64},
                 {2, 2, 128},
                 {8, 1, 128, true},
                 {12, 1, 64},
                 {4, 2, 96, true},
                 {3, 3, 32}},
                [&](const AttentionSpec& spec) {
                  Layer layer(device(), spec);
                  std::vector<Sequence> sequences;
                  for (const int length : {1, 2, 17, 64, 65, 131}) {
                    sequences.push_back(layer.sequence(attention_rows(random, spec.shape, length)));
                  }
                  layer.finish_together(random, sequences, 70);
                  for (const Sequence& sequence : sequences) layer.expect_right(sequence, 3);
                });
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
      Sequence sequence = layer.sequence(attention_rows(random, spec.shape, 20));
      layer.finish(sequence);
      layer.expect_right(sequence);
    }
  });
}

TEST_P(AttentionTest, HoldsAcrossPagesAndSplits) {
  for_each_spec({{6, 1, 256, true}, {6, 2, 64}}, [&](const AttentionSpec& spec) {
    expect_right_across(spec, {64, 256, 1024, 1088, 2048, 4096});
  });
}

TEST_P(AttentionTest, HoldsAtALargeDepth) {
  for_each_spec({{2, 1, 256, true}},
                [&](const AttentionSpec& spec) { expect_right_across(spec, {8192, 32768}); });
}

TEST_P(AttentionTest, IgnoresWhatAnEarlierSequenceLeftInAPage) {
  for_each_spec({{6, 1, 256, true}, {9, 3, 64}, {2, 1, 96}}, [&](const AttentionSpec& spec) {
    Layer layer(device(), spec);
    const std::vector<float> inputs = attention_rows(random, spec.shape, 150);
    Sequence clean = layer.sequence(inputs);
    layer.finish(clean);
    layer.expect_right(clean, 7);
    for (const float poison : {kNan, std::numeric_limits<float>::infinity()}) {
      layer.free_all_pages();
      Sequence earlier =
          layer.sequence(std::vector<float>(3 * kPageTokens * spec.shape.input_width(), poison));
      layer.finish(earlier);
      layer.free_all_pages();
      std::vector<Sequence> later{layer.sequence(inputs)};
      layer.finish_together(random, later, 12);
      EXPECT_TRUE(same_bits(later[0].outputs, clean.outputs)) << poison;
    }
  });
}

TEST_P(AttentionTest, HoldsForSharpSoftmaxes) {
  for_each_spec({{6, 1, 256, true}, {9, 3, 64, true}}, [&](AttentionSpec spec) {
    // Scores spread far past the range of exp in FP32. Their rounding errors grow with them.
    constexpr float kSharpness = 32;
    for (float& gain : spec.query_norm.gain) gain *= kSharpness;
    Layer layer(device(), spec);
    Sequence sequence = layer.sequence(attention_rows(random, spec.shape, 300));
    layer.finish(sequence);
    layer.expect_right(sequence, 5, kSharpness * 1e-3);
  });
}

TEST_P(AttentionTest, StoresZerosAndHugeValuesAsTheFormatSays) {
  for_each_spec({{2, 1, 64}, {2, 1, 32}}, [&](const AttentionSpec& spec) {
    const int width = spec.shape.input_width();
    const int size = spec.shape.head_size;
    std::vector<float> inputs = attention_rows(random, spec.shape, 40);
    std::fill_n(&inputs[2 * width - 2 * size], 2 * size, 0.0F);
    for (int i = 21 * width - size; i < 21 * width; ++i) inputs[i] *= 1e5F;
    Layer layer(device(), spec);
    Sequence sequence = layer.sequence(inputs);
    layer.finish(sequence);
    layer.expect_right(sequence);
  });
}

TEST_P(AttentionTest, ARowHasTheSameBitsInAnyStepAtAnyCapacity) {
  for_each_spec(
      {{12, 2, 256, true}, {9, 3, 64}, {2, 2, 128}, {2, 1, 96}}, [&](const AttentionSpec& spec) {
        const std::vector<float> inputs = attention_rows(random, spec.shape, 200);
        Layer small(device(), spec,
                    {.rows = 1, .outputs = 1, .slots = 1, .context = 200, .pages = 4});
        Sequence alone = small.sequence(inputs);
        small.finish(alone);

        const std::unique_ptr<Device> other = open_device({.threads = 3, .routes_off = {}});
        Layer large(*other, spec,
                    {.rows = 512, .outputs = 1, .slots = 32, .context = 262144, .pages = 48});
        Sequence whole = large.sequence(inputs);
        large.finish(whole);
        EXPECT_TRUE(same_bits(whole.outputs, alone.outputs));

        std::vector<Sequence> crowd{large.sequence(inputs)};
        for (int lane = 1; lane < 32; ++lane) {
          crowd.push_back(large.sequence(attention_rows(random, spec.shape, lane)));
        }
        large.finish_together(random, crowd, 40);
        EXPECT_TRUE(same_bits(crowd[0].outputs, alone.outputs));
      });
}

LOCKSTEP_ON_EVERY_TARGET(AttentionTest);

}  // namespace
}  // namespace lockstep::testing
