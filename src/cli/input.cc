#include "cli/input.h"

#include <array>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <memory>

#include "base/units.h"
#include "cli/terminal.h"
#include "cli/verbs.h"
#include "text/utf8.h"

namespace lockstep::cli {
namespace {

constexpr size_t kMostPromptBytes = 16 << 20;

std::string read_bytes(std::FILE* file, std::string_view name, size_t most_bytes) {
  std::string bytes;
  std::array<char, 1 << 16> buffer;
  while (std::feof(file) == 0) {
    bytes.append(buffer.data(), std::fread(buffer.data(), 1, buffer.size(), file));
    if (std::ferror(file) != 0) fail("cannot read {}: {}", name, std::strerror(errno));
    if (bytes.size() > most_bytes)
      fail("{} is over the limit of {}", name, format_bytes(most_bytes));
  }
  return bytes;
}

std::string read_text(std::FILE* file, std::string_view name, size_t most_bytes) {
  const std::string bytes = read_bytes(file, name, most_bytes);
  if (bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF")) {
    fail("{} is UTF-16; save it as UTF-8", name);
  }
  if (bytes.find('\0') != std::string::npos) {
    fail("{} has zero bytes, so it is UTF-16 or not text; save it as UTF-8", name);
  }
  require_utf8(bytes, name);

  constexpr std::string_view kMark = "\xEF\xBB\xBF";
  std::string text;
  text.reserve(bytes.size());
  for (size_t i = bytes.starts_with(kMark) ? kMark.size() : 0; i < bytes.size(); ++i) {
    if (bytes[i] != '\r') {
      text += bytes[i];
    } else if (bytes[i + 1] != '\n') {
      text += '\n';
    }
  }
  return text;
}

struct CloseFile {
  void operator()(std::FILE* file) const { std::fclose(file); }
};

}  // namespace

std::string read_text_file(const std::string& path, size_t most_bytes) {
  const std::unique_ptr<std::FILE, CloseFile> file(std::fopen(path.c_str(), "rb"));
  if (!file) fail("cannot open {}: {}", path, std::strerror(errno));
  return read_text(file.get(), path, most_bytes);
}

std::string read_input(const std::string& path) {
  return path == "-" ? read_text(stdin, input_name(path), kMostPromptBytes)
                     : read_text_file(path, kMostPromptBytes);
}

std::string input_name(const std::string& path) { return path == "-" ? "standard input" : path; }

std::optional<std::string> given_text(const Settings& settings) {
  if (settings.text) {
    if (settings.prompt_file) fail_usage("give the text as an argument or --prompt-file, not both");
    require_utf8(*settings.text, "the argument");
    return settings.text;
  }
  if (!settings.prompt_file && is_terminal(Stream::kInput)) return std::nullopt;
  return read_input(settings.prompt_file.value_or("-"));
}

std::optional<std::string> read_schema(const Settings& settings) {
  if (!settings.schema_file) return std::nullopt;
  return read_text_file(*settings.schema_file, kMostPromptBytes);
}

}  // namespace lockstep::cli
