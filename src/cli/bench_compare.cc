#include "cli/bench_compare.h"

#include <fmt/format.h>

#include <cstring>
#include <sstream>

#include "base/digest.h"
#include "base/mapped_file.h"
#include "cli/child_process.h"
#include "cli/json_output.h"
#include "cli/pairing.h"
#include "cli/terminal.h"

namespace lockstep::cli {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;
using Kind = CaseKey::Kind;

constexpr int kMostNesting = 32;

// Null if there is none, since older builds print fewer fields.
const Json& field(const Json& object, const char* name) {
  static const Json kNull;
  return object.contains(name) ? object[name] : kNull;
}

template <class T>
T field_or(const Json& object, const char* name, const T& fallback) {
  const Json& value = field(object, name);
  return value.is_null() ? fallback : value.get<T>();
}

double figure(const Json& object, const char* name) {
  const Json& value = field(object, name);
  if (!value.is_number() || value <= 0) fail("a case of its report has no {} above 0", name);
  return value.get<double>();
}

CaseKey key_of(Kind kind, const Json& row) {
  return {kind, row.at("length").get<int>(), field_or(row, "depth", 0), field_or(row, "lanes", 1),
          field_or(row, "restart", false)};
}

Readings read_cases(const Json& report) {
  Readings cases;
  for (const Json& row : report.at("results")) {
    const Json& kind = row.at("kind");
    if (kind != "prefill" && kind != "decode") continue;
    Reading reading{figure(row, "tokens_per_second"), field_or<std::string>(row, "digest", ""),
                    field_or(row, "forced", false)};
    cases.emplace(key_of(kind == "prefill" ? Kind::kPrefill : Kind::kDecode, row), reading);
    if (const Json& round = field(row, "round"); !round.is_null()) {
      reading.figure = figure(round, "ms");
      cases.emplace(key_of(Kind::kRound, row), reading);
    }
  }
  for (const Json& row : field(report, "turns")) {
    cases.emplace(key_of(Kind::kTurn, row), Reading{figure(row, "first_token_ms")});
  }
  return cases;
}

Json parse_report(const std::string& text) {
  return Json::parse(text, [](int depth, Json::parse_event_t, Json&) {
    if (depth > kMostNesting) fail("its report nests more than {} deep", kMostNesting);
    return true;
  });
}

// Its last `error:` line, or else how it ended and its last line.
std::string cause_of_failure(const ChildResult& child) {
  constexpr std::string_view kError = "error: ";
  std::istringstream lines(child.errors);
  std::string last;
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with(kError) || (!line.empty() && !last.starts_with(kError))) last = line;
  }
  if (child.signal == 0 && last.starts_with(kError)) return last.substr(kError.size());
  const std::string end = child.signal == 0 ? fmt::format("it ended with code {}", child.exit_code)
                                            : fmt::format("signal {} ({}) ended it", child.signal,
                                                          strsignal(child.signal));
  return last.empty() ? end : fmt::format("{}: {:.500}", end, last);
}

std::string hash_files(const std::set<fs::path>& files) {
  uint64_t value = 0;
  for (const fs::path& file : files) value = digest(MappedFile(file).bytes(), value);
  return fmt::format("{:016x}", value);
}

class Side {
 public:
  Side(const Settings& settings, const char* name, const ComparePlan::Side& plan)
      : name(name),
        program_(plan.program.empty() ? fs::read_symlink("/proc/self/exe").string() : plan.program),
        build_hash_(hash_files({program_})),
        model_(locate_model(settings, plan.model).string()),
        flags_(plan.flags) {}

  // Returns the report as it was printed.
  Json run(bool warm_up) try {
    const ChildResult child = run_child(command());
    if (child.exit_code == static_cast<int>(Exit::kUsage))
      throw UsageError(cause_of_failure(child));
    if (child.exit_code != 0 || child.signal != 0) throw Error(cause_of_failure(child));
    if (hash_files({program_}) != build_hash_) fail("{} changed between the runs", program_);
    Json report = parse_report(child.output);
    Readings cases = read_cases(report);
    if (warm_up) {
      warm_up_cases = std::move(cases);
      log_ = child.errors;
      drafter_ = field_or<std::string>(field(report, "drafter"), "model", "");
    } else {
      runs.push_back(std::move(cases));
    }
    return report;
  } catch (const UsageError& error) {
    fail_usage("side {}: {}", name, error.what());
  } catch (const Error& error) {
    fail("side {}: {}", name, error.what());
  } catch (const Json::exception& error) {
    fail("side {}: its output is no report of `bench --json`: {:.200}", name, error.what());
  }

  // Of the warm-up, since the other runs say the same.
  void pass_on_log() const {
    constexpr std::string_view kWarning = "warning: ";
    std::istringstream lines(log_);
    for (std::string line; std::getline(lines, line);) {
      if (line.starts_with(kWarning)) {
        log::warning("side {}: {}", name, line.substr(kWarning.size()));
      } else {
        log::debug("side {}: {}", name, line);
      }
    }
  }

  std::vector<std::string> command() const {
    std::vector<std::string> words{program_, "bench", model_};
    words.insert(words.end(), flags_.begin(), flags_.end());
    words.emplace_back("--json");
    return words;
  }

  // `known` has the hashes of models by their paths, so that none is read twice.
  Json object(std::map<std::string, Json>& known) const {
    for (const std::string& path : {model_, drafter_}) {
      if (path.empty() || known.contains(path)) continue;
      known[path] = hash_files(files_of(path, *Checkpoint::open(path)));
    }
    return {{"command", command()},
            {"build_hash", build_hash_},
            {"model_hash", known[model_]},
            {"drafter_hash", known[drafter_]}};
  }

  const char* name;
  Readings warm_up_cases;
  std::vector<Readings> runs;

 private:
  std::string program_;
  std::string build_hash_;
  std::string model_;
  std::vector<std::string> flags_;
  std::string drafter_;
  std::string log_;
};

void check_shared_cases(const Side& a, const Side& b) {
  const auto in_b = [&](const auto& entry) { return b.warm_up_cases.contains(entry.first); };
  if (std::ranges::none_of(a.warm_up_cases, in_b)) fail("the two sides have no case in common");
}

std::vector<PairedCase> pair_cases(const Side& a, const Side& b) {
  Readings all = a.warm_up_cases;
  all.insert(b.warm_up_cases.begin(), b.warm_up_cases.end());
  std::vector<PairedCase> cases;
  for (const auto& [key, reading] : all) {
    if (std::optional<PairedCase> paired = pair_case(key, a.runs, b.runs)) {
      cases.push_back(std::move(*paired));
    } else if (key.kind != Kind::kRound) {  // a drafter against none is compared as decode
      log::warning("{} is left out: not every run has it", key.text());
    }
  }
  return cases;
}

Json case_object(const PairedCase& paired) {
  const auto side = [](const PairedCase::Side& of) {
    return Json{{"figures", of.figures}, {"mean", of.mean}, {"drift", of.drift}};
  };
  const CaseKey& key = paired.key;
  return {{"kind", key.kind_name()},
          {"length", key.length},
          {"depth", key.depth},
          {"lanes", key.lanes},
          {"restart", key.restart},
          {"forced", paired.forced},
          {"unit", key.unit()},
          {"a", side(paired.sides[0])},
          {"b", side(paired.sides[1])},
          {"ratios", paired.ratios},
          {"ratio", paired.ratio},
          {"same_output", paired.same_output ? Json(*paired.same_output) : Json()},
          {"verdict", paired.verdict()}};
}

void print_cases(const std::vector<PairedCase>& cases) {
  std::vector<std::vector<std::string>> table{{"kind", "length", "depth", "lanes", "A", "B", "unit",
                                               "ratio", "drift A", "drift B", "output", "B is"}};
  for (const PairedCase& paired : cases) {
    const CaseKey& key = paired.key;
    const auto& [a, b] = paired.sides;
    const int digits = key.in_milliseconds() ? 3 : 1;
    const char* output = paired.same_output.value_or(false) ? "same" : "differs";
    table.push_back({fmt::format("{}{}{}", key.kind_name(), key.restart ? ", restart" : "",
                                 paired.forced ? ", forced" : ""),
                     std::to_string(key.length), std::to_string(key.depth),
                     std::to_string(key.lanes), fmt::format("{:.{}f}", a.mean, digits),
                     fmt::format("{:.{}f}", b.mean, digits), key.unit(),
                     fmt::format("{:.3f}", paired.ratio), fmt::format("{:.1f}%", a.drift * 100),
                     fmt::format("{:.1f}%", b.drift * 100), paired.same_output ? output : "-",
                     paired.verdict()});
  }
  print("\nratio is B's speed over A's; it is inconclusive if a drift is as large as the gain\n\n");
  print_table(table, "<>>>>><>>><<");
}

}  // namespace

Exit bench_compare(const Settings& settings, const ComparePlan& plan) {
  Side a(settings, "A", plan.sides[0]);
  Side b(settings, "B", plan.sides[1]);
  StatusLine status(settings);
  Json runs = Json::array();
  const auto run = [&](Side& side, bool warm_up) {
    status.clear();  // so that the bar is drawn however short the last run was
    status.show_bar(runs.size(), 2 + 4 * plan.blocks,
                    fmt::format("side {}{}", side.name, warm_up ? ", warming up" : ""));
    runs.push_back({{"side", side.name}, {"warm_up", warm_up}, {"report", side.run(warm_up)}});
  };
  // B is first, since nothing has checked its flags yet.
  for (Side* side : {&b, &a}) {
    run(*side, true);
    status.clear();
    side->pass_on_log();
  }
  check_shared_cases(a, b);
  Json object{{"version", LOCKSTEP_VERSION}};
  if (settings.json) {
    std::map<std::string, Json> hashes;
    object["a"] = a.object(hashes);
    object["b"] = b.object(hashes);
  }
  for (int block = 0; block < plan.blocks; ++block) {
    for (Side* side : {&a, &b, &b, &a}) run(*side, false);
  }
  status.clear();

  const std::vector<PairedCase> cases = pair_cases(a, b);
  if (settings.json) {
    Json& results = object["results"] = Json::array();
    for (const PairedCase& paired : cases) results.push_back(case_object(paired));
    object["runs"] = std::move(runs);
    print_object(object);
  } else {
    const auto line = [](const Side& side) {
      return log::printable(fmt::format("{}", fmt::join(side.command(), " ")));
    };
    print_table({{a.name, line(a)}, {b.name, line(b)}}, "<<");
    print_cases(cases);
  }
  return Exit::kSuccess;
}

}  // namespace lockstep::cli
