// The pre-tokenizer: cuts text into the words that BPE merges within.
#pragma once

#include <span>
#include <string_view>
#include <vector>

namespace lockstep {

// The patterns that a tokenizer may ask for, spelled as tokenizer.json spells them. Each takes
// linear time, and means to PCRE2 what it means to the model's makers. A pattern from a file need
// do neither, so no other is run.
namespace patterns {

inline constexpr std::string_view kDigit = R"(\p{N})";
inline constexpr std::string_view kDigits = R"(\p{N}+)";
inline constexpr std::string_view kGpt2 =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
inline constexpr std::string_view kLlama3 =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|)"
    R"( ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
inline constexpr std::string_view kQwen2 =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}|)"
    R"( ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
inline constexpr std::string_view kQwen35 =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}|)"
    R"( ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

}  // namespace patterns

// Any number of threads may use one Splitter at once.
class Splitter {
 public:
  // Each pattern cuts the pieces that the one before it left, on both sides of every match.
  explicit Splitter(std::span<const std::string_view> stages);
  ~Splitter();

  // The text must be UTF-8. The words are not empty, and together they are the text.
  std::vector<std::string_view> split(std::string_view text) const;

 private:
  class Stage;
  std::vector<Stage> stages_;
};

}  // namespace lockstep
