#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

namespace lockstep {

// Threads for short parallel loops. They spin briefly between loops, then sleep.
class ThreadPool {
 public:
  // The calling thread is one of `threads`. Zero takes the cores that this process may use.
  explicit ThreadPool(int threads = 0);
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  int size() const { return static_cast<int>(workers_.size()) + 1; }

  // Calls body(index, thread) for each index below `count`, with thread below size(), and returns
  // when all are done. One loop runs at a time, and the body must not throw.
  template <class Body>
  void for_each(int64_t count, const Body& body) {
    run(count, &body, [](const void* erased, int64_t index, int thread) {
      (*static_cast<const Body*>(erased))(index, thread);
    });
  }

 private:
  using Call = void (*)(const void*, int64_t, int);

  void run(int64_t count, const void* body, Call call);
  void drain(int thread);
  void work(int thread);

  int64_t count_ = 0;
  const void* body_ = nullptr;
  Call call_ = nullptr;  // null tells the workers to leave
  alignas(64) std::atomic<int64_t> next_{0};
  alignas(64) std::atomic<uint32_t> started_{0};   // loops
  alignas(64) std::atomic<uint32_t> finished_{0};  // workers, in this loop
  std::vector<std::jthread> workers_;
};

}  // namespace lockstep
