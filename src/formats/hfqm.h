#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "formats/contents.h"

namespace lockstep {

// By the file's first bytes, whatever its name.
bool is_hfqm(const std::filesystem::path& path);

// Answers Checkpoint::companion().
using Companions = std::function<std::optional<std::string>(std::string_view file_name)>;

struct HfqmModel {
  Contents contents;
  Companions companions;  // the files of the model's folder that its metadata holds
};

// The model or drafter in an HFQM file. Its GDN value heads stay in Hugging Face's order.
HfqmModel read_hfqm(const std::filesystem::path& path);

}  // namespace lockstep
