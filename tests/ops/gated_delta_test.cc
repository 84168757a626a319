#include "ops/gated_delta.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <numeric>

#include "support/targets.h"
#include "support/values.h"

namespace lockstep::testing {
namespace {

constexpr int kSize = GatedDeltaShape::kHeadSize;
constexpr int kTaps = GatedDeltaShape::kConvTaps;
constexpr Capacity kCapacity{.rows = 256, .outputs = 1, .slots = 40, .context = 512, .pages = 8};

using Values = std::vector<float>;

GatedDeltaSpec random_spec(Random& random, GatedDeltaShape shape) {
  GatedDeltaSpec spec{shape,
                      normal_values(random, shape.conv_channels() * kTaps, 0.5F),
                      normal_values(random, shape.value_heads, 1.5F, -3),
                      normal_values(random, shape.value_heads),
                      {normal_values(random, kSize, 0.2F, 1), 1e-6F}};
  for (float& decay : spec.decay) decay = -std::exp(decay);
  return spec;
}

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
double softplus(double x) { return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))); }
double squares(const double* head) { return std::inner_product(head, head + kSize, head, 0.0); }

// One sequence by the definition, in FP64.
class Reference {
 public:
  explicit Reference(const GatedDeltaSpec& spec)
      : spec_(&spec), state_(spec.shape.output_width() * kSize) {
    taps_.fill(Values(spec.shape.conv_channels()));
  }

  std::vector<double> next(std::span<const float> row) {
    const GatedDeltaShape& shape = spec_->shape;
    const std::vector<double> mixed = convolve(row);
    const float* z = &row[shape.conv_channels()];
    const float* a = z + shape.output_width();
    const float* b = a + shape.value_heads;
    std::vector<double> out(shape.output_width());
    for (int h = 0; h < shape.value_heads; ++h) {
      const double* q = &mixed[h % shape.key_heads * kSize];
      const double* k = q + shape.key_heads * kSize;
      const double* v = &mixed[(2 * shape.key_heads + h) * kSize];
      const double decay = std::exp(spec_->decay[h] * softplus(1.0 * a[h] + spec_->decay_bias[h]));
      double* o = &out[h * kSize];
      advance(&state_[h * kSize * kSize], q, k, v, decay, sigmoid(b[h]), o);
      const double root = std::sqrt(squares(o) / kSize + spec_->norm.epsilon);
      for (int j = 0; j < kSize; ++j) {
        o[j] *= spec_->norm.gain[j] / root * z[h * kSize + j] * sigmoid(z[h * kSize + j]);
      }
    }
    return out;
  }

 private:
  static void advance(double* state, const double* q, const double* k, const double* v,
                      double decay, double beta, double* o) {
    double delta[kSize] = {};
    for (int i = 0; i < kSize; ++i) {
      for (int j = 0; j < kSize; ++j) delta[j] += k[i] * state[i * kSize + j];
    }
    for (int j = 0; j < kSize; ++j) delta[j] = beta * (v[j] - decay * delta[j]);
    for (int i = 0; i < kSize; ++i) {
      for (int j = 0; j < kSize; ++j) {
        const double value = decay * state[i * kSize + j] + k[i] * delta[j];
        state[i * kSize + j] = value;
        o[j] += q[i] * value;
      }
    }
  }

  std::vector<double> convolve(std::span<const float> row) {
    std::vector<double> mixed(spec_->shape.conv_channels());
    std::ranges::rotate(taps_, taps_.begin() + 1);
    std::ranges::copy(row.first(mixed.size()), taps_.back().begin());
    for (size_t c = 0; c < mixed.size(); ++c) {
      for (int j = 0; j < kTaps; ++j) mixed[c] += 1.0 * spec_->conv[c * kTaps + j] * taps_[j][c];
      mixed[c] *= sigmoid(mixed[c]);
    }
    for (int h = 0; h < 2 * spec_->shape.key_heads; ++h) {
      const double root =
          std::sqrt((squares(&mixed[h * kSize]) + 1e-6) * (h < spec_->shape.key_heads ? kSize : 1));
      for (int i = 0; i < kSize; ++i) mixed[h * kSize + i] /= root;
    }
    return mixed;
  }

  const GatedDeltaSpec* spec_;
  std::vector<double> state_;  // [head][key][value]
  std::array<Values, kTaps> taps_;
};

struct Chunk {
  int slot;
  int position;
  Values rows;
};

// The op, with all that it needs to run.
class Layer {
 public:
  Layer(Device& device, const GatedDeltaSpec& spec)
      : shape_(spec.shape),
        backend_(device.open(kCapacity)),
        in_(backend_->make_rows(kCapacity.rows, shape_.input_width())),
        out_(backend_->make_operand(shape_.output_width())),
        op_(backend_->make_gated_delta(spec)),
        program_(
            backend_->make_program([this](const Step& step) { op_->run(step, *in_, *out_); })) {}

  // The output rows of each chunk.
  std::vector<Values> run(const std::vector<Chunk>& chunks) {
    static constexpr std::array<int32_t, kCapacity.pages> kPages{0, 1, 2, 3, 4, 5, 6, 7};
    Step step;
    Values rows;
    for (const Chunk& chunk : chunks) {
      const int count = static_cast<int>(chunk.rows.size()) / shape_.input_width();
      step.lanes.push_back(
          {chunk.slot, chunk.position, step.rows(), count,
           std::span(kPages).first(divide_up(chunk.position + count, kPageTokens))});
      step.tokens.resize(step.rows() + count);
      rows.insert(rows.end(), chunk.rows.begin(), chunk.rows.end());
    }
    in_->write(rows);
    program_->run(step);
    const Values all = out_->read(step.rows());
    std::vector<Values> results;
    for (const Lane& lane : step.lanes) {
      const auto first = all.begin() + lane.first_row * shape_.output_width();
      results.emplace_back(first, first + lane.rows * shape_.output_width());
    }
    return results;
  }

 private:
  GatedDeltaShape shape_;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Rows> in_;
  std::unique_ptr<Operand> out_;
  std::unique_ptr<GatedDelta> op_;
  std::unique_ptr<Program> program_;
};

class GatedDeltaTest : public DeviceTest {
 protected:
  void make(GatedDeltaShape shape) { use(random_spec(random, shape)); }
  void use(GatedDeltaSpec new_spec) {
    references_.clear();
    spec = std::move(new_spec);
    layer = std::make_unique<Layer>(device(), spec);
  }

  Values random_rows(int count) { return normal_values(random, count * spec.shape.input_width()); }

  // Runs a step, and compares every row with its sequence's reference.
  void check(const std::vector<Chunk>& chunks) {
    // What the operand's rounding allows: 8 bits in blocks of 32, or FP16.
    const double tolerance = GetParam().cuda ? 5e-4 : 1.3e-2;
    const size_t in_width = spec.shape.input_width();
    const size_t out_width = spec.shape.output_width();
    const std::vector<Values> results = layer->run(chunks);
    for (size_t lane = 0; lane < chunks.size(); ++lane) {
      const Chunk& chunk = chunks[lane];
      if (chunk.position == 0) references_.insert_or_assign(chunk.slot, Reference(spec));
      for (size_t row = 0; row < chunk.rows.size() / in_width; ++row) {
        const std::vector<double> expected =
            references_.at(chunk.slot)
                .next(std::span(chunk.rows).subspan(row * in_width, in_width));
        ASSERT_LT(
            relative_error(std::span(results[lane]).subspan(row * out_width, out_width), expected),
            tolerance)
            << spec.shape.value_heads << " heads, lane " << lane << " of " << chunks.size()
            << ", slot " << chunk.slot << ", position " << chunk.position + row;
      }
    }
  }

  // The first slot's sequence takes part in every step. The others pause and start anew at random.
  void check_histories(const std::vector<int>& slots, int steps) {
    std::map<int, int> positions;
    for (int step = 0; step < steps && !HasFatalFailure(); ++step) {
      std::vector<Chunk> chunks;
      for (const int slot : slots) {
        if (slot != slots[0] && random() % 3 == 0) continue;
        if (slot != slots[0] && random() % 40 == 0) positions[slot] = 0;
        chunks.push_back({slot, positions[slot]++, random_rows(1)});
      }
      std::ranges::shuffle(chunks, random);
      check(chunks);
    }
  }

  void check_chunks(const std::vector<int>& sizes) {
    int position = 0;
    for (const int size : sizes) {
      check({{7, 0, random_rows(2)}, {3, position, random_rows(size)}, {0, 0, random_rows(1)}});
      position += size;
    }
  }

  // Runs a sequence in chunks whose sizes cycle through `sizes`, among `others` more lanes.
  Values run_in_chunks(std::span<const float> rows, const std::vector<int>& sizes, int others) {
    const int width = spec.shape.input_width();
    const int total = static_cast<int>(rows.size()) / width;
    Values out;
    for (int position = 0, step = 0; position < total; ++step) {
      const int size = std::min(sizes[step % sizes.size()], total - position);
      const int other_rows = sizes.size() == 1 ? 1 : 2;
      std::vector<Chunk> chunks;
      chunks.reserve(others + 1);
      for (int slot = 0; slot < others; ++slot) {
        chunks.push_back({slot, step * other_rows, random_rows(other_rows)});
      }
      const auto own = rows.subspan(position * width, size * width);
      const int lane = static_cast<int>(random() % (others + 1));
      chunks.insert(chunks.begin() + lane, {others, position, {own.begin(), own.end()}});
      const Values result = layer->run(chunks)[lane];
      out.insert(out.end(), result.begin(), result.end());
      position += size;
    }
    return out;
  }

  Random random{1};
  GatedDeltaSpec spec;
  std::unique_ptr<Layer> layer;

 private:
  std::map<int, Reference> references_;
};

TEST_P(GatedDeltaTest, LanesJoinPauseAndRestart) {
  for (const GatedDeltaShape shape : {GatedDeltaShape{1, 1}, {2, 6}}) {
    make(shape);
    check_histories({39, 0, 17, 4, 22, 5, 31}, 12);
  }
}

TEST_P(GatedDeltaTest, LargeHistoriesHoldOver256Steps) {
  make({2, 6});
  check_histories({39, 0, 17, 4, 22, 5, 31}, 256);
  for (const GatedDeltaShape shape : {GatedDeltaShape{4, 12}, {8, 24}, {16, 48}}) {
    make(shape);
    check_histories({11, 38}, 256);
  }
}

// A back end that pads three lanes to four finds the fourth of the step before in its tables.
TEST_P(GatedDeltaTest, LeavesAbsentSlotsAlone) {
  make({1, 2});
  const auto chunk = [&](int slot, int position) { return Chunk{slot, position, random_rows(1)}; };
  check({chunk(5, 0), chunk(6, 0), chunk(7, 0), chunk(0, 0)});
  check({chunk(5, 1), chunk(6, 1), chunk(7, 1), chunk(0, 1)});
  check({chunk(5, 2), chunk(6, 2), chunk(7, 2)});
  check({chunk(0, 2)});
}

TEST_P(GatedDeltaTest, ReadsChunks) {
  make({1, 2});
  check_chunks({1, 2, 3, 5, 64, 1, 130, 2, 1});
}

TEST_P(GatedDeltaTest, LargeShapesReadChunks) {
  for (const GatedDeltaShape shape : {GatedDeltaShape{4, 12}, {8, 24}, {16, 48}}) {
    make(shape);
    check_chunks({2, 1, 3, 5, 64, 1});
  }
}

TEST_P(GatedDeltaTest, AStartForgetsEvenAStateThatIsNotFinite) {
  make({1, 2});
  layer->run({{3, 0, Values(4 * spec.shape.input_width(), std::nanf(""))}});
  check_chunks({1, 1, 3});
}

TEST_P(GatedDeltaTest, ExtremeGatesDoNotOverflow) {
  GatedDeltaSpec extreme = random_spec(random, {2, 6});
  // With these, a softplus of 100 or 10,000 keeps most of the state, and an infinite one nothing.
  extreme.decay = {-0.1F, -1e-3F, -1e-5F, -1e-3F, -16, 0};
  use(extreme);
  constexpr std::array<float, 8> kGates{-1e4F, -100, -20, 0, 20, 89, 100, 1e4F};
  const auto gate = [&] { return kGates[random() % kGates.size()]; };
  for (int position = 0; position < 40; ++position) {
    Values row = random_rows(1);
    float* z = &row[spec.shape.conv_channels()];
    float* a = z + spec.shape.output_width();
    for (int head = 1; head < 6; ++head) {
      a[head] = gate();
      a[6 + head] = gate();
      z[head * kSize + position] = -200;
    }
    check({{1, position, row}});
  }
}

TEST_P(GatedDeltaTest, BitsDoNotDependOnChunks) {
  make({1, 2});
  const Values rows = random_rows(140);
  const Values whole = run_in_chunks(rows, {140}, 0);
  EXPECT_TRUE(same_bits(whole, run_in_chunks(rows, {1}, 0)));
  EXPECT_TRUE(same_bits(whole, run_in_chunks(rows, {64}, 0)));
  EXPECT_TRUE(same_bits(whole, run_in_chunks(rows, {1, 2, 3, 5, 17, 1, 33}, 2)));
}

TEST_P(GatedDeltaTest, LargeBatchesDoNotChangeBits) {
  for (const GatedDeltaShape shape : {GatedDeltaShape{2, 6}, {16, 48}}) {
    make(shape);
    const Values rows = random_rows(5);
    const Values alone = run_in_chunks(rows, {1}, 0);
    for (const int others : {2, 7, 32}) {
      EXPECT_TRUE(same_bits(alone, run_in_chunks(rows, {1}, others))) << others;
    }
    EXPECT_TRUE(same_bits(alone, run_in_chunks(rows, {1, 3}, 4)));
  }
}

LOCKSTEP_ON_EVERY_TARGET(GatedDeltaTest);

}  // namespace
}  // namespace lockstep::testing
