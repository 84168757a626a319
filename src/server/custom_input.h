// A custom tool takes free text. The model sees a function whose one argument is that text.
#pragma once

#include <string>
#include <string_view>

namespace lockstep::server {

// Takes the text out of a call's arguments, as they form.
class CustomInput {
 public:
  // The tool must be strict, so that the arguments have no other shape.
  static constexpr std::string_view kParameters =
      R"({"type":"object","properties":{"input":{"type":"string"}},"required":["input"],)"
      R"("additionalProperties":false})";

  static std::string arguments(std::string_view input);

  // The text that this piece of the arguments makes certain.
  std::string push(std::string_view piece);

 private:
  enum class Place { kBefore, kInside, kAfter };

  Place place_ = Place::kBefore;
  std::string held_;
};

}  // namespace lockstep::server
