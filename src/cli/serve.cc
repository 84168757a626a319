#include <sys/resource.h>

#include <csignal>
#include <cstdlib>

#include "backends/cpu/memory.h"
#include "base/units.h"
#include "cli/caching.h"
#include "cli/reports.h"
#include "cli/verbs.h"
#include "server/server.h"
#include "text/utf8.h"

namespace lockstep::cli {
namespace {

namespace fs = std::filesystem;

void check_exposure(const Settings::Serve& serve) {
  if (!serve.api_keys.empty()) return;
  // Other empty variables count as unset. This one is most likely a secret that failed to arrive.
  if (std::getenv("LOCKSTEP_API_KEY")) fail_usage("LOCKSTEP_API_KEY is empty; set it or unset it");
  if (server::is_loopback_address(serve.host)) return;
  if (!serve.allow_no_key) {
    fail_usage("--host {} lets other machines in: give --api-key, or --allow-no-key to go without",
               serve.host);
  }
  log::warning("no key is asked for: whoever reaches {} can use this server", serve.host);
}

void prepare_process() {
  // A reader of the log that goes away must not take the server with it.
  std::signal(SIGPIPE, SIG_IGN);
  // A connection takes four file descriptors, and the usual soft limit is 1024.
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
}

server::HttpServer::Options http_options(const Settings::Serve& serve) {
  return {.address = serve.host,
          .port = serve.port,
          .limits = {.body_bytes = serve.max_body,
                     .connections = serve.max_connections,
                     .idle_timeout = std::chrono::seconds(serve.idle_timeout)},
          .drain_timeout = std::chrono::seconds(serve.drain_timeout)};
}

EngineOptions serving_options(const Settings& settings, const ModelFiles& files,
                              const Device& device, const ChatModel& chat) {
  const bool gpu = uses_gpu(settings);
  EngineOptions options = engine_options(settings, files);
  options.lanes = settings.serve.lanes.value_or(gpu ? 16 : 4);
  options.kv_memory = settings.serve.kv_memory;
  options.swap_memory = settings.serve.swap_memory.value_or(gpu ? cpu::available_memory() / 4 : 0);
  if (settings.prefill_chunk == 0) options.pause_seconds = 0.2;
  options.tokens = chat.tokenizer().size();
  if (settings.cache.on.value_or(true)) add_cache(settings, files, device, options);
  return options;
}

// The name on the hub, or that of the file or folder: clients have no business with the path.
std::string default_name(const Settings& settings, const ModelFiles& files) {
  if (files.path != settings.model) return settings.model;
  fs::path path = fs::absolute(files.path).lexically_normal();
  if (!path.has_filename()) path = path.parent_path();
  return Utf8Decoder().push((fs::is_directory(path) ? path.filename() : path.stem()).string());
}

void log_plan(const Setup& setup) {
  const MemoryPlan& plan = setup.plan;
  for (const std::vector<std::string>& row : setup_table(setup))
    log::info("{}: {}", row[0], row[1]);
  log::info("KV pool: {} pages of {} tokens; swap: {} pages, {} of host memory",
            plan.capacity.pages, kPageTokens, plan.swap_pages, format_bytes(plan.swap_bytes));
  const int context_pages = divide_up(plan.capacity.context, kPageTokens);
  if (plan.capacity.slots > 1 && plan.capacity.pages + plan.swap_pages < 2 * context_pages) {
    log::warning(
        "the pool and swap hold less than two contexts, so others may wait for a request with a "
        "high token limit: lower --context or raise --swap-memory");
  }
}

}  // namespace

Exit serve(const Settings& settings) {
  check_exposure(settings.serve);
  prepare_process();
  server::HttpServer http(http_options(settings.serve));

  const std::unique_ptr<Device> device = open_device(settings);
  const ModelFiles files(settings);
  const ChatModel chat(*files.checkpoint);
  const LoadedEngine loaded(settings, *device, *files.checkpoint,
                            serving_options(settings, files, *device, chat));
  log_plan(Setup(settings, files, *device, loaded));

  server::ServerOptions options;
  options.model_name = settings.serve.model_name.value_or(default_name(settings, files));
  options.queue = settings.serve.queue;
  options.access.api_keys = settings.serve.api_keys;
  options.access.hosts = settings.serve.allowed_hosts;
  options.access.origins = settings.serve.allowed_origins;
  server::run_server(http, *loaded.engine, chat, options);
  return Exit::kSuccess;
}

}  // namespace lockstep::cli
