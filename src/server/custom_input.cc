#include "server/custom_input.h"

#include "server/fields.h"

namespace lockstep::server {
namespace {

// Of the byte or the escape that `text` begins with. It may be more than is there.
size_t unit_size(std::string_view text) {
  if (text.front() != '\\') return 1;
  return text.starts_with("\\u") ? 6 : 2;
}

bool is_high_surrogate(std::string_view unit) {
  return unit.size() == 6 && (unit[2] == 'd' || unit[2] == 'D') &&
         std::string_view("89abAB").find(unit[3]) != std::string_view::npos;
}

std::string unescaped(const std::string& text) {
  const RequestBody body(R"({"text":")" + text + R"("})");
  return body.root()["text"].string();
}

}  // namespace

std::string CustomInput::arguments(std::string_view input) {
  return JsonObject{{"input", input}}.text();
}

std::string CustomInput::push(std::string_view piece) {
  if (place_ == Place::kAfter) return "";
  held_ += piece;
  if (place_ == Place::kBefore) {
    const size_t quote = held_.find('"', held_.find(':'));
    if (quote == std::string::npos) return "";
    held_.erase(0, quote + 1);
    place_ = Place::kInside;
  }
  size_t certain = 0;
  for (size_t at = 0; at < held_.size();) {
    const std::string_view rest = std::string_view(held_).substr(at);
    if (rest.front() == '"') {
      place_ = Place::kAfter;
      certain = at;
      break;
    }
    const size_t size = unit_size(rest);
    at += size;
    if (size <= rest.size() && !is_high_surrogate(rest.substr(0, size))) certain = at;
  }
  std::string text = unescaped(held_.substr(0, certain));
  held_.erase(0, certain);
  return text;
}

}  // namespace lockstep::server
