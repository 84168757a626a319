#include "engine/profile/trace.h"

#include <cxxabi.h>
#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <string>
#include <utility>

namespace lockstep::profile {
namespace {

// Slices on one track may not overlap, so kernels take as many tracks as they need.
enum Track { kSteps = 1, kPhases, kOps, kFirstKernels };

std::string json_string(std::string_view text) {
  std::string json = "\"";
  for (const unsigned char byte : text) {
    if (byte < ' ' || byte > '~' || byte == '"' || byte == '\\') {
      json += fmt::format("\\u{:04x}", byte);
    } else {
      json += static_cast<char>(byte);
    }
  }
  return json + '"';
}

// Without what our kernels' names share, and without the parameters.
std::string kernel_name(std::string_view symbol) {
  std::string name(symbol);
  const std::unique_ptr<char, decltype(&std::free)> plain(
      abi::__cxa_demangle(name.c_str(), nullptr, nullptr, nullptr), std::free);
  if (!plain) return name;
  name = plain.get();
  for (const std::string_view noise : {"void ", "lockstep::cuda::", "(anonymous namespace)::"}) {
    for (size_t at = 0; (at = name.find(noise, at)) != std::string::npos;) {
      name.erase(at, noise.size());
    }
  }
  int depth = 0;
  const auto parameters = std::ranges::find_if(name, [&](char letter) {
    depth += (letter == '<') - (letter == '>');
    return depth == 0 && letter == '(';
  });
  return {name.begin(), parameters};
}

// The events of one timeline. Each but the first begins with a comma.
class Events {
 public:
  Events(int process, int64_t origin, std::string_view title)
      : process_(process),
        origin_(origin),
        text_(fmt::format(R"({{"ph":"M","pid":{},"name":"process_name","args":{{"name":{}}}}})",
                          process, json_string(title))) {
    name_track(kSteps, "steps");
    name_track(kPhases, "phases");
    name_track(kOps, "ops");
  }

  std::string take() { return std::exchange(text_, {}); }

  void add(const TimedStep& step) {
    slice(kSteps, "step", step.start, step.end, fmt::format(R"("rows":{})", step.rows));
    std::map<Phase, std::pair<int64_t, int64_t>> phases;
    for (const TimedOp& op : step.ops) {
      if (op.start == op.end) continue;
      phases.try_emplace(op.phase, op.start, 0).first->second.second = op.end;
      slice(kOps, op.site->op, op.start, op.end,
            fmt::format(R"("shape":{},"route":{},"launches":{},"bytes":{:.0f},"flops":{:.0f})",
                        json_string(op.site->shape), json_string(op.site->route), op.launches,
                        op.work.bytes, op.work.flops));
    }
    for (const auto& [phase, time] : phases) {
      slice(kPhases, phase_name(phase), time.first, time.second);
    }
    for (const Profiler::Span& span : step.kernels) {
      std::string& name = kernel_names_[span.kernel];
      if (name.empty()) name = kernel_name(span.kernel);
      slice(take_track(span), name, span.start, span.end);
    }
  }

  void add(const SensorReading& reading) {
    if (reading.megahertz) counter("clock", "MHz", reading.time, *reading.megahertz);
    if (reading.watts) counter("power", "W", reading.time, *reading.watts);
  }

 private:
  int take_track(const Profiler::Span& span) {
    const auto free =
        std::ranges::find_if(kernel_ends_, [&](int64_t end) { return end <= span.start; });
    const int index = static_cast<int>(free - kernel_ends_.begin());
    if (free == kernel_ends_.end()) {
      kernel_ends_.emplace_back();
      name_track(kFirstKernels + index, "kernels");
    }
    kernel_ends_[index] = span.end;
    return kFirstKernels + index;
  }

  // As on Linux, no two processes have a thread of the same number.
  int thread_of(int track) const { return 1000 * process_ + track; }

  void name_track(int track, const char* name) {
    event('M', "thread_name", fmt::format(R"("tid":{})", thread_of(track)),
          fmt::format(R"("name":"{}")", name));
  }

  void slice(int track, std::string_view name, int64_t start, int64_t end,
             std::string_view arguments = {}) {
    event('X', name,
          fmt::format(R"("tid":{},"ts":{:.3f},"dur":{:.3f})", thread_of(track),
                      1e-3 * (start - origin_), 1e-3 * (end - start)),
          arguments);
  }

  void counter(const char* name, const char* unit, int64_t time, double value) {
    event('C', name, fmt::format(R"("ts":{:.3f})", 1e-3 * (time - origin_)),
          fmt::format(R"("{}":{:.1f})", unit, value));
  }

  void event(char kind, std::string_view name, std::string_view place, std::string_view arguments) {
    text_ += ",\n";
    text_ += fmt::format(R"({{"ph":"{}","pid":{},"name":{},{},"args":{{{}}}}})", kind, process_,
                         json_string(name), place, arguments);
  }

  int process_;
  int64_t origin_;
  std::string text_;
  std::vector<int64_t> kernel_ends_;  // of each track's last
  std::map<std::string_view, std::string> kernel_names_;
};

}  // namespace

TraceFile::TraceFile(std::filesystem::path path) : file_(std::move(path)) {
  write("{\"displayTimeUnit\":\"ns\",\"traceEvents\":[\n");
}

void TraceFile::add(std::string_view title, const Timeline& timeline) {
  if (timelines_ > 0) write(",\n");
  Events events(++timelines_, origin_, title);
  for (const TimedStep& step : timeline.steps) {
    events.add(step);
    write(events.take());
  }
  for (const SensorReading& reading : timeline.readings) events.add(reading);
  write(events.take());
}

void TraceFile::publish() {
  write("\n]}\n");
  file_.publish(true);
}

}  // namespace lockstep::profile
