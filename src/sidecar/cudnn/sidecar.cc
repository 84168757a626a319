// The sidecar's side of the ABI, over cuDNN's fused attention.
#include <cstdio>
#include <exception>

#include "sidecar/cudnn/attention_graph.h"

namespace lockstep::sidecar::cudnn {
namespace {

constexpr LockstepSidecarShape kShapes[] = {LOCKSTEP_SIDECAR_SHAPES};
constexpr int64_t kWorkspaceBytes = 16 << 20;
// Earlier ones lack heads of 256 on sm_80, or have faults in this attention.
constexpr size_t kOldestCudnn = 91002;

// The engines that cuDNN proposes for a graph, the most promising first.
std::vector<Descriptor> propose_engines(const Descriptor& graph) {
  Descriptor heuristics(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
  heuristics.set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph)
      .set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_HEUR_MODE_A)
      .finalize("find an engine for attention");
  const auto results = [&](std::vector<cudnnBackendDescriptor_t>& into) {
    return heuristics.get(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR, into.size(),
                          into.data());
  };
  std::vector<Descriptor> engines;
  std::vector<cudnnBackendDescriptor_t> raw;
  for (int64_t left = results(raw); left > 0; --left) {
    raw.push_back(engines.emplace_back(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR).raw());
  }
  if (!raw.empty()) engines.erase(engines.begin() + results(raw), engines.end());
  if (engines.empty()) check(CUDNN_STATUS_NOT_SUPPORTED, "find an engine for attention");
  return engines;
}

Descriptor compile(cudnnHandle_t handle, const Descriptor& engine) {
  Descriptor plan(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
  plan.set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, engine)
      .set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, handle)
      .finalize("compile attention");
  int64_t bytes = 0;
  plan.get(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1, &bytes);
  if (bytes > kWorkspaceBytes) {
    throw std::runtime_error("cuDNN needs a workspace of " + std::to_string(bytes) +
                             " bytes, which is more than was advertised");
  }
  return plan;
}

// If none serves, it fails as the first did.
Descriptor compile_first(cudnnHandle_t handle, const std::vector<Descriptor>& engines) {
  std::exception_ptr first_failure;
  for (const Descriptor& engine : engines) {
    try {
      return compile(handle, engine);
    } catch (const std::runtime_error&) {
      if (!first_failure) first_failure = std::current_exception();
    }
  }
  std::rethrow_exception(first_failure);
}

struct Plan {
  Plan(cudnnHandle_t handle, const LockstepSidecarShape& shape, const LockstepSidecarLimits& limits,
       bool causal)
      : graph(handle, shape, limits, causal),
        engines(propose_engines(graph.descriptor())),
        compiled(compile_first(handle, engines)) {}

  AttentionGraph graph;
  std::vector<Descriptor> engines;
  Descriptor compiled;
};

using Handle = std::unique_ptr<cudnnContext, decltype(&cudnnDestroy)>;

Handle start_cudnn() {
  if (cudnnGetVersion() < kOldestCudnn) {
    throw std::runtime_error("cuDNN is version " + std::to_string(cudnnGetVersion()) + ", and " +
                             std::to_string(kOldestCudnn) + " or newer is needed");
  }
  cudnnHandle_t handle = nullptr;
  check(cudnnCreate(&handle), "start");
  return {handle, cudnnDestroy};
}

// Two plans serve every length, so nothing is compiled once a session is open.
class Session {
 public:
  Session(const LockstepSidecarShape& shape, const LockstepSidecarLimits& limits)
      : handle_(start_cudnn()),
        causal_(handle_.get(), shape, limits, true),
        whole_(handle_.get(), shape, limits, false) {}

  void attend(const LockstepSidecarCall& call) {
    if (call.stream != stream_) {
      check(cudnnSetStream(handle_.get(), static_cast<cudaStream_t>(call.stream)), "take a stream");
      stream_ = call.stream;
    }
    Plan& plan = call.causal != 0 ? causal_ : whole_;
    check(cudnnBackendExecute(handle_.get(), plan.compiled.raw(), plan.graph.bind(call).raw()),
          "launch attention");
  }

 private:
  Handle handle_;
  Plan causal_;
  Plan whole_;
  void* stream_ = nullptr;
};

// No exception may cross the ABI.
template <class Work>
bool succeeds(char* error, const Work& work) {
  try {
    work();
    return true;
  } catch (const std::exception& failure) {
    std::snprintf(error, LOCKSTEP_SIDECAR_ERROR_BYTES, "%s", failure.what());
    return false;
  }
}

void* open(const LockstepSidecarShape* shape, const LockstepSidecarLimits* limits, char* error) {
  Session* session = nullptr;
  succeeds(error, [&] { session = new Session(*shape, *limits); });
  return session;
}

int32_t attend(void* session, const LockstepSidecarCall* call, char* error) {
  return succeeds(error, [&] { static_cast<Session*>(session)->attend(*call); }) ? 0 : 1;
}

void close(void* session) { delete static_cast<Session*>(session); }

constexpr LockstepSidecar kSidecar{"cudnn", kShapes, std::size(kShapes), kWorkspaceBytes, open,
                                   attend,  close};

}  // namespace
}  // namespace lockstep::sidecar::cudnn

int32_t lockstep_sidecar_abi() { return LOCKSTEP_SIDECAR_ABI; }
const LockstepSidecar* lockstep_sidecar() { return &lockstep::sidecar::cudnn::kSidecar; }
