#include <algorithm>
#include <cmath>
#include <numeric>

#include "formats/codec.h"
#include "hyper_connection_spec.h"
#include "support/targets.h"

namespace lockstep::testing {
namespace {

using Values = std::vector<float>;
using Exact = std::vector<double>;

constexpr Capacity kCapacity{
    .rows = 192, .outputs = 64, .slots = 8, .context = 192, .pages = 3, .drafts = kMaxDrafts};
constexpr int32_t kPages[] = {0, 1, 2};

enum Call { kStart, kRun, kRead, kWriteAndRead, kCalls };

template <class T>
struct State {
  std::vector<T> streams, gates, x, mean;
};

struct Inputs {
  Values branch, streams, gates;
};

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

Exact product(const Values& weights, const Exact& x) {
  Exact out(weights.size() / x.size());
  for (size_t i = 0; i < out.size(); ++i) {
    out[i] = std::inner_product(x.begin(), x.end(), &weights[i * x.size()], 0.0);
  }
  return out;
}

// The header's definition, in FP64.
State<double> define(const HyperConnectionSpec& spec, Call call, const Inputs& in) {
  const auto [n, width, rank] = spec.shape;
  const Values down = decode(spec.down);
  const Values up = decode(spec.up);
  const Values inject = spec.inject ? decode(*spec.inject) : Values{};
  State<double> out{.streams = {in.streams.begin(), in.streams.end()},
                    .gates = {in.gates.begin(), in.gates.end()},
                    .x = Exact(in.branch.size()),
                    .mean = Exact(in.branch.size())};
  for (size_t row = 0; row < in.branch.size() / width; ++row) {
    Exact y;
    for (int s = 0; s < n; ++s) {
      double* stream = &out.streams[(row * n + s) * width];
      const double weight = call == kRead ? 0 : 2 * sigmoid(out.gates[row * n + s] / n);
      for (int c = 0; c < width; ++c) {
        const double b = in.branch[row * width + c];
        stream[c] = call == kStart ? b : stream[c] + weight * b;
        out.mean[row * width + c] += stream[c] / n;
      }
      const double squares = std::inner_product(stream, stream + width, stream, 0.0);
      for (int c = 0; c < width; ++c) {
        y.push_back(spec.norm.gain[y.size()] * stream[c] /
                    std::sqrt(squares / width + spec.norm.epsilon));
      }
    }
    Exact low = product(down, y);
    for (double& value : low) value = value / n * sigmoid(value / n);
    const Exact m = product(up, low);
    for (size_t i = 0; i < y.size(); ++i)
      out.x[row * width + i % width] += sigmoid(m[i]) * y[i] / n;
    std::ranges::copy(product(inject, y), &out.gates[row * n]);
  }
  return out;
}

// Replies of up to a whole tree each, and then a prompt.
Step make_step(int replies, int rows) {
  Step step;
  while (step.rows() < rows) {
    const bool replying = step.rows() < replies;
    const int count = replying ? std::min(kMaxTreeRows, replies - step.rows()) : rows - replies;
    const int slot = static_cast<int>(step.lanes.size());
    step.lanes.push_back({slot, 1, step.rows(), count, kPages, replying});
    for (int i = 0; replying && i < count; ++i)
      step.outputs.push_back({step.rows() + i, slot, i + 2});
    step.tokens.resize(step.rows() + count);
  }
  return step;
}

class HyperConnectionTest : public DeviceTest {
 protected:
  void make(StreamShape shape, DType type, std::optional<DType> inject) {
    if (!backend_) backend_ = device().open(kCapacity);
    spec = random_hyper_connection(random, shape, type, inject);
    op_ = backend_->make_hyper_connection(spec);
    branch_ = backend_->make_rows(kCapacity.rows, shape.width);
    mean_ = backend_->make_rows(kCapacity.rows, shape.width);
    streams_ = backend_->make_rows(kCapacity.rows, shape.values());
    gates_ = backend_->make_rows(kCapacity.rows, shape.count);
    x_ = backend_->make_operand(shape.width);
    for (int call = 0; call < kCalls; ++call) {
      programs_[call] = backend_->make_program([this, call](const Step& step) {
        const Streams streams{*streams_, *gates_};
        if (call == kStart) op_->start(step, *branch_, streams, *x_);
        if (call == kRun) op_->run(step, *branch_, streams, *x_);
        if (call == kWriteAndRead) op_->write(step, *branch_, streams);
        if (call >= kRead) op_->read(step, streams, *x_);
        op_->average(step, *streams_, *mean_);
      });
    }
  }

  // Each stream has a size of its own.
  Inputs random_inputs(int rows) {
    const StreamShape& shape = spec.shape;
    Inputs in{normal_values(random, rows * shape.width),
              normal_values(random, rows * shape.values()),
              normal_values(random, rows * shape.count, 4)};
    for (size_t i = 0; i < in.streams.size(); ++i) in.streams[i] *= 1 << i / shape.width % 3 * 2;
    return in;
  }

  State<float> run(Call call, const Inputs& in, int replies) {
    const int rows = static_cast<int>(in.branch.size()) / spec.shape.width;
    const auto write = [&](Rows& to, Values values) {
      values.resize(values.size() / rows * kCapacity.rows, std::nanf(""));
      to.write(values);
    };
    write(*branch_, in.branch);
    write(*streams_, in.streams);
    write(*gates_, in.gates);
    programs_[call]->run(make_step(replies, rows));
    return {streams_->read(rows), gates_->read(rows), x_->read(rows), mean_->read(rows)};
  }

  void check(Call call, int replies, int rows) {
    SCOPED_TRACE(::testing::Message() << traits(spec.down.type).name << ", " << spec.shape.count
                                      << " x " << spec.shape.width << ", call " << call << ", "
                                      << replies << " of " << rows << " rows reply");
    const Inputs in = random_inputs(rows);
    const State<float> got = run(call, in, replies);
    const State<double> expected = define(spec, call, in);
    // What rounding the operands allows: to FP16, to 8 bits, or not at all.
    const bool plain = traits(spec.down.type).block_values == 1;
    const double tolerance = GetParam().cuda ? 1e-3 : plain ? 1e-5 : 1.3e-2;
    EXPECT_LT(relative_error(got.streams, expected.streams), 1e-6);
    EXPECT_LT(relative_error(got.mean, expected.mean), 1e-6);
    EXPECT_LT(relative_error(got.gates, expected.gates), tolerance);
    EXPECT_LT(relative_error(got.x, expected.x), tolerance);
  }

  Random random{1};
  HyperConnectionSpec spec;

 private:
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<HyperConnection> op_;
  std::unique_ptr<Rows> branch_, mean_, streams_, gates_;
  std::unique_ptr<Operand> x_;
  std::unique_ptr<Program> programs_[kCalls];
};

TEST_P(HyperConnectionTest, EveryCallMatchesTheDefinition) {
  make({4, 96, 16}, DType::kBF16, DType::kBF16);
  for (const Call call : {kStart, kRun, kRead, kWriteAndRead}) check(call, 3, 7);
  check(kRun, 0, 70);
  check(kRun, 37, 37);
}

TEST_P(HyperConnectionTest, AReadWithoutInjectLeavesTheGates) {
  make({4, 64, 32}, DType::kF32, {});
  const Inputs in = random_inputs(5);
  EXPECT_TRUE(same_bits(run(kRun, in, 2).gates, in.gates));
  check(kRun, 2, 5);
}

TEST_P(HyperConnectionTest, TakesAnyShape) {
  for (const StreamShape shape :
       {StreamShape{1, 32, 1}, {3, 160, 127}, {8, 32, 300}, {2, 1056, 20}, {1, 4128, 2}}) {
    make(shape, DType::kF16, DType::kF32);
    check(kRun, 5, 9);
  }
}

TEST_P(HyperConnectionTest, TakesAnyType) {
  for (const TypeTraits& type : kTypes) {
    if (type.rotated) continue;
    make({4, 64, 256}, type.type, type.type == DType::kQ8_0 ? DType::kBF16 : type.type);
    check(kRun, 5, 6);
  }
}

TEST_P(HyperConnectionTest, LargeShapeMatchesTheDefinition) {
  for (const DType type : {DType::kBF16, DType::kQ8_0}) {
    make({4, 2560, 320}, type, type);
    check(kRun, 3, 5);
  }
}

TEST_P(HyperConnectionTest, ARunGivesTheBitsOfAWriteAndARead) {
  make({4, 64, 32}, DType::kQ8_0, DType::kQ8_0);
  const Inputs in = random_inputs(9);
  const State<float> fused = run(kRun, in, 4);
  const State<float> apart = run(kWriteAndRead, in, 4);
  EXPECT_TRUE(same_bits(fused.streams, apart.streams));
  EXPECT_TRUE(same_bits(fused.gates, apart.gates));
  EXPECT_TRUE(same_bits(fused.x, apart.x));
}

// The row is the step's last, or its last reply. Steps of 19 and 22 replies share a recording.
TEST_P(HyperConnectionTest, OtherRowsDoNotChangeBits) {
  make({4, 544, 32}, DType::kBF16, DType::kBF16);
  const Inputs own = random_inputs(1);
  const auto run_at = [&](int row, int replies, int rows) {
    Inputs in = random_inputs(rows);
    for (const auto part : {&Inputs::branch, &Inputs::streams, &Inputs::gates}) {
      std::ranges::copy(own.*part, &(in.*part)[row * (own.*part).size()]);
    }
    const State<float> got = run(kRun, in, replies);
    Values all;
    for (const Values* part : {&got.streams, &got.gates, &got.x}) {
      const size_t width = part->size() / rows;
      all.insert(all.end(), part->begin() + row * width, part->begin() + (row + 1) * width);
    }
    return all;
  };
  const Values reply = run_at(0, 1, 1);
  for (const auto& [replies, rows] : {std::pair{1, 1}, {19, 19}, {22, 22}, {10, 14}}) {
    EXPECT_TRUE(same_bits(reply, run_at(replies - 1, replies, rows))) << replies << " of " << rows;
  }
  const Values prompt = run_at(0, 0, 1);
  for (const auto& [replies, rows] : {std::pair{0, 7}, {3, 4}, {2, 140}}) {
    EXPECT_TRUE(same_bits(prompt, run_at(rows - 1, replies, rows))) << replies << " of " << rows;
  }
}

LOCKSTEP_ON_EVERY_TARGET(HyperConnectionTest);

}  // namespace
}  // namespace lockstep::testing
