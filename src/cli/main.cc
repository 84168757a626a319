#include <csignal>
#include <exception>
#include <new>

#include "base/log.h"
#include "cli/setting_sources.h"

namespace lockstep::cli {
namespace {

Exit perform(int argument_count, const char* const* arguments) {
  try {
    const std::optional<Command> command = read_command(argument_count, arguments);
    if (!command) return Exit::kSuccess;
    log::set_level(command->settings.log_level);
    if (command->compare) return bench_compare(command->settings, *command->compare);
    return command->verb->perform(command->settings);
  } catch (const UsageError& error) {
    log::write(log::Level::kError, error.what());
    return Exit::kUsage;
  } catch (const std::bad_alloc&) {
    log::write(log::Level::kError, "out of memory; try a smaller --context or a smaller model");
  } catch (const std::exception& error) {
    log::write(log::Level::kError, error.what());
  }
  return Exit::kFailure;
}

}  // namespace
}  // namespace lockstep::cli

int main(int argc, char** argv) {
  // A closed pipe ends the program quietly, even if its parent ignores the signal.
  std::signal(SIGPIPE, SIG_DFL);
  return static_cast<int>(lockstep::cli::perform(argc, argv));
}
