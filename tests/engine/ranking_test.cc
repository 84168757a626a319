#include "engine/cache/ranking.h"

#include "engine/support.h"

namespace lockstep::cache {
namespace {

using testing::Random;

Path add_prompt(Tree& tree, std::span<const Token> prompt, int64_t stamp, size_t pages_apart) {
  Path path = tree.insert({}, prompt, stamp);
  for (size_t i = 0; i < path.size(); ++i) {
    path[i]->page().disk = true;
    if ((i + 1) % pages_apart == 0) path[i]->state().disk = true;
  }
  return path;
}

std::vector<Item> checkpoints(Tree& tree) {
  rank(tree);
  return ranked(tree, [](const Item& each) { return each.part == kState && each.copies().any(); });
}

TEST(Ranking, CheckpointsThinEvenly) {
  Random random(1);
  Tree tree;
  const Path path = add_prompt(tree, testing::random_tokens(random, 2048 * 48 + 1), 1, 32);
  for (int left = 47; left > 0; --left) {
    checkpoints(tree).front().copies().disk = false;
    ASSERT_TRUE(path.back()->state().any());
    int widest = 0, last = 0;
    for (Node* node : path) {
      if (node->state().any())
        widest = std::max(widest, node->end - std::exchange(last, node->end));
    }
    EXPECT_LE(widest, 2 * last / left) << left << " are left";
  }
}

TEST(Ranking, AnAbandonedBranchIsWorthItsOwnTokensOnly) {
  Random random(2);
  Tree tree;
  std::vector<Token> prompt = testing::random_tokens(random, 64 * 100 + 1);
  Node* abandoned = add_prompt(tree, prompt, 1, 100).back();
  Node* title = add_prompt(tree, testing::random_tokens(random, 64 * 4 + 1), 2, 4).back();
  EXPECT_EQ(checkpoints(tree).front().node, title);
  ++prompt[64 * 98 + 1];
  const Path path = add_prompt(tree, prompt, 3, 100);
  EXPECT_EQ(checkpoints(tree).front().node, abandoned);
  EXPECT_EQ(path.front()->page().rank, path.back()->state().rank);

  path[50]->page().disk = false;
  rank(tree);
  EXPECT_EQ(path.back()->state().rank, kUseless);
  EXPECT_EQ(path.front()->page().rank, kUseless);
}

TEST(Tree, ForgetsOldPromptsThatHoldNothing) {
  Random random(3);
  Tree tree;
  const std::vector<Token> held = testing::random_tokens(random, 200);
  const std::vector<Token> empty = testing::random_tokens(random, 200);
  add_prompt(tree, held, 0, 3);
  tree.insert({}, empty, 0);
  for (int stamp = 1; stamp < 30000; ++stamp) {
    tree.insert(key_of(std::to_string(stamp)), std::span(empty).first(3), stamp);
    tree.prune();
  }
  EXPECT_LT(tree.nodes().size(), 2 * 16384 + 10);
  EXPECT_EQ(tree.find({}, held).tokens, 193);
  EXPECT_EQ(tree.find({}, empty).tokens, 0);
  EXPECT_EQ(tree.find(key_of("29999"), empty).tokens, 3);
}

}  // namespace
}  // namespace lockstep::cache
