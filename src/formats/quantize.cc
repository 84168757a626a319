#include "formats/quantize.h"

#include <algorithm>
#include <atomic>
#include <mutex>

#include "base/thread_pool.h"
#include "formats/codec.h"
#include "formats/encoder.h"
#include "formats/model_file.h"

namespace lockstep {
namespace {

// Shared by a checkpoint's tensors, which any thread may read.
class Quantizer {
 public:
  explicit Quantizer(int threads) : pool_(threads) {}

  Tensor quantize(std::string_view name, const Tensor& from, const TensorInfo& to) {
    std::vector<std::byte> bytes(to.size_bytes());
    const std::scoped_lock lock(mutex_);
    const int64_t values = to.rows * to.columns;
    const int value_bytes = traits(from.type).block_bytes;
    const TypeTraits& block = traits(to.type);
    std::atomic<bool> encodable = true;
    // Blocks fill the rows, so the matrix is one run of them.
    pool_.for_each((values + kBatch - 1) / kBatch, [&](int64_t batch, int /*thread*/) {
      float buffer[kBatch];
      const int64_t first = batch * kBatch;
      const std::span run(buffer, std::min(kBatch, values - first));
      decode(from.type, from.bytes.subspan(first * value_bytes), run);
      const auto blocks = std::span(bytes).subspan(first / block.block_values * block.block_bytes);
      if (!encode(to.type, run, blocks)) encodable = false;
    });
    if (!encodable)
      fail("tensor {} holds NaN or huge values, so it cannot be quantised", quote(name));
    return make_tensor(to, std::move(bytes));
  }

 private:
  static constexpr int64_t kBatch = 4096;

  std::mutex mutex_;
  ThreadPool pool_;
};

// The type that a tensor gets, which is its own if it stays.
DType choose_type(std::string_view name, const TensorInfo& info, DType wanted) {
  // The recurrence compounds an error in these, and they are tiny.
  for (const char* kept : {".ssm_conv1d.weight", ".ssm_alpha.weight", ".ssm_beta.weight"}) {
    if (name.ends_with(kept)) return info.type;
  }
  if (name.ends_with("_conv_base")) return info.type;  // values, though they have rows
  if (info.rows == 1 || info.columns % traits(DType::kQ8_0).block_values != 0) return info.type;
  if (name == "token_embd.weight" || name == "output.weight") return DType::kQ8_0;
  return info.columns % traits(wanted).block_values == 0 ? wanted : DType::kIQ4_NL;
}

}  // namespace

void quantize_on_read(LazyTensors& tensors, DType type, int threads) {
  if (type != DType::kQ8_0 && type != DType::kIQ4_XS) {
    fail("--quant makes Q8_0 or IQ4_XS, not {}", traits(type).name);
  }
  const auto quantizer = std::make_shared<Quantizer>(threads);
  for (auto& [name, tensor] : tensors) {
    if (traits(tensor.info.type).block_values > 1) {
      fail("--quant is for 16- and 32-bit models, and this one is quantised already ({} is {})",
           quote(name), traits(tensor.info.type).name);
    }
    const TensorInfo to{choose_type(name, tensor.info, type), tensor.info.rows,
                        tensor.info.columns};
    if (to.type == tensor.info.type) continue;
    tensor = {to, [quantizer, to, name = name, read = std::move(tensor.read)] {
                return quantizer->quantize(name, read(), to);
              }};
  }
}

}  // namespace lockstep
