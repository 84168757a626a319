// What the host knows of an operand since it was last filled. basis.cuh tells what it is for.
#pragma once

#include <cstdint>

namespace lockstep::cuda {

class Basis;

// Which rows a basis has in its copy.
struct RotatedRows {
  const Basis* basis = nullptr;
  uint64_t step = 0;  // of Context::steps()
  bool replies = false;
  bool prompts = false;
};

struct OperandHistory {
  const Basis** hint = nullptr;  // the producer's; valid during `hint_step`
  uint64_t hint_step = 0;
  RotatedRows rotated;

  // For the producer: the basis in which its last output was wanted, if any.
  const Basis* expected() const { return hint ? *hint : nullptr; }
};

}  // namespace lockstep::cuda
