#include "text/stretch_cache.h"

#include <gmock/gmock.h>

namespace lockstep {
namespace {

using Tokens = std::vector<Token>;

Tokens recalled(StretchCache& cache, std::string_view scope, std::string_view text) {
  Tokens tokens;
  const bool hit = cache.recall(scope, text, tokens);
  EXPECT_EQ(hit, !tokens.empty());
  return tokens;
}

TEST(StretchCache, NeedsTheSameTextAndScope) {
  StretchCache cache(10'000);
  cache.keep("a", "bc", Tokens{1, 2});
  EXPECT_EQ(recalled(cache, "a", "bc"), (Tokens{1, 2}));
  EXPECT_EQ(recalled(cache, "", "bc"), Tokens{});
  EXPECT_EQ(recalled(cache, "ab", "c"), Tokens{});
  EXPECT_EQ(recalled(cache, "a", "b"), Tokens{});
}

TEST(StretchCache, DropsWhatWasUsedLongestAgo) {
  StretchCache cache(10'000);
  const auto text = [](char letter) { return std::string(4000, letter); };
  cache.keep("", text('a'), Tokens{1});
  cache.keep("", text('b'), Tokens{2});
  cache.keep("", text('b'), Tokens{2});
  cache.keep("", std::string(10'000, 'x'), Tokens{9});
  EXPECT_EQ(recalled(cache, "", text('a')), Tokens{1});
  cache.keep("", text('c'), Tokens{3});
  EXPECT_EQ(recalled(cache, "", text('a')), Tokens{1});
  EXPECT_EQ(recalled(cache, "", text('b')), Tokens{});
  EXPECT_EQ(recalled(cache, "", text('c')), Tokens{3});
}

}  // namespace
}  // namespace lockstep
