// The model families that load.
#pragma once

#include <cstdint>
#include <string_view>

namespace lockstep {

struct Architecture {
  std::string_view name;        // general.architecture
  std::string_view model_type;  // in config.json
  int64_t head_size = 0;        // where config.json gives none; zero divides the width
  bool hybrid = false;          // has GDN layers, and norms that a folder stores less one
  bool experts = false;         // every feed-forward block is a mixture of experts
  bool streams = false;         // has hyper-connections, an attention indexer and n-grams
  bool drafter = false;         // guesses for a model, and is none itself
};

// Both versions of DFlash. A folder's model_type is that of a Qwen3 model.
inline constexpr Architecture kDflash{
    .name = "dflash", .model_type = "DFlash", .head_size = 128, .drafter = true};

// These fail, naming the architecture, if it is none of ours.
const Architecture& find_gguf_architecture(std::string_view name);
const Architecture& find_folder_architecture(std::string_view model_type);

}  // namespace lockstep
