// Rounds of drafts, beside a second layer that decodes every path one token at a time.
#include <array>
#include <bit>
#include <cmath>

#include "ops/attention_reference.h"
#include "ops/kv_cache.h"
#include "support/targets.h"

namespace lockstep::testing {
namespace {

constexpr int kOwnPages = 3;  // of each slot
constexpr int kPromptPages = 5;

// A step and its inputs. A step costs a GPU far more than a row does, so lanes go together.
struct Batch {
  Step step;
  std::vector<float> inputs;

  void add(Lane lane, std::span<const float> rows) {
    lane.first_row = step.rows();
    step.tokens.resize(step.rows() + lane.rows);
    inputs.insert(inputs.end(), rows.begin(), rows.end());
    step.lanes.push_back(lane);
  }
};

// A layer on a back end.
class Cache {
 public:
  Cache(Device& device, const AttentionSpec& spec, const Capacity& capacity)
      : poison_(spec.shape.page_bytes(), std::byte{0xFF}),
        backend_(device.open(capacity)),
        attention_(backend_->make_attention(spec)),
        in_(backend_->make_rows(capacity.rows, spec.shape.input_width())),
        out_(backend_->make_operand(spec.shape.output_width())),
        run_(backend_->make_program([this](const Step& s) { attention_->run(s, *in_, *out_); })),
        store_(backend_->make_program([this](const Step& s) { attention_->store(s, *in_); })) {}

  // Fills a page with NaN.
  void poison(int32_t page) { cache_of(*attention_).restore_page(page, poison_); }

  std::vector<float> run(const Batch& batch) {
    in_->write(batch.inputs);
    run_->run(batch.step);
    return out_->read(batch.step.rows());
  }
  void store(const Batch& batch) {
    if (batch.step.lanes.empty()) return;
    in_->write(batch.inputs);
    store_->run(batch.step);
  }

  std::vector<std::byte> bytes(int32_t page) const {
    std::vector<std::byte> saved(poison_.size());
    cache_of(*attention_).save_page(page, saved);
    return saved;
  }
  void move_page(int32_t from, int32_t to) {
    cache_of(*attention_).restore_page(to, bytes(from));
    poison(from);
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

// In this order, the positions before a row's hold its ancestors when it is decoded.
std::vector<int> depth_first(const Lane& lane) {
  std::vector<int> order;
  for (std::vector<int> waiting{0}; !waiting.empty();) {
    order.push_back(waiting.back());
    waiting.pop_back();
    for (int child = lane.rows - 1; child > order.back(); --child) {
      if (lane.tree.parent(child) == order.back()) waiting.push_back(child);
    }
  }
  return order;
}

enum class Drafts { kNone, kChains, kTrees };

// A sequence for each slot. All begin with the same few pages, over and over.
class Rounds {
 public:
  Rounds(Device& device, const AttentionSpec& spec, const std::vector<int>& starts, int context)
      : shape_(spec.shape),
        slots_(static_cast<int>(starts.size())),
        capacity_{.rows = std::max(slots_ * kPageTokens, 512),
                  .outputs = 1,
                  .slots = slots_ + 1,
                  .context = context,
                  .pages = kPastPages + slots_ * kOwnPages + kPromptPages + 1,
                  .drafts = kMaxDrafts},
        reference_(spec, capacity_.pages),
        drafting_(device, spec, capacity_),
        decoding_(device, spec, capacity_) {
    for (int32_t page = kPastPages; page < capacity_.pages; ++page) drafting_.poison(page);
    const std::array<int32_t, kPastPages> past{0, 1, 2, 3, 4};
    Batch first;
    add_plain(first, 0, 0, kPastPages * kPageTokens, past);
    fill(first);
    Batch rest;
    sequences_.reserve(slots_);
    for (int slot = 0; const int start : starts) {
      const Sequence& sequence = sequences_.emplace_back(begin_sequence(start));
      add_plain(rest, slot++, start - start % kPageTokens, start % kPageTokens, sequence.pages);
    }
    fill(rest);
    prompt_ = begin_sequence(0, kPromptPages);
  }

  // Every sequence that has room brings a reply. A prompt's chunk may follow them.
  void round(Drafts drafts, int chunk = 0) {
    Batch batch;
    std::vector<int> slots(slots_);
    std::iota(slots.begin(), slots.end(), 0);
    std::ranges::shuffle(slots, random_);
    for (const int slot : slots) add_reply(batch, slot, drafts);
    const std::vector<Lane> replies = batch.step.lanes;
    Batch prompt;
    add_plain(prompt, slots_, 0, chunk, prompt_.pages);
    if (chunk > 0) batch.add(prompt.step.lanes[0], prompt.inputs);
    if (batch.step.lanes.empty()) return;
    const std::vector<float> outputs = drafting_.run(batch);
    if (chunk > 0) {
      const std::vector<float> alone = decoding_.run(prompt);
      EXPECT_TRUE(same_bits(std::span(outputs).last(alone.size()), alone)) << "in the chunk";
    }
    expect_decoded(replies, batch.inputs, outputs);
    accept(replies, batch.inputs);
  }

  // One more row commits the last drafts, and then both layers store rows up to a page's end.
  void expect_equal_pages() {
    round(Drafts::kNone);
    Batch batch;
    for (int slot = 0; Sequence & sequence : sequences_) {
      const int end = std::min(round_up(sequence.position, kPageTokens), capacity_.context);
      add_plain(batch, slot++, sequence.position, end - sequence.position, sequence.pages);
      sequence.position = end;
    }
    decoding_.store(batch);
    for (Lane& lane : batch.step.lanes) lane.pages = sequences_[lane.slot].moved_pages;
    drafting_.store(batch);
    for (int slot = 0; slot < slots_; ++slot) {
      const Sequence& sequence = sequences_[slot];
      const int end = sequence.position - std::popcount(sequence.accepted);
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

  Sequence begin_sequence(int start, int own_pages = kOwnPages) {
    Sequence sequence{.position = start, .first_own = start / kPageTokens};
    sequence.pages.resize(sequence.first_own + own_pages);
    for (int page = 0; int32_t& id : sequence.pages) {
      id = page++ < sequence.first_own ? static_cast<int>(random_() % kPastPages) : free_page_++;
    }
    sequence.moved_pages = sequence.pages;
    return sequence;
  }

  std::vector<float> inputs_for(const Lane& lane) {
    std::vector<float> inputs = attention_rows(random_, shape_, lane.rows);
    for (int row = 0; row < lane.rows; ++row) {
      reference_.avoid_ties(&inputs[size_t(row) * shape_.input_width()], lane.position_of(row));
    }
    return inputs;
  }

  void add_plain(Batch& batch, int slot, int position, int rows, std::span<const int32_t> pages) {
    const Lane lane{.slot = slot, .position = position, .rows = rows, .pages = pages};
    if (rows > 0) batch.add(lane, inputs_for(lane));
  }

  void fill(const Batch& batch) {
    drafting_.store(batch);
    store_committed(batch);
  }

  void store_committed(const Batch& batch) {
    decoding_.store(batch);
    for (const Lane& lane : batch.step.lanes) {
      for (int row = 0; row < lane.rows; ++row) {
        reference_.store(input(batch.inputs, lane.first_row + row).data(), lane.position + row,
                         lane.pages);
      }
    }
  }

  std::span<const float> input(std::span<const float> inputs, size_t row) const {
    return inputs.subspan(row * shape_.input_width(), shape_.input_width());
  }

  void add_reply(Batch& batch, int slot, Drafts drafts) {
    Sequence& sequence = sequences_[slot];
    const int wanted = drafts == Drafts::kNone ? 1 : 1 + static_cast<int>(random_() % 20);
    const int rows = std::min({wanted, kMaxTreeRows, capacity_.context - sequence.position});
    if (rows == 0) return;
    if (random_() % 4 == 0) {
      // The page that waits for the accepted drafts gets another number.
      int32_t& page =
          sequence.moved_pages[std::max((sequence.position - 1) / kPageTokens, sequence.first_own)];
      drafting_.move_page(page, free_page_);
      std::swap(page, free_page_);
    }

    Lane lane{
        .slot = slot,
        .position = sequence.position,
        .rows = rows,
        .pages =
            std::span(sequence.moved_pages).first(divide_up(sequence.position + rows, kPageTokens)),
        .replying = true,
        .accepted = sequence.accepted};
    const int reach = random_() % 2 == 0 ? 3 : kMaxTreeRows;  // for deep trees, or bushy ones
    for (int row = 2; drafts == Drafts::kTrees && row < rows; ++row) {
      lane.tree.set_parent(row, row - 1 - static_cast<int>(random_() % std::min(row, reach)));
    }
    std::vector<float> inputs = inputs_for(lane);
    for (const int row : shape_.indexer.heads > 0 ? depth_first(lane) : std::vector<int>{}) {
      float* own = &inputs[size_t(row) * shape_.input_width()];
      reference_.store(own, lane.position_of(row), sequence.pages);
      reference_.indexer().avoid_close_picks(own, lane.position_of(row), sequence.pages);
    }
    batch.add(lane, inputs);
  }

  // Each step decodes one more row of every reply.
  void expect_decoded(std::span<const Lane> replies, std::span<const float> inputs,
                      std::span<const float> outputs) {
    const size_t width = shape_.output_width();
    std::vector<std::vector<double>> expected;
    std::vector<double> errors;
    for (int turn = 0; turn < kMaxTreeRows; ++turn) {
      Batch batch;
      std::vector<std::pair<const Lane*, int>> rows;
      for (const Lane& lane : replies) {
        if (turn >= lane.rows) continue;
        const int row = depth_first(lane)[turn];
        rows.emplace_back(&lane, row);
        batch.add({.slot = lane.slot,
                   .position = lane.position_of(row),
                   .rows = 1,
                   .pages = sequences_[lane.slot].pages,
                   .replying = true},
                  input(inputs, lane.first_row + row));
      }
      if (rows.empty()) break;
      const std::vector<float> decoded = decoding_.run(batch);
      for (size_t i = 0; const auto& [lane, row] : rows) {
        const Lane& single = batch.step.lanes[i];
        const float* own = input(batch.inputs, i).data();
        const auto got = outputs.subspan((lane->first_row + row) * width, width);
        EXPECT_TRUE(same_bits(got, std::span(decoded).subspan(i++ * width, width)))
            << "slot " << lane->slot << " at " << lane->position << ", row " << row << " of "
            << lane->rows << ", path " << lane->tree.path(row) << ", trunk "
            << lane->tree.trunk(lane->rows) << ", accepted before " << lane->accepted;
        reference_.store(own, single.position, single.pages);
        if (row == lane->rows - 1) {
          expected.push_back(reference_.attend(own, single.position, single.pages));
          errors.push_back(relative_error(got, expected.back()));
        }
      }
    }
    for (size_t i = 0; const double allowance : operand_allowances(decoding_.out(), expected)) {
      EXPECT_LT(errors[i++], kAttentionTolerance + allowance);
    }
  }

  void accept(std::span<const Lane> replies, std::span<const float> inputs) {
    Batch batch;
    for (const Lane& lane : replies) {
      Sequence& sequence = sequences_[lane.slot];
      sequence.accepted = lane.tree.path(static_cast<int>(random_() % lane.rows));
      off_trunk_commits_ += leaves_trunk(sequence.accepted) ? 1 : 0;
      std::vector<float> path;
      for (RowSet rows = sequence.accepted | 1; rows != 0; rows &= rows - 1) {
        const auto own = input(inputs, lane.first_row + std::countr_zero(rows));
        path.insert(path.end(), own.begin(), own.end());
      }
      const int rows = 1 + std::popcount(sequence.accepted);
      batch.add(
          {.slot = lane.slot, .position = lane.position, .rows = rows, .pages = sequence.pages},
          path);
      sequence.position += rows;
    }
    store_committed(batch);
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
      {{12, 2, 256, true}, {7, 1, 64}, {2, 2, 128}, {8, 1, 128, true}, {29, 1, 64}, {2, 1, 96}},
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

TEST_P(AttentionDraftsTest, PickTheBlocksOfTheirPaths) {
  for_each_spec({indexed({3, 1, 256, true}, {4, 128, 6}), indexed({6, 3, 64}, {1, 64, 9})},
                [&](const AttentionSpec& spec) { expect_rounds(spec, {0, 29, 58, 127}, 400, 40); });
}

TEST_P(AttentionDraftsTest, EndBlocksFromEveryPositionInACrowd) {
  std::vector<int> starts(16);
  std::iota(starts.begin(), starts.end(), 50);
  expect_rounds(attention_spec(indexed({1, 1, 64, true}, {2, 32, 8})), starts, 1 << 20, 9);
}

TEST_P(AttentionDraftsTest, ADraftOfNanSpoilsNoRowThatDoesNotSeeIt) {
  for_each_spec({{6, 1, 256, true}, {2, 1, 64}}, [&](const AttentionSpec& spec) {
    Random random(5);
    const std::array<int32_t, 1> pages{0};
    Cache cache(
        device(), spec,
        {.rows = 64, .outputs = 1, .slots = 1, .context = 64, .pages = 1, .drafts = kMaxDrafts});
    for (const int parent : {2, 0}) {  // on the trunk, and off it
      Lane lane{.rows = 4, .pages = pages, .replying = true};
      lane.tree.set_parent(3, parent);
      Batch batch;
      batch.add(lane, attention_rows(random, spec.shape, 4));
      const std::vector<float> clean = cache.run(batch);
      std::ranges::fill(std::span(batch.inputs).last(spec.shape.input_width()), NAN);
      const std::vector<float> got = cache.run(batch);
      const size_t kept = size_t{3} * spec.shape.output_width();
      EXPECT_TRUE(same_bits(std::span(got).first(kept), std::span(clean).first(kept)));
    }
  });
}

LOCKSTEP_ON_EVERY_TARGET(AttentionDraftsTest);

}  // namespace
}  // namespace lockstep::testing
