#include "ops/block_attention.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <numeric>

#include "support/targets.h"
#include "support/values.h"

namespace lockstep::testing {
namespace {

constexpr Capacity kCapacity{.rows = 512, .outputs = 1, .slots = 16, .context = 8192, .pages = 1};
constexpr double kTolerance = 3e-3;  // of a head; FP16 rounds queries, keys, values and weights

using Values = std::vector<float>;
using Head = std::vector<double>;

struct Window {
  int size;
  bool causal;
};

// Rows of a lane: its place, and their values.
struct Chunk {
  int slot;
  int position;
  Values values;
};

BlockAttentionSpec random_spec(Random& random, BlockAttentionShape shape,
                               const std::vector<Window>& windows) {
  BlockAttentionSpec spec{.shape = shape};
  for (const Window& window : windows) {
    BlockAttentionSpec::Layer& layer = spec.layers.emplace_back();
    layer.query_norm = {normal_values(random, shape.head_size, 0.2F, 1.5F), 1e-6F};
    layer.key_norm = {normal_values(random, shape.head_size, 0.2F, 1), 1e-2F};
    layer.window = window.size;
    layer.causal = window.causal;
  }
  for (int i = 0; i < shape.head_size / 2; ++i) {
    spec.frequencies.push_back(std::pow(1e6F, -2.0F * i / shape.head_size));
  }
  return spec;
}

// The op, and beside it the whole context of each slot for the definition in FP64.
class Drafter {
 public:
  Drafter(Device& device, Random& random, BlockAttentionSpec spec)
      : random_(random),
        spec_(std::move(spec)),
        shape_(spec_.shape),
        context_width_(static_cast<int>(spec_.layers.size()) * shape_.context_width()),
        backend_(device.open(kCapacity)),
        op_(backend_->make_block_attention(spec_)),
        context_(backend_->make_rows(kCapacity.rows, context_width_)),
        in_(backend_->make_rows(kCapacity.rows, shape_.input_width())),
        store_(backend_->make_program([this](const Step& step) { op_->store(step, *context_); })) {
    for (size_t i = 0; i < spec_.layers.size(); ++i) {
      outs_.push_back(backend_->make_operand(shape_.output_width()));
    }
    run_ = backend_->make_program([this](const Step& step) {
      for (size_t i = 0; i < outs_.size(); ++i) op_->run(step, i, *in_, *outs_[i]);
    });
  }

  int length(int slot) { return static_cast<int>(stored_[slot].size()) / context_width_; }
  const Values& stored(int slot) { return stored_[slot]; }

  Chunk context(int slot, int rows) {
    return {slot, length(slot), normal_values(random_, size_t{1} * rows * context_width_)};
  }
  Chunk block(int slot, int rows) {
    return {slot, length(slot), normal_values(random_, size_t{1} * rows * shape_.input_width())};
  }

  void store(const std::vector<Chunk>& chunks) {
    for (const Chunk& chunk : chunks) {
      Values& stored = stored_[chunk.slot];
      stored.resize(size_t{1} * chunk.position * context_width_);
      stored.insert(stored.end(), chunk.values.begin(), chunk.values.end());
    }
    store_->run(write(chunks, context_width_, *context_));
  }

  void grow(int slot, int to) {
    while (length(slot) < to) store({context(slot, std::min(to - length(slot), kCapacity.rows))});
  }

  // The results of each lane: layer after layer, row after row.
  std::vector<Values> run(const std::vector<Chunk>& blocks) {
    const Step step = write(blocks, shape_.input_width(), *in_);
    run_->run(step);
    std::vector<Values> results(blocks.size());
    for (const auto& out : outs_) {
      const Values values = out->read(step.rows());
      const size_t each = values.size() / blocks.size();
      for (size_t i = 0; i < blocks.size(); ++i) {
        results[i].insert(results[i].end(), &values[i * each], values.data() + (i + 1) * each);
      }
    }
    return results;
  }

  void check(const std::vector<Chunk>& blocks) {
    const std::vector<Values> results = run(blocks);
    for (size_t i = 0; i < blocks.size(); ++i) {
      const size_t each = results[i].size() / outs_.size();
      for (size_t layer = 0; layer < outs_.size(); ++layer) {
        for (int kv_head = 0; kv_head < shape_.kv_heads; ++kv_head) {
          SCOPED_TRACE(::testing::Message() << "lane " << i << " at " << blocks[i].position
                                            << ", layer " << layer << ", KV head " << kv_head);
          compare(blocks[i], layer, kv_head, std::span(results[i]).subspan(layer * each, each));
          if (::testing::Test::HasFatalFailure()) return;
        }
      }
    }
  }

 private:
  struct Entry {
    int position;
    Head key;
    const float* value;
  };

  static Step write(const std::vector<Chunk>& chunks, int width, Rows& to) {
    Step step;
    Values values;
    for (const Chunk& chunk : chunks) {
      const int rows = static_cast<int>(chunk.values.size()) / width;
      step.lanes.push_back({chunk.slot, chunk.position, step.rows(), rows});
      step.tokens.resize(step.rows() + rows);
      values.insert(values.end(), chunk.values.begin(), chunk.values.end());
    }
    to.write(values);
    return step;
  }

  Head turned(const float* x, const Norm& norm, int position) const {
    const int size = shape_.head_size;
    Head head(x, x + size);
    const double squares = std::inner_product(head.begin(), head.end(), head.begin(), 0.0);
    for (size_t i = 0; i < norm.gain.size(); ++i) {
      head[i] *= norm.gain[i] / std::sqrt(squares / size + norm.epsilon);
    }
    for (int i = 0; i < size / 2; ++i) {
      const double angle = static_cast<float>(position) * spec_.frequencies[i];
      const double a = head[i], b = head[i + size / 2];
      head[i] = a * std::cos(angle) - b * std::sin(angle);
      head[i + size / 2] = b * std::cos(angle) + a * std::sin(angle);
    }
    return head;
  }

  Head attend(const Head& query, int position, const BlockAttentionSpec::Layer& layer,
              const std::vector<Entry>& entries) const {
    Head sums(shape_.head_size);
    double total = 0;
    for (const Entry& entry : entries) {
      if (std::abs(position - entry.position) >= layer.window) continue;
      if (layer.causal && entry.position > position) continue;
      const double score = std::inner_product(query.begin(), query.end(), entry.key.begin(), 0.0);
      const double weight = std::exp(score / std::sqrt(shape_.head_size));
      total += weight;
      for (int i = 0; i < shape_.head_size; ++i) sums[i] += weight * entry.value[i];
    }
    for (double& sum : sums) sum /= total;
    return sums;
  }

  void compare(const Chunk& block, size_t index, int kv_head, std::span<const float> got) {
    const BlockAttentionSpec::Layer& layer = spec_.layers[index];
    const int size = shape_.head_size;
    const int rows = static_cast<int>(block.values.size()) / shape_.input_width();
    const auto row_at = [&](int row) { return &block.values[row * shape_.input_width()]; };
    const Values& stored = stored_[block.slot];
    std::vector<Entry> entries;
    for (int at = std::max(block.position - layer.window, 0); at < block.position + rows; ++at) {
      const float* keys = at < block.position
                              ? &stored[at * context_width_ + index * shape_.context_width()]
                              : row_at(at - block.position) + shape_.output_width();
      entries.push_back({at, turned(keys + kv_head * size, layer.key_norm, at),
                         keys + (shape_.kv_heads + kv_head) * size});
    }
    const int heads = shape_.query_heads / shape_.kv_heads;
    for (int row = 0; row < rows; ++row) {
      const int position = block.position + row;
      for (int head = kv_head * heads; head < (kv_head + 1) * heads; ++head) {
        const Head query = turned(row_at(row) + head * size, layer.query_norm, position);
        ASSERT_LT(relative_error(got.subspan(row * shape_.output_width() + head * size, size),
                                 attend(query, position, layer, entries)),
                  kTolerance)
            << "row " << row << " of " << rows << ", head " << head;
      }
    }
  }

  Random& random_;
  BlockAttentionSpec spec_;
  BlockAttentionShape shape_;
  int context_width_;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<BlockAttention> op_;
  std::unique_ptr<Rows> context_;
  std::unique_ptr<Rows> in_;
  std::vector<std::unique_ptr<Operand>> outs_;
  std::unique_ptr<Program> store_;
  std::unique_ptr<Program> run_;
  std::map<int, Values> stored_;
};

class BlockAttentionTest : public DeviceTest {
 protected:
  Drafter make(BlockAttentionShape shape, const std::vector<Window>& windows) {
    return {device(), random_, random_spec(random_, shape, windows)};
  }

  // Each lane gets the same bits alone, and among the others in the reverse order.
  static void expect_same_bits_alone(Drafter& drafter, std::vector<Chunk> blocks) {
    const std::vector<Values> together = drafter.run(blocks);
    for (size_t i = 0; i < blocks.size(); ++i) {
      EXPECT_TRUE(same_bits(drafter.run({blocks[i]})[0], together[i])) << "lane " << i << " alone";
    }
    std::ranges::reverse(blocks);
    const std::vector<Values> reversed = drafter.run(blocks);
    for (size_t i = 0; i < blocks.size(); ++i) {
      EXPECT_TRUE(same_bits(reversed[blocks.size() - 1 - i], together[i])) << "lane " << i;
    }
  }

  Random random_{7};
};

TEST_P(BlockAttentionTest, EveryWidthMatchesTheDefinition) {
  Drafter drafter = make({4, 1, 128}, {{300, false}, {70, true}, {5, false}});
  drafter.store({drafter.context(1, 3), drafter.context(2, 290)});
  for (int rows = 2; rows <= kMaxTreeRows; ++rows) {
    ASSERT_NO_FATAL_FAILURE(
        drafter.check({drafter.block(2, rows), drafter.block(0, rows), drafter.block(1, rows)}));
    drafter.store({drafter.context(2, rows), drafter.context(1, 1 + rows / 2)});
  }
}

TEST_P(BlockAttentionTest, EveryShapeMatchesTheDefinition) {
  for (const BlockAttentionShape shape : {BlockAttentionShape{3, 3, 32},
                                          {4, 2, 64},
                                          {3, 1, 96},
                                          {10, 5, 160},
                                          {2, 1, 256},
                                          {5, 5, 128},
                                          {12, 2, 128},
                                          {9, 1, 128}}) {
    SCOPED_TRACE(::testing::Message() << shape.query_heads << " / " << shape.kv_heads
                                      << " heads of " << shape.head_size);
    Drafter drafter = make(shape, {{270, false}, {1, true}});
    drafter.store({drafter.context(3, 400), drafter.context(0, 17)});
    ASSERT_NO_FATAL_FAILURE(drafter.check({drafter.block(0, 11), drafter.block(3, 11)}));
  }
}

TEST_P(BlockAttentionTest, NormsAreOptional) {
  BlockAttentionSpec spec = random_spec(random_, {2, 1, 128}, {{64, false}});
  spec.layers[0].query_norm = spec.layers[0].key_norm = {};
  Drafter drafter(device(), random_, spec);
  drafter.grow(0, 100);
  drafter.check({drafter.block(0, 4)});
}

TEST_P(BlockAttentionTest, AWindowSlidesAroundItsRing) {
  Drafter drafter = make({1, 1, 128}, {{64, false}, {65, true}, {30, false}});
  while (drafter.length(0) < 270) {
    ASSERT_NO_FATAL_FAILURE(drafter.check({drafter.block(0, 3)}));
    drafter.store({drafter.context(0, 1)});
  }
}

TEST_P(BlockAttentionTest, AChunkMayBeLongerThanTheRing) {
  Drafter drafter = make({2, 2, 128}, {{64, false}, {100, true}});
  for (const int rows : {127, 128, 129, 193, 500}) {
    drafter.store({drafter.context(1, 9), drafter.context(0, rows)});
    ASSERT_NO_FATAL_FAILURE(drafter.check({drafter.block(0, 8), drafter.block(1, 8)}));
  }
}

TEST_P(BlockAttentionTest, LongWindowsMatchTheDefinition) {
  Drafter drafter = make({4, 1, 128}, {{2048, false}, {2500, true}});
  for (const int length : {256, 257, 1000, 2047, 2048, 2113, 2700}) {
    drafter.grow(5, length);
    ASSERT_NO_FATAL_FAILURE(drafter.check({drafter.block(5, 3)}));
  }
}

TEST_P(BlockAttentionTest, ASlotForgetsItsLastSequence) {
  Drafter drafter = make({4, 1, 128}, {{300, false}, {40, true}});
  for (const int length : {0, 1, 37, 64, 290}) {
    Chunk context = drafter.context(2, 400);
    Chunk block = drafter.block(2, kMaxTreeRows);
    std::ranges::fill(context.values, std::numeric_limits<float>::quiet_NaN());
    std::ranges::fill(block.values, std::numeric_limits<float>::quiet_NaN());
    drafter.store({context});
    block.position = drafter.length(2);
    drafter.run({block});

    if (length > 0) drafter.store({{2, 0, drafter.context(2, length).values}});
    ASSERT_NO_FATAL_FAILURE(drafter.check({{2, length, drafter.block(2, 5).values}}));
  }
}

TEST_P(BlockAttentionTest, BitsDependOnTheSequenceAlone) {
  Drafter drafter = make({8, 2, 128}, {{600, false}, {100, true}});
  const std::vector<int> lengths{0, 700, 5, 300, 64};
  for (size_t slot = 0; slot < lengths.size(); ++slot) drafter.grow(slot, lengths[slot]);
  for (const int rows : {2, 8, 13}) {
    std::vector<Chunk> blocks(lengths.size());
    for (size_t slot = 0; slot < lengths.size(); ++slot) blocks[slot] = drafter.block(slot, rows);
    expect_same_bits_alone(drafter, blocks);
  }

  // The same context in another slot, cut into other steps.
  const Values context = drafter.stored(1);
  const size_t width = context.size() / lengths[1];
  for (int first = 0; first < lengths[1]; first += 50) {
    drafter.store({{9, first, {&context[first * width], context.data() + (first + 50) * width}}});
  }
  const Chunk block = drafter.block(1, 8);
  const std::vector<Values> results = drafter.run({block, {9, block.position, block.values}});
  EXPECT_TRUE(same_bits(results[0], results[1]));
}

// The 27B's drafter. Sixteen lanes of sixteen rows are more than one launch holds.
TEST_P(BlockAttentionTest, LargeStepsGiveEachLaneItsOwnBits) {
  if (!GetParam().cuda) GTEST_SKIP() << "the CPU runs every size alike";
  Drafter drafter = make({32, 8, 128}, {{2048, false}});
  for (int slot = 0; slot < kCapacity.slots; ++slot) {
    drafter.grow(slot, slot % 5 == 0 ? 2200 : 260 + 20 * slot);
  }
  drafter.check({drafter.block(15, 8)});
  for (const int rows : {8, kMaxTreeRows}) {
    std::vector<Chunk> blocks(kCapacity.slots);
    for (int slot = 0; slot < kCapacity.slots; ++slot) blocks[slot] = drafter.block(slot, rows);
    expect_same_bits_alone(drafter, blocks);
  }
}

LOCKSTEP_ON_EVERY_TARGET(BlockAttentionTest);

}  // namespace
}  // namespace lockstep::testing
