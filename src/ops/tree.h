// The shape of the rows that a lane brings to be verified. All of it is constexpr, for kernels.
#pragma once

#include <bit>
#include <cstdint>

namespace lockstep {

inline constexpr int kMaxDrafts = 15;
inline constexpr int kMaxTreeRows = kMaxDrafts + 1;

// Some rows of one lane: bit i stands for row i.
using RowSet = uint32_t;

// A parent for each row but the first, which is the root. A parent comes before its children, so
// the rows of a path, in order, are the bits of a RowSet from the lowest. The default is a chain.
class Tree {
 public:
  constexpr int parent(int row) const { return static_cast<int>(parents_ >> 4 * row & 15); }
  constexpr void set_parent(int row, int parent) {
    parents_ = (parents_ & ~(uint64_t{15} << 4 * row)) | static_cast<uint64_t>(parent) << 4 * row;
  }

  // The row and its ancestors, without the root.
  constexpr RowSet path(int row) const {
    RowSet rows = 0;
    for (; row > 0; row = parent(row)) rows |= RowSet{1} << row;
    return rows;
  }
  constexpr int depth(int row) const {
    int steps = 0;
    for (; row > 0; row = parent(row)) ++steps;
    return steps;
  }

  // How many of the first `rows` form a chain: those whose depth is their index. A chain may be
  // longer than kMaxTreeRows.
  constexpr int trunk(int rows) const {
    for (int row = 1; row < rows && row < kMaxTreeRows; ++row) {
      if (parent(row) != row - 1) return row;
    }
    return rows;
  }

  friend constexpr bool operator==(const Tree&, const Tree&) = default;

 private:
  uint64_t parents_ = 0xEDCBA98765432100;
};

// Whether a path has rows beyond the trunk.
constexpr bool leaves_trunk(RowSet path) { return ((path + 2) & path) != 0; }

}  // namespace lockstep
