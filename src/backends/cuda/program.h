#pragma once

#include <memory>

#include "backends/cuda/context.h"
#include "ops/backend.h"

namespace lockstep::cuda {

std::unique_ptr<Program> make_program(Context& context, Program::Pass pass);

}  // namespace lockstep::cuda
