// When each kernel ran, by CUPTI's activity records. Unlike events or kernels that note the time,
// they see into a replayed graph and add nothing to it.
#pragma once

#include <vector>

#include "ops/profiler.h"

namespace lockstep::cuda {

// Loads CUPTI, or fails with what to install. The two below need it.
void open_kernel_log();

void start_kernel_log();
// The kernels of the whole process since then. They must have ended.
std::vector<Profiler::Span> stop_kernel_log();

}  // namespace lockstep::cuda
