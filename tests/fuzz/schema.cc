// The input's parts are a schema, and the texts that steer a walk through its grammars: one in JSON
// and one in tags.
#include "grammar/schema/schema.h"

#include <numeric>
#include <string>
#include <vector>

#include "grammar/matcher.h"
#include "support.h"

namespace lockstep::fuzz {
namespace {

using grammar::Builder;
using grammar::Grammar;
using grammar::Matcher;

constexpr grammar::Tags kTags = {"<parameter=", ">\n", "\n</parameter>", "\n"};
constexpr size_t kMaxSteps = 200;

// Token b is the byte b. Those that follow cross the borders between a grammar's parts.
const grammar::TokenIndex& vocabulary() {
  static const grammar::TokenIndex index = [] {
    std::string bytes(256, '\0');
    std::iota(bytes.begin(), bytes.end(), '\0');
    std::vector<std::string_view> pieces;
    pieces.reserve(bytes.size());
    for (const char& byte : bytes) pieces.emplace_back(&byte, 1);
    pieces.insert(pieces.end(),
                  {"",    "{\"",      "\":",    "\": \"", "\",\"", "\"}",  "}]",
                   "]]}", "[[",       "[]",     "a\"",    "ab",    "abcd", "10",
                   "1,",  "0.",       "e-",     "true",   "null}", "\\n",  "\\u00",
                   "é",   "\xF0\x9F", "\xA9\"", "  ",     ">\n",   "\n</", "\n</parameter>\n<"});
    return grammar::TokenIndex(pieces);
  }();
  return index;
}

// The tokens that the mask allows. To compare them all with after() at each step would be slow, so
// the single bytes take turns.
std::vector<Token> allowed_tokens(Matcher& matcher, Matcher::State state, size_t step) {
  const int size = vocabulary().size();
  std::vector<uint32_t> mask(mask_words(size), ~0U);
  matcher.write_mask(state, mask);
  std::vector<Token> allowed;
  for (Token token = 0; token < std::ssize(mask) * 32; ++token) {
    if (in_mask(mask.data(), token)) allowed.push_back(token);
    if (token < 256 && (token + step) % 8 != 0) continue;
    const std::string_view bytes = token < size ? vocabulary().bytes(token) : "";
    check(in_mask(mask.data(), token) == (!bytes.empty() && matcher.after(state, bytes)),
          "the mask agrees with after()");
  }
  return allowed;
}

// Each byte of `steering` is taken if it is allowed, and otherwise picks a token that is.
void walk(std::shared_ptr<const Grammar> grammar, std::string_view steering,
          bool (*is_well_formed)(std::string_view)) {
  Matcher matcher(std::move(grammar), vocabulary());
  Matcher::State state = matcher.start();
  std::string text;
  for (size_t step = 0; step < kMaxSteps; ++step) {
    const std::vector<Token> allowed = allowed_tokens(matcher, state, step);
    const bool whole = matcher.accepts(state);
    check(whole || !allowed.empty(), "there is no dead end");
    check(!whole || is_well_formed(text), "a whole text is well formed");
    if (allowed.empty() || step == steering.size()) return;

    Token token = static_cast<uint8_t>(steering[step]);
    if (!matcher.after(state, vocabulary().bytes(token))) token = allowed[token % allowed.size()];
    const auto next = matcher.after(state, vocabulary().bytes(token));
    check(next.has_value(), "after() takes what the mask allows");
    state = matcher.settle(*next);
    text += vocabulary().bytes(token);
  }
}

template <class... Tags>
std::shared_ptr<const Grammar> arguments(std::string_view schema, const Tags&... tags) {
  std::shared_ptr<const Grammar> grammar;
  try {
    Builder builder;
    grammar = builder.finish(add_arguments(builder, schema, tags...));
  } catch (const Error& error) {
    fmt::print(stderr, "{}\n", error.what());
  }
  check(grammar != nullptr, "any schema gives a tool's arguments a grammar");
  return grammar;
}

}  // namespace

void run(std::string_view input) {
  const std::string_view schema = take_part(input);
  const std::string_view json = take_part(input);
  const auto in_json = arguments(schema);
  const auto in_tags = arguments(schema, kTags);
  if (is_json(schema)) {  // all other texts give the grammars that {} does
    walk(in_json, json, is_json_object);
    walk(in_tags, input, is_utf8);
  }
  Builder builder;
  if (const auto grammar = builder.finish(add_schema(builder, schema)))
    walk(grammar, json, is_json);
}

}  // namespace lockstep::fuzz

// Weak, because a replay has no libFuzzer.
extern "C" [[gnu::weak]] size_t LLVMFuzzerMutate(char* data, size_t size, size_t most);

// A run costs far more than a mutation, and most mutations only break the schema's JSON.
extern "C" size_t LLVMFuzzerCustomMutator(char* data, size_t size, size_t most, unsigned /*seed*/) {
  const std::string original(data, size);
  for (int tries = 1;; ++tries) {
    const size_t mutated = LLVMFuzzerMutate(data, size, most);
    std::string_view input(data, mutated);
    if (tries == 20 || lockstep::fuzz::is_json(lockstep::fuzz::take_part(input))) return mutated;
    original.copy(data, size);
  }
}
