// What flows between ops. Each is a matrix with one row for each row of the step, in a layout that
// is private to the back end. Reading and writing from the host is slow, and serves tests.
#pragma once

#include <span>
#include <vector>

namespace lockstep {

class Activations {
 public:
  virtual ~Activations() = default;

  // Row-major values, for the leading rows.
  virtual void write(std::span<const float> values) = 0;
  virtual std::vector<float> read(int rows) const = 0;
};

// Values in FP32.
class Rows : public Activations {};

// The input of a projection, which a back end may round: to FP16's precision, or to 8 bits with a
// scale for each 32 values. Magnitudes up to 10^6 do not overflow.
class Operand : public Activations {};

// y = gain x / sqrt(mean(x^2) + epsilon)
struct Norm {
  std::vector<float> gain;
  float epsilon = 0;
};

}  // namespace lockstep
