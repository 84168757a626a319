// From the settings to the engine's prefix cache.
#pragma once

#include "cli/loading.h"

namespace lockstep::cli {

// Turns the cache on in options that are otherwise complete. Fails if a disk tier could get
// nothing.
void add_cache(const Settings& settings, const ModelFiles& files, const Device& device,
               EngineOptions& options);

}  // namespace lockstep::cli
