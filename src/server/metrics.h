// What the server counts, and its form for Prometheus.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "engine/memory_plan.h"
#include "engine/stats.h"

namespace lockstep::server {

// Any thread may use it.
class Metrics {
 public:
  using Seconds = std::chrono::duration<double>;

  explicit Metrics(const MemoryPlan& plan);

  // `route` becomes a label: it must outlive this, and never come from a client.
  void count_request(std::string_view route, int status);
  void observe_first_token(Seconds since_queued);
  void observe_later_token(Seconds since_previous);

  // In the text exposition format, version 0.0.4.
  std::string text(const EngineStats& engine) const;

 private:
  struct Histogram {
    void observe(Seconds value);
    std::string text(std::string_view name, std::string_view help) const;

    std::vector<double> bounds;
    std::vector<uint64_t> counts = std::vector<uint64_t>(bounds.size() + 1);
    double sum = 0;
  };

  MemoryPlan plan_;
  mutable std::mutex mutex_;
  std::map<std::pair<std::string_view, int>, uint64_t> requests_;
  Histogram first_token_;
  Histogram later_token_;
};

}  // namespace lockstep::server
