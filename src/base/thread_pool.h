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

  static int usable_cores();

  int size() const { return static_cast<int>(workers_.size()) + 1; }

  // Calls body(index, thread) for each index below `count`, with thread below size(), and returns
  // when all are done. One loop runs at a time, and the body must not throw. Each thread starts
  // on its own run of consecutive indices, then helps with the others'.
  template <class Body>
  void for_each(int64_t count, const Body& body) {
    run(count, &body, [](const void* erased, int64_t index, int thread) {
      (*static_cast<const Body*>(erased))(index, thread);
    });
  }

 private:
  using Call = void (*)(const void*, int64_t, int);

  struct alignas(64) Share {
    std::atomic<int64_t> next{0};
    int64_t end = 0;
  };

  void run(int64_t count, const void* body, Call call);
  bool join_loop();
  void drain(int thread);
  void work(int thread);

  std::vector<Share> shares_;
  const void* body_ = nullptr;
  Call call_ = nullptr;
  std::atomic<bool> stopping_{false};
  alignas(64) std::atomic<uint32_t> started_{0};  // loops
  // The workers in this loop, and a flag while more may join. A loop never waits for a worker that
  // is asleep or has lost its core.
  std::atomic<uint32_t> members_{0};
  std::vector<std::jthread> workers_;
};

}  // namespace lockstep
