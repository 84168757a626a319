#include "formats/hfqm_json.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/units.h"
#include "formats/model_file.h"

namespace lockstep::hfqm {
namespace {

using Json = nlohmann::json;

constexpr size_t kMaxBytes = 128 << 20;
constexpr int kMaxDepth = 64;
constexpr int kMaxItems = 1 << 22;
constexpr size_t kMaxMembers = 1 << 16;

[[noreturn]] void fail_invalid() { fail("the metadata is not valid JSON: the file is corrupt"); }

Json parse(std::string_view text) {
  Json value = Json::parse(text, nullptr, false);
  if (value.is_discarded()) fail_invalid();
  return value;
}

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpaces = " \t\r\n";
  text = text.substr(0, text.find_last_not_of(kSpaces) + 1);
  return text.substr(std::min(text.find_first_not_of(kSpaces), text.size()));
}

// The place of the quote that closes the string at `at`, or one past the text.
size_t string_end(std::string_view text, size_t at) {
  ++at;
  while (at < text.size() && text[at] != '"') at += text[at] == '\\' ? 2 : 1;
  return at;
}

// `text` is  "name": value.
void add_member(std::string_view text, JsonMembers& members) {
  const size_t name_size = std::min(string_end(text, 0) + 1, text.size());
  const std::string_view rest = trimmed(text.substr(name_size));
  if (!rest.starts_with(':')) fail_invalid();
  const std::string_view value = trimmed(rest.substr(1));
  if (value != "null") members[parse_json_string(text.substr(0, name_size))] = value;
}

Metadata::Value list_value(Json& list) {
  const auto all = [&](auto is_kind) { return std::all_of(list.begin(), list.end(), is_kind); };
  if (all(std::mem_fn(&Json::is_string))) return list.get<std::vector<std::string>>();
  for (Json& item : list) {
    if (item.is_boolean()) item = int64_t{item.get<bool>()};
  }
  if (all(std::mem_fn(&Json::is_number_integer))) return list.get<std::vector<int64_t>>();
  // No setting is any other list. An empty one makes whoever asks for it fail, naming the key.
  return all(std::mem_fn(&Json::is_number)) ? list.get<std::vector<double>>()
                                            : std::vector<double>{};
}

}  // namespace

JsonObject take_json_object(std::string_view text) {
  const std::string_view allowed = text.substr(0, kMaxBytes);
  if (!trimmed(allowed).starts_with('{')) fail_invalid();
  JsonObject object;
  int depth = 0;
  int items = 0;
  size_t members = 0;
  size_t member_start = allowed.find('{') + 1;
  for (size_t at = 0; at < allowed.size(); ++at) {
    const char byte = allowed[at];
    if (byte == '"') at = string_end(allowed, at);
    const bool opens = byte == '{' || byte == '[';
    const bool closes = byte == '}' || byte == ']';
    if (opens && ++depth > kMaxDepth) fail("the metadata is nested over {} deep", kMaxDepth);
    if ((opens || byte == ',') && ++items > kMaxItems) {
      fail("the metadata is over the limit of {} items", kMaxItems);
    }
    if (depth == 1 && (closes || byte == ',')) {
      if (++members > kMaxMembers) fail("the metadata is over the limit of {} keys", kMaxMembers);
      const std::string_view member = trimmed(allowed.substr(member_start, at - member_start));
      if (!member.empty()) add_member(member, object.members);
      member_start = at + 1;
    }
    if (closes && --depth == 0) {
      object.rest = text.substr(at + 1);
      return object;
    }
  }
  if (allowed.size() == text.size()) fail_invalid();
  fail("the metadata is over the limit of {}", format_bytes(kMaxBytes));
}

std::string parse_json_string(std::string_view text) {
  if (!text.starts_with('"')) fail_invalid();
  return std::move(parse(text).get_ref<std::string&>());
}

Metadata parse_gguf_keys(std::string_view text) {
  Metadata keys;
  for (const auto& [key, member] : take_json_object(text).members) {
    Json value = parse(member);
    if (value.is_boolean()) {
      keys.set(key, int64_t{value.get<bool>()});
    } else if (value.is_number_integer()) {
      keys.set(key, value.get<int64_t>());
    } else if (value.is_number()) {
      keys.set(key, double{value.get<float>()});  // as GGUF holds it
    } else if (value.is_string()) {
      keys.set(key, value.get<std::string>());
    } else if (value.is_array()) {
      keys.set(key, list_value(value));
    }
  }
  return keys;
}

}  // namespace lockstep::hfqm
