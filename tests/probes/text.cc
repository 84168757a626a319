// Renders Jinja for the Python tests. Reads a JSON array of {template, data} from standard input,
// and writes for each {text, from_data}, {raised} or {error}.
#include <iostream>
#include <nlohmann/json.hpp>

#include "text/jinja/template.h"

namespace {

using Json = nlohmann::ordered_json;
namespace jinja = lockstep::jinja;

Json render(const Json& request) {
  try {
    const jinja::Template parsed(request.at("template").get<std::string>());
    const jinja::Rendered rendered = parsed.render(request.at("data"), Json::object());
    Json from_data = Json::array();
    for (const auto& range : rendered.from_data) from_data.push_back({range.begin, range.end});
    return {{"text", rendered.text}, {"from_data", from_data}};
  } catch (const jinja::Raised& refusal) {
    return {{"raised", refusal.what()}};
  } catch (const lockstep::Error& error) {
    return {{"error", error.what()}};
  }
}

}  // namespace

int main() try {
  Json results = Json::array();
  for (const Json& request : Json::parse(std::cin)) results.push_back(render(request));
  std::cout << results;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
