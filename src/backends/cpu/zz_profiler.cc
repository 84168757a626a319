#include "backends/cpu/ops.h"
#include "base/error.h"
#include "ops/profiler.h"
namespace lockstep::cpu {
std::unique_ptr<Profiler> make_profiler(Context&) { fail("profiler is not written yet"); }
}
