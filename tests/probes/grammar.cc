// probe_grammar reads {"pieces", "closers", "cases"} from standard input, and prints an array with
// each case's result. A piece is an array of bytes. "closers" are the tokens that a long walk
// favours, so that it ends.
//
//   {"schema", "form": "schema" | "json" | "tags", "walks", "texts"}
//     -> {"refusal"}, or {"walks": those that ended, "accepted": one boolean for each text}
#include <exception>
#include <iostream>
#include <nlohmann/json.hpp>
#include <random>

#include "grammar/matcher.h"
#include "grammar/schema/schema.h"

namespace lockstep::grammar {
namespace {

using Json = nlohmann::json;

Node add_case(Builder& builder, const std::string& form, const std::string& schema) {
  if (form == "schema") return add_schema(builder, schema);
  if (form == "json") return add_arguments(builder, schema);
  return add_arguments(builder, schema, {"<parameter=", ">\n", "\n</parameter>", "\n"});
}

class Walker {
 public:
  Walker(std::span<const std::string_view> pieces, std::vector<Token> closers)
      : tokens_(pieces), closers_(std::move(closers)), mask_(mask_words(tokens_.size())) {}

  Json answer(const Json& request) {
    Builder builder;
    Node root{};
    try {
      root = add_case(builder, request.at("form"), request.at("schema"));
    } catch (const Error& error) {
      return {{"refusal", error.what()}};
    }
    Matcher matcher(builder.finish(root), tokens_);
    Json result = {{"walks", Json::array()}, {"accepted", Json::array()}};
    for (int count = request.at("walks"); count > 0; --count) {
      if (const auto text = walk(matcher)) result["walks"].push_back(*text);
    }
    for (const Json& text : request.at("texts")) {
      const auto state = matcher.after(matcher.start(), text.get<std::string>());
      result["accepted"].push_back(state && matcher.accepts(*state));
    }
    return result;
  }

 private:
  std::optional<std::string> walk(Matcher& matcher) {
    constexpr unsigned kMaxSteps = 1000;
    const unsigned patience = 4 + random_() % 100;
    std::string text;
    Matcher::State state = matcher.start();
    for (unsigned step = 0; step < kMaxSteps; ++step) {
      matcher.write_mask(state, mask_);
      const bool hurried = random_() % 8 < (step < patience ? 1 : 7);
      const std::vector<Token> allowed = candidates(hurried);
      if (matcher.accepts(state) && (hurried || allowed.empty())) return text;
      if (allowed.empty()) fail("no token may follow {}", text);
      const std::string_view bytes = tokens_.bytes(allowed[random_() % allowed.size()]);
      text += bytes;
      state = matcher.after(state, bytes).value();
    }
    return std::nullopt;
  }

  std::vector<Token> candidates(bool hurried) const {
    std::vector<Token> allowed;
    for (const Token token : closers_) {
      if (hurried && in_mask(mask_.data(), token)) allowed.push_back(token);
    }
    if (!allowed.empty()) return allowed;
    for (Token token = 0; token < tokens_.size(); ++token) {
      if (in_mask(mask_.data(), token)) allowed.push_back(token);
    }
    return allowed;
  }

  TokenIndex tokens_;
  std::vector<Token> closers_;
  std::vector<uint32_t> mask_;
  std::mt19937 random_{1};
};

}  // namespace
}  // namespace lockstep::grammar

int main() {
  using namespace lockstep::grammar;
  try {
    const Json input = Json::parse(std::cin);
    std::vector<std::string> pieces;
    for (const std::vector<char> bytes : input.at("pieces")) {
      pieces.emplace_back(bytes.begin(), bytes.end());
    }
    Walker walker(std::vector<std::string_view>(pieces.begin(), pieces.end()), input.at("closers"));
    Json results = Json::array();
    for (const Json& request : input.at("cases")) results.push_back(walker.answer(request));
    std::cout << results << '\n';
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
