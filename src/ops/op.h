#pragma once

#include <string_view>

namespace lockstep {

// An op owns its weights and its share of the lanes' state, and runs only inside a Program.
//
// A row's result is a function of its own sequence alone, to the bit: not of the step's other
// lanes, its place among the rows, how its sequence was cut into steps, its slot or pages, the
// capacity, or the number of threads. Sums are FP32 or exact.
//
// A back end may have a second arithmetic for the rows of prompts, which a lane that is not
// replying gets however few rows it has. Its bits may also depend on where the prompt was cut,
// unless every cut lies at a multiple of kPageTokens.
class Op {
 public:
  virtual ~Op() = default;

  // The name of the kernels that were chosen for it.
  virtual std::string_view route() const = 0;
};

}  // namespace lockstep
