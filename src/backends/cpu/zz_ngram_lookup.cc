#include "backends/cpu/ops.h"
#include "base/error.h"
#include "ops/ngram.h"
namespace lockstep::cpu {
std::unique_ptr<NgramLookup> make_ngram_lookup(Context&, const NgramLookupSpec&) { fail("ngram_lookup is not written yet"); }
}
