#include "tasks/scoring.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/letter_case.h"
#include "chat/reply_parser.h"
#include "text/utf8.h"

namespace lockstep::tasks {
namespace {

using Json = nlohmann::json;

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_letter_or_digit(char c) { return is_digit(c) || (c >= 'a' && c <= 'z'); }

// In lower case and normal form, with one space for each run of whitespace, and without the marks
// that wrap or close an answer, unless it is nothing else.
std::string plain(std::string_view text) {
  std::string result;
  std::string letters = lower_case(to_nfc(text));
  for (const std::string_view unbreaking : {"\u00A0", "\u202F"}) {
    for (size_t at = 0; (at = letters.find(unbreaking, at)) != std::string::npos;) {
      letters.replace(at, unbreaking.size(), unbreaking.size(), ' ');
    }
  }
  for (const char c : trimmed(letters)) {
    const bool space = c == ' ' || (c >= '\t' && c <= '\r');
    if (!space || !result.ends_with(' ')) result += space ? ' ' : c;
  }
  const size_t last = result.find_last_not_of("*`\".! ");
  if (last != std::string::npos) result.erase(last + 1).erase(0, result.find_first_not_of("*`\" "));
  return result;
}

// Whether a cut before `at` would split a word or a number, such as 12, -2, 1.5 or 1,000.
bool splits(std::string_view text, size_t at) {
  if (at == 0 || at == text.size()) return false;
  const auto digit = [&](size_t index) { return index < text.size() && is_digit(text[index]); };
  const auto joins = [&](size_t index) {
    return (text[index] == '.' || text[index] == ',') && digit(index - 1) && digit(index + 1);
  };
  const bool sign =
      text[at - 1] == '-' && digit(at) && (at < 2 || !is_letter_or_digit(text[at - 2]));
  return (is_letter_or_digit(text[at - 1]) && is_letter_or_digit(text[at])) || sign ||
         joins(at - 1) || joins(at);
}

bool matches(std::string_view answer, std::string_view wanted, ExpectedAnswer::Match match) {
  if (match == ExpectedAnswer::Match::kExact) return answer == wanted;
  if (match == ExpectedAnswer::Match::kEnd)
    return answer.ends_with(wanted) && !splits(answer, answer.size() - wanted.size());
  for (size_t at = answer.find(wanted); at != std::string_view::npos;
       at = answer.find(wanted, at + 1)) {
    if (!splits(answer, at) && !splits(answer, at + wanted.size())) return true;
  }
  return false;
}

std::string_view fault(const ExpectedAnswer& expected, const Reply& reply) {
  const std::string answer = plain(reply.answer);
  const auto is_given = [&](const std::string& text) {
    return matches(answer, plain(text), expected.match);
  };
  return std::ranges::any_of(expected.texts, is_given) ? "" : "wrong answer";
}

std::string_view fault(const ExpectedCalls& expected, const Reply& reply) {
  if (reply.calls.empty() && !expected.empty()) return "no call";
  if (!std::ranges::is_permutation(expected, reply.calls, {}, &ToolCall::name, &ToolCall::name))
    return "wrong calls";
  // With equal names, the calls that are left over go to those that take any arguments.
  std::vector<std::pair<std::string, Json>> made;
  made.reserve(reply.calls.size());
  for (const ToolCall& call : reply.calls)
    made.emplace_back(call.name, Json::parse(call.arguments, nullptr, false));
  for (const ToolCall& call : expected) {
    if (call.arguments.empty()) continue;
    const auto found =
        std::ranges::find(made, std::pair(call.name, Json::parse(call.arguments, nullptr, false)));
    if (found == made.end()) return "wrong arguments";
    found->first.clear();
  }
  return "";
}

std::string_view fault(const Validator& validator, const Reply& reply) {
  constexpr std::string_view kFence = "```";
  std::string_view text = trimmed(reply.answer);
  const size_t line_end = text.find('\n');
  if (text.starts_with(kFence) && text.ends_with(kFence) && line_end != std::string_view::npos) {
    text = text.substr(line_end, text.size() - kFence.size() - line_end);
  }
  if (!Json::accept(text)) return "not JSON";
  return validator.accepts(text) ? "" : "against the schema";
}

}  // namespace

std::string_view find_fault(const Expectation& expected, const Reply& reply) {
  if (reply.cut_off) return "cut off";
  if (!reply.calls.empty() && !std::holds_alternative<ExpectedCalls>(expected))
    return "unwanted call";
  return std::visit([&](const auto& wanted) { return fault(wanted, reply); }, expected);
}

}  // namespace lockstep::tasks
