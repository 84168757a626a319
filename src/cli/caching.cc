#include "cli/caching.h"

#include <gnu/libc-version.h>
#include <sys/stat.h>

#include <algorithm>
#include <fstream>

#include "backends/cpu/memory.h"
#include "base/digest.h"
#include "base/mapped_file.h"
#include "base/units.h"
#include "cli/reports.h"

namespace lockstep::cli {
namespace {

namespace fs = std::filesystem;

// Beside the quarter that `serve` may take for swapping.
constexpr size_t kHostShare = 8;
constexpr size_t kMostDefaultHostBytes = size_t{16} << 30;

// It stands for the contents, which would take too long to read. No program can set a ctime back.
std::string stamp_of(const fs::path& file) {
  struct stat facts{};
  if (stat(file.c_str(), &facts) != 0) return "none\n";
  return fmt::format("{:?} {} {} {}.{} {}.{}\n", fs::canonical(file).string(), facts.st_ino,
                     facts.st_size, facts.st_mtim.tv_sec, facts.st_mtim.tv_nsec,
                     facts.st_ctim.tv_sec, facts.st_ctim.tv_nsec);
}

std::string stamps_of(const fs::path& model, const Checkpoint& checkpoint) {
  std::string stamps;
  for (const fs::path& file : files_of(model, checkpoint)) {
    // A folder's files may be links, so their own names count too.
    stamps += fmt::format("{:?} {}", file.filename().string(), stamp_of(file));
  }
  return stamps;
}

// The C library computes the rotary tables.
std::string build_identity() {
  return fmt::format("build {:016x}, libc {}\n", digest(MappedFile("/proc/self/exe").bytes()),
                     gnu_get_libc_version());
}

std::string device_identity(const Settings& settings, const Device& device) {
  std::string text = device.name();
  if (uses_gpu(settings)) {
    std::string driver;
    std::getline(std::ifstream("/proc/driver/nvidia/version"), driver);
    text += ", " + driver;
  } else {
    text = text.substr(0, text.rfind(", "));  // without the number of threads
  }
  for (const RouteInfo& route : device.routes()) {
    if (route.usable) text += ", " + route.name;
  }
  return text + '\n';
}

// Lanes, context, threads, chunks, widths and sampling change no bit of what is kept.
std::string identity(const Settings& settings, const ModelFiles& files, const Device& device,
                     DrafterKind drafter) {
  const auto name = [](std::optional<DType> quant) { return quant ? traits(*quant).name : "none"; };
  std::string text = build_identity() + device_identity(settings, device);
  text += fmt::format("{}, sidecar {}", Numerics(settings, device).text(),
                      stamp_of(settings.attention_sidecar));
  text += fmt::format("model, quant {}\n{}drafter {}\n", name(settings.quant),
                      stamps_of(files.path, *files.checkpoint), static_cast<int>(drafter));
  if (drafter != DrafterKind::kModel) return text;
  return text + fmt::format("quant {}\n{}", name(settings.draft.quant),
                            stamps_of(files.drafter_path, *files.drafter));
}

void check_room_for_disk(const MemoryPlan& plan) {
  const CachePlan& cache = plan.cache;
  const size_t state = cache.cells > 0 ? 0 : cache.checkpoint_bytes;
  const size_t page = cache.idle_pages > 0 ? 0 : plan.kv_bytes / plan.capacity.pages;
  if (state + page <= cache.host_bytes) return;
  fail(
      "--cache-dir is written from memory, but the cache has none for a checkpoint: raise "
      "--cache-memory, or give --cache-host-memory well over {}",
      format_bytes(state + page));
}

}  // namespace

void add_cache(const Settings& settings, const ModelFiles& files, const Device& device,
               EngineOptions& options) {
  const Settings::Cache& chosen = settings.cache;
  const size_t host_share = std::min(cpu::available_memory() / kHostShare, kMostDefaultHostBytes);
  options.cache = {.on = true,
                   .device_bytes = chosen.memory,
                   .host_bytes = chosen.host_memory.value_or(uses_gpu(settings) ? host_share : 0)};
  if (chosen.folder.empty()) return;
  const MemoryPlan plan = plan_memory(device, *files.checkpoint, options);
  check_room_for_disk(plan);
  options.cache.folder = chosen.folder;
  options.cache.disk_bytes = chosen.disk;
  options.cache.identity = identity(settings, files, device, plan.draft.kind);
}

}  // namespace lockstep::cli
