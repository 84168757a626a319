#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <algorithm>
#include <cstdlib>

#include "cli/setting_sources.h"
#include "cli/setting_table.h"
#include "cli/terminal.h"
#include "cli/values.h"
#include "ops/tree.h"

namespace lockstep::cli {
namespace {

using Words = std::span<const char* const>;

constexpr int kMostBlocks = 100;

struct CompareFlag {
  const char* name;
  const char* placeholder;
  const char* help;
};

constexpr CompareFlag kCompareFlags[] = {
    {"--program-a", "FILE", "With --compare, the build of side A (default: this one)"},
    {"--program-b", "FILE", "With --compare, the build of side B (default: this one)"},
    {"--model-b", "MODEL", "With --compare, the model of side B (default: that of A)"},
    {"--blocks", "N", "With --compare, how often to run A, B, B, A (default: 1)"}};

std::string flag_of(const Setting& setting) { return fmt::format("--{}", setting.name); }

// CLI11 only collects the text of flags, so that every source has the same checks and messages.
void add_flag(CLI::App& app, const Setting& setting) {
  const std::string help(setting.help);
  CLI::Option* option = setting.field.shape == Field::Shape::kSwitch
                            ? app.add_flag(flag_of(setting), help)
                            : app.add_option(flag_of(setting), CLI::callback_t{}, help)
                                  ->type_name(setting.field.placeholder);
  option->take_all();
}

void add_verb(CLI::App& program, const Verb& verb) {
  CLI::App& app = *program.add_subcommand(std::string(verb.name), std::string(verb.summary));
  app.group("Verbs");
  if (verb.bit != kDoctor) {
    app.add_option("MODEL", "A GGUF file, a Hugging Face folder, owner/repo or owner/repo:QUANT")
        ->required(verb.bit != kEitherBench);
  }
  if (!verb.text_argument.empty()) {
    app.add_option(std::string(verb.text_argument), "Or give --prompt-file, or standard input");
  }
  if (verb.bit == kQuantize) app.add_option("OUTPUT", "The file to write")->required();
  for (const Setting& setting : setting_table()) {
    if ((setting.verbs & verb.bit) != 0) add_flag(app, setting);
  }
  if (verb.bit == kEitherBench) {
    const std::string help = "Compare two sides; the flags after a -- are for side B alone";
    app.add_flag("--compare", help)->disable_flag_override();
    for (const CompareFlag& flag : kCompareFlags) {
      app.add_option(flag.name, flag.help)->type_name(flag.placeholder)->take_last();
    }
  }
  app.add_option("--config", "A TOML file of settings")->type_name("FILE")->take_last();
  app.footer(
      "A flag such as --quiet overrides LOCKSTEP_QUIET, which overrides the file's `quiet`.");
}

std::optional<std::string> given(const CLI::App& app, std::string_view name) {
  const CLI::Option* option = app.get_option(std::string(name));
  if (option->empty()) return std::nullopt;
  return option->results().back();
}

// Only flags are checked, since a file or the environment may hold settings for both forms.
void check_form(const CLI::App& app, std::string_view flag, bool chosen, unsigned without,
                unsigned with) {
  for (const Setting& setting : setting_table()) {
    if ((setting.verbs & (without | with)) == (chosen ? without : with) &&
        given(app, flag_of(setting))) {
      fail_usage("{} {} {}", flag_of(setting), chosen ? "has no meaning with" : "needs", flag);
    }
  }
}

void check_bench_form(const CLI::App& app, const Settings& settings) {
  const bool remote = !settings.bench.url.empty();
  check_form(app, "--url", remote, kBench, kBenchUrl);
  if (!remote && !given(app, "MODEL")) {
    fail_usage("MODEL is required, or --url; see `lockstep bench --help`");
  }
}

// Likewise only flags, so that --cache off overrides a file that sets the cache up.
void check_cache_flags(const CLI::App& app, const Verb& verb, const Settings::Cache& cache) {
  if (!find_setting("cache-dir", verb.bit)) return;
  const bool on = cache.on.value_or(verb.bit != kEitherBench);
  for (const char* flag :
       {"--cache-memory", "--cache-host-memory", "--cache-dir", "--cache-disk"}) {
    if (!on && given(app, flag)) fail_usage("{} needs --cache on, but the cache is off", flag);
  }
  if (given(app, "--cache-disk") && cache.folder.empty()) {
    fail_usage("--cache-disk needs --cache-dir");
  }
}

void check_draft_rows(const Settings::Draft& draft) {
  if (draft.width + draft.branches <= kMaxTreeRows) return;
  fail_usage("--draft-width {} and --draft-branches {} make {} rows; a lane has at most {}",
             draft.width, draft.branches, draft.width + draft.branches, kMaxTreeRows);
}

Settings gather_settings(const CLI::App& app, const Verb& verb) {
  Settings settings;
  const char* variable = std::getenv(kConfigVariable);
  const std::string config = given(app, "--config").value_or(variable ? variable : "");
  if (!config.empty()) apply_config_file(config, verb, settings);
  apply_environment(verb, settings);
  for (const Setting& setting : setting_table()) {
    if ((setting.verbs & verb.bit) == 0) continue;
    const std::string flag = flag_of(setting);
    const CLI::Option* option = app.get_option(flag);
    if (!option->empty()) setting.field.assign(settings, option->results(), flag);
  }
  if (verb.bit == kEitherBench) check_bench_form(app, settings);
  if (verb.bit == kEitherEval) {
    check_form(app, "--tasks", !settings.eval.tasks_file.empty(), kEval, kEvalTasks);
  }
  check_cache_flags(app, verb, settings.cache);
  check_draft_rows(settings.draft);
  if (verb.bit != kDoctor) settings.model = given(app, "MODEL").value_or("");
  if (!verb.text_argument.empty()) settings.text = given(app, verb.text_argument);
  if (verb.bit == kQuantize) settings.output = given(app, "OUTPUT").value_or("");
  return settings;
}

// How many words are our own. In `bench --compare`, a `--` and side B's flags may follow them.
size_t own_words(Words words) {
  const auto end = std::ranges::find(words, std::string_view("--"));
  const bool compares = words.size() > 1 && std::string_view(words[1]) == "bench" &&
                        std::find(words.begin(), end, std::string_view("--compare")) != end;
  return compares ? end - words.begin() : words.size();
}

// The flags of `bench` that were given, then `further`, which replace those of the same name.
std::vector<std::string> side_flags(const CLI::App& app, Words further) {
  std::vector<std::string> flags;
  const auto pass_on = [&](const std::string& flag, bool is_switch) {
    const auto replaces = [&](std::string_view word) {
      return word.substr(0, word.find('=')) == flag;
    };
    if (std::ranges::any_of(further, replaces)) return;
    for (const std::string& value : app.get_option(flag)->results()) {
      flags.push_back(is_switch ? fmt::format("{}={}", flag, value) : flag);
      if (!is_switch) flags.push_back(value);
    }
  };
  for (const Setting& setting : setting_table()) {
    if ((setting.verbs & kBench) == 0 || setting.name == "json") continue;
    pass_on(flag_of(setting), setting.field.shape == Field::Shape::kSwitch);
  }
  pass_on("--config", false);
  flags.insert(flags.end(), further.begin(), further.end());
  return flags;
}

std::optional<ComparePlan> gather_comparison(const CLI::App& app, const Settings& settings,
                                             Words further) {
  const bool compares = given(app, "--compare").has_value();
  for (const CompareFlag& flag : kCompareFlags) {
    const std::optional<std::string> value = given(app, flag.name);
    if (value && !compares) fail_usage("{} needs --compare", flag.name);
    if (value == "") fail_usage("{} must not be empty", flag.name);
  }
  if (!compares) return std::nullopt;
  if (!settings.bench.url.empty()) fail_usage("--compare has no meaning with --url");
  if (settings.bench.trace_file) fail_usage("--trace has no meaning with --compare");
  for (const std::string_view word : further) {
    if (word == "--json" || word == "--compare") fail_usage("{} belongs before the --", word);
  }
  const ValueKind<int> kind = whole_number(1, kMostBlocks);
  const std::string text = given(app, "--blocks").value_or("1");
  const std::optional<int> blocks = kind.parse(text);
  if (!blocks) fail_usage("--blocks must be {}, not '{}'", kind.expected, text);
  const ComparePlan::Side a{given(app, "--program-a").value_or(""), settings.model,
                            side_flags(app, {})};
  const ComparePlan::Side b{given(app, "--program-b").value_or(""),
                            given(app, "--model-b").value_or(settings.model),
                            side_flags(app, further)};
  return ComparePlan{{a, b}, *blocks};
}

}  // namespace

std::optional<Command> read_command(int argument_count, const char* const* arguments) {
  CLI::App program("Lockstep runs language models, with the same answer every time.", "lockstep");
  program.get_formatter()->label("SUBCOMMAND", "VERB");
  program.get_formatter()->column_width(32);
  program.set_version_flag("--version", "lockstep " LOCKSTEP_VERSION, "Print the version and exit");
  program.require_subcommand(0, 1);
  for (const Verb& verb : kVerbs) add_verb(program, verb);

  const Words words(arguments, argument_count);
  const size_t own = own_words(words);
  try {
    program.parse(static_cast<int>(own), arguments);
  } catch (const CLI::CallForVersion& version) {
    print("{}\n", version.what());
    return std::nullopt;
  } catch (const CLI::CallForHelp&) {
    print("{}", program.help());
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    const auto chosen = program.get_subcommands();
    fail_usage("{}; see `lockstep {}--help`", error.what(),
               chosen.empty() ? "" : chosen.front()->get_name() + " ");
  }
  for (const Verb& verb : kVerbs) {
    const CLI::App& app = *program.get_subcommand(std::string(verb.name));
    if (!app.parsed()) continue;
    Command command{&verb, gather_settings(app, verb)};
    if (verb.bit == kEitherBench) {
      const Words further = words.subspan(std::min(own + 1, words.size()));
      command.compare = gather_comparison(app, command.settings, further);
    }
    return command;
  }
  fail_usage("name a verb, as in `lockstep run MODEL`; see `lockstep --help`");
}

}  // namespace lockstep::cli
