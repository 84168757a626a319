#include "formats/json_settings.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/units.h"
#include "formats/model_file.h"

namespace lockstep {
namespace {

using Json = nlohmann::json;

// Each level lengthens the key, so this bounds the nesting too.
constexpr size_t kMaxKeyBytes = 256;

Metadata::Value list_value(const Json& list) {
  const auto all = [&](auto is_kind) { return std::all_of(list.begin(), list.end(), is_kind); };
  if (all(std::mem_fn(&Json::is_number_integer))) return list.get<std::vector<int64_t>>();
  if (all(std::mem_fn(&Json::is_string))) return list.get<std::vector<std::string>>();
  // No setting is any other list. This value makes whoever asks for it fail, naming the key.
  return std::vector<double>{};
}

void flatten(const Json& object, const std::string& prefix, Metadata& settings) {
  for (const auto& [name, value] : object.get_ref<const Json::object_t&>()) {
    const std::string key = prefix + name;
    if (key.size() > kMaxKeyBytes) fail("the key {} is too long or nested too deeply", quote(key));
    if (value.is_object()) {
      flatten(value, key + ".", settings);
    } else if (value.is_boolean()) {
      settings.set(key, int64_t{value.get<bool>()});
    } else if (value.is_number_integer()) {
      settings.set(key, value.get<int64_t>());
    } else if (value.is_number()) {
      settings.set(key, value.get<double>());
    } else if (value.is_string()) {
      settings.set(key, value.get<std::string>());
    } else if (!value.empty()) {
      settings.set(key, list_value(value));
    }
  }
}

Json parse(std::string_view text, size_t max_bytes) {
  if (text.size() > max_bytes) fail("the JSON is over the limit of {}", format_bytes(max_bytes));
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    fail("the file is in UTF-16: save it as UTF-8");
  }
  try {
    return Json::parse(text);
  } catch (const Json::parse_error& error) {
    if (error.byte > text.size()) fail("the JSON ends early: the file is truncated");
    fail("the JSON is invalid on line {}",
         1 + std::ranges::count(text.substr(0, error.byte - 1), '\n'));
  } catch (const Json::out_of_range&) {
    fail("the JSON holds a number that is too large");
  }
}

}  // namespace

Metadata parse_json_settings(std::string_view text, size_t max_bytes) {
  const Json document = parse(text, max_bytes);
  if (!document.is_object()) fail("the JSON is not an object");
  Metadata settings;
  flatten(document, "", settings);
  return settings;
}

Metadata read_json_settings(const std::filesystem::path& path, size_t max_bytes) {
  const auto file = map_model_file(path);
  return naming_file(path, [&] { return parse_json_settings(file->text(), max_bytes); });
}

Metadata section(const Metadata& settings, std::string_view key, Metadata base) {
  const std::string prefix = std::string(key) + ".";
  for (const auto& [name, value] : settings.values()) {
    if (name.starts_with(prefix)) base.set(name.substr(prefix.size()), value);
  }
  return base;
}

}  // namespace lockstep
