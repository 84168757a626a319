// A layer of attention on a back end, and sequences that run through it as prompts or as replies.
#pragma once

#include <algorithm>
#include <numeric>

#include "ops/attention_reference.h"
#include "ops/backend.h"

namespace lockstep::testing::attention {

inline constexpr Capacity kLayerCapacity{
    .rows = 128, .outputs = 1, .slots = 16, .context = 8192, .pages = 96, .drafts = kMaxDrafts};

struct Sequence {
  int start = 0;  // the position of the first input; its pages already hold those before
  std::vector<int32_t> pages;
  std::vector<float> inputs;
  std::vector<float> outputs;  // so far
  bool replies = false;        // its rows come as chains that are wholly accepted, not as a prompt
  std::vector<int> horizons;   // the last key of each output's row
};

struct Piece {
  Sequence* sequence;
  int rows;
};

// One layer on a back end, beside its reference.
class Layer {
 public:
  Layer(Device& device, const AttentionSpec& spec, const Capacity& capacity = kLayerCapacity)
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
    for (int position = start; position < length; ++position) {
      reference_.avoid_ties(&inputs[size_t(position - start) * shape_.input_width()], position);
    }
    Sequence made{start, {past.begin(), past.begin() + start / kPageTokens}, std::move(inputs), {}};
    while (std::ssize(made.pages) * kPageTokens < length) {
      made.pages.push_back(free_pages_.at(taken_pages_++));
    }
    return made;
  }

  // The same, of random rows.
  Sequence sequence(Random& random, int rows, std::span<const int32_t> past = {}, int start = 0) {
    return sequence(attention_rows(random, shape_, rows), past, start);
  }

  // Full pages, each written as a sequence of its own. They give a long past in linear time.
  std::vector<int32_t> fill_pages(Random& random, int count) {
    std::vector<int32_t> pages;
    for (int page = 0; page < count; ++page) {
      Sequence each = sequence(random, kPageTokens);
      finish(each);
      pages.push_back(each.pages[0]);
    }
    return pages;
  }

  void free_all_pages() { taken_pages_ = 0; }

  // A chain stays in its pages as it is, so no reply needs to name its accepted drafts.
  void step(std::vector<Piece> pieces) {
    std::ranges::partition(pieces, [](const Piece& piece) { return piece.sequence->replies; });
    Step step;
    std::vector<float> inputs;
    const int width = shape_.input_width();
    for (const auto& [sequence, rows] : pieces) {
      const int position = sequence->start + rows_done(*sequence);
      float* first = &sequence->inputs[size_t(rows_done(*sequence)) * width];
      step.lanes.push_back(
          {.slot = static_cast<int>(step.lanes.size()),
           .position = position,
           .first_row = step.rows(),
           .rows = rows,
           .pages = std::span(sequence->pages).first(divide_up(position + rows, kPageTokens)),
           .replying = sequence->replies});
      step.tokens.resize(step.rows() + rows);
      for (int i = 0; i < rows; ++i) {
        reference_.store(first + i * width, position + i, sequence->pages);
        reference_.indexer().avoid_close_picks(first + i * width, position + i, sequence->pages);
        sequence->horizons.push_back(position +
                                     (shape_.causal || sequence->replies ? i : rows - 1));
      }
      inputs.insert(inputs.end(), first, first + rows * width);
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
      step({{&sequence, std::min(most_rows(sequence), capacity_.rows)}});
    }
  }

  // Steps of random lanes in random order, with single rows and chunks, until all have ended.
  // With a `grid`, prompts are cut only at its multiples.
  void finish_together(Random& random, std::vector<Sequence>& sequences, int longest_chunk,
                       int grid = 1) {
    std::vector<Sequence*> open;
    open.reserve(sequences.size());
    for (Sequence& sequence : sequences) open.push_back(&sequence);
    while (!open.empty()) {
      std::ranges::shuffle(open, random);
      const size_t lanes = 1 + random() % open.size();
      std::vector<Piece> pieces;
      for (int room = capacity_.rows; pieces.size() < lanes && room >= grid;) {
        Sequence* sequence = open[pieces.size()];
        const int wanted = random() % 2 == 0 ? 1 : 1 + static_cast<int>(random() % longest_chunk);
        const int unit = sequence->replies ? 1 : grid;
        pieces.push_back({sequence, std::min({round_up(wanted, unit), room / unit * unit,
                                              most_rows(*sequence)})});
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
    std::vector<std::vector<double>> expected;
    const int last = rows_done(sequence) - 1;
    for (int row = last; row >= 0; row -= stride) {
      expected.push_back(reference_.attend(input(sequence, row), sequence.start + row,
                                           sequence.pages, sequence.horizons[row]));
    }
    ASSERT_LE(std::ssize(expected), capacity_.rows);
    for (int i = 0; const double allowance : operand_allowances(*out_, expected)) {
      const int row = last - i * stride;
      const auto got = std::span(sequence.outputs).subspan(row * width, width);
      ASSERT_LT(relative_error(got, expected[i++]), tolerance + allowance)
          << "at position " << sequence.start + row
          << (sequence.replies ? " of a reply" : " of a prompt");
    }
  }

 private:
  int most_rows(const Sequence& sequence) const {
    return std::min(rows_left(sequence), sequence.replies ? capacity_.drafts + 1 : capacity_.rows);
  }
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

}  // namespace lockstep::testing::attention
