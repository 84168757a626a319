// Memory from the operating system, and how much of it there is.
#pragma once

#include <cstddef>
#include <memory>

namespace lockstep::cpu {

// Page-aligned zeros, which take no memory until they are touched.
std::shared_ptr<std::byte[]> map_zeros(size_t bytes);

template <class T>
std::shared_ptr<T[]> make_buffer(size_t count) {
  return std::reinterpret_pointer_cast<T[]>(map_zeros(count * sizeof(T)));
}

// Lays buffers one after another in huge pages: many are too small to fill one alone.
class HugeArena {
 public:
  static constexpr size_t kHugePage = size_t{2} << 20;

  // What an allocation costs, with its share of the huge pages that are left part empty.
  static constexpr size_t cost(size_t bytes) { return bytes + bytes / (kChunk / kHugePage / 2); }

  // Zeros, aligned to a cache line. They may outlive the arena.
  template <class T>
  std::shared_ptr<T[]> allocate(size_t count) {
    return std::reinterpret_pointer_cast<T[]>(allocate_bytes(count * sizeof(T)));
  }

 private:
  static constexpr size_t kChunk = size_t{1} << 30;

  std::shared_ptr<std::byte[]> allocate_bytes(size_t bytes);

  std::shared_ptr<std::byte[]> chunk_;
  void* next_ = nullptr;
  size_t left_ = 0;
};

// What the system can give without swapping, within the limits of this process's control groups.
size_t available_memory();
size_t resident_memory();

}  // namespace lockstep::cpu
