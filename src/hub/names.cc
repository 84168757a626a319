#include "hub/names.h"

#include <algorithm>
#include <cctype>
#include <fstream>

namespace lockstep::hub {
namespace {

constexpr size_t kMaxNameBytes = 96;
constexpr size_t kMaxPathBytes = 1024;
constexpr size_t kMaxShortFileBytes = 8192;

// The hub's rule for an owner and for a repository. In the cache, "--" stands for the slash.
bool is_name(std::string_view text) {
  const auto in_word = [](unsigned char byte) { return std::isalnum(byte) != 0 || byte == '_'; };
  const auto allowed = [&](char byte) { return in_word(byte) || byte == '-' || byte == '.'; };
  return !text.empty() && text.size() <= kMaxNameBytes && in_word(text.front()) &&
         in_word(text.back()) && std::ranges::all_of(text, allowed) &&
         text.find("--") == std::string_view::npos && text.find("..") == std::string_view::npos;
}

}  // namespace

std::optional<ModelName> parse_model_name(std::string_view text) {
  const std::string_view repository = text.substr(0, text.find(':'));
  const size_t slash = repository.find('/');
  if (slash == std::string_view::npos || !is_name(repository.substr(0, slash)) ||
      !is_name(repository.substr(slash + 1))) {
    return {};
  }
  if (repository == text) return ModelName{std::string(text), ""};
  const std::string_view quant = text.substr(repository.size() + 1);
  if (!is_safe_path(quant)) return {};
  return ModelName{std::string(repository), std::string(quant)};
}

bool is_hash(std::string_view text, size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == std::string::npos;
}

bool is_safe_path(std::string_view path) {
  const std::string enclosed = "/" + std::string(path) + "/";
  const auto holds = [&](const char* part) { return enclosed.find(part) != std::string::npos; };
  return path.size() <= kMaxPathBytes && !holds("//") && !holds("/./") && !holds("/../") &&
         std::ranges::none_of(path, [](unsigned char byte) { return std::iscntrl(byte) != 0; });
}

std::string trimmed(std::string_view text) {
  constexpr std::string_view kSpaces = " \t\r\n";
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  text = text.substr(0, text.find_last_not_of(kSpaces) + 1);
  return std::string(text.substr(std::min(text.find_first_not_of(kSpaces), text.size())));
}

std::string read_short_file(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  std::string text(kMaxShortFileBytes, '\0');
  file.read(text.data(), kMaxShortFileBytes);
  text.resize(file.gcount());
  return trimmed(text);
}

}  // namespace lockstep::hub
