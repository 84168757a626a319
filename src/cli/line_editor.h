#pragma once

#include <histedit.h>

#include <memory>
#include <optional>
#include <string>

#include "cli/terminal.h"

namespace lockstep::cli {

// Reads messages from the terminal, with editing and a history that is kept in memory only.
class LineEditor {
 public:
  // What libedit's callbacks see.
  struct State {
    std::string prompt;
    bool discarded = false;
  };

  // Call it before any other thread is started. libedit redraws in its handlers of these signals,
  // so only the thread that reads may take them.
  static void reserve_signals();

  LineEditor();

  // A line that ends in a backslash goes on in the next. Ctrl-C gives an empty message, and the end
  // of the input gives nothing.
  std::optional<std::string> read(Interrupts& interrupts);

 private:
  State state_;
  std::unique_ptr<History, void (*)(History*)> history_{nullptr, history_end};
  std::unique_ptr<EditLine, void (*)(EditLine*)> editor_{nullptr, el_end};
};

}  // namespace lockstep::cli
