// The kernels that multiply by one packed matrix. Some serve only certain rows, and leave the rest
// to another multiplier. The weights must outlive them.
#pragma once

#include <memory>
#include <string_view>

#include "backends/cuda/projection/matrix.h"

namespace lockstep::cuda {

struct Epilogue;
struct PackedView;

class Multiplier {
 public:
  virtual ~Multiplier() = default;

  virtual std::string_view route() const = 0;
  virtual void multiply(const OperandView& x, RowCount count, const Epilogue& epilogue) const = 0;
};

// Up to 128 rows a launch, at the pace of memory.
std::unique_ptr<Multiplier> make_stream_multiplier(Context& context, const PackedView& weights,
                                                   bool fixed_columns);
// Many rows in one launch, with the bits that the stream multiplier gives.
std::unique_ptr<Multiplier> make_prefill_multiplier(Context& context, const PackedView& weights,
                                                    std::unique_ptr<Multiplier> few_rows);
// The rows of prompts, from 8-bit activations.
std::unique_ptr<Multiplier> make_byte_multiplier(Context& context, const PackedView& weights,
                                                 std::unique_ptr<Multiplier> other_rows);
// Any rows, without the instructions of sm_90a.
std::unique_ptr<Multiplier> make_warp_multiplier(Context& context, const PackedView& weights);

}  // namespace lockstep::cuda
