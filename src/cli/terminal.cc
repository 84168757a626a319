#include "cli/terminal.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <cstring>

#include "base/error.h"
#include "text/utf8.h"

namespace lockstep::cli {
namespace {

constexpr std::string_view kEraseLine = "\r\x1b[K";

std::atomic<bool> interrupted{false};

std::string_view variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

bool knows_escapes() { return variable("TERM") != "dumb"; }

size_t terminal_columns() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

bool try_write(Stream stream, std::string_view text) {
  while (!text.empty()) {
    const ssize_t written = ::write(static_cast<int>(stream), text.data(), text.size());
    if (written < 0 && errno != EINTR) return false;
    if (written > 0) text.remove_prefix(written);
  }
  return true;
}

}  // namespace

bool is_terminal(Stream stream) { return isatty(static_cast<int>(stream)) == 1; }

bool is_watched(const Settings& settings) {
  return is_terminal(Stream::kError) && settings.log_level <= log::Level::kInfo;
}

void write(Stream stream, std::string_view text) {
  if (!try_write(stream, text) && stream == Stream::kOutput) {
    fail("cannot write to standard output: {}", std::strerror(errno));
  }
}

void print_table(const std::vector<std::vector<std::string>>& rows, std::string_view alignment) {
  std::vector<size_t> widths(alignment.size());
  for (const auto& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  for (const auto& row : rows) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string padding(widths[i] - row[i].size(), ' ');
      line += alignment[i] == '<' ? row[i] + padding : padding + row[i];
      line += "  ";
    }
    line.erase(line.find_last_not_of(' ') + 1);
    print("{}\n", harmless(line));
  }
}

std::string harmless(std::string_view text) {
  std::string shown;
  for (size_t i = 0; i < text.size(); ++i) {
    const auto byte = static_cast<unsigned char>(text[i]);
    const auto next = static_cast<unsigned char>(i + 1 < text.size() ? text[i + 1] : 0);
    if (byte == 0xC2 && next >= 0x80 && next < 0xA0) {  // U+0080 to U+009F are controls too
      shown += fmt::format("\\x{:02x}", next);
      ++i;
    } else if (byte == '\n' || byte == '\t') {
      shown += text[i];
    } else if (byte != '\r') {
      shown += log::printable(text.substr(i, 1));
    }
  }
  return shown;
}

std::string dimmed(std::string_view text) {
  if (!variable("NO_COLOR").empty() || !knows_escapes()) return std::string(text);
  return fmt::format("\x1b[2m{}\x1b[0m", text);
}

// Debug logs would tear the line.
StatusLine::StatusLine(const Settings& settings)
    : visible_(is_watched(settings) && settings.log_level != log::Level::kDebug &&
               knows_escapes()) {}

void StatusLine::show(std::string_view text) {
  if (!visible_) return;
  const std::string fitted = log::printable(text).substr(0, terminal_columns() - 1);
  write(Stream::kError, std::string(kEraseLine) + harmless(Utf8Decoder().push(fitted)));
  drawn_ = true;
  since_drawn_ = {};
}

void StatusLine::show_bar(uint64_t done, uint64_t total, std::string_view text) {
  if (drawn_ && since_drawn_.seconds() < 0.1) return;
  constexpr size_t kCells = 20;
  const size_t percent = done >= total ? 100 : done * 100 / total;
  show(fmt::format("[{:{}}] {:3}%  {}", std::string(percent * kCells / 100, '='), kCells, percent,
                   text));
}

void StatusLine::clear() {
  if (std::exchange(drawn_, false)) try_write(Stream::kError, kEraseLine);
}

Interrupts::Interrupts() {
  interrupted = false;
  struct sigaction action{};
  action.sa_handler = [](int) { interrupted = true; };
  sigaction(SIGINT, &action, &earlier_);
}

Interrupts::~Interrupts() { sigaction(SIGINT, &earlier_, nullptr); }

bool Interrupts::take() { return interrupted.exchange(false); }

}  // namespace lockstep::cli
