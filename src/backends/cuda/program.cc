#include "backends/cuda/program.h"

#include <algorithm>
#include <map>
#include <vector>

#include "backends/cuda/profiler/ranges.h"

namespace lockstep::cuda {
namespace {

template <auto kDestroy>
struct Destroy {
  void operator()(auto* handle) const { kDestroy(handle); }
};
using Graph = std::unique_ptr<CUgraph_st, Destroy<cudaGraphDestroy>>;
using Executable = std::unique_ptr<CUgraphExec_st, Destroy<cudaGraphExecDestroy>>;

void begin_capture() {
  check(cudaStreamBeginCapture(stream(), cudaStreamCaptureModeThreadLocal), "record a graph");
}

Graph end_capture() {
  cudaGraph_t graph = nullptr;
  cudaStreamEndCapture(stream(), &graph);
  return Graph(graph);
}

Executable instantiate(const Graph& graph) {
  cudaGraphExec_t executable = nullptr;
  check(cudaGraphInstantiate(&executable, graph.get(), 0), "build a graph");
  return Executable(executable);
}

const char* name_of(const StepBounds& bounds) {
  if (bounds.prompts) return "prefill";
  return bounds.drafts || bounds.lookahead > 0 ? "round" : "decode";
}

// Rounds are replayed from a graph for each StepBounds. The first of a size is launched directly,
// and recorded while the device works on it. Steps with prompt chunks come in too many sizes to
// keep, and last long enough for the host to stay ahead of them. An interlude parts a round into
// two graphs.
class GraphProgram final : public Program {
 public:
  GraphProgram(Context& context, Pass pass) : context_(context), pass_(std::move(pass)) {}

  void run(const Step& step) override {
    context_.upload(step);
    const StepBounds& bounds = context_.given_bounds();
    const NamedRange range(name_of(bounds));
    if (const auto found = recordings_.find(bounds); found != recordings_.end()) {
      replay(found->second, step);
    } else {
      launch(step, [&](const Context::Interlude& work) { work(step); });
      if (!bounds.prompts && context_.routes().admits(Route::kGraphs)) keep(bounds, record(step));
    }
    synchronize();
  }

 private:
  static constexpr size_t kMostRecordings = 96;

  struct Part {
    Executable executable;
    Context::Interlude then;  // empty in the last
  };

  struct Recording {
    std::vector<Part> parts;
    int launches;
    uint64_t last_use;
  };

  void launch(const Step& step, std::function<void(const Context::Interlude&)> on_interlude) {
    context_.on_interlude(std::move(on_interlude));
    context_.begin_pass();
    const NamedRange phase("model");  // until DraftSteps begins another
    pass_(step);
  }

  void replay(Recording& recording, const Step& step) {
    const NamedRange range("replay");
    for (const Part& part : recording.parts) {
      check(cudaGraphLaunch(part.executable.get(), stream()), "launch a graph");
      if (part.then) part.then(step);
    }
    context_.set_launches(recording.launches);
    recording.last_use = ++uses_;
  }

  void keep(const StepBounds& bounds, Recording recording) {
    if (recordings_.size() == kMostRecordings) {
      recordings_.erase(std::ranges::min_element(
          recordings_, {}, [](const auto& each) { return each.second.last_use; }));
    }
    recordings_.emplace(bounds, std::move(recording));
  }

  Recording record(const Step& step) {
    const NamedRange range("record");
    std::vector<Part> parts;
    begin_capture();
    try {
      launch(step, [&](const Context::Interlude& work) {
        parts.push_back({instantiate(end_capture()), work});
        begin_capture();
      });
    } catch (...) {
      end_capture();
      throw;
    }
    parts.push_back({instantiate(end_capture()), nullptr});
    return {std::move(parts), context_.launches(), ++uses_};
  }

  Context& context_;
  Pass pass_;
  std::map<StepBounds, Recording> recordings_;
  uint64_t uses_ = 0;
};

}  // namespace

std::unique_ptr<Program> make_program(Context& context, Program::Pass pass) {
  return std::make_unique<GraphProgram>(context, std::move(pass));
}

}  // namespace lockstep::cuda
