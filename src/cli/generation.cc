#include "cli/generation.h"

namespace lockstep::cli {
namespace {

void log_outcome(const RunReport& report) {
  if (report.end.reason == FinishReason::kContext) {
    log::warning("the reply ends here because the context is full");
  }
  const ReplyEnd& end = report.end;
  const std::string drafts =
      end.drafted == 0 ? "" : fmt::format(" ({} of {} drafts accepted)", end.accepted, end.drafted);
  const std::string cached =
      end.cache.reused == 0 ? "" : fmt::format(" (after {} from the cache)", end.cache.reused);
  log::info("read {} tokens at {:.1f} tok/s{}, wrote {} at {:.1f} tok/s{}, seed {}",
            report.tokens_read, report.prefill_rate(), cached, report.draws.size(),
            report.decode_rate(), drafts, end.seed);
}

}  // namespace

Generation::Generation(const Settings& settings, Engine& engine, const ChatModel& model,
                       const PreparedRequest& prepared)
    : engine_(engine),
      shows_answer_(!settings.json),
      shows_thinking_(!settings.json && is_watched(settings)),
      status_(settings),
      report_{.prompt = prepared.request.prompt, .top_logprobs = settings.top_logprobs} {
  id_ = engine.submit(prepared.request, model.listener(prepared, events()));
}

RunReport Generation::finish(Interrupts& interrupts) {
  while (!engine_.idle()) {
    if (interrupts.take()) {
      engine_.cancel(id_);
    } else {
      engine_.step();
    }
  }
  status_.clear();
  end_thinking();
  if (report_.end.reason == FinishReason::kFailed) {
    if (!report_.text.empty()) end_answer();
    fail("{}", report_.end.cause);
  }
  end_answer();
  log_outcome(report_);
  return std::move(report_);
}

ReplyEvents Generation::events() {
  return {.on_start = [this](const CacheUse& cache) { reused_ = cache.reused; },
          .on_prompt_progress = [this](int position) { on_prompt_progress(position); },
          .on_token = [this](const Draw& draw, std::string_view) { on_token(draw); },
          .on_reasoning = [this](std::string_view text) { on_reasoning(text); },
          .on_answer = [this](std::string_view text) { on_answer(text); },
          .on_end = [this](const ReplyEnd& end) { report_.end = end; }};
}

void Generation::on_prompt_progress(int position) {
  report_.tokens_read = position - reused_;
  report_.prefill_seconds = watch_.seconds();
  if (report_.prefill_seconds > 0.5) {
    status_.show_bar(report_.tokens_read, report_.prompt.size() - reused_, "reading the prompt");
  }
}

void Generation::on_token(const Draw& draw) {
  if (report_.draws.empty()) {
    report_.prefill_seconds = watch_.seconds();
    status_.clear();
  } else {
    report_.decode_seconds = watch_.seconds() - report_.prefill_seconds;
  }
  report_.draws.push_back(draw);
}

void Generation::on_reasoning(std::string_view text) {
  report_.reasoning += text;
  if (!shows_thinking_) return;
  const char* label = std::exchange(thinking_, true) ? "" : "Thinking: ";
  write(Stream::kError, dimmed(label + harmless(text)));
}

void Generation::on_answer(std::string_view text) {
  report_.text += text;
  end_thinking();
  if (shows_answer_) write(Stream::kOutput, to_terminal_ ? harmless(text) : text);
}

void Generation::end_thinking() {
  if (std::exchange(thinking_, false)) write(Stream::kError, "\n\n");
}

void Generation::end_answer() {
  if (shows_answer_ && !report_.text.ends_with('\n')) print("\n");
}

}  // namespace lockstep::cli
