// Reads JSON for a chat template: keys keep their order, and the time is linear in the text.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string_view>

namespace lockstep {

// Fails unless the text is one JSON object of bounded depth. `what` is plural: "the variables".
nlohmann::ordered_json read_object(std::string_view text, std::string_view what);

// Never fails: the members before the first fault, with a string that is cut off as far as it goes
// and null for a value that is nested too deeply. An empty object if the text does not begin one.
nlohmann::ordered_json salvage_object(std::string_view text);

}  // namespace lockstep
