// Times the compiling of typical schemas, and the masks along an instance of each, on one core.
//
//   bench_masks VOCABULARY    a file that tools/write_vocabulary.py wrote
#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <cstdio>
#include <ctime>
#include <string>
#include <unordered_set>
#include <vector>

#include "base/mapped_file.h"
#include "grammar/matcher.h"
#include "grammar/schema/schema.h"

namespace lockstep::grammar {
namespace {

constexpr int kRuns = 21;
constexpr Tags kTags{"<parameter=", ">\n", "\n</parameter>", "\n"};

struct Case {
  std::string_view name;
  std::string_view schema;
  std::string_view instance;
  bool tags = false;
};

constexpr std::string_view kEditSchema = R"({"type": "object", "properties": {
  "path": {"type": "string"}, "old_text": {"type": "string"}, "new_text": {"type": "string"},
  "every": {"type": "boolean"}}, "required": ["path", "old_text", "new_text"],
  "additionalProperties": false})";

constexpr Case kCases[] = {
    {"any object", R"({"type": "object"})",
     R"({"town": "Zürich", "people": 443037, "lakes": ["Zürichsee", "Katzensee"], "weather": )"
     R"({"sky": "Low cloud until noon, then \"mostly\" clear.", "high": 12.5, "rain": false}})"},
    {"open record",
     R"({"type": "object", "properties": {"name": {"type": "string"},
       "age": {"type": "integer", "minimum": 0, "maximum": 150},
       "role": {"enum": ["owner", "editor", "reader"]},
       "skills": {"type": "array", "items": {"type": "string"}, "maxItems": 8}},
       "required": ["name", "age"], "additionalProperties": {"type": "string"}})",
     R"({"name": "Amara Okafor", "age": 41, "role": "editor", "skills": ["typesetting", )"
     R"("日本語の翻訳"], "nickname": "Mara", "address": "12 Harbour Road, Port Ellen"})"},
    {"lengths",
     R"({"type": "object", "properties": {"title": {"type": "string", "maxLength": 40},
       "summary": {"type": "string", "minLength": 50, "maxLength": 200},
       "body": {"type": "string", "maxLength": 100000}},
       "required": ["title", "summary", "body"], "additionalProperties": false})",
     R"({"title": "The ferry will run through the winter", "summary": "The council has agreed )"
     R"(to pay for two crossings a day from November to March, after a petition that most of )"
     R"(the island signed. Fares stay as they are.", "body": "The vote was nine to two.\nThe )"
     R"(first boat leaves at seven, and the last comes back at six, if the weather allows."})"},
    {"formats, patterns",
     R"({"type": "object", "properties": {"id": {"type": "string", "format": "uuid"},
       "at": {"type": "string", "format": "date-time"},
       "email": {"type": "string", "format": "email"}, "site": {"type": "string", "format": "uri"},
       "user": {"type": "string", "pattern": "^[a-z][a-z0-9_]*$", "maxLength": 32}},
       "required": ["id", "at", "email", "site", "user"], "additionalProperties": false})",
     R"({"id": "3f2b8c1e-7a4d-4e9b-9c55-0d1e2f3a4b5c", "at": "2025-03-14T09:26:53Z", "email": )"
     R"("amara.okafor@example.org", "site": "https://example.org/people/amara?tab=posts", )"
     R"("user": "amara_okafor41"})"},
    {"recursive anyOf",
     R"({"anyOf": [{"type": "number"},
       {"type": "object", "properties": {"left": {"$ref": "#"}, "plus": {"$ref": "#"}},
        "required": ["left", "plus"], "additionalProperties": false},
       {"type": "object", "properties": {"left": {"$ref": "#"}, "times": {"$ref": "#"}},
        "required": ["left", "times"], "additionalProperties": false}]})",
     R"({"left": {"left": {"left": {"left": 1.5, "plus": 2}, "times": -3}, "plus": {"left": 40, )"
     R"("times": 0.25}}, "times": {"left": 7, "plus": {"left": 8, "plus": 9}}})"},
    {"tool, JSON", kEditSchema,
     R"x({"path": "src/shop/basket.py", "old_text": "    return sum(prices)", "new_text": "    )x"
     R"(if len(prices) < 1:\n        raise ValueError(\"the basket is empty\")\n    return )"
     R"x(round(sum(prices), 2)", "every": false})x"},
    {"tool, tags", kEditSchema,
     "<parameter=path>\nsrc/shop/basket.py\n</parameter>\n<parameter=old_text>\n    return "
     "sum(prices)\n</parameter>\n<parameter=new_text>\n    if len(prices) < 1:\n        raise "
     "ValueError(\"the basket is empty\")\n    return round(sum(prices), 2)\n</parameter>\n"
     "<parameter=every>\nfalse\n</parameter>\n",
     true},
};

// Microseconds of this thread's time on a core, which other work on the machine disturbs least.
template <class Work>
double timed(Work work) {
  const auto now = [] {
    timespec time{};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
  };
  const double start = now();
  work();
  return now() - start;
}

double quantile(std::vector<double> times, double share) {
  std::ranges::sort(times);
  return times[static_cast<size_t>(share * (times.size() - 1))];
}

std::vector<std::string> read_pieces(const char* path) {
  std::vector<std::string> pieces;
  const MappedFile file(path);
  for (std::string_view rest = file.text(); !rest.empty();) {
    const std::string_view line = rest.substr(0, rest.find('\n'));
    rest.remove_prefix(std::min(line.size() + 1, rest.size()));
    std::string& piece = pieces.emplace_back();
    for (size_t at = 0; at < line.size(); at += 2) {
      const std::string_view digits = line.substr(at, 2);
      uint8_t byte = 0;
      if (std::from_chars(digits.begin(), digits.end(), byte, 16).ptr != digits.begin() + 2) {
        fail("line {} of {} is not hexadecimal", pieces.size(), path);
      }
      piece += static_cast<char>(byte);
    }
  }
  return pieces;
}

// The longest piece each time.
std::vector<std::string_view> split(std::string_view text,
                                    const std::unordered_set<std::string_view>& pieces) {
  std::vector<std::string_view> tokens;
  while (!text.empty()) {
    std::string_view token = text;
    while (token.size() > 1 && !pieces.contains(token)) token.remove_suffix(1);
    tokens.push_back(token);
    text.remove_prefix(token.size());
  }
  return tokens;
}

std::shared_ptr<const Grammar> compile(const Case& test) {
  Builder builder;
  return builder.finish(test.tags ? add_arguments(builder, test.schema, kTags)
                                  : add_schema(builder, test.schema));
}

// Adds to each token's times that of making its mask and then taking it.
void follow(Matcher& matcher, std::span<const std::string_view> tokens, TokenMask mask,
            std::vector<std::vector<double>>& times) {
  times.resize(tokens.size());
  Matcher::State state = matcher.start();
  for (size_t index = 0; index < tokens.size(); ++index) {
    times[index].push_back(timed([&] {
      matcher.write_mask(state, mask);
      const auto next = matcher.after(state, tokens[index]);
      if (!next) fail("token {} of an instance, '{}', is refused", index, tokens[index]);
      state = matcher.settle(*next);
    }));
  }
}

// Over the tokens, of each one's median over the runs.
std::string summary(const std::vector<std::vector<double>>& times) {
  std::vector<double> medians;
  medians.reserve(times.size());
  for (const std::vector<double>& runs : times) medians.push_back(quantile(runs, 0.5));
  return fmt::format("{:.0f} / {:.0f} / {:.0f}", quantile(medians, 0.5), quantile(medians, 0.99),
                     quantile(medians, 1));
}

void report(const char* path) {
  const std::vector<std::string> pieces = read_pieces(path);
  const std::vector<std::string_view> views(pieces.begin(), pieces.end());
  const std::unordered_set<std::string_view> known(views.begin(), views.end());
  std::optional<TokenIndex> index;
  const double indexing = timed([&] { index.emplace(views); });
  fmt::print("{} tokens, indexed in {:.0f} ms\n", index->size(), indexing / 1e3);
  fmt::print("Masks: median / p99 / max in microseconds, of a new matcher and of a used one\n\n");
  constexpr std::string_view kRow = "{:<18} {:>6} {:>10} {:>18} {:>18}\n";
  fmt::print(kRow, "schema", "tokens", "compile ms", "cold", "warm");

  std::vector<uint32_t> mask(mask_words(index->size()));
  for (const Case& test : kCases) {
    const std::vector<std::string_view> tokens = split(test.instance, known);
    std::vector<double> compiling;
    std::vector<std::vector<double>> cold;
    std::vector<std::vector<double>> warm;
    for (int run = 0; run < kRuns; ++run) {
      std::shared_ptr<const Grammar> grammar;
      compiling.push_back(timed([&] { grammar = compile(test); }));
      Matcher matcher(grammar, *index);
      follow(matcher, tokens, mask, cold);
      follow(matcher, tokens, mask, warm);
    }
    // The first compile also pays for whatever is made once in a process.
    fmt::print(kRow, test.name, tokens.size(), fmt::format("{:.1f}", compiling[0] / 1e3),
               summary(cold), summary(warm));
  }
}

}  // namespace
}  // namespace lockstep::grammar

int main(int argc, char** argv) try {
  if (argc != 2) lockstep::fail("usage: bench_masks VOCABULARY");
  lockstep::grammar::report(argv[1]);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
