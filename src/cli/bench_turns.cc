#include "cli/bench_turns.h"

#include <algorithm>

#include "cli/terminal.h"
#include "cli/trials.h"
#include "cli/workload.h"

namespace lockstep::cli {
namespace {

struct Timing {
  double seconds = 0;
  CacheReport cache;
};

// Turns that each follow the same history, and differ from their first token on.
class History {
 public:
  History(const LoadedEngine& loaded, int depth) : loaded_(loaded), depth_(depth) {
    if (depth > 0) time_turn(0);
  }

  Timing time_turn(int length) {
    Engine& engine = *loaded_.engine;
    const int vocabulary = engine.model().config().vocabulary;
    Trial turn{.request = {.prompt = synthetic_prompt(0, depth_, vocabulary),
                           .sampling = {.temperature = 0},
                           .max_tokens = 1,
                           .cache = {.scope = scope_}}};
    std::ranges::copy(synthetic_prompt(++turns_, length, vocabulary),
                      std::back_inserter(turn.request.prompt));
    const Stopwatch watch;
    const Outcome outcome = run_trials(engine, {&turn, 1}, Arrival::kAlone);
    const double seconds = watch.seconds();
    // As between the turns of a client.
    while (engine.has_chores()) engine.step();
    return {seconds, outcome.caches.front()};
  }

 private:
  const LoadedEngine& loaded_;
  int depth_;
  std::string scope_ = fresh_scope();
  int turns_ = 0;
};

TurnResult summarize(TurnResult result, std::vector<Timing> runs) {
  for (const Timing& run : runs) result.samples.push_back(run.seconds);
  std::ranges::sort(runs, {}, &Timing::seconds);
  result.seconds = runs[runs.size() / 2].seconds;
  result.cache = runs[runs.size() / 2].cache;
  return result;
}

}  // namespace

std::vector<TurnResult> measure_turns(const Settings& settings, const LoadedEngine& loaded,
                                      const std::function<void()>& restart) {
  const Settings::Bench& chosen = settings.bench;
  std::vector<TurnResult> results;
  if (chosen.turn.empty()) return results;
  StatusLine status(settings);
  for (const int depth : chosen.depth) {
    status.show(fmt::format("turns at depth {}", depth));
    History history(loaded, depth);
    for (const bool restarts : {false, true}) {
      if (restarts && !restart) break;
      for (const int length : chosen.turn) {
        std::vector<Timing> runs(chosen.repeat);
        for (Timing& run : runs) {
          if (restarts) restart();
          run = history.time_turn(length);
        }
        results.push_back(summarize({length, depth, restarts}, std::move(runs)));
      }
    }
  }
  return results;
}

}  // namespace lockstep::cli
