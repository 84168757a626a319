// What the tests of Attention share: specs, inputs, and the op's definition.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>

#include "ops/attention.h"
#include "ops/rotated_keys.h"
#include "ops/sparse_reference.h"
#include "support/values.h"

namespace lockstep::testing {

// For queries and probabilities in FP16, where scores deviate by about 1.
inline constexpr double kAttentionTolerance = 3e-3;

// A gated shape has norms and turns a quarter of a head, as Qwen3.5 does. A plain one is Llama's.
inline AttentionSpec attention_spec(const AttentionShape& shape) {
  Random random(shape.head_size);
  AttentionSpec spec;
  spec.shape = shape;
  if (shape.gated) {
    spec.query_norm = {normal_values(random, shape.head_size, 0.2F, 1), 1e-6F};
    spec.key_norm = {normal_values(random, shape.head_size, 0.2F, 1), 0.1F};
  }
  if (shape.indexer.heads > 0) {
    spec.index_query_norm = {normal_values(random, shape.indexer.head_size, 0.2F, 1), 1e-6F};
    spec.index_key_norm = {normal_values(random, shape.indexer.head_size, 0.2F, 1), 0.1F};
  }
  const int pairs = shape.head_size / (shape.gated ? 8 : 2);
  for (int i = 0; i < pairs; ++i) {
    spec.frequencies.push_back(std::pow(shape.gated ? 1e7 : 1e4, -1.0 * i / pairs));
  }
  return spec;
}

constexpr AttentionShape indexed(AttentionShape shape, IndexerShape indexer) {
  shape.indexer = indexer;
  return shape;
}

// Runs `body` for each shape in each format that can hold it.
template <class Body>
void for_each_spec(std::initializer_list<AttentionShape> shapes, const Body& body) {
  for (AttentionShape shape : shapes) {
    for (const auto& [format, name] :
         {std::pair{KvFormat::kF16, " f16"}, {KvFormat::kQ8, " q8"}, {KvFormat::kK3V8, " k3v8"}}) {
      if (format == KvFormat::kK3V8 && shape.head_size != rotated_keys::kSize) continue;
      shape.format = format;
      SCOPED_TRACE(::testing::Message()
                   << shape.query_heads << "/" << shape.kv_heads << " x " << shape.head_size
                   << (shape.gated ? " gated" : "") << name);
      body(attention_spec(shape));
    }
  }
}

// A key of K3V8 in FP64, after its rotation.
class RotatedKeyReference {
 public:
  explicit RotatedKeyReference(std::vector<double> key)
      : unit_(std::move(key)), length_(length_of(unit_)) {
    for (double& value : unit_) value = length_ > 1e-10 ? value / length_ : 0;
  }

  // FP32's errors are some thirty times smaller than this margin.
  bool near_a_tie() const {
    return length_ > 1e-10 && std::ranges::any_of(unit_, [](double value) {
             return rank_of(std::abs(value) - 5e-7) != rank_of(std::abs(value) + 5e-7);
           });
  }

  void decode(float* stored) const {
    std::vector<double> levels = unit_;
    for (double& value : levels) {
      value = (value > 0 ? 1 : -1) * kMagnitudes[std::max(rank_of(std::abs(value)), 0)];
    }
    const double gamma = std::min(length_ / length_of(levels), 480000.0);
    for (const double level : levels) *stored++ = static_cast<float>(gamma * level);
  }

 private:
  static constexpr double kThresholds[] = {0, 0.030827, 0.064903, 0.109068};
  static constexpr double kMagnitudes[] = {0.015176, 0.046469, 0.083320, 0.134860};

  static int rank_of(double magnitude) {
    int rank = -1;
    for (const double threshold : kThresholds) rank += magnitude > threshold ? 1 : 0;
    return rank;
  }
  static double length_of(const std::vector<double>& x) {
    return std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0));
  }

  std::vector<double> unit_;
  double length_;
};

// The header's definition in FP64.
class AttentionReference {
 public:
  AttentionReference(AttentionSpec spec, int pages)
      : spec_(std::move(spec)),
        shape_(spec_.shape),
        indexer_(spec_, pages),
        keys_(size_t{kPageTokens} * pages * shape_.kv_heads * shape_.head_size),
        values_(keys_.size()) {}

  // A 3-bit code that FP32 and FP64 decide differently would outweigh every other error. This
  // changes a row's keys a little until they have none such; the op must get the changed row.
  void avoid_ties(float* row, int position) const {
    if (shape_.format != KvFormat::kK3V8) return;
    for (int head = 0; head < shape_.kv_heads; ++head) {
      float* key = row + shape_.query_heads * shape_.query_stride() + head * shape_.head_size;
      for (int i = 0; i < shape_.head_size; ++i) {
        if (!RotatedKeyReference(prepared(key, spec_.key_norm, position)).near_a_tie()) break;
        key[i] *= 1.03125F;
      }
    }
  }

  const IndexerReference& indexer() const { return indexer_; }

  void store(const float* row, int position, std::span<const int32_t> pages) {
    indexer_.store(row, position, pages);
    const int size = shape_.head_size;
    for (int head = 0; head < shape_.kv_heads; ++head) {
      const float* key = row + shape_.query_heads * shape_.query_stride() + head * size;
      const float* value = key + shape_.kv_heads * size;
      const size_t at = offset(pages, position, head);
      if (shape_.format == KvFormat::kK3V8) {
        RotatedKeyReference(prepared(key, spec_.key_norm, position)).decode(&keys_[at]);
      } else {
        round_into(prepared(key, spec_.key_norm, position), &keys_[at]);
      }
      round_into({value, value + size}, &values_[at]);
    }
  }

  // Over the keys up to the row's own, or up to `last`.
  std::vector<double> attend(const float* row, int position, std::span<const int32_t> pages,
                             std::optional<int> last = {}) const {
    const std::vector<int> seen = indexer_.seen(row, last.value_or(position), pages);
    const int keys = static_cast<int>(seen.size());
    const int size = shape_.head_size;
    std::vector<double> out(shape_.output_width());
    for (int head = 0; head < shape_.query_heads; ++head) {
      const int kv_head = head / (shape_.query_heads / shape_.kv_heads);
      const float* given = row + head * shape_.query_stride();
      const std::vector<double> query = prepared(given, spec_.query_norm, position);
      std::vector<double> weights(keys);
      for (int s = 0; s < keys; ++s) {
        const float* key = &keys_[offset(pages, seen[s], kv_head)];
        weights[s] = std::inner_product(query.begin(), query.end(), key, 0.0) / std::sqrt(size);
      }
      const double top = std::ranges::max(weights);
      double sum = 0;
      for (double& weight : weights) sum += weight = std::exp(weight - top);
      double* result = &out[head * size];
      for (int s = 0; s < keys; ++s) {
        const float* value = &values_[offset(pages, seen[s], kv_head)];
        const double probability = weights[s] / sum;
        for (int i = 0; i < size; ++i) result[i] += probability * value[i];
      }
      for (int i = 0; shape_.gated && i < size; ++i) result[i] /= 1 + std::exp(-given[size + i]);
    }
    return out;
  }

 private:
  size_t offset(std::span<const int32_t> pages, int position, int head) const {
    const size_t token =
        size_t{kPageTokens} * pages[position / kPageTokens] + position % kPageTokens;
    return (token * shape_.kv_heads + head) * shape_.head_size;
  }

  std::vector<double> prepared(const float* head, const Norm& norm, int position) const {
    std::vector<double> x = turned_head({head, head + shape_.head_size}, norm, spec_, position);
    if (shape_.format == KvFormat::kK3V8) hadamard::rotate(std::span(x).first<hadamard::kSize>());
    return x;
  }

  void round_into(const std::vector<double>& x, float* stored) const {
    const auto to_f16 = [](double value) {
      return f16_to_float(float_to_f16(static_cast<float>(std::clamp(value, -65504.0, 65504.0))));
    };
    if (shape_.format == KvFormat::kF16) {
      std::ranges::transform(x, stored, to_f16);
      return;
    }
    for (size_t first = 0; first < x.size(); first += kKvGroup) {
      double largest = 0;
      for (size_t i = first; i < first + kKvGroup; ++i) largest = std::max(largest, std::abs(x[i]));
      const float scale = to_f16(largest / 127);
      for (size_t i = first; i < first + kKvGroup; ++i) {
        const float code = scale == 0 ? 0 : std::nearbyint(static_cast<float>(x[i]) / scale);
        stored[i] = scale * std::clamp(code, -127.0F, 127.0F);
      }
    }
  }

  AttentionSpec spec_;
  AttentionShape shape_;
  IndexerReference indexer_;
  std::vector<float> keys_;
  std::vector<float> values_;
};

// Overlapping runs of one pool of normal values, which is much quicker than drawing each.
inline std::vector<float> attention_rows(Random& random, const AttentionShape& shape, int rows) {
  constexpr int kPool = 1 << 20;
  static const std::vector<float> pool = [] {
    Random pool_random(1);
    return normal_values(pool_random, kPool);
  }();
  const int width = shape.input_width();
  std::vector<float> values;
  values.reserve(static_cast<size_t>(rows) * width);
  for (int row = 0; row < rows; ++row) {
    const float* first = &pool[random() % (kPool - width)];
    values.insert(values.end(), first, first + width);
  }
  return values;
}

// For what a back end's operands lose of each row, which is no fault of the attention.
inline std::vector<double> operand_allowances(Operand& operand,
                                              std::span<const std::vector<double>> rows) {
  std::vector<float> values;
  for (const std::vector<double>& row : rows) values.insert(values.end(), row.begin(), row.end());
  operand.write(values);
  values = operand.read(static_cast<int>(rows.size()));
  std::vector<double> allowances;
  for (const std::vector<double>& row : rows) {
    const double error =
        relative_error(std::span(values).subspan(allowances.size() * row.size(), row.size()), row);
    EXPECT_LT(error, 0.02);
    allowances.push_back(1.25 * error);
  }
  return allowances;
}

inline double operand_allowance(Operand& operand, const std::vector<double>& row) {
  return operand_allowances(operand, {&row, 1})[0];
}

}  // namespace lockstep::testing
