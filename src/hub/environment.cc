#include "hub/environment.h"

#include <cstdlib>
#include <optional>

#include "base/error.h"
#include "base/letter_case.h"
#include "hub/names.h"

namespace lockstep::hub {
namespace {

namespace fs = std::filesystem;

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

std::optional<fs::path> path_variable(const char* name) {
  std::string value = variable(name);
  if (value.empty()) return {};
  if (value == "~" || value.starts_with("~/")) value.replace(0, 1, variable("HOME"));
  return fs::absolute(value);
}

std::optional<fs::path> home_folder() {
  if (auto home = path_variable("HF_HOME")) return home;
  if (const auto caches = path_variable("XDG_CACHE_HOME")) return *caches / "huggingface";
  if (const auto user = path_variable("HOME")) return *user / ".cache" / "huggingface";
  return {};
}

// The path in the variable, or else the one of this name in Hugging Face's home folder.
std::optional<fs::path> location(const char* variable_name, const char* name_in_home) {
  if (auto path = path_variable(variable_name)) return path;
  const auto home = home_folder();
  return home ? std::optional(*home / name_in_home) : std::nullopt;
}

std::string read_token() {
  std::string token = trimmed(variable("HF_TOKEN"));
  const auto file = location("HF_TOKEN_PATH", "token");
  if (token.empty() && file) token = read_short_file(*file);
  for (const char byte : token) {
    if (byte <= ' ' || byte > '~') {
      fail("the Hugging Face token holds a space or a character that is not printable ASCII");
    }
  }
  return token;
}

}  // namespace

Environment read_environment() {
  const auto cache = location("HF_HUB_CACHE", "hub");
  if (!cache) fail("there is no folder for downloads: set HF_HOME or HOME");
  std::string endpoint = trimmed(variable("HF_ENDPOINT"));
  endpoint.erase(endpoint.find_last_not_of('/') + 1);
  const std::string offline = upper_case(trimmed(variable("HF_HUB_OFFLINE")));
  return {.cache = *cache,
          .endpoint = endpoint.empty() ? "https://huggingface.co" : endpoint,
          .token = read_token(),
          .offline = offline == "1" || offline == "ON" || offline == "YES" || offline == "TRUE"};
}

}  // namespace lockstep::hub
