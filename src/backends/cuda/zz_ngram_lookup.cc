#include "backends/cuda/ops.h"
#include "base/error.h"
#include "ops/ngram.h"
namespace lockstep::cuda {
std::unique_ptr<NgramLookup> make_ngram_lookup(Context&, const NgramLookupSpec&) { fail("ngram_lookup is not written yet"); }
}
