#include "cli/values.h"

#include <fmt/core.h>

#include <charconv>
#include <cmath>
#include <limits>

#include "ops/tree.h"
#include "server/guards.h"
#include "text/utf8.h"

namespace lockstep::cli {
namespace {

template <class T>
std::optional<T> parse_number(std::string_view text, T least, T most) {
  text = trimmed(text);
  T value{};
  const auto [stop, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  const bool whole = error == std::errc{} && stop == text.data() + text.size();
  if (whole && value >= least && value <= most) return value;
  return std::nullopt;
}

std::optional<double> unit_bytes(std::string_view unit) {
  if (unit.empty()) return std::nullopt;
  const size_t prefix = std::string_view("kmgt").find(unit.front());
  if (prefix == std::string_view::npos) return std::nullopt;
  unit.remove_prefix(1);
  if (unit == "b") return std::pow(1000, prefix + 1);
  if (unit == "ib" || unit.empty()) return std::pow(1024, prefix + 1);
  return std::nullopt;
}

std::optional<size_t> parse_size(std::string_view text) {
  const size_t unit_start = text.find_first_not_of("0123456789. ");
  if (unit_start == std::string_view::npos) return std::nullopt;
  const auto count = parse_number(text.substr(0, unit_start), 0.001, 1e7);
  const auto unit = unit_bytes(lower_case(trimmed(text.substr(unit_start))));
  if (!count || !unit) return std::nullopt;
  return static_cast<size_t>(*count * *unit);
}

std::optional<bool> parse_switch(std::string_view text) {
  const std::string word = lower_case(trimmed(text));
  if (word == "on" || word == "true" || word == "yes" || word == "1") return true;
  if (word == "off" || word == "false" || word == "no" || word == "0") return false;
  return std::nullopt;
}

bool is_utf8(std::string_view text) { return Utf8Decoder().push(text) == text; }

std::optional<std::string> text_if(bool good, std::string_view text) {
  return good ? std::optional<std::string>(text) : std::nullopt;
}

std::optional<std::string> parse_address(std::string_view text) {
  text = trimmed(text);
  if (text.starts_with('[') && text.ends_with(']')) text = text.substr(1, text.size() - 2);
  const std::string address = lower_case(text);
  if (address == "localhost") return "127.0.0.1";
  return text_if(server::is_ip_address(address), address);
}

std::optional<std::string> parse_host_name(std::string_view text) {
  const std::string name = server::host_name(trimmed(text));
  const bool plain = !name.empty() && trimmed(text).find_first_of("/* ") == std::string_view::npos;
  return text_if(plain || name == "*", name);
}

// A browser leaves out the final slash, and a port that is the scheme's own.
std::optional<std::string> parse_origin(std::string_view text) {
  std::string origin = lower_case(trimmed(text));
  if (origin == "*") return origin;
  if (origin.ends_with('/')) origin.pop_back();
  if (origin.ends_with(origin.starts_with("https:") ? ":443" : ":80"))
    origin.erase(origin.rfind(':'));
  const size_t scheme = origin.find("://");
  return text_if(
      scheme != std::string::npos && origin.find_first_of("/* ", scheme + 3) == std::string::npos,
      origin);
}

std::optional<DraftChoice> parse_draft(std::string_view text) {
  const std::string word = lower_case(trimmed(text));
  if (word.empty()) return std::nullopt;
  if (word == "auto") return DraftChoice{DrafterKind::kAuto};
  if (word == "mtp") return DraftChoice{DrafterKind::kMtp};
  if (word == "lookup") return DraftChoice{DrafterKind::kLookup};
  if (word == "none") return DraftChoice{DrafterKind::kOff};
  if (const std::optional<bool> on = parse_switch(word)) {
    return DraftChoice{*on ? DrafterKind::kAuto : DrafterKind::kOff};
  }
  return DraftChoice{DrafterKind::kModel, std::string(trimmed(text))};
}

}  // namespace

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  const size_t first = text.find_first_not_of(kSpace);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(kSpace) + 1 - first);
}

ValueKind<int> whole_number(int least, int most, int multiple) {
  const std::string noun = multiple == 1 ? "whole number" : fmt::format("multiple of {}", multiple);
  return {"N", fmt::format("a {} from {} to {}", noun, least, most), [=](std::string_view text) {
            const auto value = parse_number(text, least, most);
            return value && *value % multiple == 0 ? value : std::nullopt;
          }};
}

ValueKind<uint64_t> unsigned_64() {
  constexpr uint64_t kMost = std::numeric_limits<uint64_t>::max();
  return {"N", fmt::format("a whole number from 0 to {}", kMost),
          [](std::string_view text) { return parse_number<uint64_t>(text, 0, +kMost); }};
}

ValueKind<float> real_number(float least, float most) {
  return {"X", fmt::format("a number from {} to {}", least, most),
          [=](std::string_view text) { return parse_number(text, least, most); }};
}

ValueKind<size_t> byte_size() {
  return {"SIZE", "a size with its unit, such as 23GiB or 8000MB", parse_size};
}

ValueKind<size_t> byte_size_or_zero() {
  return {"SIZE", "0 or " + byte_size().expected, [](std::string_view text) {
            return trimmed(text) == "0" ? std::optional<size_t>(0) : parse_size(text);
          }};
}

ValueKind<bool> on_or_off() { return {"on|off", "on or off", parse_switch}; }

ValueKind<DraftChoice> drafter() {
  return {"auto|mtp|lookup|off|MODEL", "auto, mtp, lookup, off, or a drafter's path or name",
          parse_draft};
}

ValueKind<int> draft_width() {
  const ValueKind<int> rows = whole_number(1, kMaxTreeRows);
  return {"auto|N", "auto or " + rows.expected, [rows](std::string_view text) {
            return lower_case(trimmed(text)) == "auto" ? std::optional(0) : rows.parse(text);
          }};
}

ValueKind<std::string> any_text() {
  return {"TEXT", "UTF-8 text", [](std::string_view text) { return text_if(is_utf8(text), text); }};
}

ValueKind<std::string> some_text() {
  return {"TEXT", "UTF-8 text that is not empty",
          [](std::string_view text) { return text_if(!text.empty() && is_utf8(text), text); }};
}

ValueKind<std::string> file_name() {
  return {"FILE", "a file's name",
          [](std::string_view text) { return text_if(!text.empty(), text); }};
}

ValueKind<std::string> folder_name() { return {"FOLDER", "a folder's name", file_name().parse}; }

ValueKind<std::string> model_name() {
  return {"MODEL", "a model's path or name", file_name().parse};
}

ValueKind<std::string> identifier() {
  return {"NAME", "a name", [](std::string_view text) {
            return text_if(!trimmed(text).empty(), lower_case(trimmed(text)));
          }};
}

ValueKind<std::string> ip_address() {
  return {"ADDRESS", "an IP address or localhost", parse_address};
}

ValueKind<std::string> api_key() {
  return {"KEY", "a key that is not empty",
          [](std::string_view text) { return text_if(!trimmed(text).empty(), trimmed(text)); }};
}

ValueKind<std::string> host_name() {
  return {"NAME", "a host's name, such as host.docker.internal, or *", parse_host_name};
}

ValueKind<std::string> web_origin() {
  return {"ORIGIN", "an origin, such as https://chat.example:8443, or *", parse_origin};
}

}  // namespace lockstep::cli
