// A checkpoint as an HFQM file, which has Hugging Face's names, conventions and order of heads.
#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <string_view>

#include "formats/checkpoint.h"
#include "formats/statistics.h"

namespace lockstep {

// How the weight matrices are stored. Names are the checkpoint's. The writer itself stores norms,
// biases and convolutions, as F32 where F16 would change them.
struct HfqmEncoding {
  struct Form {
    DType type = DType::kMQ4V2;  // or kMQ4, kQ8_0, kQ4_K, kF16, kBF16, kF32
    bool scaled = false;         // has column scales; only of a rotated type
  };

  // Asked once for each matrix, before anything is written.
  std::function<Form(std::string_view name, const TensorInfo& info)> form;

  // Returns the matrix in that form, with column scales that F16 holds exactly. `input` is its
  // entry in `statistics`, in the order of the columns of `matrix`, or empty without one.
  std::function<Tensor(std::string_view name, const Tensor& matrix, const Form& form,
                       std::span<const float> input)>
      encode;

  const InputStatistics* statistics = nullptr;
};

using ByteSink = std::function<void(std::span<const std::byte>)>;

// Writes a model, with its MTP head as a bundle, or a drafter: from the first byte to the last, and
// holding one tensor at a time.
void write_hfqm(const Checkpoint& checkpoint, const HfqmEncoding& encoding, const ByteSink& sink);

}  // namespace lockstep
