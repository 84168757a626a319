#include "sidecar/self_check.h"

#include <cmath>
#include <random>
#include <vector>

#include "base/error.h"

namespace lockstep::sidecar {
namespace {

// Of a head's output in the Euclidean norm, and of its log-sum. FP16 costs a tenth of this, and one
// key too many or too few costs ten times as much.
constexpr double kTolerance = 5e-3;
constexpr int kRowStride = 37;  // of those that are compared, from the last

// The counts differ between the trials, lie off every tile's edge, and fit the least limits.
struct Trial {
  int first_row, rows, keys;
  bool causal;
};
constexpr Trial kCausalTrial{0, 149, 421, true};
constexpr Trial kWholeTrial{3, 75, 203, false};

using Halves = std::vector<uint16_t>;

// Of deviation 1, and then zeros.
Halves random_halves(std::minstd_rand& random, size_t count, size_t size) {
  std::uniform_real_distribution<float> uniform(-std::sqrt(3.0F), std::sqrt(3.0F));
  Halves halves(size);
  for (size_t i = 0; i < count; ++i) halves[i] = float_to_f16(uniform(random));
  return halves;
}

class Check {
 public:
  Check(Session& session, Memory& memory, const Trial& trial)
      : shape_(session.shape()),
        trial_(trial),
        limit_rows_(session.limits().rows),
        scale_(1 / std::sqrt(static_cast<float>(shape_.head_size))) {
    std::minstd_rand random(trial.keys);
    const size_t width = shape_.query_heads * shape_.head_size;
    const size_t key_width = shape_.kv_heads * shape_.head_size;
    const size_t padded = round_up(trial.keys, LOCKSTEP_SIDECAR_TILE) * key_width;
    queries_ = random_halves(random, trial.rows * width, trial.rows * width);
    keys_ = random_halves(random, trial.keys * key_width, padded);
    values_ = random_halves(random, trial.keys * key_width, padded);
    out_.assign(queries_.size(), float_to_f16(NAN));
    log_sums_.assign(shape_.query_heads * limit_rows_, NAN);

    const Buffers& buffers = session.buffers();
    const auto upload = [&]<class T>(T* to, const std::vector<T>& from) {
      memory.copy(to, from.data(), from.size() * sizeof(T));
    };
    upload(buffers.row_count, {trial.rows});
    upload(buffers.key_count, {trial.keys});
    upload(buffers.queries + trial.first_row * width, queries_);
    upload(buffers.keys, keys_);
    upload(buffers.values, values_);
    upload(buffers.out, out_);
    upload(buffers.log_sums, log_sums_);
    session.attend(trial.first_row, trial.rows, trial.keys, trial.causal, scale_);
    memory.copy(out_.data(), buffers.out, out_.size() * sizeof(uint16_t));
    memory.copy(log_sums_.data(), buffers.log_sums, log_sums_.size() * sizeof(float));
  }

  void compare(int row, int head) const {
    const int size = shape_.head_size;
    const int kv_head = head / (shape_.query_heads / shape_.kv_heads);
    const int seen = trial_.causal ? row + 1 + trial_.keys - trial_.rows : trial_.keys;
    const size_t own = (row * shape_.query_heads + head) * size;
    double total = 0;
    std::vector<double> sums(size);
    for (int key = 0; key < seen; ++key) {
      const size_t other = (key * shape_.kv_heads + kv_head) * size;
      double score = 0;
      for (int i = 0; i < size; ++i) {
        score += f16_to_float(queries_[own + i]) * f16_to_float(keys_[other + i]);
      }
      const double weight = std::exp(scale_ * score);
      total += weight;
      for (int i = 0; i < size; ++i) sums[i] += weight * f16_to_float(values_[other + i]);
    }

    double squares = 0;
    double error_squares = 0;
    for (int i = 0; i < size; ++i) {
      squares += std::pow(sums[i] / total, 2);
      error_squares += std::pow(f16_to_float(out_[own + i]) - sums[i] / total, 2);
    }
    const auto expect_small = [&](double error, const char* what) {
      if (error <= kTolerance) return;
      fail("it failed the self-check: in {} attention, the {} of row {}, head {} is off by {:.2g}",
           trial_.causal ? "causal" : "non-causal", what, row, head, error);
    };
    expect_small(std::sqrt(error_squares / squares), "output");
    expect_small(std::abs(log_sums_[head * limit_rows_ + row] - std::log(total)), "log-sum");
  }

 private:
  Shape shape_;
  Trial trial_;
  int limit_rows_;
  float scale_;
  Halves queries_, keys_, values_, out_;
  std::vector<float> log_sums_;
};

}  // namespace

void self_check(Session& session, Memory& memory) {
  for (const Trial& trial : {kCausalTrial, kWholeTrial}) {
    const Check check(session, memory, trial);
    for (int row = trial.rows - 1; row >= 0; row -= kRowStride) {
      for (int head = 0; head < session.shape().query_heads; ++head) check.compare(row, head);
    }
  }
}

}  // namespace lockstep::sidecar
