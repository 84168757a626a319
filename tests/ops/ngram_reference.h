// The n-gram ops by their definitions, for the last row of a whole sequence.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
#include <vector>

#include "formats/codec.h"
#include "ops/ngram.h"

namespace lockstep::testing::ngram {

struct Row {
  Token token = 0;
  std::vector<float> in, streams;
};

inline std::vector<double> look_up(const NgramLookupSpec& spec, std::span<const Row> sequence) {
  std::vector<float> table;
  for (const Tensor& part : spec.table) std::ranges::copy(decode(part), std::back_inserter(table));
  std::vector<double> out;
  for (int head = 0; head < spec.shape.all_heads(); ++head) {
    uint64_t hash = 0;
    bool cut = false;
    for (int i = 0; i < 2 + head / spec.shape.heads; ++i) {
      cut = cut || i >= std::ssize(sequence) ||
            (i > 0 && sequence.rbegin()[i].token == spec.separator);
      const uint64_t token = cut ? spec.separator : sequence.rbegin()[i].token;
      hash ^= token * spec.multipliers[i];
    }
    const int64_t size = spec.sizes[head];
    const int64_t row = spec.offsets[head] + (static_cast<int64_t>(hash) % size + size) % size;
    std::copy_n(&table[row * spec.shape.head_size], spec.shape.head_size, std::back_inserter(out));
  }
  return out;
}

inline double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

// Each stream of the leading values on its own.
template <class T>
std::vector<double> normed(const Norm& norm, int width, const std::vector<T>& x) {
  std::vector<double> out(x.begin(), x.begin() + norm.gain.size());
  for (size_t first = 0; first < out.size(); first += width) {
    const double* values = &out[first];
    const double squares = std::inner_product(values, values + width, values, 0.0);
    for (size_t c = first; c < first + width; ++c) {
      out[c] *= norm.gain[c] / std::sqrt(squares / width + norm.epsilon);
    }
  }
  return out;
}

// U
inline std::vector<double> gated_values(const NgramInjectionSpec& spec, const Row& row) {
  const int width = spec.streams.width;
  const std::vector<double> keys = normed(spec.key_norm, width, row.in);
  const std::vector<double> queries = normed(spec.query_norm, width, row.streams);
  std::vector<double> u;
  for (size_t first = 0; first < keys.size(); first += width) {
    const double d = std::inner_product(&keys[first], &keys[first] + width, &queries[first], 0.0) /
                     std::sqrt(width);
    const int sign = static_cast<int>(d > 0) - static_cast<int>(d < 0);
    const double gate = sigmoid(sign * std::sqrt(std::max(std::abs(d), 1e-6)));
    for (const float v : std::span(row.in).last(width)) u.push_back(gate * v);
  }
  return u;
}

inline std::vector<double> inject(const NgramInjectionSpec& spec, std::span<const Row> sequence) {
  constexpr int kTaps = NgramShape::kConvTaps;
  std::vector<double> out = gated_values(spec, sequence.back());
  std::vector<double> sums(out.size());
  for (int tap = 0; tap < kTaps; ++tap) {
    const int back = (kTaps - 1 - tap) * spec.shape.length;
    if (back >= std::ssize(sequence)) continue;
    const std::vector<double> z =
        normed(spec.conv_norm, spec.streams.width, gated_values(spec, sequence.rbegin()[back]));
    for (size_t c = 0; c < z.size(); ++c) sums[c] += spec.conv[c * kTaps + tap] * z[c];
  }
  for (size_t c = 0; c < out.size(); ++c) {
    out[c] += sequence.back().streams[c] + sums[c] * sigmoid(sums[c]);
  }
  return out;
}

}  // namespace lockstep::testing::ngram
