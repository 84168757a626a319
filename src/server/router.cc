#include "server/router.h"

#include <algorithm>
#include <chrono>
#include <string_view>

#include "base/log.h"
#include "server/api_error.h"
#include "server/routes.h"
#include "server/web.h"

namespace lockstep::server {
namespace {

constexpr int kClientLeft = 499;  // nginx's number for it

void greet(const Service& service, Exchange& exchange) {
  exchange.respond(200, "text/plain; charset=utf-8",
                   fmt::format("Lockstep serves {} under /v1.\n", service.model_name));
}

void health(const Service& /*service*/, Exchange& exchange) {
  exchange.respond(200, "application/json", R"({"status":"ok"})");
}

void metrics(const Service& service, Exchange& exchange) {
  exchange.respond(200, "text/plain; version=0.0.4; charset=utf-8",
                   service.metrics.text(service.runner.stats()));
}

// The web page's files are sent before a route's handler is called.
void no_web_file(const Service& /*service*/, Exchange& exchange) {
  throw ApiError(404, fmt::format("there is no file {}", exchange.path()));
}

struct Route {
  std::string_view method;
  std::string_view path;  // a final {name} stands for any text
  void (*handle)(const Service&, Exchange&);

  bool matches(std::string_view given) const {
    const size_t fixed = path.find('{');
    if (fixed == std::string_view::npos) return given == path;
    return given.size() > fixed && given.starts_with(path.substr(0, fixed));
  }

  bool takes(std::string_view given) const {
    return given == method || (given == "HEAD" && method == "GET");
  }

  std::string_view methods() const {
    return method == "GET" ? "GET, HEAD, OPTIONS" : "POST, OPTIONS";
  }
};

constexpr Route kRoutes[] = {
    {"POST", "/v1/chat/completions", chat_completions},
    {"POST", "/v1/completions", completions},
    {"POST", "/v1/responses", responses},
    {"POST", "/v1/messages", messages},
    {"POST", "/v1/messages/count_tokens", count_message_tokens},
    {"GET", "/v1/models", list_models},
    {"GET", "/v1/models/{id}", describe_model},
    {"POST", "/tokenize", tokenize},
    {"POST", "/detokenize", detokenize},
    {"GET", "/health", health},
    {"GET", "/metrics", metrics},
    {"GET", "/", greet},
    {"GET", "/web/{file}", no_web_file},
};

const Route* find_route(std::string_view path) {
  const Route* found =
      std::ranges::find_if(kRoutes, [&](const Route& route) { return route.matches(path); });
  return found == std::end(kRoutes) ? nullptr : found;
}

Dialect dialect_of(const Exchange& exchange) {
  const bool anthropic =
      exchange.path().starts_with("/v1/messages") || exchange.header("anthropic-version");
  return anthropic ? Dialect::kAnthropic : Dialect::kOpenAi;
}

// A browser asks this before it sends a key, so none is needed.
void answer_preflight(const Route& route, Arrival& arrival) {
  arrival.add_header("Allow", route.methods());
  arrival.add_header("Access-Control-Allow-Methods", route.methods());
  if (const auto headers = arrival.header("Access-Control-Request-Headers")) {
    arrival.add_header("Access-Control-Allow-Headers", *headers);
  }
  arrival.add_header("Access-Control-Max-Age", "600");
  arrival.respond(204, "", "");
}

void dispatch(const Service& service, Arrival& arrival) {
  arrival.read_head();
  service.access.check_host(arrival);
  service.access.check_origin(arrival);
  if (const auto origin = arrival.header("Origin")) {
    arrival.add_header("Access-Control-Allow-Origin", *origin);
    arrival.add_header("Vary", "Origin");
  }

  const Route* route = find_route(arrival.path());
  if (route && arrival.method() == "OPTIONS") return answer_preflight(*route, arrival);
  const WebFile* file = find_web_file(arrival);  // it needs no key, since the page asks for one
  if (!file && (!route || route->handle != health)) service.access.check_key(arrival);
  if (!route) throw ApiError(404, fmt::format("there is no route {}", arrival.path()));
  if (!route->takes(arrival.method())) {
    arrival.add_header("Allow", route->methods());
    throw ApiError(
        405, fmt::format("{} takes {}, not {}", route->path, route->method, arrival.method()));
  }
  if (arrival.header("Content-Encoding").value_or("identity") != "identity") {
    throw ApiError(415, "the server reads no Content-Encoding; send the body uncompressed");
  }
  arrival.read_body();
  if (file) return send_web_file(*file, arrival);
  const Turns::Ending ending(service.turns, arrival);
  service.turns.await(arrival);
  route->handle(service, arrival);
}

void answer(const Service& service, Arrival& arrival) {
  try {
    dispatch(service, arrival);
  } catch (const std::exception&) {
    ErrorReply error = current_error(dialect_of(arrival));
    if (arrival.status() != 0) throw ClientGone();  // too late to say so: break the response off
    if (error.status == 401) arrival.add_header("WWW-Authenticate", "Bearer");
    if (error.status > 500) arrival.add_header("Retry-After", "1");
    arrival.respond(error.status, "application/json", std::move(error.body));
  }
}

// Nothing that the client wrote reaches the log or a label: only our own names for it.
void record(Metrics& counts, const Exchange& exchange, int status, Clock::time_point start) {
  constexpr std::string_view kMethods[] = {"GET", "HEAD", "POST", "OPTIONS", "PUT", "DELETE"};
  const bool known = std::ranges::count(kMethods, exchange.method()) > 0;
  const Route* route = find_route(exchange.path());
  const std::string_view label = route ? route->path : "other";
  counts.count_request(label, status);
  const bool polled =
      route && (route->handle == metrics || route->handle == health) && status == 200;
  log::write(polled ? log::Level::kDebug : log::Level::kInfo,
             fmt::format("{} {} {} {:.3f} s", known ? exchange.method() : "OTHER", label, status,
                         Metrics::Seconds(Clock::now() - start).count()));
}

}  // namespace

void route_request(const Service& service, Arrival& arrival) {
  const auto start = Clock::now();
  try {
    answer(service, arrival);
  } catch (const ClientGone&) {
    record(service.metrics, arrival, kClientLeft, start);
    throw;
  }
  record(service.metrics, arrival, arrival.status(), start);
}

}  // namespace lockstep::server
