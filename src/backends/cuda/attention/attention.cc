#include "backends/cuda/attention/attention.h"

#include "backends/cuda/ops.h"

namespace lockstep::cuda {

std::unique_ptr<Attention> make_attention(Context& context, const AttentionSpec& spec) {
  return context.routes().admits(Route::kSplitAttention, spec.shape)
             ? make_split_attention(context, spec)
             : make_portable_attention(context, spec);
}

}  // namespace lockstep::cuda
