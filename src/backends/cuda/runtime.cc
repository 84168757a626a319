#include "backends/cuda/runtime.h"

#include <cstring>

#include "base/error.h"
#include "base/units.h"

namespace lockstep::cuda {

void check(cudaError_t status, const char* action) {
  if (status != cudaSuccess) fail("CUDA failed to {}: {}", action, cudaGetErrorString(status));
}

void synchronize() { check(cudaStreamSynchronize(stream()), "finish its work"); }

void* allocate_device(size_t bytes, int fill) {
  if (bytes == 0) return nullptr;
  void* data = nullptr;
  const cudaError_t status = cudaMalloc(&data, bytes);
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    fail("the GPU has no room for another {}", format_bytes(bytes));
  }
  check(status, "allocate memory");
  check(cudaMemsetAsync(data, fill, bytes, stream()), "clear memory");
  synchronize();
  return data;
}

void* allocate_pinned(size_t bytes) {
  if (bytes == 0) return nullptr;
  void* data = nullptr;
  check(cudaMallocHost(&data, bytes), "pin host memory");
  return std::memset(data, 0, bytes);
}

void copy(void* to, const void* from, size_t bytes) {
  if (bytes == 0) return;
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream()), "copy memory");
  synchronize();
}

}  // namespace lockstep::cuda
