#include "backends/cuda/ops.h"
#include "base/error.h"
#include "ops/ngram.h"
namespace lockstep::cuda {
std::unique_ptr<NgramInjection> make_ngram_injection(Context&, const NgramInjectionSpec&) { fail("ngram_injection is not written yet"); }
}
