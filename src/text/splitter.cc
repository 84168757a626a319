#include "text/splitter.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <cstdint>
#include <limits>
#include <memory>
#include <string>

#include "base/error.h"

namespace lockstep {
namespace {

template <class T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

// PCRE2's own \s takes in U+180E, which Unicode no longer counts as a space.
std::string with_unicode_spaces(std::string_view pattern) {
  std::string out;
  for (const char c : pattern) {
    if (out.ends_with('\\') && (c == 's' || c == 'S')) {
      out += c == 's' ? "p{White_Space}" : "P{White_Space}";
    } else {
      out += c;
    }
  }
  return out;
}

}  // namespace

class Splitter::Stage {
 public:
  explicit Stage(std::string_view pattern) {
    const std::string source = with_unicode_spaces(pattern);
    int error = 0;
    PCRE2_SIZE offset = 0;
    code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(source.data()), source.size(),
                              PCRE2_UTF | PCRE2_UCP, &error, &offset, nullptr));
    if (!code_) fail("PCRE2 cannot compile the tokenizer's pattern (error {})", error);
    pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);
    // A long run of spaces would reach the usual limit, though it takes linear time.
    pcre2_set_match_limit(context_.get(), std::numeric_limits<uint32_t>::max());
  }

  void cut(std::string_view text, pcre2_match_data* match,
           std::vector<std::string_view>& pieces) const {
    const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(match);
    size_t at = 0;
    while (at < text.size()) {
      const int result = pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()),
                                     text.size(), at, PCRE2_NO_UTF_CHECK, match, context_.get());
      if (result == PCRE2_ERROR_NOMATCH) break;
      if (result < 0) fail("PCRE2 cannot split the text into words (error {})", result);
      if (bounds[0] > at) pieces.push_back(text.substr(at, bounds[0] - at));
      pieces.push_back(text.substr(bounds[0], bounds[1] - bounds[0]));
      at = bounds[1];
    }
    if (at < text.size()) pieces.push_back(text.substr(at));
  }

 private:
  Owned<pcre2_code> code_{nullptr, pcre2_code_free};
  Owned<pcre2_match_context> context_{pcre2_match_context_create(nullptr),
                                      pcre2_match_context_free};
};

Splitter::Splitter(std::span<const std::string_view> stages)
    : stages_(stages.begin(), stages.end()) {}

Splitter::~Splitter() = default;

std::vector<std::string_view> Splitter::split(std::string_view text) const {
  if (text.empty()) return {};
  const Owned<pcre2_match_data> match(pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  std::vector<std::string_view> pieces = {text};
  for (const Stage& stage : stages_) {
    std::vector<std::string_view> finer;
    for (const std::string_view piece : pieces) stage.cut(piece, match.get(), finer);
    pieces = std::move(finer);
  }
  return pieces;
}

}  // namespace lockstep
