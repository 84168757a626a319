#pragma once

namespace lockstep {

// Each benchmark program defines it, to register its cases and run those that were asked for.
void run_benchmarks();

}  // namespace lockstep
