#include <algorithm>

#include "base/units.h"
#include "cli/eval_sides.h"
#include "cli/input.h"
#include "cli/terminal.h"
#include "cli/verbs.h"

namespace lockstep::cli {
namespace {

constexpr int kDefaultContext = 512;
constexpr int kLeastContext = 4;
constexpr size_t kDefaultKeptBytes = size_t{8} << 30;

// With the context and the scored tokens filled in.
Settings completed(Settings settings) {
  if (settings.context == 0) settings.context = kDefaultContext;
  if (settings.context < kLeastContext) fail_usage("--context must be at least {}", kLeastContext);
  int& scored = settings.eval.scored;
  if (scored == 0) scored = (settings.context - 1) / 2;
  if (scored >= settings.context) {
    fail_usage("--scored is {}, but a window of {} has only {} tokens to predict", scored,
               settings.context, settings.context - 1);
  }
  return settings;
}

std::string read_corpus(const Settings& settings) {
  if (!settings.eval.text_file && is_terminal(Stream::kInput)) {
    fail_usage("give --text FILE, or text on standard input");
  }
  return read_input(settings.eval.text_file.value_or("-"));
}

std::vector<Token> tokens_of(const std::string& text, const Tokenizer& tokenizer) {
  std::vector<Token> tokens = tokenizer.encode(text, Controls::kAsTokens);
  if (const auto leading = tokenizer.leading_token()) tokens.insert(tokens.begin(), *leading);
  return tokens;
}

size_t count_windows(const Settings& settings, size_t tokens, const Side* reference) {
  const size_t all = tokens / settings.context;
  if (all == 0) {
    fail(
        "the text has {} tokens, but one window takes {}; give a longer --text or a smaller "
        "--context",
        tokens, settings.context);
  }
  const size_t asked = settings.eval.windows.value_or(0);
  size_t count = asked > 0 ? std::min(asked, all) : all;
  if (reference == nullptr) return count;

  const size_t bytes = kept_bytes_per_token(*reference->files.checkpoint) * settings.eval.scored;
  if (!settings.eval.windows) count = std::clamp<size_t>(kDefaultKeptBytes / bytes, 1, all);
  log::info("comparing {} of {} windows, with {} of the reference's logits in a temporary file",
            count, all, format_bytes(count * bytes));
  return count;
}

Quality measure(const Windows& windows, const Side& model, const Side* reference) {
  StatusLine status(model.settings);
  const auto show = [&](std::string_view side, size_t done, size_t total) {
    if (done == 0) {
      status.show(fmt::format("loading the {}", side));
    } else {
      status.show_bar(done, total, fmt::format("the {}: {} of {} tokens", side, done, total));
    }
  };
  return measure_quality(windows, model.planned,
                         reference ? std::optional(reference->planned) : std::nullopt,
                         {.threads = model.settings.threads, .on_progress = show});
}

}  // namespace

Exit eval(const Settings& settings) {
  if (!settings.eval.tasks_file.empty()) return eval_tasks(settings);
  const Stopwatch watch;
  const Settings chosen = completed(settings);
  const std::string text = read_corpus(chosen);
  const Side model(chosen, open_device(chosen));
  const std::unique_ptr<Side> reference = open_reference(model, ReferenceVocabulary::kSame);

  std::vector<Token> tokens = tokens_of(text, model.tokenizer);
  const size_t text_tokens = tokens.size();
  tokens.resize(count_windows(chosen, text_tokens, reference.get()) * chosen.context);
  const Windows windows(std::move(tokens), chosen.context, chosen.eval.scored,
                        model.tokenizer.leading_token());

  const EvalReport report{
      .model = model.description(),
      .reference = reference ? std::optional(reference->description()) : std::nullopt,
      .text_tokens = text_tokens,
      .context = windows.length(),
      .windows = windows.count(),
      .scored = windows.scored(),
      .quality = measure(windows, model, reference.get()),
      .seconds = watch.seconds()};
  if (settings.json) {
    print_json(report);
  } else {
    print_text(report);
  }
  return Exit::kSuccess;
}

}  // namespace lockstep::cli
