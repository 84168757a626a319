#include "backends/cuda/attention/attention.h"

#include "backends/cuda/attention/sidecar.h"
#include "backends/cuda/ops.h"

namespace lockstep::cuda {

std::unique_ptr<Attention> make_attention(Context& context, const AttentionSpec& spec) {
  if (auto with_sidecar = make_sidecar_attention(context, spec)) return with_sidecar;
  const auto admits = [&](Route route) { return context.routes().admits(route, spec.shape); };
  if (!admits(Route::kSplitAttention)) return make_portable_attention(context, spec);
  if (admits(Route::kFlashAttention)) return make_flash_attention(context, spec);
  return make_split_attention(context, spec);
}

}  // namespace lockstep::cuda
