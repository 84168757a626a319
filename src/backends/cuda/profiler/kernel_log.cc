#include "backends/cuda/profiler/kernel_log.h"

#include "base/error.h"

#if __has_include(<cupti_activity.h>)

#include <cupti_activity.h>

#include <cstdlib>
#include <mutex>
#include <set>
#include <string>
#include <utility>

#include "backends/cuda/profiler/library.h"

namespace lockstep::cuda {
namespace {

constexpr size_t kBufferBytes = size_t{4} << 20;
// The other kind of kernel record would run kernels one at a time.
constexpr CUpti_ActivityKind kKind = CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL;
// The record of CUDA 12. Later ones begin with it.
using KernelRecord = CUpti_ActivityKernel9;
// In the symbol of every kernel in our namespace.
constexpr std::string_view kOurs = "8lockstep4cuda";

// There is one for the process, as its callbacks take no context. It outlives CUPTI's threads.
class Cupti {
 public:
  static Cupti& instance() {
    static Cupti& cupti = *new Cupti;
    return cupti;
  }

  void start() {
    uint64_t time = 0;
    check(timestamp_(&time), "read its clock");
    const int64_t offset = Profiler::now() - static_cast<int64_t>(time);
    {
      const std::lock_guard lock(mutex_);
      offset_ = offset;
    }
    check(enable_(kKind), "start");
  }

  std::vector<Profiler::Span> stop() {
    check(disable_(kKind), "stop");
    check(flush_(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED), "hand over its records");
    const std::lock_guard lock(mutex_);
    return std::exchange(spans_, {});
  }

 private:
  Cupti() {
    library_.find(describe_, "cuptiGetResultString");
    library_.find(timestamp_, "cuptiGetTimestamp");
    library_.find(register_, "cuptiActivityRegisterCallbacks");
    library_.find(enable_, "cuptiActivityEnable");
    library_.find(disable_, "cuptiActivityDisable");
    library_.find(flush_, "cuptiActivityFlushAll");
    library_.find(next_, "cuptiActivityGetNextRecord");
    if (!library_.failure().empty()) {
      fail(
          "profiling a GPU needs {} ({}): install the CUPTI of CUDA {}, which is NVIDIA's package "
          "cuda-cupti, and put its folder in LD_LIBRARY_PATH",
          name_, library_.failure(), CUDA_VERSION / 1000);
    }
    check(register_(lend_buffer, read_buffer), "attach");
  }

  void check(CUptiResult result, const char* action) const {
    if (result == CUPTI_SUCCESS) return;
    const char* cause = "an unknown error";
    describe_(result, &cause);
    fail("CUPTI failed to {}: {}", action, cause);
  }

  // Without a buffer CUPTI drops records, which shows in their count.
  static void CUPTIAPI lend_buffer(uint8_t** buffer, size_t* size, size_t* most_records) {
    *buffer = static_cast<uint8_t*>(std::calloc(kBufferBytes, 1));
    *size = kBufferBytes;
    *most_records = 0;
  }

  // On any thread.
  static void CUPTIAPI read_buffer(CUcontext /*context*/, uint32_t /*stream*/, uint8_t* buffer,
                                   size_t /*size*/, size_t filled) {
    Cupti& self = instance();
    const std::lock_guard lock(self.mutex_);
    for (CUpti_Activity* record = nullptr; self.next_(buffer, filled, &record) == CUPTI_SUCCESS;) {
      if (record->kind == kKind) self.add(*reinterpret_cast<const KernelRecord*>(record));
    }
    std::free(buffer);
  }

  // A kernel that could not be timed has zeros, and counts as dropped.
  void add(const KernelRecord& kernel) {
    if (kernel.start == 0 || kernel.name == nullptr) return;
    const std::string_view symbol = *symbols_.emplace(kernel.name).first;
    spans_.push_back({static_cast<int64_t>(kernel.start) + offset_,
                      static_cast<int64_t>(kernel.end) + offset_, symbol,
                      symbol.find(kOurs) == std::string_view::npos});
  }

  std::string name_ = fmt::format("libcupti.so.{}", CUDA_VERSION / 1000);
  SharedLibrary library_{name_};
  decltype(&cuptiGetResultString) describe_ = nullptr;
  decltype(&cuptiGetTimestamp) timestamp_ = nullptr;
  decltype(&cuptiActivityRegisterCallbacks) register_ = nullptr;
  decltype(&cuptiActivityEnable) enable_ = nullptr;
  decltype(&cuptiActivityDisable) disable_ = nullptr;
  decltype(&cuptiActivityFlushAll) flush_ = nullptr;
  decltype(&cuptiActivityGetNextRecord) next_ = nullptr;

  std::mutex mutex_;
  int64_t offset_ = 0;  // from CUPTI's clock to ours
  std::set<std::string> symbols_;
  std::vector<Profiler::Span> spans_;
};

}  // namespace

void open_kernel_log() { Cupti::instance(); }
void start_kernel_log() { Cupti::instance().start(); }
std::vector<Profiler::Span> stop_kernel_log() { return Cupti::instance().stop(); }

}  // namespace lockstep::cuda

#else

namespace lockstep::cuda {

void open_kernel_log() {
  fail(
      "this build cannot profile a GPU: install CUPTI's headers, which are NVIDIA's package "
      "cuda-cupti-dev, and build again");
}
void start_kernel_log() {}
std::vector<Profiler::Span> stop_kernel_log() { return {}; }

}  // namespace lockstep::cuda

#endif
