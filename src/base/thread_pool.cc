#include "base/thread_pool.h"

#include <sched.h>

#include <chrono>

namespace lockstep {
namespace {

constexpr uint32_t kOpen = 1U << 31;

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

int ThreadPool::usable_cores() {
  cpu_set_t allowed;
  return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
}

ThreadPool::ThreadPool(int threads) : shares_(threads > 0 ? threads : usable_cores()) {
  for (int thread = 1; thread < std::ssize(shares_); ++thread) {
    workers_.emplace_back([this, thread] { work(thread); });
  }
}

ThreadPool::~ThreadPool() {
  stopping_ = true;
  ++started_;
  started_.notify_all();
}

void ThreadPool::run(int64_t count, const void* body, Call call) {
  if (count <= 1 || workers_.empty()) {
    for (int64_t index = 0; index < count; ++index) call(body, index, 0);
    return;
  }
  body_ = body;
  call_ = call;
  for (int thread = 0; thread < size(); ++thread) {
    shares_[thread].next.store(count * thread / size(), std::memory_order_relaxed);
    shares_[thread].end = count * (thread + 1) / size();
  }
  members_.store(kOpen, std::memory_order_release);
  ++started_;
  started_.notify_all();
  drain(0);
  for (uint32_t busy = members_ -= kOpen; busy > 0;) busy = await_change(members_, busy);
}

bool ThreadPool::join_loop() {
  for (uint32_t members = members_.load(); (members & kOpen) != 0;) {
    if (members_.compare_exchange_weak(members, members + 1)) return true;
  }
  return false;
}

void ThreadPool::drain(int thread) {
  for (size_t i = 0; i < shares_.size(); ++i) {
    Share& share = shares_[(thread + i) % shares_.size()];
    while (share.next.load(std::memory_order_relaxed) < share.end) {
      const int64_t index = share.next.fetch_add(1, std::memory_order_relaxed);
      if (index < share.end) call_(body_, index, thread);
    }
  }
}

void ThreadPool::work(int thread) {
  for (uint32_t seen = 0;;) {
    seen = await_change(started_, seen);
    if (stopping_) return;
    if (!join_loop()) continue;
    drain(thread);
    if (--members_ == 0) members_.notify_one();
  }
}

}  // namespace lockstep
