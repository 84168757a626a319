#include "cli/comparison.h"

#include <gtest/gtest.h>

#include <cmath>

namespace lockstep::cli {
namespace {

class Comparison : public testing::Test {
 protected:
  // As "request position field: expected, actual".
  std::string found() const {
    const std::optional<Difference> at = first_difference(expected_, actual_);
    if (!at) return "none";
    return std::to_string(at->request) + " " + std::to_string(at->position) + " " + at->field +
           ": " + at->expected + ", " + at->actual;
  }

  const std::vector<Draws> expected_{3, Draws(4, Draw{.token = 7, .logprob = -1})};
  std::vector<Draws> actual_ = expected_;
};

TEST_F(Comparison, PassesEqualReplies) { EXPECT_EQ(found(), "none"); }

TEST_F(Comparison, NamesTheFirstOfSeveralTokens) {
  actual_[2][0].token = actual_[1][3].token = actual_[1][2].token = 8;
  EXPECT_EQ(found(), "1 2 token: 7, 8");
}

TEST_F(Comparison, SeesTheLastBitOfALogProbability) {
  actual_[2][3].logprob = std::nextafter(-1.0F, -2.0F);
  EXPECT_EQ(found(), "2 3 log-probability: -1 (0xbf800000), -1.0000001 (0xbf800001)");
}

TEST_F(Comparison, SeesTheSignOfZeroInAnAlternative) {
  actual_[0][1].top[4].value = -0.0F;
  EXPECT_EQ(found(), "0 1 log-probability of rank 5: 0 (0x00000000), -0 (0x80000000)");
}

TEST_F(Comparison, SeesAShorterAndALongerReply) {
  actual_[1].pop_back();
  EXPECT_EQ(found(), "1 3 length: 4, 3");
  actual_[0].emplace_back();
  EXPECT_EQ(found(), "0 4 length: 4, 5");
}

}  // namespace
}  // namespace lockstep::cli
