// The whole server: an engine and its routes behind a port.
#pragma once

#include <string>

#include "chat/chat_model.h"
#include "engine/engine.h"
#include "server/guards.h"
#include "server/http/http_server.h"

namespace lockstep::server {

struct ServerOptions {
  std::string model_name;
  int queue = 0;  // the sequences that may wait behind the lanes
  Access access;
};

// Serves until `http` has drained. Fails, once the open requests have had their errors, if the
// device faults or the drain is cut short.
void run_server(HttpServer& http, Engine& engine, const ChatModel& chat,
                const ServerOptions& options);

}  // namespace lockstep::server
