#include "base/thread_pool.h"

#include <sched.h>

#include <chrono>

namespace lockstep {
namespace {

int usable_cores() {
  cpu_set_t allowed;
  return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
}

// Returns the counter's first value other than `old`. Yielding keeps a busy machine moving.
uint32_t await_change(const std::atomic<uint32_t>& counter, uint32_t old) {
  constexpr int kLoadsPerYield = 2000;
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(1);
  do {
    for (int i = 0; i < kLoadsPerYield; ++i) {
      if (const uint32_t now = counter.load(std::memory_order_acquire); now != old) return now;
    }
    std::this_thread::yield();
  } while (std::chrono::steady_clock::now() < deadline);
  counter.wait(old);
  return counter.load();
}

}  // namespace

ThreadPool::ThreadPool(int threads) {
  if (threads == 0) threads = usable_cores();
  for (int thread = 1; thread < threads; ++thread) {
    workers_.emplace_back([this, thread] { work(thread); });
  }
}

ThreadPool::~ThreadPool() {
  call_ = nullptr;
  ++started_;
  started_.notify_all();
}

void ThreadPool::run(int64_t count, const void* body, Call call) {
  if (count <= 1 || workers_.empty()) {
    for (int64_t index = 0; index < count; ++index) call(body, index, 0);
    return;
  }
  count_ = count;
  body_ = body;
  call_ = call;
  next_.store(0, std::memory_order_relaxed);
  finished_.store(0, std::memory_order_relaxed);
  ++started_;
  started_.notify_all();
  drain(0);
  for (uint32_t done = 0; done < workers_.size();) done = await_change(finished_, done);
}

void ThreadPool::drain(int thread) {
  while (true) {
    const int64_t index = next_.fetch_add(1, std::memory_order_relaxed);
    if (index >= count_) return;
    call_(body_, index, thread);
  }
}

void ThreadPool::work(int thread) {
  for (uint32_t seen = 0;;) {
    seen = await_change(started_, seen);
    if (call_ == nullptr) return;
    drain(thread);
    ++finished_;
    finished_.notify_one();
  }
}

}  // namespace lockstep
