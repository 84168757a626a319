// From the settings to a model on a device.
#pragma once

#include <filesystem>
#include <memory>

#include "cli/settings.h"
#include "engine/engine.h"

namespace lockstep::cli {

// Fetches what the cache lacks of the model that the settings name, showing progress.
std::filesystem::path download_model(const Settings& settings);

// A model whose headers are read, and none of its weights.
struct ModelFiles {
  // MODEL is a path if it looks like one, and else a name on the hub.
  explicit ModelFiles(const Settings& settings);

  // Of all the files that hold its weights.
  size_t file_bytes() const;

  std::filesystem::path path;
  std::unique_ptr<Checkpoint> checkpoint;
};

std::unique_ptr<Device> open_device(const Settings& settings);

EngineOptions engine_options(const Settings& settings);

struct LoadedEngine {
  LoadedEngine(const Settings& settings, Device& device, const Checkpoint& checkpoint,
               const EngineOptions& options);

  std::unique_ptr<Engine> engine;
  double load_seconds = 0;
};

}  // namespace lockstep::cli
