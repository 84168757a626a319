#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <future>
#include <mutex>
#include <thread>
#include <type_traits>
#include <utility>

namespace lockstep {

// A thread that does jobs in the order asked. Its destructor finishes them.
class Worker {
 public:
  Worker();

  // The future has the job's result or exception.
  template <typename Job>
  std::future<std::invoke_result_t<Job&>> post(Job job) {
    std::packaged_task<std::invoke_result_t<Job&>()> task(std::move(job));
    auto result = task.get_future();
    enqueue(std::packaged_task<void()>(std::move(task)));
    return result;
  }

 private:
  void enqueue(std::packaged_task<void()> job);
  void run(const std::stop_token& stop);

  std::mutex mutex_;
  std::condition_variable_any posted_;
  std::deque<std::packaged_task<void()>> jobs_;
  std::jthread thread_;
};

// A job that may still be running, or none.
using Pending = std::shared_future<void>;

inline bool is_over(const Pending& job) {
  return !job.valid() || job.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

// Waits for it, and forgets it unless it has failed: then every call throws.
inline void settle(Pending& job) {
  if (!job.valid()) return;
  job.get();
  job = {};
}

}  // namespace lockstep
