// Random inputs, and comparisons of results.
#pragma once

#include <cstddef>
#include <functional>
#include <random>
#include <span>
#include <vector>

#include "formats/tensor.h"

namespace lockstep::testing {

using Random = std::mt19937_64;

std::vector<float> normal_values(Random& random, size_t count, float deviation = 1, float mean = 0);

// Blocks with random codes and scales, whose values deviate by about 1 / sqrt(columns). It has
// no column scales.
Tensor random_tensor(Random& random, DType type, int rows, int columns);

// AWQ scales for a rotated tensor, between 1/4 and 4. FP16 holds them exactly.
std::vector<float> random_column_scales(Random& random, int columns);

// Replaces each floating-point number in the blocks by change(number): a plain value, or a scale,
// a step or an offset.
void change_numbers(DType type, std::span<std::byte> blocks,
                    const std::function<float(float)>& change);

// |got - expected| / |expected| in the Euclidean norm; infinite for a NaN or unequal sizes.
double relative_error(std::span<const float> got, std::span<const double> expected);

bool same_bits(std::span<const float> a, std::span<const float> b);

}  // namespace lockstep::testing
