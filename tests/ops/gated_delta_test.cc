#include <algorithm>

#include "gated_delta_fixture.h"

namespace lockstep::testing::gated_delta {
namespace {

class GatedDeltaTest : public Fixture {
 protected:
  // The first slot's sequence takes part in every step. The others pause and start anew at random.
  void check_histories(const std::vector<int>& slots, int steps) {
    std::map<int, int> positions;
    for (int step = 0; step < steps && !HasFatalFailure(); ++step) {
      std::vector<Chunk> chunks;
      for (const int slot : slots) {
        if (slot != slots[0] && random() % 3 == 0) continue;
        if (slot != slots[0] && random() % 40 == 0) positions[slot] = 0;
        chunks.push_back(decode(slot, positions[slot]++));
      }
      std::ranges::shuffle(chunks, random);
      check(chunks);
    }
  }

  void check_chunks(const std::vector<int>& sizes) {
    int position = 0;
    for (const int size : sizes) {
      check({{7, 0, random_rows(2)}, {3, position, random_rows(size)}, decode(0, 0)});
      position += size;
    }
  }

  // Decodes a sequence among `others` more replies, and with or without a prompt after them.
  Values decode_among(const Values& rows, int others, bool with_prompt) {
    const Chunk whole{others, 0, rows};
    Values out;
    for (int position = 0; position < rows_of(whole); ++position) {
      std::vector<Chunk> chunks;
      chunks.reserve(others + 2);
      for (int slot = 0; slot < others; ++slot) chunks.push_back(decode(slot, position));
      if (with_prompt) chunks.push_back({others + 1, 3 * position, random_rows(3)});
      const auto own = input(whole, position);
      const int lane = static_cast<int>(random() % (others + 1));
      chunks.insert(chunks.begin() + lane, {others, position, {own.begin(), own.end()}, true});
      const Values result = layer->run(chunks)[lane];
      out.insert(out.end(), result.begin(), result.end());
    }
    return out;
  }
};

TEST_P(GatedDeltaTest, LanesJoinPauseAndRestart) {
  for (const GatedDeltaShape shape : {GatedDeltaShape{1, 1}, {2, 6}}) {
    make(shape);
    check_histories({39, 0, 17, 4, 22, 5, 31}, 12);
  }
}

// Five value heads to a key head are more than a prompt's block solves at once.
TEST_P(GatedDeltaTest, GroupedValueHeadsReadTheirOwnKeyHead) {
  for (const GatedDeltaShape shape : {GatedDeltaShape{3, 6, true}, {2, 10, true}}) {
    make(shape, 3);
    check({{3, 0, random_rows(70)}, decode(0, 0)});
    check({{3, 70, random_rows(4), true}, {0, 1, random_rows(2)}});
    check({{3, 73, random_rows(1), true, {}, 0b110}, decode(0, 3)});
    check({decode(3, 74)});
  }
}

TEST_P(GatedDeltaTest, TheGateMayBeASigmoid) {
  make({.key_heads = 1, .value_heads = 2, .sigmoid_gate = true}, 3);
  check({{3, 0, random_rows(20)}, decode(0, 0)});
  check({{3, 20, random_rows(4), true}});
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
  check({decode(5, 0), decode(6, 0), decode(7, 0), decode(0, 0)});
  check({decode(5, 1), decode(6, 1), decode(7, 1), decode(0, 1)});
  check({decode(5, 2), decode(6, 2), decode(7, 2)});
  check({decode(0, 2)});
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
  const Values not_finite(4 * spec.shape.input_width(), std::nanf(""));
  layer->run({{3, 0, not_finite}, {0, 0, not_finite}, {7, 0, not_finite}});
  check_chunks({1, 1, 3});
}

TEST_P(GatedDeltaTest, ExtremeGatesDoNotOverflow) {
  GatedDeltaSpec extreme = random_spec(random, {2, 6});
  // With these, a softplus of 100 or 10,000 keeps most of the state, and an infinite one nothing.
  extreme.decay = {-0.1F, -1e-3F, -1e-5F, -1e-3F, -16, 0};
  use(extreme);
  constexpr std::array<float, 8> kGates{-1e4F, -100, -20, 0, 20, 89, 100, 1e4F};
  const auto gate = [&] { return kGates[random() % kGates.size()]; };
  Values prompt;
  for (int position = 0; position < 80; ++position) {
    Values row = random_rows(1);
    float* z = &row[spec.shape.conv_channels()];
    float* a = z + spec.shape.output_width();
    for (int head = 1; head < 6; ++head) {
      a[head] = gate();
      a[6 + head] = gate();
      z[head * kSize + position] = -200;
    }
    if (position < 40) check({{1, position, row, true}});
    prompt.insert(prompt.end(), row.begin(), row.end());
  }
  check({{1, 0, prompt}});
}

TEST_P(GatedDeltaTest, LargeBatchesDoNotChangeBits) {
  for (const GatedDeltaShape shape : {GatedDeltaShape{2, 6}, {16, 48}}) {
    make(shape);
    const Values rows = random_rows(5);
    const Values alone = decode_among(rows, 0, false);
    for (const int others : {2, 7, 32}) {
      EXPECT_TRUE(same_bits(alone, decode_among(rows, others, false))) << others;
    }
    EXPECT_TRUE(same_bits(alone, decode_among(rows, 4, true)));
  }
}

LOCKSTEP_ON_EVERY_TARGET(GatedDeltaTest);

class GatedDeltaDraftTest : public Fixture {
 protected:
  enum Growth { kChain, kDepthFirst, kAnyOrder, kGrowths };

  void start(GatedDeltaShape shape, int drafts) {
    make(shape, drafts);
    plain_ = std::make_unique<Layer>(device(), spec, 0);
    sequences_.clear();
  }

  Tree random_tree(int rows, Growth growth) {
    Tree tree;
    for (int row = 1; row < rows && growth != kChain; ++row) {
      int parent = growth == kAnyOrder ? static_cast<int>(random() % row) : row - 1;
      while (growth == kDepthFirst && parent > 0 && random() % 5 < 2) parent = tree.parent(parent);
      tree.set_parent(row, parent);
    }
    return tree;
  }

  // The slot's next chunk, after the path to row `last` of its previous one was accepted.
  Chunk follow(int slot, int last, int rows, bool replying, Tree tree = {}) {
    auto& [committed, previous] = sequences_[slot];
    const RowSet accepted = previous.tree.path(last);
    if (!previous.rows.empty()) append(committed, previous, last);
    const int position =
        committed.empty() ? 0 : committed.back().position + rows_of(committed.back());
    previous = {slot, position, random_rows(rows), replying, tree, accepted};
    return previous;
  }

  int random_last(int slot) {
    const Chunk& previous = sequences_[slot].previous;
    return previous.replying ? static_cast<int>(random() % rows_of(previous)) : 0;
  }

  Chunk random_reply(int slot, int rows) {
    const int last = random_last(slot);
    return follow(slot, last, rows, true,
                  random_tree(rows, static_cast<Growth>(random() % kGrowths)));
  }

  void restart(int slot) { sequences_.erase(slot); }

  // Decodes the path to each row one token at a time, in an op that knows nothing of drafts.
  void check_bits(const Chunk& chunk, const Values& result) {
    const std::vector<Chunk>& committed = sequences_.at(chunk.slot).committed;
    const int ends = chunk.replying ? rows_of(chunk) : 1;
    std::vector<std::vector<Chunk>> paths(ends, committed);
    for (int end = 0; end < ends; ++end) append(paths[end], chunk, end);
    for (size_t step = 0;; ++step) {
      std::vector<Chunk> lanes;
      for (int end = 0; end < ends; ++end) {
        if (step < paths[end].size()) lanes.emplace_back(paths[end][step]).slot = end;
      }
      if (lanes.empty()) return;
      const std::vector<Values> expected = plain_->run(lanes);
      for (size_t lane = 0; lane < lanes.size(); ++lane) {
        const int end = lanes[lane].slot;
        if (step + 1 < paths[end].size()) continue;
        ASSERT_TRUE(same_bits(chunk.replying ? output(result, end) : result, expected[lane]))
            << "slot " << chunk.slot << ", position " << chunk.position << ", row " << end << " of "
            << rows_of(chunk) << ", path " << chunk.tree.path(end) << ", accepted "
            << chunk.accepted;
      }
    }
  }

  void verify(const std::vector<Chunk>& chunks) {
    const std::vector<Values> results = layer->run(chunks);
    for (size_t lane = 0; lane < chunks.size() && !HasFatalFailure(); ++lane) {
      SCOPED_TRACE(::testing::Message() << "lane " << lane << " of " << chunks.size());
      check_definition(chunks[lane], results[lane]);
      check_bits(chunks[lane], results[lane]);
    }
  }

 private:
  struct Sequence {
    std::vector<Chunk> committed;  // a reply's rows singly
    Chunk previous{};
  };

  // Appends a prompt's chunk, or the rows of a reply's path to `last`.
  void append(std::vector<Chunk>& chunks, const Chunk& chunk, int last) const {
    if (!chunk.replying) return chunks.push_back({chunk.slot, chunk.position, chunk.rows});
    for (RowSet path = chunk.tree.path(last) | 1; path != 0; path &= path - 1) {
      const int row = std::countr_zero(path);
      const auto values = input(chunk, row);
      chunks.push_back({chunk.slot,
                        chunk.position + chunk.tree.depth(row),
                        {values.begin(), values.end()},
                        true});
    }
  }

  std::unique_ptr<Layer> plain_;
  std::map<int, Sequence> sequences_;
};

// Outputs are rounded, so a wrong last bit in the state shows only in some of many later rows.
TEST_P(GatedDeltaDraftTest, CommitsPathsOfEveryLength) {
  start({1, 2}, kMaxDrafts);
  for (int length = 0; length <= kMaxDrafts && !HasFatalFailure(); ++length) {
    restart(2);
    verify({follow(2, 0, 3, false)});
    verify({follow(2, 0, kMaxTreeRows, true)});
    verify({follow(2, length, 1, true)});
    verify({follow(2, 0, 1, true)});
    verify({follow(2, 0, 100, false)});
  }
}

TEST_P(GatedDeltaDraftTest, TreesGiveTheBitsOfPlainDecoding) {
  start({1, 1}, kMaxDrafts);
  for (int sequence = 0; sequence < 10 && !HasFatalFailure(); ++sequence) {
    restart(0);
    for (int round = 0; round < 6; ++round) verify({random_reply(0, kMaxTreeRows - sequence)});
    verify({random_reply(0, 1)});
    verify({follow(0, 0, 100, false)});
  }
}

TEST_P(GatedDeltaDraftTest, LanesVerifyBesidePromptsAndSitOut) {
  for (const int drafts : {1, 6, kMaxDrafts}) {
    start({1, 2}, drafts);
    for (int round = 0; round < 12 && !HasFatalFailure(); ++round) {
      std::vector<Chunk> chunks;
      for (const int slot : {39, 38, 0, 1, 17}) {
        if (slot != 39 && random() % 3 == 0) continue;
        if (random() % 8 == 0) restart(slot);
        const int rows = static_cast<int>(random() % (drafts + 1)) + 1;
        chunks.push_back(random() % 4 == 0 ? follow(slot, 0, rows, false)
                                           : random_reply(slot, rows));
      }
      std::ranges::shuffle(chunks, random);
      verify(chunks);
    }
  }
}

TEST_P(GatedDeltaDraftTest, ARejectedDraftLeavesNoTrace) {
  start({1, 2}, 3);
  Tree tree;
  tree.set_parent(3, 0);
  Chunk chunk = follow(4, 0, 4, true, tree);
  std::fill_n(chunk.rows.begin() + spec.shape.input_width(), spec.shape.input_width(),
              std::nanf(""));
  layer->run({chunk});
  for (const bool replying : {true, false}) {
    const Chunk next = replying ? follow(4, 3, 1, true) : follow(4, 0, 20, false);
    check_bits(next, layer->run({next})[0]);
  }
}

TEST_P(GatedDeltaDraftTest, LargeRoundsRepeatToTheBit) {
  const bool cuda = GetParam().cuda;
  start({16, 48}, kMaxDrafts);
  for (const int lanes : cuda ? std::vector{1, 4, 16} : std::vector{2}) {
    std::vector<std::vector<Chunk>> rounds(3);
    std::vector<std::vector<Values>> results;
    for (int slot = 0; slot < lanes; ++slot) restart(slot);
    for (std::vector<Chunk>& round : rounds) {
      for (int slot = 0; slot < lanes; ++slot) {
        round.push_back(random_reply(slot, cuda && slot % 2 == 0 ? kMaxTreeRows : 8));
      }
      results.push_back(layer->run(round));
      check_definition(round.back(), results.back().back());
    }
    check_bits(rounds.back().back(), results.back().back());
    for (int repeat = 0; repeat < (cuda ? 20 : 1); ++repeat) {
      for (size_t round = 0; round < rounds.size(); ++round) {
        const std::vector<Values> again = layer->run(rounds[round]);
        for (int lane = 0; lane < lanes; ++lane) {
          ASSERT_TRUE(same_bits(again[lane], results[round][lane]))
              << "repeat " << repeat << ", round " << round << ", lane " << lane << " of " << lanes;
        }
      }
    }
  }
}

LOCKSTEP_ON_EVERY_TARGET(GatedDeltaDraftTest);

}  // namespace
}  // namespace lockstep::testing::gated_delta
