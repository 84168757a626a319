#include "cli/trials.h"

#include <memory>
#include <optional>

#include "cli/input.h"
#include "cli/values.h"
#include "cli/verbs.h"

namespace lockstep::cli {
namespace {

constexpr int kDefaultReplyTokens = 48;
constexpr int kTopLogprobs = 5;

struct Prompt {
  std::string name;
  std::string text;
};

// The first two invite copying, so that looked-up drafts are accepted, and span pages.
std::vector<Prompt> built_in_prompts() {
  return {{"copy",
           "Repeat this notice word for word.\n\n"
           "The ferry leaves the north pier at seven, and the ferry leaves the south pier at nine. "
           "Passengers with bicycles board first, and passengers with cars board last. In fog the "
           "ferry waits at the north pier until the harbour master lets it go. Tickets are sold on "
           "board, and tickets are good for one day."},
          {"edit",
           "Rename `total` to `area` in this code, and give all of it again.\n\n"
           "def measure(rooms):\n    total = 0\n    for room in rooms:\n"
           "        total += room.width * room.depth\n        for alcove in room.alcoves:\n"
           "            total += alcove.width * alcove.depth\n    return total\n"},
          {"prose", "Why does bread rise?"}};
}

std::vector<Prompt> chosen_prompts(const Settings& settings) {
  if (!settings.prompt_file) return built_in_prompts();
  const std::string text = given_text(settings).value_or("");
  if (trimmed(text).empty()) fail_usage("the prompt in {} is empty", *settings.prompt_file);
  return {{"prompt file", text}};
}

Request greedy_request(const Settings& settings, const ChatModel& model, const std::string& text) {
  ChatRequest chat;
  if (settings.raw || !model.has_template()) {
    chat.prompt = RawText{text};
  } else {
    Conversation& conversation = chat.prompt.emplace<Conversation>();
    conversation.messages.push_back({"user", text});
    conversation.thinking = false;
  }
  chat.max_tokens = settings.max_tokens.value_or(kDefaultReplyTokens);
  chat.ignore_eos = true;
  Request request = model.prepare(chat).request;
  request.sampling = {.temperature = 0, .top_logprobs = kTopLogprobs};
  return request;
}

Sampling seeded_sampling(uint64_t seed) {
  return {.temperature = 1,
          .top_k = 40,
          .top_p = 0.95F,
          .repetition_penalty = 1.05F,
          .presence_penalty = 0.2F,
          .frequency_penalty = 0.05F,
          .seed = seed,
          .top_logprobs = kTopLogprobs};
}

class Recorder final : public Listener {
 public:
  void on_start(const CacheReport& report) override { cache = report; }

  void on_round(int round_drafted, int round_accepted) override {
    drafted += round_drafted;
    accepted += round_accepted;
  }

  bool on_token(const Draw& draw) override {
    draws.push_back(draw);
    return true;
  }

  void on_failure(std::string_view cause) override { failure = cause; }
  void on_finish(Finish /*reason*/, int /*rounds*/) override {}

  CacheReport cache;
  Draws draws;
  int drafted = 0;
  int accepted = 0;
  std::optional<std::string> failure;
};

}  // namespace

std::vector<Trial> make_trials(const Settings& settings, const ChatModel& model) {
  std::vector<Trial> trials;
  for (const Prompt& prompt : chosen_prompts(settings)) {
    Request request = greedy_request(settings, model, prompt.text);
    trials.push_back({prompt.name + ", greedy", request});
    request.sampling = seeded_sampling(trials.size());
    trials.push_back({prompt.name + ", seeded", std::move(request)});
  }
  return trials;
}

Outcome run_trials(Engine& engine, std::span<const Trial> trials, Arrival arrival) {
  std::vector<std::shared_ptr<Recorder>> recorders;
  for (const Trial& trial : trials) {
    engine.submit(trial.request, recorders.emplace_back(std::make_shared<Recorder>()));
    const bool in_turn = arrival == Arrival::kInTurn;
    if (in_turn && trial.arrives_with_next) continue;
    engine.step();
    while (arrival != Arrival::kTogether && !engine.idle()) engine.step();
    while (in_turn && engine.has_chores()) engine.step();
  }
  while (!engine.idle()) engine.step();

  Outcome outcome;
  outcome.replies.reserve(recorders.size());
  for (const auto& recorder : recorders) {
    if (const auto& cause = recorder->failure) fail("{}", *cause);
    outcome.replies.push_back(std::move(recorder->draws));
    outcome.caches.push_back(recorder->cache);
    outcome.drafted += recorder->drafted;
    outcome.accepted += recorder->accepted;
  }
  return outcome;
}

}  // namespace lockstep::cli
