#include "server/server.h"

#include <ctime>
#include <optional>

#include "engine/runner.h"
#include "server/router.h"

namespace lockstep::server {

void run_server(HttpServer& http, Engine& engine, const ChatModel& chat,
                const ServerOptions& options) {
  const Capacity& capacity = engine.plan().capacity;
  const RequestLimits limits = engine.limits();
  Metrics metrics(engine.plan());
  Turns turns;
  std::optional<std::string> fault;  // the engine's thread owns it while the runner lives
  const auto on_fault = [&](const std::string& cause) {
    fault = cause;
    http.drain();
  };

  bool drained = false;
  {
    Runner runner(engine, {.queue = options.queue, .on_fault = on_fault});
    const Service service{.chat = chat,
                          .runner = runner,
                          .metrics = metrics,
                          .turns = turns,
                          .access = options.access,
                          .limits = limits,
                          .most_replies = capacity.slots + options.queue,
                          .model_name = options.model_name,
                          .started = std::time(nullptr)};
    drained = http.run([&](Arrival& arrival) { route_request(service, arrival); });
  }
  if (fault) fail("the engine failed: {}", *fault);
  if (!drained) fail("stopped before the open requests had finished");
}

}  // namespace lockstep::server
