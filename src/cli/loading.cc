#include "cli/loading.h"

#include <algorithm>
#include <cstring>
#include <system_error>
#include <utility>

#include "backends/cpu/device.h"
#include "backends/cuda/device.h"
#include "base/error.h"
#include "base/letter_case.h"
#include "base/units.h"
#include "cli/terminal.h"
#include "doctor/advice.h"
#include "formats/json_settings.h"
#include "formats/model_file.h"
#include "formats/safetensors.h"
#include "hub/hub.h"
#include "models/drafter.h"

namespace lockstep::cli {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kByteRoute = "byte-gemm";

// A bar on a terminal; elsewhere a line for each file, and one more every ten seconds.
class DownloadView {
 public:
  explicit DownloadView(const Settings& settings) : status_(settings) {}

  void show(const hub::Progress& progress) {
    if (progress.file != file_) begin(progress);
    const auto fresh = static_cast<double>(progress.done - std::min(progress.done, resumed_at_));
    const double rate = fresh / std::max(since_begun_.seconds(), 0.1);
    const std::string text =
        fmt::format("{} of {}, {}/s", format_bytes(progress.done), format_bytes(progress.total),
                    format_bytes(static_cast<uint64_t>(rate)));
    if (progress.done == progress.total) {
      status_.clear();
    } else if (status_.visible()) {
      status_.show_bar(progress.done, progress.total, text);
    } else if (since_logged_.seconds() >= 10) {
      log::info("{}: {}", file_, text);
      since_logged_ = {};
    }
  }

 private:
  void begin(const hub::Progress& progress) {
    file_ = progress.file;
    resumed_at_ = progress.done;
    since_begun_ = since_logged_ = {};
    status_.clear();
    log::info("downloading {} ({})", file_, format_bytes(progress.total));
  }

  StatusLine status_;
  std::string file_;
  uint64_t resumed_at_ = 0;
  Stopwatch since_begun_;
  Stopwatch since_logged_;
};

// "models/qwen" has the form of a name on the hub too, but not where there is a folder "models".
bool looks_like_path(const std::string& model) {
  if (!hub::is_model_name(model)) return true;
  if (model.find(':') != std::string::npos) return false;
  std::error_code ignored;
  return has_extension(model, ".gguf") || has_extension(model, ".safetensors") ||
         is_named_as_hfqm(model) || fs::is_directory(fs::path(model).parent_path(), ignored);
}

// --draft-quant has a default, so a drafter that is quantised already stays as it is.
std::unique_ptr<Checkpoint> open_drafter(const Settings& settings, const fs::path& path) {
  std::unique_ptr<Checkpoint> stored = Checkpoint::open(path);
  const bool quantised = std::ranges::any_of(stored->tensors(), [](const auto& entry) {
    return traits(entry.second.type).block_values > 1;
  });
  if (quantised || !settings.draft.quant) return stored;
  return Checkpoint::open(path, {.quant = settings.draft.quant, .threads = settings.threads});
}

DraftOptions draft_options(const Settings::Draft& chosen, const ModelFiles& files) {
  DraftOptions draft{.kind = chosen.choice.value_or(DraftChoice{}).kind,
                     .model = files.drafter.get(),
                     .width = chosen.width,
                     .branches = chosen.width > 0 ? chosen.branches : 0,
                     .lookup = chosen.lookup.value_or(chosen.width == 0),
                     .forced = chosen.forced};
  if (draft.branches != chosen.branches) {
    log::warning("--draft-branches has no effect without a fixed --draft-width");
  }
  const bool refuses_lookup = !chosen.lookup.value_or(true);
  if (draft.kind == DrafterKind::kAuto && refuses_lookup && !has_mtp_head(*files.checkpoint)) {
    draft.kind = DrafterKind::kOff;
  }
  return draft;
}

// Once, though a verb may open the device several times.
void warn_of_old_kernels() {
  static bool warned = false;
  if (std::exchange(warned, true)) return;
  if (const auto advice = doctor::gpu_advice(cuda::survey())) log::warning("{}", *advice);
}

bool uses_cuda(DeviceKind kind) {
  if (kind == DeviceKind::kCpu) return false;
  const std::optional<std::string> obstacle = cuda::why_unavailable();
  if (!obstacle) {
    warn_of_old_kernels();
    return true;
  }
  if (kind == DeviceKind::kCuda)
    fail("cannot use CUDA: {}; --device cpu runs without it", *obstacle);
  log::debug("not using CUDA: {}", *obstacle);
  return false;
}

}  // namespace

bool is_named_as_hfqm(const fs::path& path) {
  const std::string extension = lower_case(path.extension().string());
  return extension.starts_with(".hfq") || extension.starts_with(".mq4");
}

fs::path download_model(const Settings& settings, const std::string& name,
                        std::string_view preferred_quant) {
  DownloadView view(settings);
  return hub::pull(
      name, [&](const hub::Progress& progress) { view.show(progress); }, preferred_quant);
}

fs::path locate_model(const Settings& settings, const std::string& model,
                      std::string_view preferred_quant) {
  std::error_code error;
  if (fs::exists(model, error)) return model;
  if (error) fail("cannot open {}: {}", model, error.message());
  if (looks_like_path(model)) {
    fail("no such file or folder: '{}' ({})", model,
         hub::is_model_name(model) ? "if it is a model on the hub, `lockstep pull` gives its path"
                                   : "a model on the hub is named owner/repo or owner/repo:QUANT");
  }
  try {
    return download_model(settings, model, preferred_quant);
  } catch (const Error& failure) {
    fail("'{}' is not a file or folder here, and cannot be downloaded: {}", model, failure.what());
  }
}

std::set<fs::path> files_of(const fs::path& path, const Checkpoint& checkpoint) {
  const bool gguf = !fs::is_directory(path) && !has_extension(path, ".safetensors");
  if (gguf && checkpoint.metadata().integer("split.count", 1) <= 1) return {path};

  const std::string name = path.filename().string();
  const std::string stem = name.substr(0, name.size() - std::strlen("00001-of-00002.gguf"));
  const fs::path folder = fs::is_directory(path) ? path : fs::absolute(path).parent_path();
  std::set<fs::path> files;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const fs::path& file = entry.path();
    const std::string other = file.filename().string();
    const bool part = gguf ? other.size() == name.size() && other.starts_with(stem)
                           : has_extension(file, ".safetensors") || has_extension(file, ".json");
    if (part) files.insert(file);
  }
  // An index may name shards in a folder below, or with another extension.
  const fs::path index = folder / "model.safetensors.index.json";
  if (files.contains(index) && !files.contains(folder / "model.safetensors")) {
    const Metadata shards = section(read_json_settings(index, kMaxTensorListBytes), "weight_map");
    for (const auto& [tensor, value] : shards.values()) {
      files.insert(folder / fs::path(shards.string(tensor)).lexically_normal());
    }
  }
  return files;
}

ModelFiles::ModelFiles(const Settings& settings)
    : path(locate_model(settings, settings.model)),
      checkpoint(Checkpoint::open(path, {.quant = settings.quant, .threads = settings.threads})) {
  refuse_drafter(*checkpoint);  // before its lack of a tokenizer is blamed
  const std::optional<DraftChoice>& choice = settings.draft.choice;
  if (!choice || choice->kind != DrafterKind::kModel) return;
  try {
    const std::optional<DType> quant = settings.draft.quant;
    drafter_path = locate_model(settings, choice->model, quant ? traits(*quant).name : "BF16");
    drafter = open_drafter(settings, drafter_path);
  } catch (const Error& error) {
    fail("--draft takes auto, mtp, lookup, off or a drafter: {}", error.what());
  }
}

size_t ModelFiles::file_bytes() const {
  size_t bytes = 0;
  for (const fs::path& file : files_of(path, *checkpoint)) {
    if (!has_extension(file, ".json")) bytes += fs::file_size(file);
  }
  return bytes;
}

bool uses_gpu(const Settings& settings) {
  return settings.device != DeviceKind::kCpu && !cuda::why_unavailable();
}

std::unique_ptr<Device> open_device(const Settings& settings) {
  const DeviceOptions options{.threads = settings.threads,
                              .routes_off = settings.disabled_routes,
                              .prefill_activations = settings.prefill_activations,
                              .attention_sidecar = settings.attention_sidecar};
  const bool gpu = uses_cuda(settings.device);
  std::unique_ptr<Device> device = gpu ? cuda::open_device(options) : cpu::open_device(options);
  if (prefill_activations(settings, *device) != settings.prefill_activations) {
    log::warning("--prefill-activations 8 has no effect: the route {} is not usable on {}",
                 kByteRoute, device->name());
  }
  if (!gpu && !settings.attention_sidecar.empty()) {
    log::warning("--attention-sidecar has no effect on the CPU");
  }
  return device;
}

int prefill_activations(const Settings& settings, const Device& device) {
  const bool honoured = std::ranges::any_of(device.routes(), [](const RouteInfo& route) {
    return route.name == kByteRoute && route.usable;
  });
  return honoured ? settings.prefill_activations : Settings{}.prefill_activations;
}

EngineOptions engine_options(const Settings& settings, const ModelFiles& files) {
  return {.context = settings.context,
          .step_rows = settings.prefill_chunk,
          .device_memory = settings.device_memory,
          .kv = settings.kv,
          .draft = draft_options(settings.draft, files)};
}

LoadedEngine::LoadedEngine(const Settings& settings, Device& device, const Checkpoint& checkpoint,
                           const EngineOptions& options)
    : draft(options.draft), cache(options.cache) {
  const Stopwatch watch;
  StatusLine status(settings);
  status.show(fmt::format("loading on {}", device.name()));
  engine = std::make_unique<Engine>(device, checkpoint, options);
  load_seconds = watch.seconds();
  draft.kind = engine->drafter_kind();
  log::debug("loaded on {} in {:.2f} s: {} for a context of {}", device.name(), load_seconds,
             format_bytes(engine->plan().total_bytes()), engine->plan().capacity.context);
}

}  // namespace lockstep::cli
