#include "support.h"

#include <cstdint>
#include <cstdlib>
#include <nlohmann/json.hpp>

#include "base/error.h"

namespace lockstep::fuzz {

using Json = nlohmann::ordered_json;

void check(bool holds, std::string_view property) {
  if (holds) return;
  fmt::print(stderr, "this does not hold: {}\n", property);
  std::abort();
}

std::string_view take_part(std::string_view& input) {
  constexpr std::string_view kSeparator = "\n%%\n";
  const std::string_view part = input.substr(0, input.find(kSeparator));
  input.remove_prefix(std::min(part.size() + kSeparator.size(), input.size()));
  return part;
}

// By the JSON library's judgement, which owes nothing to text/utf8.h.
bool is_utf8(std::string_view text) {
  std::string quoted = "\"";
  for (const char byte : text) quoted += (byte & 0x80) != 0 ? byte : ' ';
  return is_json(quoted + '"');
}

bool is_json(std::string_view text) try {
  // The library would take a zero byte for the end.
  return text.find('\0') == text.npos && !Json::parse(text).is_discarded();
} catch (const Json::parse_error&) {
  return false;
} catch (const Json::out_of_range&) {
  return true;  // JSON's numbers need not fit a double
}

bool is_json_object(std::string_view text) {
  return is_json(text) && text[text.find_first_not_of(" \t\r\n")] == '{';
}

std::shared_ptr<const Json> parse_object(std::string_view text) {
  auto object = std::make_shared<const Json>(Json::parse(text, nullptr, false));
  if (!object->is_object()) fail("this is not a JSON object");
  return object;
}

}  // namespace lockstep::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) try {
  lockstep::fuzz::run({reinterpret_cast<const char*>(data), size});
  return 0;
} catch (const lockstep::Error&) {
  return 0;
}
