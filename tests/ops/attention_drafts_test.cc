// Rounds of drafts, beside a second layer that decodes every path one token at a time.
#include <bit>

#include "ops/attention_reference.h"
#include "ops/kv_cache.h"
#include "support/targets.h"

namespace lockstep::testing {
namespace {

constexpr int kOwnPages = 5;  // of each slot

// A layer on a back end. Its pages begin full of NaN.
class Cache {
 public:
  Cache(Device& device, const AttentionSpec& spec, const Capacity& capacity)
      : poison_(spec.shape.page_bytes(), std::byte{0xFF}),
        backend_(device.open(capacity)),
        attention_(backend_->make_attention(spec)),
        in_(backend_->make_rows(capacity.rows, spec.shape.input_width())),
        out_(backend_->make_operand(spec.shape.output_width())),
        run_(backend_->make_program([this](const Step& s) { attention_->run(s, *in_, *out_); })),
        store_(backend_->make_program([this](const Step& s) { attention_->store(s, *in_); })) {
    for (int page = 0; page < capacity.pages; ++page) {
      cache_of(*attention_).restore_page(page, poison_);
    }
  }

  std::vector<float> run(const Step& step, std::span<const float> inputs) {
    in_->write(inputs);
    run_->run(step);
    return out_->read(step.rows());
  }
  void store(const Step& step, std::span<const float> inputs) {
    in_->write(inputs);
    store_->run(step);
  }

  std::vector<std::byte> bytes(int32_t page) const {
    std::vector<std::byte> saved(poison_.size());
    cache_of(*attention_).save_page(page, saved);
    return saved;
  }
  void move_page(int32_t from, int32_t to) {
    cache_of(*attention_).restore_page(to, bytes(from));
    cache_of(*attention_).restore_page(from, poison_);
  }

  Operand& out() { return *out_; }

 private:
  std::vector<std::byte> poison_;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Attention> attention_;
  std::unique_ptr<Rows> in_;
  std::unique_ptr<Operand> out_;
  std::unique_ptr<Program> run_;
  std::unique_ptr<Program> store_;
};

Step plain_step(int position, int rows, std::span<const int32_t> pages) {
  Step step;
  step.tokens.resize(rows);
  step.lanes.push_back({.position = position, .rows = rows, .pages = pages});
  return step;
}

enum class Drafts { kNone, kChains, kTrees };

// A sequence for each slot. All begin with the same few pages, over and over.
class Rounds {
 public:
  Rounds(Device& device, const AttentionSpec& spec, const std::vector<int>& starts, int context)
      : shape_(spec.shape),
        slots_(static_cast<int>(starts.size())),
        capacity_{.rows = 512,
                  .outputs = 1,
                  .slots = slots_ + 1,
                  .context = context,
                  .pages = kPastPages + (slots_ + 1) * kOwnPages + 1,
                  .drafts = kMaxDrafts},
        reference_(spec, capacity_.pages),
        drafting_(device, spec, capacity_),
        decoding_(device, spec, capacity_) {
    for (int32_t page = 0; page < kPastPages; ++page) fill({&page, 1}, 0, kPageTokens);
    for (const int start : starts) {
      const Sequence& sequence = sequences_.emplace_back(begin_sequence(start));
      fill(sequence.pages, start - start % kPageTokens, start % kPageTokens);
    }
    prompt_ = begin_sequence(0);
  }

  // Every sequence that has room brings a reply. A prompt's chunk may lie before them.
  void round(Drafts drafts, int chunk = 0) {
    Step step;
    if (chunk > 0) {
      step.lanes.push_back({.slot = slots_, .rows = chunk, .pages = prompt_.pages});
      step.tokens.resize(chunk);
    }
    std::vector<int> slots(slots_);
    std::iota(slots.begin(), slots.end(), 0);
    std::ranges::shuffle(slots, random_);
    for (const int slot : slots) add_reply(step, slot, drafts);
    if (step.lanes.empty()) return;
    const std::vector<float> inputs = attention_rows(random_, shape_, step.rows());
    const std::vector<float> outputs = drafting_.run(step, inputs);
    for (const Lane& lane : step.lanes) {
      if (lane.replying) {
        expect_decoded(lane, 0, inputs, outputs);
        accept(lane, inputs);
      } else {
        const auto own = std::span(inputs).first(size_t(chunk) * shape_.input_width());
        const std::vector<float> alone = decoding_.run(plain_step(0, chunk, prompt_.pages), own);
        EXPECT_TRUE(same_bits(std::span(outputs).first(alone.size()), alone)) << "in the chunk";
      }
    }
  }

  // A chunk takes each sequence to a page's end: by run() in one layer and store() in the other.
  void expect_equal_pages() {
    for (int slot = 0; slot < slots_; ++slot) {
      const Sequence& sequence = sequences_[slot];
      const int end = std::min(round_up(sequence.position + 1, kPageTokens), capacity_.context);
      if (const int rows = end - sequence.position; rows > 0) {
        const std::vector<float> inputs = attention_rows(random_, shape_, rows);
        decoding_.store(plain_step(sequence.position, rows, sequence.pages), inputs);
        Step step = plain_step(sequence.position, rows, sequence.moved_pages);
        step.lanes[0].slot = slot;
        step.lanes[0].accepted = sequence.accepted;
        drafting_.run(step, inputs);
      }
      for (int page = sequence.first_own; page < end / kPageTokens; ++page) {
        EXPECT_TRUE(drafting_.bytes(sequence.moved_pages[page]) ==
                    decoding_.bytes(sequence.pages[page]))
            << "slot " << slot << ", page " << page;
      }
    }
  }

  int off_trunk_commits() const { return off_trunk_commits_; }

 private:
  static constexpr int kPastPages = 5;

  struct Sequence {
    int position = 0;
    int first_own = 0;
    RowSet accepted = 0;
    std::vector<int32_t> pages;        // in the decoding layer and the reference
    std::vector<int32_t> moved_pages;  // in the drafting layer
  };

  Sequence begin_sequence(int start) {
    Sequence sequence{.position = start, .first_own = start / kPageTokens};
    sequence.pages.resize(sequence.first_own + kOwnPages);
    for (int page = 0; int32_t& id : sequence.pages) {
      id = page++ < sequence.first_own ? static_cast<int>(random_() % kPastPages) : free_page_++;
    }
    sequence.moved_pages = sequence.pages;
    return sequence;
  }

  void fill(std::span<const int32_t> pages, int position, int rows) {
    if (rows == 0) return;
    const std::vector<float> inputs = attention_rows(random_, shape_, rows);
    drafting_.store(plain_step(position, rows, pages), inputs);
    decoding_.store(plain_step(position, rows, pages), inputs);
    for (int row = 0; row < rows; ++row) {
      reference_.store(input(inputs, row).data(), position + row, pages);
    }
  }

  std::span<const float> input(std::span<const float> inputs, size_t row) const {
    return inputs.subspan(row * shape_.input_width(), shape_.input_width());
  }

  void add_reply(Step& step, int slot, Drafts drafts) {
    Sequence& sequence = sequences_[slot];
    const int wanted = drafts == Drafts::kNone ? 1 : 1 + static_cast<int>(random_() % 20);
    const int rows = std::min({wanted, kMaxTreeRows, capacity_.context - sequence.position,
                               capacity_.rows - step.rows()});
    if (rows == 0) return;
    // The page that waits for the accepted drafts gets another number.
    int32_t& page =
        sequence.moved_pages[std::max((sequence.position - 1) / kPageTokens, sequence.first_own)];
    drafting_.move_page(page, free_page_);
    std::swap(page, free_page_);

    Lane lane{
        .slot = slot,
        .position = sequence.position,
        .first_row = step.rows(),
        .rows = rows,
        .pages =
            std::span(sequence.moved_pages).first(divide_up(sequence.position + rows, kPageTokens)),
        .replying = true,
        .accepted = sequence.accepted};
    const int reach = random_() % 2 == 0 ? 3 : kMaxTreeRows;  // for deep trees, or bushy ones
    for (int row = 2; drafts == Drafts::kTrees && row < rows; ++row) {
      lane.tree.set_parent(row, row - 1 - static_cast<int>(random_() % std::min(row, reach)));
    }
    step.lanes.push_back(lane);
    step.tokens.resize(step.rows() + rows);
  }

  // Depth first, so that the positions before a row's hold its ancestors.
  void expect_decoded(const Lane& lane, int row, std::span<const float> inputs,
                      std::span<const float> outputs) {
    const std::vector<int32_t>& pages = sequences_[lane.slot].pages;
    const int position = lane.position_of(row);
    const auto own = input(inputs, lane.first_row + row);
    const size_t width = shape_.output_width();
    const auto got = outputs.subspan((lane.first_row + row) * width, width);
    const auto where = ::testing::Message()
                       << "slot " << lane.slot << " at " << lane.position << ", row " << row
                       << " of " << lane.rows << ", path " << lane.tree.path(row) << ", trunk "
                       << lane.tree.trunk(lane.rows) << ", accepted before " << lane.accepted;
    EXPECT_TRUE(same_bits(got, decoding_.run(plain_step(position, 1, pages), own))) << where;
    reference_.store(own.data(), position, pages);
    if (row == lane.rows - 1) {
      const std::vector<double> expected = reference_.attend(own.data(), position, pages);
      EXPECT_LT(relative_error(got, expected),
                kAttentionTolerance + operand_allowance(decoding_.out(), expected))
          << where;
    }
    for (int child = row + 1; child < lane.rows; ++child) {
      if (lane.tree.parent(child) == row) expect_decoded(lane, child, inputs, outputs);
    }
  }

  void accept(const Lane& lane, std::span<const float> inputs) {
    Sequence& sequence = sequences_[lane.slot];
    sequence.accepted = lane.tree.path(static_cast<int>(random_() % lane.rows));
    off_trunk_commits_ += leaves_trunk(sequence.accepted) ? 1 : 0;
    for (RowSet rows = sequence.accepted | 1; rows != 0; rows &= rows - 1) {
      const auto own = input(inputs, lane.first_row + std::countr_zero(rows));
      decoding_.store(plain_step(sequence.position, 1, sequence.pages), own);
      reference_.store(own.data(), sequence.position++, sequence.pages);
    }
  }

  Random random_{11};
  AttentionShape shape_;
  int slots_;
  Capacity capacity_;
  AttentionReference reference_;
  Cache drafting_;
  Cache decoding_;
  std::vector<Sequence> sequences_;
  Sequence prompt_;
  int32_t free_page_ = kPastPages;
  int off_trunk_commits_ = 0;
};

class AttentionDraftsTest : public DeviceTest {
 protected:
  void expect_rounds(const AttentionSpec& spec, const std::vector<int>& starts, int context,
                     int chunk) {
    Rounds rounds(device(), spec, starts, context);
    rounds.round(Drafts::kTrees);
    rounds.round(Drafts::kTrees, chunk);
    rounds.round(Drafts::kNone);
    rounds.round(Drafts::kChains);
    rounds.round(Drafts::kTrees);
    rounds.expect_equal_pages();
    EXPECT_GT(rounds.off_trunk_commits(), 0);
  }
};

TEST_P(AttentionDraftsTest, EqualDecodingTheirPaths) {
  for_each_spec(
      {{12, 2, 256, true}, {9, 3, 64}, {2, 2, 128}, {8, 1, 128, true}, {7, 1, 64}, {2, 1, 96}},
      [&](const AttentionSpec& spec) { expect_rounds(spec, {0, 28, 55, 62, 127}, 4096, 70); });
}

TEST_P(AttentionDraftsTest, StraddleAPageFromEveryPositionInACrowd) {
  std::vector<int> starts(40);
  std::iota(starts.begin(), starts.end(), 30);
  for_each_spec({{6, 1, 64}},
                [&](const AttentionSpec& spec) { expect_rounds(spec, starts, 262144, 9); });
}

TEST_P(AttentionDraftsTest, CrossSegmentsAndReachTheEndOfTheContext) {
  for_each_spec({{6, 1, 256, true}, {6, 2, 64}}, [&](const AttentionSpec& spec) {
    expect_rounds(spec, {2045, 2108, 2174, 2240 - 12}, 2240, 200);
  });
}

TEST_P(AttentionDraftsTest, HoldAtALargeDepth) {
  for_each_spec({{2, 1, 64, true}}, [&](const AttentionSpec& spec) {
    expect_rounds(spec, {32765, 8250}, 262144, 300);
  });
}

TEST_P(AttentionDraftsTest, HoldForALargeModel) {
  for_each_spec({{24, 4, 256, true}},
                [&](const AttentionSpec& spec) { expect_rounds(spec, {2300, 60}, 262144, 20); });
}

LOCKSTEP_ON_EVERY_TARGET(AttentionDraftsTest);

}  // namespace
}  // namespace lockstep::testing
