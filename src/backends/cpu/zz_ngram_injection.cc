#include "backends/cpu/ops.h"
#include "base/error.h"
#include "ops/ngram.h"
namespace lockstep::cpu {
std::unique_ptr<NgramInjection> make_ngram_injection(Context&, const NgramInjectionSpec&) { fail("ngram_injection is not written yet"); }
}
