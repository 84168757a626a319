#include "engine/profile/timeline.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "base/error.h"

namespace lockstep::profile {
namespace {

using Span = Profiler::Span;

void check_counts(std::span<const NotedStep> steps, std::span<const Span> spans) {
  int64_t launched = 0;
  for (const NotedStep& step : steps) {
    for (const OpCall& call : *step.calls) launched += call.spans;
  }
  const int64_t seen = std::ranges::count(spans, false, &Span::foreign);
  if (seen != launched) {
    fail("cannot profile: the ops launched {} kernels, but the device reported {}", launched, seen);
  }
}

// Takes an op's own spans from the front, each with the foreign ones after it.
std::span<const Span> take(std::span<const Span>& spans, int own) {
  size_t count = 0;
  while (count < spans.size() && (spans[count].foreign || own-- > 0)) ++count;
  return std::exchange(spans, spans.subspan(count)).first(count);
}

TimedStep time_step(const NotedStep& noted, std::span<const Span>& spans) {
  TimedStep step{noted.start, noted.end, noted.size.rows()};
  StepSize size = noted.size;
  Phase phase = Phase::kModel;
  std::optional<int64_t> reached;  // the latest end so far
  for (const auto& [site, own] : *noted.calls) {
    if (site->derive) {
      size = (noted.size.*site->derive)();
      phase = site->phase;
    }
    TimedOp op{site, phase, site->work ? site->work(size) : Work{}};
    for (const Span& span : take(spans, own)) {
      const int64_t before = reached.value_or(span.start);
      const int64_t start = std::max(span.start, before);
      reached = std::max(span.end, start);
      if (op.end == 0) op.start = start;
      op.end = *reached;
      op.busy += op.end - start;
      op.gaps += start - before;
      if (span.kernel.empty()) continue;
      ++op.launches;
      step.kernels.push_back(span);
    }
    step.ops.push_back(op);
  }
  return step;
}

}  // namespace

std::vector<TimedStep> attribute(std::span<const NotedStep> steps, std::vector<Span> spans) {
  check_counts(steps, spans);
  std::ranges::sort(spans, {}, [](const Span& span) { return std::pair(span.start, span.end); });
  std::span<const Span> left = spans;
  take(left, 0);  // of no op
  std::vector<TimedStep> timed;
  for (const NotedStep& noted : steps) {
    TimedStep step = time_step(noted, left);
    if (noted.wanted) timed.push_back(std::move(step));
  }
  return timed;
}

}  // namespace lockstep::profile
