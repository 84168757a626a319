#include "backends/cuda/sampler/masks.h"

namespace lockstep::cuda::sampler {
namespace {

template <class T>
void start_copy(const DeviceArray<T>& to, const PinnedArray<T>& from, size_t count) {
  if (count == 0) return;
  check(
      cudaMemcpyAsync(to.data(), from.data(), count * sizeof(T), cudaMemcpyHostToDevice, stream()),
      "copy masks");
}

}  // namespace

Masks::Masks(int outputs, int tokens)
    : words_(mask_words(tokens)),
      staged_(words_ * outputs),
      stored_(words_ * outputs),
      staged_table_(outputs),
      table_(outputs) {}

void Masks::fetch(const Step& step) {
  size_t used = 0;
  for (int i = 0; i < std::ssize(step.outputs); ++i) {
    const bool masked = step.outputs[i].token == Output::kDraw &&
                        step.masks->write(i, staged_.span().subspan(used, words_));
    staged_table_.data()[i].words = masked ? stored_.data() + used : nullptr;
    used += masked ? words_ : 0;
  }
  start_copy(stored_, staged_, used);
  start_copy(table_, staged_table_, step.outputs.size());
}

}  // namespace lockstep::cuda::sampler
