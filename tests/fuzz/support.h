// What the fuzz targets share. See docs/fuzzing.md.
#pragma once

#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string_view>

namespace lockstep::fuzz {

// Each target defines this. It refuses an input by throwing Error; any other exception is a fault.
void run(std::string_view input);

// Aborts, naming the property, unless it holds.
void check(bool holds, std::string_view property);

// Takes an input's first part off it. A line of "%%" ends a part.
std::string_view take_part(std::string_view& input);

bool is_utf8(std::string_view text);
bool is_json(std::string_view text);
bool is_json_object(std::string_view text);

// Fails unless the text is a JSON object.
std::shared_ptr<const nlohmann::ordered_json> parse_object(std::string_view text);

}  // namespace lockstep::fuzz
