#include "backends/cuda/profiler/ranges.h"

#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#define LOCKSTEP_NVTX(call) call
#else
#define LOCKSTEP_NVTX(call)
#endif

namespace lockstep::cuda {

NamedRange::NamedRange([[maybe_unused]] const char* name) { LOCKSTEP_NVTX(nvtxRangePushA(name)); }

NamedRange::~NamedRange() { LOCKSTEP_NVTX(nvtxRangePop()); }

void NamedRange::go_on_as([[maybe_unused]] const char* name) {
  LOCKSTEP_NVTX(nvtxRangePop());
  LOCKSTEP_NVTX(nvtxRangePushA(name));
}

}  // namespace lockstep::cuda
