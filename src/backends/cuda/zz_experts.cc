#include "backends/cuda/ops.h"
#include "base/error.h"
#include "ops/experts.h"
namespace lockstep::cuda {
std::unique_ptr<Experts> make_experts(Context&, const ExpertsSpec&) { fail("experts is not written yet"); }
}
