#pragma once

#include "text/jinja/syntax.h"

namespace lockstep::jinja {

// `line` follows the interpreter, so after a failure it says where.
Text interpret(const Program& program, const Dict& variables, int& line);

}  // namespace lockstep::jinja
