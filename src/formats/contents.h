// What a reader makes of a model's files. Tensors are recipes, so that opening reads headers only
// and a load holds one converted tensor at a time.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "formats/metadata.h"
#include "formats/tensor.h"

namespace lockstep {

struct LazyTensor {
  TensorInfo info;
  std::function<Tensor()> read;
};

using LazyTensors = std::map<std::string, LazyTensor, std::less<>>;

struct Contents {
  Metadata metadata;
  LazyTensors tensors;
};

template <class T>
Tensor make_tensor(const TensorInfo& info, std::vector<T> storage) {
  const auto owner = std::make_shared<const std::vector<T>>(std::move(storage));
  return {info, std::as_bytes(std::span(*owner)), owner};
}

// The tensor as it is, without a copy.
LazyTensor unchanged(const Tensor& tensor);

// The values in F32, each passed through `change` if there is one.
LazyTensor as_f32(const LazyTensor& tensor, float (*change)(float) = nullptr);

// A view of some rows.
Tensor rows_of(const Tensor& tensor, int64_t first, int64_t count);

// Of every `period` rows, the `count` from `first` on.
LazyTensor strided_rows(const LazyTensor& tensor, int64_t first, int64_t count, int64_t period);

// The rows of tensors of one type and shape, one tensor after another.
LazyTensor stacked(std::vector<LazyTensor> parts);

enum class Axis { kRows, kColumns };

// Cuts an axis into pieces of `piece` rows or columns, and fills place i with piece source(i).
// Only a plain type's columns can move.
LazyTensor reordered(const LazyTensor& tensor, Axis axis, int64_t piece,
                     const std::function<int64_t(int64_t)>& source);

}  // namespace lockstep
