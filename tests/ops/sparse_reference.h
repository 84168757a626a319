// The indexer of ops/attention.h in FP64.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <span>

#include "ops/attention.h"

namespace lockstep::testing {

// R_p Norm(x)
inline std::vector<double> turned_head(std::vector<double> x, const Norm& norm,
                                       const AttentionSpec& spec, int position) {
  if (!norm.gain.empty()) {
    const double mean = std::inner_product(x.begin(), x.end(), x.begin(), 0.0) / x.size();
    for (size_t i = 0; i < x.size(); ++i) x[i] *= norm.gain[i] / std::sqrt(mean + norm.epsilon);
  }
  const size_t pairs = spec.frequencies.size();
  for (size_t i = 0; i < pairs; ++i) {
    const double angle = static_cast<float>(position) * spec.frequencies[i];
    const double first = x[i];
    x[i] = first * std::cos(angle) - x[i + pairs] * std::sin(angle);
    x[i + pairs] = x[i + pairs] * std::cos(angle) + first * std::sin(angle);
  }
  for (size_t i = 0; i < 2 * pairs; ++i) x[i] *= spec.rotation_gain;
  return x;
}

// Without an indexer in the shape, a row sees every position.
class IndexerReference {
 public:
  IndexerReference(AttentionSpec spec, int pages)
      : spec_(std::move(spec)),
        shape_(spec_.shape.indexer),
        first_(spec_.shape.input_width() - shape_.input_width()),
        raw_(size_t{kPageTokens} * pages * shape_.head_size),
        pooled_(shape_.heads > 0 ? kPageTokens / kIndexBlock * pages : 0) {}

  void store(const float* row, int position, std::span<const int32_t> pages) {
    if (shape_.heads == 0) return;
    const int size = shape_.head_size;
    const size_t token = token_of(position, pages);
    std::copy_n(row + first_ + shape_.heads * size, size, &raw_[token * size]);
    if ((position + 1) % kIndexBlock != 0) return;
    std::vector<double> mean(size);
    for (int back = 0; back < kIndexBlock; ++back) {
      for (int i = 0; i < size; ++i) mean[i] += raw_[(token - back) * size + i] / kIndexBlock;
    }
    pooled_[token / kIndexBlock] =
        turned_head(mean, spec_.index_key_norm, spec_, position + 1 - kIndexBlock);
  }

  // A block that FP16 and FP64 pick differently would outweigh every other error. This changes a
  // stored row's index queries until no choice is close; the op must get the changed row.
  void avoid_close_picks(float* row, int position, std::span<const int32_t> pages) const {
    const std::span queries(row + first_, shape_.heads * shape_.head_size);
    std::mt19937 random(position);
    for (int tries = 0; !is_clear(ranked(row, position, pages)); ++tries) {
      ASSERT_LT(tries, 1000) << "too many blocks score alike";
      std::ranges::shuffle(queries, random);
    }
  }

  // Of the positions up to `last`.
  std::vector<int> seen(const float* row, int last, std::span<const int32_t> pages) const {
    const std::vector<Block> blocks = ranked(row, last, pages);
    std::vector<bool> dropped(last / kIndexBlock + 1);
    for (size_t i = shape_.blocks; i < blocks.size(); ++i) dropped[blocks[i].index] = true;
    std::vector<int> positions;
    for (int s = 0; s <= last; ++s) {
      if (!dropped[s / kIndexBlock]) positions.push_back(s);
    }
    return positions;
  }

 private:
  // Of a product with operands in FP16, as a share of its usual size: five deviations.
  static constexpr double kError = 2e-3;

  struct Block {
    int index;
    const std::vector<double>* key;  // a page may come many times in a test's sequence
    double score = 0, least = 0, most = 0;
  };

  static size_t token_of(int position, std::span<const int32_t> pages) {
    return size_t{kPageTokens} * pages[position / kPageTokens] + position % kPageTokens;
  }
  static double dot(const std::vector<double>& a, const std::vector<double>& b) {
    return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
  }

  // The complete blocks, best first.
  std::vector<Block> ranked(const float* row, int position, std::span<const int32_t> pages) const {
    std::vector<Block> blocks;
    for (int i = 0; shape_.heads > 0 && i < (position + 1) / kIndexBlock; ++i) {
      blocks.push_back({i, &pooled_[token_of(i * kIndexBlock, pages) / kIndexBlock]});
    }
    for (int head = 0; head < shape_.heads; ++head) {
      const float* given = row + first_ + head * shape_.head_size;
      const std::vector<double> query =
          turned_head({given, given + shape_.head_size}, spec_.index_query_norm, spec_, position);
      const double mean_square = dot(query, query) / shape_.head_size;
      for (Block& block : blocks) {
        const double product = dot(query, *block.key);
        const double error = kError * std::sqrt(mean_square * dot(*block.key, *block.key));
        block.score += std::max(product, 0.0);
        block.least += std::max(product - error, 0.0);
        block.most += std::max(product + error, 0.0);
      }
    }
    std::ranges::sort(blocks, {}, [](const Block& b) { return std::pair(-b.score, b.index); });
    return blocks;
  }

  // Exact ties are clear: those at zero, and those of one stored key.
  bool is_clear(const std::vector<Block>& blocks) const {
    for (size_t i = shape_.blocks; i < blocks.size(); ++i) {
      for (const Block& picked : std::span(blocks).first(shape_.blocks)) {
        const Block& dropped = blocks[i];
        const bool may_tie = picked.least == dropped.most || picked.key == dropped.key;
        if (may_tie ? picked.index > dropped.index : picked.least < dropped.most) return false;
      }
    }
    return true;
  }

  AttentionSpec spec_;
  IndexerShape shape_;
  int first_;  // of the indexer's inputs in a row
  std::vector<double> raw_;
  std::vector<std::vector<double>> pooled_;
};

}  // namespace lockstep::testing
