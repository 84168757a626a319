// What the kernels of a mixture of experts hand to one another. The shared expert is one more
// expert, after the routed ones, which every row chooses last.
//
// A row's choices are its terms. Sorted by expert, each term has a place, and an expert's places
// are cut into runs. No result depends on which place or run a term gets.
#pragma once

#include <cuda_fp16.h>

#include <cstddef>

namespace lockstep::cuda {

// Rows of values as OperandView::narrow() makes them. Unlike an operand's, a row is contiguous,
// and so is cheap to gather.
struct HalfRows {
  static constexpr int kGroup = 128;
  static constexpr int kPiece = 8;  // values in 16 bytes

  half* data;
  int pitch;  // whole groups

  // Thread t of a quad multiplies a group's columns from 32t on. Its piece j lies at 4j + t.
  __device__ static int place_of(int column) {
    return (column & ~0x78) | (column >> 3 & 3) << 5 | (column >> 5 & 3) << 3;
  }
  __device__ half* at(int row, int column) const {
    return data + size_t(row) * pitch + place_of(column);
  }
  __device__ uint4* pieces(int row) const { return reinterpret_cast<uint4*>(at(row, 0)); }
};

struct alignas(16) TermPlace {
  int row, term;
  float scale;   // of the row's input
  float weight;  // of the term
};

struct alignas(16) ExpertRun {
  int expert, first_place;
  int places;  // zero in the runs that a step has no use for
};

struct ExpertsPlan {
  int shared_expert;  // its index
  int width;
  int row_terms;
  int run_places;  // at most
  int run_count;   // the most that a step of these bounds can need
  ExpertRun* runs;
  TermPlace* places;
  HalfRows inputs;  // for each row
  HalfRows hidden;  // for each place
  float* terms;     // [row][choice][width], each times its weight

  __device__ float* term(int index) const { return terms + size_t(index) * width; }
};

}  // namespace lockstep::cuda
