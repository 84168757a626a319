// The host's part of an NgramLookup, which is all of it but the last copy.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "base/thread_pool.h"
#include "ops/ngram.h"

namespace lockstep {

class NgramGatherer {
 public:
  NgramGatherer(const NgramLookupSpec& spec, const Capacity& capacity);

  // Moves the step's slots on, and writes the values of its row r at out + r x pitch.
  void gather(const Step& step, ThreadPool& pool, float* out, size_t pitch);

  // In host memory.
  Region region(int slot) const { return std::as_writable_bytes(std::span(windows(slot), 1)); }
  // What it held after one of a prompt's rows in the last step.
  std::span<const std::byte> region_after(int row) const {
    return std::as_bytes(std::span(rows_[row]));
  }

 private:
  using Window = std::array<Token, NgramShape::kMaxLength>;  // y_0, y_1, ...

  struct TableRow {
    const Tensor& part;
    int64_t index;
  };

  // After the slot's committed rows, and then after each draft of its last step.
  Window* windows(int slot) const { return &windows_[slot * kMaxTreeRows]; }
  void advance(const Lane& lane, std::span<const Token> tokens);
  TableRow find(const Window& window, int head) const;

  NgramLookupSpec spec_;
  std::vector<int64_t> first_rows_;  // of each part of the table
  std::unique_ptr<Window[]> windows_;
  std::vector<Window> rows_;   // of the step
  std::vector<float> blocks_;  // room for one row of the table, for each task
};

}  // namespace lockstep
