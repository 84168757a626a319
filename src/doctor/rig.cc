#include "doctor/rig.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "formats/encoder.h"

namespace lockstep::doctor {
namespace {

constexpr Capacity kCapacity{
    .rows = 256, .outputs = 32, .slots = 2, .context = 256, .pages = 8, .drafts = kMaxDrafts};
constexpr std::array<int32_t, 4> kPages[] = {{5, 0, 3, 6}, {2, 7, 1, 4}};  // of each slot
// Encoding is slow, so a matrix is drawn from the blocks of so many values.
constexpr size_t kPoolValues = 8192;

// Lanes that go on where their slots stopped. A reply accepts the path to its last row.
class Script {
 public:
  Script& step() {
    steps_.emplace_back();
    return *this;
  }

  Script& prompt(int slot, int rows) {
    add(slot, rows);
    positions_[slot] += rows;
    return *this;
  }

  Script& reply(int slot, int rows, Tree tree = {}) {
    Lane& lane = add(slot, rows);
    lane.replying = true;
    lane.tree = tree;
    lane.accepted = std::exchange(accepted_[slot], tree.path(rows - 1));
    for (int row = 0; row < rows; ++row) {
      steps_.back().outputs.push_back({lane.first_row + row, slot, lane.position_of(row) + 1});
    }
    positions_[slot] += 1 + std::popcount(accepted_[slot]);
    return *this;
  }

  const std::vector<Step>& steps() const { return steps_; }

 private:
  Lane& add(int slot, int rows) {
    Step& step = steps_.back();
    const auto pages =
        std::span(kPages[slot]).first(divide_up(positions_[slot] + rows, kPageTokens));
    step.lanes.push_back({slot, positions_[slot], step.rows(), rows, pages});
    step.tokens.resize(step.rows() + rows);
    return step.lanes.back();
  }

  std::vector<Step> steps_;
  std::array<int, kCapacity.slots> positions_{};
  std::array<RowSet, kCapacity.slots> accepted_{};
};

std::vector<Step> usual_steps() {
  Tree tree;
  tree.set_parent(3, 1);
  Script script;
  script.step().prompt(0, 128).prompt(1, 57);
  script.step().reply(1, 1).prompt(0, 37);
  for (int i = 0; i < 2; ++i) script.step().reply(0, 1).reply(1, 1);
  for (int i = 0; i < 2; ++i) script.step().reply(1, 6, tree).reply(0, 5, tree);
  script.step().reply(0, 9).reply(1, 10);
  return script.steps();
}

}  // namespace

Rig::Rig(Device& device) : backend_(device.open(kCapacity)) {}

Port<Rows> Rig::rows(int width) { return {backend_->make_rows(kCapacity.rows, width), width}; }
Port<Operand> Rig::operand(int width) { return {backend_->make_operand(width), width}; }

std::vector<float> Rig::normal(size_t count, float deviation, float mean) {
  std::normal_distribution<float> distribution(mean, deviation);
  std::vector<float> values(count);
  std::ranges::generate(values, [&] { return distribution(random_); });
  return values;
}

Tensor Rig::weights(DType type, int rows, int columns) {
  const std::vector<float> values = normal(kPoolValues, 1 / std::sqrt(static_cast<float>(columns)));
  std::vector<std::byte> pool(TensorInfo{type, 1, kPoolValues}.size_bytes());
  if (type == DType::kF16) {
    std::ranges::transform(values, reinterpret_cast<uint16_t*>(pool.data()), float_to_f16);
  } else if (!encode(type, values, pool)) {
    fail("cannot make weights of the type {}", traits(type).name);
  }
  const TensorInfo info{type, rows, columns};
  const size_t block = traits(type).block_bytes;
  const auto bytes = std::make_shared<std::vector<std::byte>>(info.size_bytes());
  for (size_t at = 0; at < bytes->size(); at += block) {
    std::copy_n(&pool[random_() % (pool.size() / block) * block], block, &(*bytes)[at]);
  }
  return {info, *bytes, bytes};
}

void Rig::run(const Job& job) { run(job, usual_steps()); }

void Rig::run(const Job& job, std::span<const Step> steps) {
  const size_t first = readings_.outputs.size();
  for (const End& output : job.outputs) {
    readings_.outputs.push_back({job.name, std::string(job.op.route()), output.width});
  }
  const auto program = backend_->make_program(job.pass);
  for (const Step& step : steps) {
    for (const End& input : job.inputs) {
      std::vector<float> values = normal(static_cast<size_t>(step.rows()) * input.width);
      // FP16 holds these, so every back end picks the same experts.
      for (float& value : values) value = std::round(value * 128) / 128;
      for (const Lane& lane : step.lanes) {
        for (int row = 0; job.adjust && row < lane.rows; ++row) {
          const size_t start = static_cast<size_t>(lane.first_row + row) * input.width;
          job.adjust(lane.position_of(row), std::span(values).subspan(start, input.width));
        }
      }
      input.data.write(values);
    }
    program->run(step);
    readings_.launches += backend_->launches();
    for (size_t i = 0; i < job.outputs.size(); ++i) {
      const std::vector<float> values = job.outputs[i].data.read(step.rows());
      std::vector<float>& all = readings_.outputs[first + i].values;
      all.insert(all.end(), values.begin(), values.end());
    }
  }
}

}  // namespace lockstep::doctor
