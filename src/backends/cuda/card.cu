#include <algorithm>
#include <chrono>

#include "backends/cuda/card.h"
#include "backends/cuda/hopper.cuh"
#include "backends/cuda/runtime.h"
#include "ops/sampler.h"

namespace lockstep::cuda {
namespace {

__global__ void report_build(Card* card) {
#ifdef __CUDA_ARCH__
  card->architecture = __CUDA_ARCH__;
  card->hopper = LOCKSTEP_HOPPER;
#endif
}

// Zeros would draw less power than weights do.
__global__ void fill_with_noise(ulonglong2* data, size_t count) {
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    data[i] = {scramble(2 * i), scramble(2 * i + 1)};
  }
}

__global__ void read_all(ulonglong2* data, size_t count) {
  unsigned long long seen = 0;
#pragma unroll 8
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    const ulonglong2 words = data[i];
    seen ^= words.x ^ words.y;
  }
  if (seen == 1) data[0].x = seen;  // keeps the loads
}

int attribute(cudaDeviceAttr which) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, 0), "query the GPU");
  return value;
}

}  // namespace

Card probe_card() {
  const DeviceArray<Card> reported(1);
  report_build<<<1, 1, 0, stream()>>>(reported.data());
  check(cudaGetLastError(), "run this build's kernels");
  Card card = reported.download(1)[0];
  card.multiprocessors = attribute(cudaDevAttrMultiProcessorCount);
  card.shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  return card;
}

double measure_read_bandwidth(const Card& card) {
  size_t free = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "query the GPU's memory");
  const DeviceArray<ulonglong2> data(std::min(free / 2, size_t{8} << 30) / sizeof(ulonglong2));
  const int blocks = 4 * card.multiprocessors;
  fill_with_noise<<<blocks, 512, 0, stream()>>>(data.data(), data.size());

  using Clock = std::chrono::steady_clock;
  std::vector<double> seconds;
  for (const auto end = Clock::now() + std::chrono::milliseconds(500); Clock::now() < end;) {
    const auto start = Clock::now();
    read_all<<<blocks, 512, 0, stream()>>>(data.data(), data.size());
    synchronize();
    seconds.push_back(std::chrono::duration<double>(Clock::now() - start).count());
  }
  std::ranges::sort(seconds);
  return data.size() * sizeof(ulonglong2) / seconds[seconds.size() / 2];
}

}  // namespace lockstep::cuda
