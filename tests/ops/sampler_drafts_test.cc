// The sampler over trees of drafts, against the same sampler taking one token a step.
#include <algorithm>
#include <array>

#include "ops/sampler_reference.h"
#include "support/targets.h"
#include "support/values.h"

namespace lockstep::testing::sampling {
namespace {

constexpr Capacity kCapacity{
    .rows = 64, .outputs = 64, .slots = 5, .context = 512, .pages = 1, .drafts = kMaxDrafts};
constexpr int kSpareSlot = 4;

// The rows of one lane, each with an output.
struct Batch {
  int slot = 0;
  int position = 0;
  bool replying = true;
  Tree tree{};
  std::vector<Token> tokens{};
  std::vector<Values> logits{};  // empty in a lane without outputs
  std::vector<Token> forced{};   // for the leading outputs
};

class SamplerDraftsTest : public DeviceTest {
 protected:
  void make(SamplerShape new_shape) {
    shape = new_shape;
    backend_ = device().open(kCapacity);
    logits_ = backend_->make_rows(kCapacity.outputs, shape.logits);
    sampler = backend_->make_sampler(shape);
    program_ = backend_->make_program([this](const Step& step) { sampler->run(step, *logits_); });
  }

  void TearDown() override {
    program_.reset();
    sampler.reset();
    logits_.reset();
    backend_.reset();
  }

  void start(int slot, const Sequence& sequence) {
    sampler->start(slot, sequence.sampling, sequence.prompt, sequence.reply);
  }

  void run(const std::vector<Batch>& batches) {
    static constexpr std::array<int32_t, 8> kPages{};
    Step step;
    Values rows;
    for (const Batch& batch : batches) {
      const Lane lane{
          batch.slot, batch.position, step.rows(), static_cast<int>(batch.tokens.size()),
          kPages,     batch.replying, batch.tree};
      step.lanes.push_back(lane);
      step.tokens.insert(step.tokens.end(), batch.tokens.begin(), batch.tokens.end());
      for (int i = 0; i < std::ssize(batch.logits); ++i) {
        step.outputs.push_back({lane.first_row + i, lane.slot, lane.position_of(i) + 1,
                                i < std::ssize(batch.forced) ? batch.forced[i] : Output::kDraw});
        rows.insert(rows.end(), batch.logits[i].begin(), batch.logits[i].end());
      }
    }
    logits_->write(rows);
    program_->run(step);
  }

  // What a row draws alone, for a sequence whose reply holds the row's path.
  Draw draw_alone(Sequence sequence, const Batch& batch, int row) {
    for (int i = 1; i <= row; ++i) {
      if ((batch.tree.path(row) >> i & 1) != 0) sequence.reply.push_back(batch.tokens[i]);
    }
    start(kSpareSlot, sequence);
    run({{.slot = kSpareSlot,
          .position = batch.position + batch.tree.depth(row),
          .tokens = {batch.tokens[row]},
          .logits = {batch.logits[row]}}});
    return sampler->draws()[0];
  }

  // A few tokens, far apart, are likely. So they repeat along paths, and penalties decide.
  Token likely_token() { return static_cast<Token>(random() % 4) * (shape.tokens / 4) + 1; }

  // Most drafts are right, so some siblings are equal. Adds each row's own draw to `expected`.
  Batch grow(int slot, const Sequence& sequence, int rows, std::vector<Draw>& expected) {
    Batch batch{.slot = slot, .position = static_cast<int>(sequence.reply.size()) + 3};
    const size_t first = expected.size();
    for (int row = 0; row < rows; ++row) {
      batch.tokens.push_back(likely_token());
      if (row > 0) {
        if (random() % 3 == 0) batch.tree.set_parent(row, static_cast<int>(random() % row));
        if (random() % 5 > 0) batch.tokens[row] = expected[first + batch.tree.parent(row)].token;
      }
      Values& logits = batch.logits.emplace_back(normal_values(random, shape.logits, 0.5F));
      for (int i = 0; i < 4; ++i) logits[i * (shape.tokens / 4) + 1] += 9;
      expected.push_back(draw_alone(sequence, batch, row));
    }
    return batch;
  }

  void check_rounds(const std::vector<Sampling>& samplings, int rounds) {
    std::vector<Sequence> sequences;
    for (Sampling sampling : samplings) {
      sampling.repetition_penalty = 1.05F;
      sampling.presence_penalty = 0.4F;
      sampling.frequency_penalty = 0.15F;
      sampling.seed = random();
      sampling.top_logprobs = 2;
      sequences.push_back({sampling, {1, 2}});
      start(static_cast<int>(sequences.size()) - 1, sequences.back());
    }
    int accepted = 0;
    for (int round = 0; round < rounds && !HasFailure(); ++round) {
      std::vector<Batch> batches(sequences.size());
      std::vector<Draw> expected;
      for (int slot = 0; slot < std::ssize(batches); ++slot) {
        const int rows = std::array{kMaxTreeRows, 1, 8, 2, 5}[(round + slot) % 5];
        batches[slot] = grow(slot, sequences[slot], rows, expected);
      }
      run(batches);
      int first = 0;
      for (const Batch& batch : batches) {
        SCOPED_TRACE(::testing::Message() << "round " << round << ", lane " << batch.slot);
        accepted += check_lane(batch, first, expected, sequences[batch.slot].reply);
        first += static_cast<int>(batch.tokens.size());
      }
    }
    EXPECT_GT(accepted, rounds);
  }

  // Returns how many drafts were accepted.
  int check_lane(const Batch& batch, int first, const std::vector<Draw>& expected,
                 std::vector<Token>& reply) {
    const auto rows = static_cast<int>(batch.tokens.size());
    for (int row = 0; row < rows; ++row) {
      const Draw& got = sampler->draws()[first + row];
      EXPECT_TRUE(got == expected[first + row])
          << "row " << row << ": token " << got.token << " for " << expected[first + row].token;
    }
    const auto child_of = [&](int parent) {
      for (int row = 1; row < rows; ++row) {
        if (batch.tree.parent(row) == parent && batch.tokens[row] == reply.back()) return row;
      }
      return 0;
    };
    int last = 0;
    reply.push_back(expected[first].token);
    while (const int child = child_of(last)) {
      last = child;
      reply.push_back(expected[first + last].token);
    }
    EXPECT_EQ(sampler->verdicts()[batch.slot].accepted, batch.tree.path(last));
    EXPECT_EQ(sampler->verdicts()[batch.slot].output, first + last);
    return batch.tree.depth(last);
  }

  Random random{1};
  SamplerShape shape;
  std::unique_ptr<Sampler> sampler;

 private:
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Rows> logits_;
  std::unique_ptr<Program> program_;
};

TEST_P(SamplerDraftsTest, TreesDrawWhatOneTokenAtATimeDoes) {
  make({4200, 4100});
  check_rounds({truncated(0), truncated(1, 20, 0.9F), truncated(1, 0, 0.8F), truncated(0.7F, 100)},
               6);
}

TEST_P(SamplerDraftsTest, LargeTreesDrawWhatOneTokenAtATimeDoes) {
  make(kQwen);
  check_rounds({truncated(0), truncated(0.7F, 20, 0.8F)}, 3);
}

TEST_P(SamplerDraftsTest, OnlyAcceptedDraftsAndLastDrawsJoinTheReply) {
  make({8, 8});
  Sequence sequence{truncated(0)};
  sequence.sampling.presence_penalty = 50;
  for (int slot = 0; slot < kCapacity.slots; ++slot) start(slot, sequence);
  const Values falling{8, 7, 6, 5, 4, 3, 2, 1};
  Tree tree;
  tree.set_parent(2, 0);
  tree.set_parent(3, 0);
  run({{0, 4, true, {}, {7}, {falling}},
       {1, 4, true, {}, {7}, {falling}},
       {2, 4, true, {}, {7}, {falling}}});

  run({{0, 5, false, {}, {7, 7}},
       {1, 5, false, {}, {7, 7}, {falling, falling}, {1, 2}},
       {3, 5, false, {}, {7, 7}, {falling, falling}, {1}},
       // The draws are forced. Row 2 is the first child that holds the root's, and row 3 its twin.
       {4, 5, true, tree, {7, 2, 0, 0, 3}, std::vector(5, falling), {0, 2, 1, 3, 2}}});
  const std::array<Verdict, 4> expected{{{0, -1}, {0, -1}, {0, 3}, {0b100, 6}}};
  for (size_t lane = 0; lane < expected.size(); ++lane) {
    EXPECT_EQ(sampler->verdicts()[lane].accepted, expected[lane].accepted) << "lane " << lane;
    EXPECT_EQ(sampler->verdicts()[lane].output, expected[lane].output) << "lane " << lane;
  }

  // Each slot now draws the lowest token that its reply lacks.
  run({{1, 7, true, {}, {7}, {falling}},
       {3, 7, true, {}, {0}, {falling}},
       {4, 7, true, {}, {1}, {falling}}});
  EXPECT_EQ(sampler->draws()[0].token, 1);
  EXPECT_EQ(sampler->draws()[1].token, 1);
  EXPECT_EQ(sampler->draws()[2].token, 2);
}

LOCKSTEP_ON_EVERY_TARGET(SamplerDraftsTest);

}  // namespace
}  // namespace lockstep::testing::sampling
