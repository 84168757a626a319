#include "cli/workload.h"

#include <algorithm>
#include <optional>
#include <span>

#include "base/digest.h"
#include "base/error.h"
#include "cli/stopwatch.h"

namespace lockstep::cli {

std::vector<Token> synthetic_prompt(int lane, int tokens, int vocabulary) {
  std::vector<Token> prompt(tokens);
  for (int position = 0; position < tokens; ++position) {
    prompt[position] =
        static_cast<Token>((scramble(position + 1) % vocabulary + lane) % vocabulary);
  }
  return prompt;
}

std::string fresh_scope() {
  static int count = 0;
  return std::to_string(++count);
}

class Workload::Sequence final : public Listener {
 public:
  void on_start(const CacheReport& cache) override {
    if (cache.reused > 0) fail("a prompt that was to be read came from the cache");
  }

  void on_prompt_progress(int tokens_read) override { position = tokens_read; }

  bool on_token(const Draw& draw) override {
    if (!reply.empty()) ++position;
    reply.push_back(draw.token);
    return true;
  }

  void on_round(int drafted, int /*accepted*/) override { drafted_in_step = drafted; }
  void on_failure(std::string_view cause) override { failure = cause; }

  void on_finish(Finish reason, int /*rounds*/) override {
    ended = true;
    if (reason != Finish::kStopToken) return;
    failure = "a reply completed --schema too soon: give one whose values are longer than --decode";
  }

  Engine::RequestId id = 0;
  int position = 0;  // tokens that the model has read
  int position_before_step = 0;
  int position_before_run = 0;
  int drafted_in_step = 0;
  bool ended = false;
  std::vector<Token> reply;
  std::optional<std::string> failure;
};

Workload::Workload(Engine& engine, int lanes, int prompt_tokens, int max_tokens, Request request)
    : engine_(engine) {
  request.sampling = {.temperature = 0};
  request.max_tokens = max_tokens;
  const int vocabulary = engine.model().config().vocabulary;
  for (int lane = 0; lane < lanes; ++lane) {
    const auto& sequence = sequences_.emplace_back(std::make_shared<Sequence>());
    request.prompt = synthetic_prompt(lane, prompt_tokens, vocabulary);
    request.cache.scope = fresh_scope();
    sequence->id = engine.submit(request, sequence);
  }
}

Workload::~Workload() {
  for (const auto& sequence : sequences_) engine_.cancel(sequence->id);
}

Sample Workload::prefill(int depth) {
  const auto reading = [](const auto& sequence) { return sequence->reply.empty(); };
  Sample sample;
  while (std::ranges::any_of(sequences_, reading)) step(depth, sample);
  return sample;
}

Sample Workload::decode(int tokens) {
  for (const auto& sequence : sequences_) sequence->position_before_run = sequence->position;
  const auto done = [tokens](const auto& sequence) {
    return sequence->position - sequence->position_before_run >= tokens;
  };
  Sample sample;
  while (std::ranges::none_of(sequences_, done)) {
    if (std::ranges::any_of(sequences_, &Sequence::ended)) {
      fail("a lane ended before the timed steps did");
    }
    step(0, sample);
  }
  return sample;
}

void Workload::reach(int tokens) {
  Sample untimed;
  for (const auto& sequence : sequences_) {
    while (std::ssize(sequence->reply) < tokens) {
      if (sequence->ended) fail("a lane ended before its reply did");
      step(0, untimed);
    }
  }
}

std::string Workload::digest(int lanes, int tokens) const {
  uint64_t value = 0;
  for (const auto& sequence : std::span(sequences_).first(lanes)) {
    value = lockstep::digest(std::as_bytes(std::span(sequence->reply).first(tokens)), value);
  }
  return fmt::format("{:016x}", value);
}

void Workload::step(int depth, Sample& sample) {
  for (const auto& sequence : sequences_) sequence->position_before_step = sequence->position;
  const Stopwatch watch;
  engine_.step();
  const double seconds = watch.seconds();
  const EngineStats stats = engine_.stats();
  if (stats.queued + stats.stalled > 0) {
    fail("{} lanes of this length do not fit in memory together; lower --lanes or --depth",
         sequences_.size());
  }

  int rows = 0;
  int timed_rows = 0;
  int lanes = 0;
  int drafted = 0;
  double positions = 0;
  for (const auto& sequence : sequences_) {
    if (const auto& cause = sequence->failure) fail("{}", *cause);
    const int from = sequence->position_before_step;
    if (sequence->position == from) continue;
    rows += sequence->position - from;
    timed_rows += std::max(0, sequence->position - std::max(from, depth));
    ++lanes;
    drafted += sequence->drafted_in_step;
    positions += sequence->position;
  }
  if (timed_rows == 0) return;
  const double share = static_cast<double>(timed_rows) / rows;
  sample.tokens += timed_rows;
  sample.steps += share;
  sample.seconds += share * seconds;
  sample.launches += share * engine_.backend().launches();
  sample.lanes += share * lanes;
  sample.positions += share * positions;
  sample.drafted += share * drafted;
  sample.phases.verify += share * stats.last_step.verify;
  sample.phases.commit += share * stats.last_step.commit;
  sample.phases.draft += share * stats.last_step.draft;
}

}  // namespace lockstep::cli
