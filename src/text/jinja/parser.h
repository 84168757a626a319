#pragma once

#include <string_view>

#include "text/jinja/syntax.h"

namespace lockstep::jinja {

// `line` follows the parser, so after a failure it says where.
Program parse(std::string_view source, int& line);

}  // namespace lockstep::jinja
