// A derived step can be seen only through ops. With an identity matrix for a token table, an
// embedding shows its tokens, a gather its sources, and a head the tokens of its outputs' rows.
#include <gmock/gmock.h>

#include <algorithm>
#include <array>
#include <functional>

#include "support/targets.h"

namespace lockstep::testing {
namespace {

using ::testing::ElementsAre;

constexpr int kWidth = 128;  // and as many tokens
constexpr Token kMask = 99;
constexpr Capacity kCapacity{
    .rows = 64, .outputs = 32, .slots = 5, .context = 256, .pages = 4, .drafts = kMaxDrafts};
constexpr std::array<int32_t, 4> kPages{0, 1, 2, 3};

std::vector<float> one_hot(const std::vector<int>& indices) {
  std::vector<float> values(indices.size() * kWidth);
  for (size_t row = 0; row < indices.size(); ++row) values[row * kWidth + indices[row]] = 1;
  return values;
}

std::vector<int> first(int count) {
  std::vector<int> indices(count);
  for (int i = 0; i < count; ++i) indices[i] = i;
  return indices;
}

std::vector<int> largest_of_each(const Activations& activations, int rows) {
  const std::vector<float> values = activations.read(rows);
  std::vector<int> indices;
  for (auto row = values.begin(); row != values.end(); row += kWidth) {
    indices.push_back(static_cast<int>(std::max_element(row, row + kWidth) - row));
  }
  return indices;
}

class DraftStepsTest : public DeviceTest {
 protected:
  // Runs the sampler over step(), and then shows the step that `derive` returns.
  void run(const std::function<const Step&(const Step&)>& derive) {
    backend_ = device().open(kCapacity);
    const std::vector<float> identity = one_hot(first(kWidth));
    const auto table = backend_->make_token_table(
        {{DType::kF32, kWidth, kWidth}, std::as_bytes(std::span(identity))});
    const auto embedding = backend_->make_embedding(table, {std::vector<float>(kWidth, 1), 1e-6F});
    const auto head = backend_->make_head(table);
    const auto gather = backend_->make_gather({});
    const auto sampler = backend_->make_sampler({kWidth, kWidth});
    selector_ = backend_->make_selector(*sampler, {});
    steps_ = backend_->make_draft_steps(*sampler, *selector_);
    for (int slot = 0; slot < kCapacity.slots; ++slot) {
      sampler->start(slot, {.temperature = 0}, {}, {});
    }

    const auto draws = backend_->make_rows(kCapacity.outputs, kWidth);
    const auto indices = backend_->make_operand(kWidth);
    const auto normed = backend_->make_operand(kWidth);
    const auto cleared = backend_->make_rows(kCapacity.rows, kWidth);
    tokens_ = backend_->make_rows(kCapacity.rows, kWidth);
    sources_ = backend_->make_operand(kWidth);
    outputs_ = backend_->make_rows(kCapacity.outputs, kWidth);
    guesses_ = backend_->make_rows(kCapacity.outputs, kWidth);
    draws->write(one_hot({13, 50, 51, 14, 15, 21, 22, 42}));
    guesses_->write(one_hot({70, 71}));
    indices->write(one_hot(first(kCapacity.rows)));

    const auto program = backend_->make_program([&](const Step& given) {
      sampler->run(given, *draws);
      const Step& derived = derive(given);
      embedding->run(derived, *tokens_, *normed);
      gather->run(derived, nullptr, *indices, *sources_, *cleared);
      head->run(derived, *normed, *outputs_);
    });
    program->run(step());
  }

  // A tree that leaves its trunk, a chunk in the middle of a prompt, a chain that does not look
  // ahead, and the end of a prompt.
  static Step step() {
    Tree tree;
    tree.set_parent(3, 0);
    Step step{.tokens = {10, 11, 12, 13, 14, 30, 31, 32, 20, 21, 40, 41}, .lookahead = 2};
    step.lanes = {
        {.slot = 2, .position = 62, .rows = 5, .replying = true, .tree = tree, .looks_ahead = true},
        {.slot = 0, .position = 64, .first_row = 5, .rows = 3, .next = 33},
        {.slot = 4, .position = 7, .first_row = 8, .rows = 2, .replying = true},
        {.slot = 1, .position = 0, .first_row = 10, .rows = 2, .looks_ahead = true}};
    for (Lane& lane : step.lanes) {
      lane.pages = kPages;
      for (int i = 0; i < lane.rows; ++i) {
        if (!lane.replying && !(lane.looks_ahead && i + 1 == lane.rows)) continue;
        step.outputs.push_back({lane.first_row + i, lane.slot, lane.position_of(i) + 1});
      }
    }
    return step;
  }

  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Selector> selector_;
  std::unique_ptr<DraftSteps> steps_;
  std::unique_ptr<Rows> tokens_, outputs_, guesses_;
  std::unique_ptr<Operand> sources_;
};

TEST_P(DraftStepsTest, CommittedRowsFollowTheAcceptedPath) {
  run([&](const Step& step) -> const Step& { return steps_->committed(step); });
  EXPECT_THAT(largest_of_each(*sources_, 10), ElementsAre(0, 3, 4, 5, 6, 7, 8, 9, 10, 11));
  EXPECT_THAT(largest_of_each(*tokens_, 10), ElementsAre(13, 14, 15, 31, 32, 33, 21, 22, 41, 42));
}

TEST_P(DraftStepsTest, ABlockIsTheAnchorAndMasks) {
  run([&](const Step& step) -> const Step& { return steps_->block(step, kMask); });
  EXPECT_THAT(largest_of_each(*tokens_, 6), ElementsAre(15, kMask, kMask, 42, kMask, kMask));
  EXPECT_THAT(largest_of_each(*outputs_, 4), ElementsAre(kMask, kMask, kMask, kMask));
}

TEST_P(DraftStepsTest, TheFirstSingleRowComesFromTheRowThatDrewTheAnchor) {
  run([&](const Step& step) -> const Step& { return steps_->single(step, 0); });
  EXPECT_THAT(largest_of_each(*sources_, 2), ElementsAre(4, 11));
  EXPECT_THAT(largest_of_each(*outputs_, 2), ElementsAre(15, 42));
}

TEST_P(DraftStepsTest, ALaterSingleRowTakesWhatWasChosen) {
  run([&](const Step& step) -> const Step& {
    selector_->choose_level(steps_->single(step, 0), 0, *guesses_);
    return steps_->single(step, 1);
  });
  EXPECT_THAT(largest_of_each(*sources_, 2), ElementsAre(0, 1));
  EXPECT_THAT(largest_of_each(*outputs_, 2), ElementsAre(70, 71));
}

LOCKSTEP_ON_EVERY_TARGET(DraftStepsTest);

}  // namespace
}  // namespace lockstep::testing
