#include "formats/quantize.h"

#include <mutex>

#include "base/thread_pool.h"
#include "formats/model_file.h"
#include "formats/ngram_table.h"
#include "formats/tensor_encoder.h"

namespace lockstep {
namespace {

// Shared by a checkpoint's tensors, which any thread may read.
class Quantizer {
 public:
  explicit Quantizer(int threads) : pool_(threads) {}

  Tensor quantize(std::string_view name, const Tensor& from, DType type) {
    const std::scoped_lock lock(mutex_);
    return encode_tensor(name, from, type, {}, pool_);
  }

 private:
  std::mutex mutex_;
  ThreadPool pool_;
};

// The type that a tensor gets, which is its own if it stays.
DType choose_type(std::string_view name, const TensorInfo& info, DType wanted) {
  // The recurrence compounds an error in these, and they are tiny.
  for (const char* kept : {".ssm_conv1d.weight", ".ssm_alpha.weight", ".ssm_beta.weight"}) {
    if (name.ends_with(kept)) return info.type;
  }
  if (is_routing(name)) return info.type;
  if (name.ends_with("_conv_base")) return info.type;  // values, though they have rows
  if (info.rows == 1 || info.columns % traits(DType::kQ8_0).block_values != 0) return info.type;
  if (name == "token_embd.weight" || name == "output.weight") return DType::kQ8_0;
  return info.columns % traits(wanted).block_values == 0 ? wanted : DType::kIQ4_NL;
}

}  // namespace

bool is_routing(std::string_view name) {
  return name.ends_with(".ffn_gate_inp.weight") || name.ends_with("_inject.weight") ||
         name.find(".indexer.") != std::string_view::npos;
}

void quantize_on_read(LazyTensors& tensors, DType type, int threads) {
  if (type != DType::kQ8_0 && type != DType::kIQ4_XS) {
    fail("--quant makes Q8_0 or IQ4_XS, not {}", traits(type).name);
  }
  const auto quantizer = std::make_shared<Quantizer>(threads);
  for (auto& [name, tensor] : tensors) {
    if (is_ngram_table(name)) continue;
    if (traits(tensor.info.type).block_values > 1) {
      fail("--quant is for 16- and 32-bit models, and this one is quantised already ({} is {})",
           quote(name), traits(tensor.info.type).name);
    }
    const TensorInfo to{choose_type(name, tensor.info, type), tensor.info.rows,
                        tensor.info.columns};
    if (to.type == tensor.info.type) continue;
    tensor = {to, [quantizer, to, name = name, read = std::move(tensor.read)] {
                return quantizer->quantize(name, read(), to.type);
              }};
  }
}

}  // namespace lockstep
