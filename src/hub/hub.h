// Models by name, kept in the Hugging Face cache's own layout: `huggingface_hub` sees our
// downloads and we reuse its.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string_view>

#include "base/error.h"

namespace lockstep::hub {

// The model is not in the cache, and the hub is out of reach or HF_HUB_OFFLINE is set.
class Unreachable : public Error {
 public:
  using Error::Error;
};

struct Progress {
  std::string_view file;  // Its name in the repository.
  uint64_t done = 0;      // Bytes so far, those of an earlier attempt included.
  uint64_t total = 0;
};

// Called many times a second while a file downloads, and last with `done == total`; never for a
// cached file. It may throw to stop the download, which a later pull resumes.
using OnProgress = std::function<void(const Progress&)>;

// Whether the text has the form `owner/repo` or `owner/repo:QUANT`. A relative path can have that
// form too, so look for a file first.
bool is_model_name(std::string_view text);

// Returns the folder of a safetensors model or the first part of a GGUF one, after downloading
// what the cache lacks. A complete cached copy serves when the hub cannot be asked. Follows
// HF_HUB_CACHE, HF_HOME, XDG_CACHE_HOME, HF_ENDPOINT, HF_TOKEN, HF_TOKEN_PATH and HF_HUB_OFFLINE.
// Where the name has no quant and the repository has several, `preferred_quant` comes before the
// usual ones.
std::filesystem::path pull(std::string_view name, const OnProgress& on_progress = {},
                           std::string_view preferred_quant = {});

}  // namespace lockstep::hub
