// What the routes share: the model, and the way to the engine. Any thread may use it.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "chat/chat_model.h"
#include "engine/runner.h"
#include "server/guards.h"
#include "server/http/exchange.h"
#include "server/metrics.h"
#include "server/replies.h"
#include "server/turns.h"

namespace lockstep::server {

struct Service {
  // Queues the requests, all or none: fails as Runner::submit() does. Call it before responding,
  // so that a refusal can still have its status. It ends the exchange's turn, if it has one.
  std::unique_ptr<Replies> start(Exchange& exchange, std::vector<PreparedRequest> requests) const;

  const ChatModel& chat;
  Runner& runner;
  Metrics& metrics;
  Turns& turns;
  const Access& access;
  RequestLimits limits;
  int most_replies = 0;  // that the lanes and the queue hold together
  std::string model_name;
  int64_t started = 0;  // Unix time
};

}  // namespace lockstep::server
