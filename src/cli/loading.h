// From the settings to a model on a device.
#pragma once

#include <filesystem>
#include <memory>
#include <set>
#include <string>
#include <string_view>

#include "cli/settings.h"
#include "engine/engine.h"

namespace lockstep::cli {

// hipfire's files end in .hfq, .mq4, .mq4-xts and the like.
bool is_named_as_hfqm(const std::filesystem::path& path);

// Fetches what the cache lacks of a model on the hub, showing progress. `preferred_quant` is as for
// hub::pull().
std::filesystem::path download_model(const Settings& settings, const std::string& name,
                                     std::string_view preferred_quant = {});

// `model` is a path if it looks like one, and else a name on the hub, which is downloaded.
std::filesystem::path locate_model(const Settings& settings, const std::string& model,
                                   std::string_view preferred_quant = {});

// Those that a checkpoint was opened from: all its parts, and a folder's JSON files.
std::set<std::filesystem::path> files_of(const std::filesystem::path& path,
                                         const Checkpoint& checkpoint);

// A model and its drafter, whose headers are read, and none of their weights.
struct ModelFiles {
  explicit ModelFiles(const Settings& settings);

  // Of all the files that hold the model's weights.
  size_t file_bytes() const;

  std::filesystem::path path;
  std::unique_ptr<Checkpoint> checkpoint;
  // Empty unless --draft names a model.
  std::filesystem::path drafter_path;
  std::unique_ptr<Checkpoint> drafter;
};

bool uses_gpu(const Settings& settings);

// Warns of each setting that the device cannot honour.
std::unique_ptr<Device> open_device(const Settings& settings);

// What --prefill-activations comes to on a device.
int prefill_activations(const Settings& settings, const Device& device);

// It refers to the files.
EngineOptions engine_options(const Settings& settings, const ModelFiles& files);

struct LoadedEngine {
  LoadedEngine(const Settings& settings, Device& device, const Checkpoint& checkpoint,
               const EngineOptions& options);

  std::unique_ptr<Engine> engine;
  DraftOptions draft;  // with the kind that the engine came to
  CacheOptions cache;
  double load_seconds = 0;
};

}  // namespace lockstep::cli
