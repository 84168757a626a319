// What the tests of the Gated DeltaNet op share.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <map>
#include <numeric>

#include "gated_delta_reference.h"
#include "gated_delta_spec.h"
#include "support/targets.h"
#include "support/values.h"

namespace lockstep::testing::gated_delta {

constexpr int kSlots = 40;
constexpr int kUsualRows = 256;  // in a step

using Values = std::vector<float>;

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
  Layer(Device& device, const GatedDeltaSpec& spec, int drafts, int rows = kUsualRows)
      : shape_(spec.shape),
        pages_(divide_up(2 * rows, kPageTokens)),
        backend_(device.open({.rows = rows,
                              .outputs = std::min(rows, kUsualRows),
                              .slots = kSlots,
                              .context = 2 * rows,
                              .pages = static_cast<int>(pages_.size()),
                              .drafts = drafts})),
        in_(backend_->make_rows(rows, shape_.input_width())),
        out_(backend_->make_operand(shape_.output_width())),
        op_(backend_->make_gated_delta(spec)),
        program_(
            backend_->make_program([this](const Step& step) { op_->run(step, *in_, *out_); })) {
    std::iota(pages_.begin(), pages_.end(), 0);
  }

  std::string_view route() const { return op_->route(); }
  bool rounds_prompts() const { return route().ends_with("chunked-gdn"); }

  // The output rows of each chunk. The step has the replies first.
  std::vector<Values> run(const std::vector<Chunk>& chunks) {
    std::vector<size_t> order(chunks.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](size_t i) { return std::pair(!chunks[i].replying, i); });
    Step step;
    Values rows;
    for (const size_t i : order) {
      const Chunk& chunk = chunks[i];
      const int count = static_cast<int>(chunk.rows.size()) / shape_.input_width();
      step.lanes.push_back({chunk.slot, chunk.position, step.rows(), count,
                            std::span(pages_).first(divide_up(chunk.position + count, kPageTokens)),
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
    std::vector<Values> results(chunks.size());
    for (size_t i = 0; i < order.size(); ++i) {
      const auto first = all.begin() + step.lanes[i].first_row * shape_.output_width();
      results[order[i]].assign(first, first + step.lanes[i].rows * shape_.output_width());
    }
    return results;
  }

 private:
  GatedDeltaShape shape_;
  std::vector<int32_t> pages_;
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

  Chunk decode(int slot, int position) { return {slot, position, random_rows(1), true}; }

  // Compares every row with its sequence's reference.
  void check_definition(const Chunk& chunk, const Values& result) {
    SCOPED_TRACE(::testing::Message() << spec.shape.value_heads << " heads, slot " << chunk.slot
                                      << ", position " << chunk.position << ", " << rows_of(chunk)
                                      << " rows, accepted " << chunk.accepted);
    auto& [after, rounded] = references_[chunk.slot];
    after = {chunk.position == 0 ? GatedDeltaReference(spec)
                                 : after.at(std::bit_width(chunk.accepted | 1) - 1)};
    rounded = (rounded && chunk.position > 0) || (!chunk.replying && layer->rounds_prompts());
    std::vector<double> all;
    for (int row = 0; row < rows_of(chunk); ++row) {
      if (chunk.replying && row > 0) after.push_back(after[chunk.tree.parent(row)]);
      const std::vector<double> expected = after.back().next(input(chunk, row));
      ASSERT_LT(relative_error(output(result, row), expected), row_tolerance(expected, rounded))
          << "row " << row;
      all.insert(all.end(), expected.begin(), expected.end());
    }
    if (rounded && rows_of(chunk) >= 16) {
      ASSERT_LT(relative_error(result, all), prompt_tolerance);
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
  double prompt_tolerance = 1.5e-3;  // of ops/gated_delta.h

 private:
  struct Reference {
    // After the committed rows of the slot's last step, and after each draft.
    std::vector<GatedDeltaReference> after;
    bool rounded = false;  // the state has passed through a prompt's own arithmetic
  };

  double row_tolerance(const std::vector<double>& expected, bool rounded) const {
    // What the operand's rounding allows: 8 bits in blocks of 32, or FP16.
    if (!rounded) return GetParam().cuda ? 5e-4 : 1.3e-2;
    // A row in which q.k nearly cancels is small, but has the error of a usual one.
    const double squares =
        std::inner_product(expected.begin(), expected.end(), expected.begin(), 0.0);
    const double usual_squares = 0.25 * static_cast<double>(expected.size());
    return 4 * prompt_tolerance * std::sqrt(std::max(1.0, usual_squares / squares));
  }

  std::map<int, Reference> references_;  // for each slot
};

}  // namespace lockstep::testing::gated_delta
