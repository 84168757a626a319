// Regular sets of Unicode strings: what a schema can say of a string.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "grammar/machine.h"

namespace lockstep::grammar {
namespace text {
struct Automaton;
}

// A deterministic automaton over code points, without surrogates. Copies are cheap. Whatever makes
// one fails with TooComplex, within milliseconds, if it would be too large. Its work is added to
// `steps`, also if it fails.
class Language {
 public:
  static Language any();
  static Language of(std::span<const std::string> strings);
  // The strings that hold a match of an ECMA-262 pattern. Fails, naming the construct, on one that
  // is not regular or not known. Lookahead is known only straight after a leading ^.
  static Language matching(std::string_view pattern, size_t* steps = nullptr);
  // Nothing for a name that is not known. It may leave out rare forms, and never adds one.
  static std::optional<Language> format(std::string_view name);

  Language common(const Language& other, size_t* steps = nullptr) const;
  Language opposite(size_t* steps = nullptr) const;

  bool empty() const;
  bool contains(std::string_view text) const;

  // Its strings of `least` to `most` characters, as JSON writes them, the quotes included.
  Machine as_json(int least, int most) const;
  // The same in plain UTF-8, and then `closer`, whose first occurrence in the bytes ends them.
  // The closer is ASCII, and has a first byte that does not come again in it. With `begun`,
  // that byte has just been written, and counts: the rest of the closer ends an empty string.
  Machine as_plain(int least, int most, std::string_view closer, bool begun = false) const;

 private:
  explicit Language(text::Automaton automaton);

  std::shared_ptr<const text::Automaton> automaton_;
};

}  // namespace lockstep::grammar
