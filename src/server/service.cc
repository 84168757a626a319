#include "server/service.h"

#include <chrono>
#include <functional>
#include <mutex>
#include <utility>

#include "server/api_error.h"

namespace lockstep::server {
namespace {

using Clock = std::chrono::steady_clock;
using Kind = ReplyEvent::Kind;

constexpr std::chrono::seconds kKeepAliveAfter{5};

// The engine's thread never waits for a client: events pile up here, bounded by the context.
class Mailbox {
 public:
  explicit Mailbox(std::function<void()> wake) : wake_(std::move(wake)) {}

  void put(ReplyEvent event) {
    std::unique_lock lock(mutex_);
    const bool first = events_.empty();
    events_.push_back(std::move(event));
    lock.unlock();
    if (first) wake_();
  }

  // The two vectors trade their storage, so that put() seldom allocates.
  void take(std::vector<ReplyEvent>& batch) {
    batch.clear();
    const std::lock_guard lock(mutex_);
    events_.swap(batch);
  }

 private:
  std::function<void()> wake_;
  std::mutex mutex_;
  std::vector<ReplyEvent> events_;
};

ReplyEvents events_for(int reply, const std::shared_ptr<Mailbox>& mailbox, Metrics& metrics) {
  const auto token = [=](Kind kind) {
    return [=](const Draw& draw, std::string_view /*bytes*/) {
      mailbox->put({.kind = kind, .reply = reply, .draw = draw});
    };
  };
  const auto text = [=](Kind kind) {
    return [=](std::string_view piece) {
      mailbox->put({.kind = kind, .reply = reply, .text = std::string(piece)});
    };
  };

  ReplyEvents events;
  events.on_start = [=](const CacheUse& cache) {
    mailbox->put({.kind = Kind::kStart, .reply = reply, .end = {.cache = cache}});
  };
  events.on_prompt_token = token(Kind::kPromptToken);
  events.on_token = [put = token(Kind::kToken), &metrics, previous = Clock::now(), first = true](
                        const Draw& draw, std::string_view bytes) mutable {
    const auto now = Clock::now();
    const Metrics::Seconds waited = now - std::exchange(previous, now);
    if (std::exchange(first, false)) {
      metrics.observe_first_token(waited);
    } else {
      metrics.observe_later_token(waited);
    }
    put(draw, bytes);
  };
  events.on_reasoning = text(Kind::kReasoning);
  events.on_answer = text(Kind::kAnswer);
  events.on_call = text(Kind::kCall);
  events.on_arguments = text(Kind::kArguments);
  events.on_end = [=](const ReplyEnd& end) {
    mailbox->put({.kind = Kind::kEnd, .reply = reply, .end = end});
  };
  return events;
}

class QueuedReplies final : public Replies {
 public:
  QueuedReplies(const Service& service, Exchange& exchange, std::vector<PreparedRequest> requests)
      : runner_(service.runner),
        exchange_(exchange),
        mailbox_(std::make_shared<Mailbox>(exchange.waker())) {
    std::vector<Submission> submissions;
    submissions.reserve(requests.size());
    for (PreparedRequest& prepared : requests) {
      auto listener =
          service.chat.listener(prepared, events_for(open_++, mailbox_, service.metrics));
      submissions.push_back({std::move(prepared.request), std::move(listener)});
    }
    ticket_ = runner_.submit(std::move(submissions));
  }

  ~QueuedReplies() override {
    if (open_ > 0) runner_.cancel(ticket_);
  }

  std::optional<ReplyEvent> next() override {
    if (open_ == 0) return std::nullopt;
    if (!await_event(keep_alive_)) {
      postpone_keep_alive();
      return ReplyEvent{.kind = Kind::kKeepAlive};
    }
    ReplyEvent& event = batch_[position_++];
    // These may write nothing to the client: a token's text can be held back for long.
    const bool silent = event.kind == Kind::kStart || event.kind == Kind::kToken ||
                        event.kind == Kind::kPromptToken;
    if (!silent) postpone_keep_alive();
    if (event.kind == Kind::kEnd) {
      if (event.end.reason == FinishReason::kFailed) {
        throw ApiError(500, fmt::format("the engine failed: {}", event.end.cause));
      }
      --open_;
    }
    return std::move(event);
  }

  CacheUse await_start(std::chrono::milliseconds patience) override {
    return await_event(Clock::now() + patience) ? batch_[position_].end.cache : CacheUse();
  }

 private:
  bool await_event(Clock::time_point deadline) {
    while (position_ == batch_.size()) {
      const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
      if (left.count() <= 0 || !exchange_.wait(left)) return false;
      mailbox_->take(batch_);
      position_ = 0;
    }
    return true;
  }

  void postpone_keep_alive() { keep_alive_ = Clock::now() + kKeepAliveAfter; }

  Runner& runner_;
  Exchange& exchange_;
  std::shared_ptr<Mailbox> mailbox_;
  Runner::Ticket ticket_ = 0;
  int open_ = 0;
  std::vector<ReplyEvent> batch_;
  size_t position_ = 0;
  Clock::time_point keep_alive_ = Clock::now() + kKeepAliveAfter;
};

}  // namespace

std::unique_ptr<Replies> Service::start(Exchange& exchange,
                                        std::vector<PreparedRequest> requests) const {
  const Turns::Ending ending(turns, exchange);
  return std::make_unique<QueuedReplies>(*this, exchange, std::move(requests));
}

}  // namespace lockstep::server
