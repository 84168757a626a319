#pragma once

#include <cstddef>
#include <optional>
#include <string>

#include "cli/settings.h"

namespace lockstep::cli {

// Reads a file or a pipe as UTF-8, without a byte-order mark and with Unix line ends.
std::string read_text_file(const std::string& path, size_t most_bytes);

// A text of up to 16 MiB, read in the same way. The path "-" is standard input.
std::string read_input(const std::string& path);

// What messages call the path of read_input().
std::string input_name(const std::string& path);

// The text of `run` or `tokenize`: the argument, --prompt-file, or standard input. Nothing if that
// leaves only a terminal.
std::optional<std::string> given_text(const Settings& settings);

// The text of --schema.
std::optional<std::string> read_schema(const Settings& settings);

}  // namespace lockstep::cli
