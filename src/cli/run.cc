#include <atomic>
#include <future>

#include "chat/chat_model.h"
#include "cli/caching.h"
#include "cli/generation.h"
#include "cli/input.h"
#include "cli/line_editor.h"
#include "cli/values.h"
#include "cli/verbs.h"

namespace lockstep::cli {
namespace {

constexpr std::string_view kChatHelp =
    "/clear starts again, /exit or Ctrl-D leaves, Ctrl-C stops a reply, \\ continues a line";

void check_combination(const Settings& settings, const std::optional<std::string>& prompt) {
  if (!prompt && (settings.raw || settings.json)) {
    fail_usage("--{} answers once: give a PROMPT, --prompt-file, or text on standard input",
               settings.raw ? "raw" : "json");
  }
  if (prompt && (settings.raw ? *prompt : trimmed(*prompt)).empty()) {
    fail_usage("the prompt is empty: give a PROMPT, --prompt-file, or text on standard input");
  }
  if (settings.raw && (settings.system || settings.think)) {
    log::warning("--system and --think have no effect with --raw");
  }
  if (settings.raw && settings.max_think_tokens) {
    log::warning("--max-think-tokens has no effect with --raw");
  }
  if (settings.top_logprobs > 0 && !settings.json) {
    log::warning("--top-logprobs has no effect without --json");
  }
}

// While the user types, another thread has the engine, and does the cache's chores.
std::optional<std::string> await_message(LineEditor& editor, Interrupts& interrupts,
                                         Engine& engine) {
  std::atomic<bool> typed = false;
  std::future<void> chores = std::async(std::launch::async, [&] {
    while (!typed && engine.has_chores()) engine.step();
  });
  std::optional<std::string> message = editor.read(interrupts);
  typed = true;
  chores.get();
  return message;
}

// What `run` needs before it loads the weights.
class Session {
 public:
  explicit Session(const Settings& settings)
      : settings_(settings),
        schema_(read_schema(settings)),
        device_(open_device(settings)),
        files_(settings),
        config_(read_config(*files_.checkpoint)),
        model_(*files_.checkpoint) {
    if (!settings.raw && !model_.has_template()) {
      fail("{} has no chat template; --raw continues a text without one", settings.model);
    }
    if (schema_) check_schema();
  }

  Exit answer_once(std::string prompt) const {
    // The line end that closes a file is no part of the message in it.
    if (!settings_.raw && !settings_.text) prompt.erase(prompt.find_last_not_of('\n') + 1);
    const PreparedRequest prepared =
        settings_.raw ? prepare(RawText{prompt}) : prepare_turn(new_conversation(), prompt);
    // The engine would refuse it too, but only after the weights are loaded.
    const int context = settings_.context > 0 ? settings_.context : config_.context;
    check_request(prepared.request, {.context = context, .vocabulary = config_.vocabulary});

    const LoadedEngine loaded = load(!settings_.cache.folder.empty());
    Interrupts interrupts;
    RunReport report = Generation(settings_, *loaded.engine, model_, prepared).finish(interrupts);
    report.load_seconds = loaded.load_seconds;
    if (settings_.json) print_json(report);
    loaded.engine->flush_cache();
    return report.end.reason == FinishReason::kCancelled ? Exit::kInterrupted : Exit::kSuccess;
  }

  void chat() const {
    const LoadedEngine loaded = load(true);
    Engine& engine = *loaded.engine;
    log::info("{}", kChatHelp);
    Conversation conversation = new_conversation();
    Interrupts interrupts;
    LineEditor editor;
    while (const std::optional<std::string> message = await_message(editor, interrupts, engine)) {
      const std::string word = lower_case(trimmed(*message));
      if (word == "/exit") break;
      if (word == "/clear") {
        conversation = new_conversation();
      } else if (word.starts_with('/') && word.find_first_of("/ \n", 1) == std::string::npos) {
        log::error("{} is not a command: {}", word, kChatHelp);
      } else if (!word.empty()) {
        take_turn(engine, conversation, *message, interrupts);
      }
    }
    engine.flush_cache();
  }

 private:
  PreparedRequest prepare(decltype(ChatRequest::prompt) prompt) const {
    return model_.prepare({.prompt = std::move(prompt),
                           .sampling = settings_.sampling,
                           .seed = settings_.seed,
                           .max_tokens = settings_.max_tokens,
                           .stop_strings = settings_.stop,
                           .schema = schema_,
                           .top_logprobs = settings_.top_logprobs});
  }

  // A chat would refuse it only at the first message, after the weights are loaded.
  void check_schema() const {
    try {
      model_.prepare({.prompt = std::vector<Token>{0}, .schema = schema_});
    } catch (const Error& error) {
      fail("{}: {}", settings_.schema_file.value_or(""), error.what());
    }
  }

  Conversation new_conversation() const {
    Conversation conversation{.thinking = settings_.think,
                              .think_budget = settings_.max_think_tokens};
    if (settings_.system) conversation.messages.push_back({"system", *settings_.system});
    return conversation;
  }

  PreparedRequest prepare_turn(Conversation conversation, const std::string& message) const {
    conversation.messages.push_back({"user", message});
    return prepare(std::move(conversation));
  }

  // With `reuses`, a later prompt could gain from the cache.
  LoadedEngine load(bool reuses) const {
    EngineOptions options = engine_options(settings_, files_);
    options.tokens = model_.tokenizer().size();
    if (reuses && settings_.cache.on.value_or(true))
      add_cache(settings_, files_, *device_, options);
    LoadedEngine loaded(settings_, *device_, *files_.checkpoint, options);
    const Setup setup(settings_, files_, *device_, loaded);
    log::info("drafter: {}", setup.drafter.text());
    if (options.cache.on) log::info("cache: {}", setup.cache.text());
    return loaded;
  }

  // A message that is refused leaves the conversation as it was.
  void take_turn(Engine& engine, Conversation& conversation, const std::string& message,
                 Interrupts& interrupts) const {
    std::optional<Generation> generation;
    try {
      generation.emplace(settings_, engine, model_, prepare_turn(conversation, message));
    } catch (const Error& refusal) {
      log::error("{} (the chat goes on without this message; /clear starts again)", refusal.what());
      return;
    }
    const RunReport report = generation->finish(interrupts);
    conversation.messages.push_back({"user", message});
    conversation.messages.push_back({"assistant", report.text, report.reasoning});
  }

  const Settings& settings_;
  std::optional<std::string> schema_;
  std::unique_ptr<Device> device_;
  ModelFiles files_;
  ModelConfig config_;
  ChatModel model_;
};

}  // namespace

Exit run(const Settings& settings) {
  const std::optional<std::string> prompt = given_text(settings);
  check_combination(settings, prompt);
  if (!prompt) LineEditor::reserve_signals();
  const Session session(settings);
  if (prompt) return session.answer_once(*prompt);
  session.chat();
  return Exit::kSuccess;
}

}  // namespace lockstep::cli
