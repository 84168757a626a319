#include "server/json.h"

#include <fmt/core.h>

#include <cmath>

#include "text/utf8.h"

namespace lockstep::server {
namespace {

// JSON lets these stand, but readers that split lines as Python does end an event at them.
constexpr std::pair<std::string_view, std::string_view> kUnicodeLineEnds[] = {
    {"\u0085", "\\u0085"}, {"\u2028", "\\u2028"}, {"\u2029", "\\u2029"}};

// Appends the first byte of `text`, or the escape of its first character. Gives the bytes used.
size_t append_escaped(std::string_view text, std::string& written) {
  for (const auto& [line_end, escape] : kUnicodeLineEnds) {
    if (!text.starts_with(line_end)) continue;
    written += escape;
    return line_end.size();
  }
  const char byte = text.front();
  if (byte == '\n') {
    written += "\\n";
  } else if (static_cast<unsigned char>(byte) < ' ') {
    written += fmt::format("\\u{:04x}", static_cast<int>(byte));
  } else {
    if (byte == '"' || byte == '\\') written += '\\';
    written += byte;
  }
  return 1;
}

}  // namespace

Json::Json(double value) : text_(std::isfinite(value) ? fmt::format("{}", value) : "null") {
  // Typed readers tell 1.0 from 1, and read -0 as an integer without its sign.
  if (text_.find_first_of(".en") == std::string::npos) text_ += ".0";
}

Json::Json(std::string_view text) {
  const std::string valid = to_valid_utf8(text);
  text_.reserve(valid.size() + 2);
  text_ += '"';
  for (std::string_view rest = valid; !rest.empty();) {
    rest.remove_prefix(append_escaped(rest, text_));
  }
  text_ += '"';
}

Json::Json(const JsonObject& object) : text_(object.text()) {}

Json::Json(const JsonArray& array) : text_(array.text()) {}

JsonObject::JsonObject(std::initializer_list<std::pair<std::string_view, Json>> members) {
  for (const auto& [key, value] : members) add(key, value);
}

JsonObject& JsonObject::add(std::string_view key, const Json& value) {
  if (!members_.empty()) members_ += ',';
  members_.append(Json(key).text()).append(":").append(value.text());
  return *this;
}

JsonArray::JsonArray(std::initializer_list<Json> elements) {
  for (const Json& element : elements) add(element);
}

JsonArray& JsonArray::add(const Json& value) {
  if (!elements_.empty()) elements_ += ',';
  elements_ += value.text();
  return *this;
}

std::string to_valid_utf8(std::string_view bytes) {
  Utf8Decoder decoder;
  std::string text = decoder.push(bytes);
  text += decoder.finish();
  return text;
}

}  // namespace lockstep::server
