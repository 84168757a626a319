#include "cli/doctor.h"

#include <fmt/format.h>

#include "backends/cpu/device.h"
#include "backends/cuda/device.h"
#include "base/units.h"
#include "cli/loading.h"
#include "cli/terminal.h"
#include "cli/verbs.h"
#include "doctor/advice.h"
#include "doctor/examination.h"

namespace lockstep::cli {
namespace {

using Table = std::vector<std::vector<std::string>>;
using Result = doctor::Finding::Result;

std::string gpu_text(const cuda::Gpu& gpu) {
  std::string text =
      fmt::format("{}, sm_{}, {}", gpu.name, gpu.capability, format_bytes(gpu.memory_bytes));
  if (gpu.card.architecture == 0) return text;
  return fmt::format("{}, {} multiprocessors, {} shared in a block, kernels for {}", text,
                     gpu.card.multiprocessors, format_bytes(gpu.card.shared_bytes),
                     kernels_name(gpu.card));
}

Table machine_table(const DoctorReport& report) {
  const cuda::Installation& found = report.installation;
  const bool cuda = found.toolkit > 0;
  Table table{{"build",
               fmt::format("lockstep {}, {}", LOCKSTEP_VERSION,
                           cuda ? fmt::format("CUDA {} for {}", doctor::version_name(found.toolkit),
                                              found.architectures)
                                : "without CUDA")}};
  if (found.driver > 0)
    table.push_back({"driver", "for CUDA " + doctor::version_name(found.driver)});
  if (found.gpu) table.push_back({"GPU", gpu_text(*found.gpu)});
  if (found.obstacle) table.push_back({found.gpu ? "not usable" : "no GPU", *found.obstacle});
  table.push_back(
      {"device", fmt::format("{}, {} free", report.device, format_bytes(report.free_bytes))});
  return table;
}

void print_report(const DoctorReport& report) {
  print_table(machine_table(report), "<<");
  Table routes{{"route", "result", "detail"}};
  for (const doctor::Finding& finding : report.findings) {
    routes.push_back({finding.route, std::string(result_name(finding.result)), finding.detail});
  }
  print("\n");
  print_table(routes, "<<<");
  if (!report.advice.empty()) print("\n");
  for (const std::string& line : report.advice) print_table({{"advice", line}}, "<<");
}

void judge(const Settings& settings, DoctorReport& report) {
  const cuda::Installation& found = report.installation;
  const bool wants_gpu = settings.device != DeviceKind::kCpu;
  if (const auto advice = doctor::gpu_advice(found); advice && wants_gpu) {
    report.advice.push_back(*advice);
  }
  if (found.obstacle && wants_gpu &&
      (settings.device == DeviceKind::kCuda || doctor::wastes_gpu(found))) {
    report.failures.push_back("cannot use CUDA: " + *found.obstacle);
  }
  for (const doctor::Finding& finding : report.findings) {
    if (finding.result == Result::kFailed) report.failures.push_back(finding.route + " failed");
  }
  if (const auto advice = doctor::route_advice(report.findings, settings.disabled_routes,
                                               wants_gpu && !found.obstacle)) {
    report.advice.push_back(*advice);
  }
}

}  // namespace

std::string_view result_name(Result result) {
  if (result == Result::kUnused) return "unused";
  return result == Result::kPassed ? "passed" : "failed";
}

std::string kernels_name(const cuda::Card& card) {
  return fmt::format("sm_{}{}", card.architecture / 10, card.hopper ? "a" : "");
}

// Where CUDA is asked for but cannot be used, the CPU is examined all the same.
Exit doctor(const Settings& settings) {
  const doctor::Subject subject{
      [&](const DeviceOptions& options) {
        return uses_gpu(settings) ? cuda::open_device(options) : cpu::open_device(options);
      },
      {.threads = settings.threads, .routes_off = settings.disabled_routes}};
  StatusLine status(settings);
  status.show("checking the routes");
  const std::vector<doctor::Finding> findings = doctor::examine(subject);  // before CUDA is used
  status.clear();

  const std::unique_ptr<Device> device = subject.open(subject.options);
  DoctorReport report{.installation = cuda::survey(),
                      .device = device->name(),
                      .free_bytes = device->free_memory(),
                      .findings = doctor::findings_for(device->routes(), findings)};
  judge(settings, report);
  if (settings.json) {
    print_json(report);
  } else {
    print_report(report);
  }
  if (!report.failures.empty()) fail("{}", fmt::join(report.failures, "; "));
  return Exit::kSuccess;
}

}  // namespace lockstep::cli
