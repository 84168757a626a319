// The CUDA runtime with errors as exceptions and memory that frees itself.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

namespace lockstep::cuda {

// Fails with "CUDA failed to <action>: <cause>".
void check(cudaError_t status, const char* action);

// All work, copies included, goes through the calling thread's own stream.
inline cudaStream_t stream() { return cudaStreamPerThread; }
void synchronize();

void* allocate_device(size_t bytes, int fill);
void* allocate_pinned(size_t bytes);
// Between any two kinds of memory. Returns when it is done.
void copy(void* to, const void* from, size_t bytes);

// An array in device memory, every byte of which starts as `fill`.
template <class T>
class DeviceArray {
 public:
  DeviceArray() = default;
  explicit DeviceArray(size_t size, int fill = 0)
      : data_(static_cast<T*>(allocate_device(size * sizeof(T), fill))), size_(size) {}
  explicit DeviceArray(std::span<const T> values) : DeviceArray(values.size()) { upload(values); }

  T* data() const { return data_.get(); }  // null when empty
  size_t size() const { return size_; }

  void upload(std::span<const T> values, size_t first = 0) {
    copy(data() + first, values.data(), values.size_bytes());
  }
  std::vector<T> download(size_t count) const {
    std::vector<T> values(count);
    copy(values.data(), data(), count * sizeof(T));
    return values;
  }

 private:
  struct Free {
    void operator()(T* data) const { cudaFree(data); }
  };
  std::unique_ptr<T, Free> data_;
  size_t size_ = 0;
};

// A zeroed array in host memory, which kernels can reach at the same address.
template <class T>
class PinnedArray {
 public:
  explicit PinnedArray(size_t size)
      : data_(static_cast<T*>(allocate_pinned(size * sizeof(T)))), size_(size) {}

  T* data() const { return data_.get(); }
  std::span<T> span() const { return {data(), size_}; }

 private:
  struct Free {
    void operator()(T* data) const { cudaFreeHost(data); }
  };
  std::unique_ptr<T, Free> data_;
  size_t size_;
};

}  // namespace lockstep::cuda
