#include "backends/cuda/program.h"

#include <map>

namespace lockstep::cuda {
namespace {

template <auto kDestroy>
struct Destroy {
  void operator()(auto* handle) const { kDestroy(handle); }
};
using Graph = std::unique_ptr<CUgraph_st, Destroy<cudaGraphDestroy>>;
using Executable = std::unique_ptr<CUgraphExec_st, Destroy<cudaGraphExecDestroy>>;

Graph end_capture() {
  cudaGraph_t graph = nullptr;
  cudaStreamEndCapture(stream(), &graph);
  return Graph(graph);
}

// Decode steps are replayed from a graph for each StepBounds. Steps with prompt chunks come in too
// many sizes to keep, and last long enough for the host to stay ahead of them.
class GraphProgram final : public Program {
 public:
  GraphProgram(Context& context, Pass pass) : context_(context), pass_(std::move(pass)) {}

  void run(const Step& step) override {
    context_.begin(step);
    if (context_.bounds().single_rows && context_.routes().admits(Route::kGraphs)) {
      replay(step);
    } else {
      pass_(step);
    }
    synchronize();
  }

 private:
  struct Recording {
    Executable executable;
    int launches;
  };

  void replay(const Step& step) {
    auto found = recordings_.find(context_.bounds());
    if (found == recordings_.end()) {
      found = recordings_.emplace(context_.bounds(), record(step)).first;
    }
    check(cudaGraphLaunch(found->second.executable.get(), stream()), "launch a graph");
    context_.set_launches(found->second.launches);
  }

  Recording record(const Step& step) {
    check(cudaStreamBeginCapture(stream(), cudaStreamCaptureModeThreadLocal), "record a graph");
    try {
      pass_(step);
    } catch (...) {
      end_capture();
      throw;
    }
    const Graph graph = end_capture();
    cudaGraphExec_t executable = nullptr;
    check(cudaGraphInstantiate(&executable, graph.get(), 0), "build a graph");
    return {Executable(executable), context_.launches()};
  }

  Context& context_;
  Pass pass_;
  std::map<StepBounds, Recording> recordings_;
};

}  // namespace

std::unique_ptr<Program> make_program(Context& context, Program::Pass pass) {
  return std::make_unique<GraphProgram>(context, std::move(pass));
}

}  // namespace lockstep::cuda
