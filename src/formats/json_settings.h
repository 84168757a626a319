// A folder's small JSON documents, flattened so that Metadata's checked accessors read them.
#pragma once

#include <cstddef>
#include <filesystem>
#include <string_view>

#include "formats/metadata.h"

namespace lockstep {

inline constexpr size_t kMaxSettingsBytes = 4 << 20;

// {"a": {"b": 1}} becomes the key "a.b". Nulls and empty lists are absent.
Metadata parse_json_settings(std::string_view text, size_t max_bytes = kMaxSettingsBytes);
Metadata read_json_settings(const std::filesystem::path& path,
                            size_t max_bytes = kMaxSettingsBytes);

// The members of the object at `key`, under their own names, laid over `base`.
Metadata section(const Metadata& settings, std::string_view key, Metadata base = {});

}  // namespace lockstep
