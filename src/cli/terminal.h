// The standard streams, which may or may not be a terminal.
#pragma once

#include <fmt/core.h>

#include <csignal>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "cli/settings.h"
#include "cli/stopwatch.h"

namespace lockstep::cli {

enum class Stream { kInput = 0, kOutput = 1, kError = 2 };

bool is_terminal(Stream stream);

// Whether standard error is a terminal, and the user has not asked for quiet.
bool is_watched(const Settings& settings);

// Unbuffered. Fails if standard output cannot be written.
void write(Stream stream, std::string_view text);

template <class... Args>
void print(fmt::format_string<Args...> format, Args&&... args) {
  write(Stream::kOutput, fmt::format(format, std::forward<Args>(args)...));
}

// `alignment` has a '<' or a '>' for each column.
void print_table(const std::vector<std::vector<std::string>>& rows, std::string_view alignment);

// UTF-8 text that cannot steer a terminal: of the control characters, line feeds and tabs stay,
// carriage returns go, and the others are spelled as \xNN.
std::string harmless(std::string_view text);

// For standard error. Nothing is added under NO_COLOR or on a dumb terminal.
std::string dimmed(std::string_view text);

// A line on standard error that is redrawn in place, and leaves nothing behind.
class StatusLine {
 public:
  explicit StatusLine(const Settings& settings);
  ~StatusLine() { clear(); }
  StatusLine(const StatusLine&) = delete;
  StatusLine& operator=(const StatusLine&) = delete;

  // False where standard error cannot be redrawn; the other calls then do nothing.
  bool visible() const { return visible_; }
  void show(std::string_view text);
  // Redraws at most ten times a second.
  void show_bar(uint64_t done, uint64_t total, std::string_view text);
  void clear();

 private:
  bool visible_;
  bool drawn_ = false;
  Stopwatch since_drawn_;
};

// While one lives, Ctrl-C does not end the program: it is noted, and ends a blocking read.
class Interrupts {
 public:
  Interrupts();
  ~Interrupts();
  Interrupts(const Interrupts&) = delete;
  Interrupts& operator=(const Interrupts&) = delete;

  // Whether Ctrl-C was pressed since the last call.
  bool take();

 private:
  struct sigaction earlier_{};
};

}  // namespace lockstep::cli
