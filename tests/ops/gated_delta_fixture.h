// What the tests of the Gated DeltaNet op share.
#pragma once

#include <array>
#include <bit>
#include <cmath>
#include <map>

#include "gated_delta_reference.h"
#include "support/targets.h"
#include "support/values.h"

namespace lockstep::testing::gated_delta {

constexpr int kSize = GatedDeltaShape::kHeadSize;
constexpr int kTaps = GatedDeltaShape::kConvTaps;

constexpr Capacity capacity(int drafts) {
  return {.rows = 256, .outputs = 256, .slots = 40, .context = 512, .pages = 8, .drafts = drafts};
}
constexpr Capacity kCapacity = capacity(0);

using Values = std::vector<float>;

inline GatedDeltaSpec random_spec(Random& random, GatedDeltaShape shape) {
  GatedDeltaSpec spec{shape,
                      normal_values(random, shape.conv_channels() * kTaps, 0.5F),
                      normal_values(random, shape.value_heads, 1.5F, -3),
                      normal_values(random, shape.value_heads),
                      {normal_values(random, kSize, 0.2F, 1), 1e-6F}};
  for (float& decay : spec.decay) decay = -std::exp(decay);
  return spec;
}

struct Chunk {
  int slot;
  int position;
  Values rows;
  bool replying = false;
  Tree tree{};
  RowSet accepted = 0;
};

// The op, with all that it needs to run.
class Layer {
 public:
  Layer(Device& device, const GatedDeltaSpec& spec, int drafts)
      : shape_(spec.shape),
        backend_(device.open(capacity(drafts))),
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
      step.lanes.push_back({chunk.slot, chunk.position, step.rows(), count,
                            std::span(kPages).first(divide_up(chunk.position + count, kPageTokens)),
                            chunk.replying, chunk.tree, chunk.accepted});
      for (int row = 0; chunk.replying && row < count; ++row) {
        step.outputs.push_back(
            {step.rows() + row, chunk.slot, step.lanes.back().position_of(row) + 1});
      }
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

class Fixture : public DeviceTest {
 protected:
  void make(GatedDeltaShape shape, int drafts = 0) { use(random_spec(random, shape), drafts); }
  void use(GatedDeltaSpec new_spec, int drafts = 0) {
    references_.clear();
    spec = std::move(new_spec);
    layer = std::make_unique<Layer>(device(), spec, drafts);
  }

  Values random_rows(int count) { return normal_values(random, count * spec.shape.input_width()); }

  int rows_of(const Chunk& chunk) const {
    return static_cast<int>(chunk.rows.size()) / spec.shape.input_width();
  }
  std::span<const float> input(const Chunk& chunk, size_t row) const {
    return std::span(chunk.rows).subspan(row * spec.shape.input_width(), spec.shape.input_width());
  }
  std::span<const float> output(const Values& result, size_t row) const {
    return std::span(result).subspan(row * spec.shape.output_width(), spec.shape.output_width());
  }

  // Compares every row with its sequence's reference.
  void check_definition(const Chunk& chunk, const Values& result) {
    // What the operand's rounding allows: 8 bits in blocks of 32, or FP16.
    const double tolerance = GetParam().cuda ? 5e-4 : 1.3e-2;
    std::vector<GatedDeltaReference>& after = references_[chunk.slot];
    after = {chunk.position == 0 ? GatedDeltaReference(spec)
                                 : after.at(std::bit_width(chunk.accepted | 1) - 1)};
    for (int row = 0; row < rows_of(chunk); ++row) {
      if (chunk.replying && row > 0) after.push_back(after[chunk.tree.parent(row)]);
      ASSERT_LT(relative_error(output(result, row), after.back().next(input(chunk, row))),
                tolerance)
          << spec.shape.value_heads << " heads, slot " << chunk.slot << ", position "
          << chunk.position << ", row " << row << " of " << rows_of(chunk) << ", accepted "
          << chunk.accepted;
    }
  }

  void check(const std::vector<Chunk>& chunks) {
    const std::vector<Values> results = layer->run(chunks);
    for (size_t lane = 0; lane < chunks.size(); ++lane) {
      SCOPED_TRACE(::testing::Message() << "lane " << lane << " of " << chunks.size());
      check_definition(chunks[lane], results[lane]);
    }
  }

  Random random{1};
  GatedDeltaSpec spec;
  std::unique_ptr<Layer> layer;

 private:
  // For each slot, after the committed rows of its last step and after each draft.
  std::map<int, std::vector<GatedDeltaReference>> references_;
};

}  // namespace lockstep::testing::gated_delta
