// What the reports' JSON forms share.
#pragma once

#include <nlohmann/json.hpp>

#include "cli/reports.h"

namespace lockstep::cli {

// On one line of standard output.
void print_object(const nlohmann::ordered_json& object);

nlohmann::ordered_json side_object(const EvalSide& side);

}  // namespace lockstep::cli
