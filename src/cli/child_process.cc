#include "cli/child_process.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <utility>

#include "base/error.h"
#include "base/units.h"

namespace lockstep::cli {
namespace {

constexpr size_t kMostBytes = 64 << 20;

class Pipe {
 public:
  Pipe() {
    if (pipe2(ends_, O_CLOEXEC) != 0) fail("cannot make a pipe: {}", std::strerror(errno));
  }
  ~Pipe() {
    close(ends_[0]);
    close_writer();
  }
  Pipe(const Pipe&) = delete;
  Pipe& operator=(const Pipe&) = delete;

  int reader() const { return ends_[0]; }
  int writer() const { return ends_[1]; }
  void close_writer() {
    if (ends_[1] >= 0) close(std::exchange(ends_[1], -1));
  }

 private:
  int ends_[2] = {-1, -1};
};

// The child stays in our process group, so the terminal's keys reach it and what it starts.
[[noreturn]] void become(char* const* arguments, pid_t parent, int output, int errors) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) _exit(1);
  dup2(output, STDOUT_FILENO);
  dup2(errors, STDERR_FILENO);
  if (const int nothing = open("/dev/null", O_RDONLY | O_CLOEXEC); nothing >= 0) {
    dup2(nothing, STDIN_FILENO);
  }
  execv(arguments[0], arguments);
  dprintf(STDERR_FILENO, "error: cannot run %s: %s\n", arguments[0], std::strerror(errno));
  _exit(1);
}

// False if there is too much.
bool read_both(int output, int errors, ChildResult& result) {
  std::array<pollfd, 2> pipes{{{output, POLLIN}, {errors, POLLIN}}};
  const std::array texts{&result.output, &result.errors};
  std::array<char, 1 << 14> buffer{};
  while (pipes[0].fd >= 0 || pipes[1].fd >= 0) {
    if (poll(pipes.data(), pipes.size(), -1) < 0) continue;
    for (size_t i = 0; i < pipes.size(); ++i) {
      if (pipes[i].revents == 0) continue;
      const ssize_t count = read(pipes[i].fd, buffer.data(), buffer.size());
      if (count > 0) texts[i]->append(buffer.data(), count);
      if (count == 0 || (count < 0 && errno != EINTR)) pipes[i].fd = -1;
    }
    if (result.output.size() + result.errors.size() > kMostBytes) return false;
  }
  return true;
}

}  // namespace

ChildResult run_child(const std::vector<std::string>& command) {
  std::vector<char*> arguments(command.size() + 1);
  for (size_t i = 0; i < command.size(); ++i) arguments[i] = const_cast<char*>(command[i].c_str());
  Pipe output;
  Pipe errors;
  // If whoever started us ignores this signal, the child's status would be lost.
  std::signal(SIGCHLD, SIG_DFL);
  const pid_t parent = getpid();
  const pid_t child = fork();
  if (child < 0) fail("cannot start {}: {}", command.front(), std::strerror(errno));
  if (child == 0) become(arguments.data(), parent, output.writer(), errors.writer());
  output.close_writer();
  errors.close_writer();

  ChildResult result;
  const bool whole = read_both(output.reader(), errors.reader(), result);
  if (!whole) kill(child, SIGKILL);
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
  if (!whole) fail("{} printed more than {}", command.front(), format_bytes(kMostBytes));
  if (WIFSIGNALED(status)) result.signal = WTERMSIG(status);
  if (WIFEXITED(status)) result.exit_code = WEXITSTATUS(status);
  return result;
}

}  // namespace lockstep::cli
