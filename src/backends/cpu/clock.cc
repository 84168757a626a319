#include <array>
#include <chrono>

#include "backends/cpu/ops.h"

namespace lockstep::cpu {
namespace {

class HostClock final : public HostOp<Clock> {
 public:
  using HostOp::HostOp;

  void mark(int index) override { marks_[index] = std::chrono::steady_clock::now(); }
  double seconds(int from, int to) const override {
    return std::chrono::duration<double>(marks_[to] - marks_[from]).count();
  }

 private:
  std::array<std::chrono::steady_clock::time_point, kMarks> marks_;
};

}  // namespace

std::unique_ptr<Clock> make_clock(Context& context) { return std::make_unique<HostClock>(context); }

}  // namespace lockstep::cpu
