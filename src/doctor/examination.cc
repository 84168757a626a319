#include "doctor/examination.h"

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstring>

#include "base/error.h"

namespace lockstep::doctor {
namespace {

using Result = Finding::Result;

// For one check, which may have to wait while the driver compiles PTX.
constexpr unsigned kPatienceSeconds = 300;

// A Finding, in memory that a child shares with its parent.
struct Note {
  Result result;
  std::optional<double> difference;
  double tolerance;
  std::array<char, 512> detail;
  bool written;
};

std::shared_ptr<Note[]> shared_notes(size_t count) {
  const size_t bytes = count * sizeof(Note);
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) fail("cannot map memory for the checks: {}", std::strerror(errno));
  return {static_cast<Note*>(memory), [bytes](Note* notes) { munmap(notes, bytes); }};
}

// Goes on from the findings so far, up to the first failure.
[[noreturn]] void work(const Subject& subject, std::span<const std::string_view> routes,
                       std::vector<Finding> findings, Note* notes) noexcept {
  std::signal(SIGALRM, SIG_DFL);
  for (size_t i = findings.size(); i < routes.size(); ++i) {
    alarm(kPatienceSeconds);
    const Finding& finding = findings.emplace_back(check_route(subject, routes[i], findings));
    Note& note = notes[i] = {finding.result, finding.difference, finding.tolerance};
    finding.detail.copy(note.detail.data(), note.detail.size() - 1);
    note.written = true;
    if (finding.result == Result::kFailed) break;
  }
  _exit(0);
}

std::string cause_of(int status) {
  if (!WIFSIGNALED(status)) return "it ended the program";
  if (WTERMSIG(status) == SIGALRM) return fmt::format("it hung for {} s", kPatienceSeconds);
  return fmt::format("it crashed: {}", strsignal(WTERMSIG(status)));
}

}  // namespace

std::vector<Finding> examine(const Subject& subject) {
  const std::vector<std::string_view> routes = checked_routes();
  const std::shared_ptr<Note[]> shared = shared_notes(routes.size());
  Note* notes = shared.get();
  std::vector<Finding> findings;
  while (findings.size() < routes.size()) {
    const pid_t child = fork();
    if (child < 0) fail("cannot start a process for the checks: {}", std::strerror(errno));
    if (child == 0) work(subject, routes, findings, notes);
    int status = 0;
    while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
    }

    for (size_t i = findings.size(); i < routes.size(); ++i) {
      const Note& note = notes[i];
      findings.push_back({std::string(routes[i]), note.written ? note.result : Result::kFailed,
                          note.difference, note.tolerance,
                          note.written ? note.detail.data() : cause_of(status)});
      if (findings.back().result == Result::kFailed) break;
    }
  }
  return findings;
}

std::vector<Finding> findings_for(std::span<const RouteInfo> routes,
                                  std::span<const Finding> findings) {
  const auto find = [&](std::string_view name) -> Finding {
    const auto found = std::ranges::find(findings, name, &Finding::route);
    if (found != findings.end()) return *found;
    return {.route = std::string(name), .result = Result::kFailed, .detail = "it has no check"};
  };
  std::vector<Finding> chosen{find(kPortable)};
  for (const RouteInfo& route : routes) chosen.push_back(find(route.name));
  return chosen;
}

}  // namespace lockstep::doctor
