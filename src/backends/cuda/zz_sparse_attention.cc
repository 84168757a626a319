#include "backends/cuda/ops.h"
#include "base/error.h"
namespace lockstep::cuda {
std::unique_ptr<Attention> make_sparse_attention(Context&, const AttentionSpec&) { fail("not written yet"); }
}
