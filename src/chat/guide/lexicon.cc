#include "chat/guide/lexicon.h"

#include <algorithm>

#include "chat/tools/place.h"

namespace lockstep {
namespace {

// Its first byte ends any tag that was half written.
constexpr std::string_view kClosing = "\n\nMy time to think is up, so I answer now.\n</think>\n\n";

}  // namespace

TagEnders::TagEnders(const Tokenizer& tokenizer, std::string_view tag) : by_matched_(tag.size()) {
  for (Token token = 0; token < tokenizer.size(); ++token) {
    const std::string_view bytes = tokenizer.bytes(token);
    if (bytes.find(tag.back()) == std::string_view::npos) continue;
    const bool whole = bytes.find(tag) != std::string_view::npos;
    for (size_t matched = 0; matched < tag.size(); ++matched) {
      if (whole || bytes.starts_with(tag.substr(matched))) by_matched_[matched].push_back(token);
    }
  }
}

Lexicon::Lexicon(const Tokenizer& tokenizer)
    : think(tokenizer, kOpenTag),
      think_end(tokenizer, kCloseTag),
      call(tokenizer, kCallTag),
      call_line(tokenizer, kCallLine),
      closing(tokenizer.encode(kClosing, Controls::kAsTokens)) {
  const auto continues = [](unsigned char byte) { return (byte & 0xC0) == 0x80; };
  for (Token token = 0; token < tokenizer.size(); ++token) {
    const std::string_view bytes = tokenizer.bytes(token);
    if (!bytes.empty() && std::ranges::all_of(bytes, continues)) continuations.push_back(token);
  }
}

}  // namespace lockstep
