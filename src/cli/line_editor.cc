#include "cli/line_editor.h"

#include <cerrno>
#include <clocale>
#include <csignal>
#include <cstdio>
#include <new>

namespace lockstep::cli {
namespace {

constexpr int kHistoryLines = 1000;

LineEditor::State& state_of(EditLine* editor) {
  void* state = nullptr;
  el_get(editor, EL_CLIENTDATA, &state);
  return *static_cast<LineEditor::State*>(state);
}

char* current_prompt(EditLine* editor) { return state_of(editor).prompt.data(); }

unsigned char discard_message(EditLine* editor, int /*key*/) {
  state_of(editor).discarded = true;
  return CC_EOF;
}

void mask_redrawing_signals(int how) {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGCONT);
  sigaddset(&signals, SIGWINCH);
  pthread_sigmask(how, &signals, nullptr);
}

}  // namespace

void LineEditor::reserve_signals() { mask_redrawing_signals(SIG_BLOCK); }

LineEditor::LineEditor() {
  // Replies are UTF-8 whatever the user's locale, so typed text is too.
  std::setlocale(LC_CTYPE, "C.UTF-8");
  history_.reset(history_init());
  editor_.reset(el_init("lockstep", stdin, stderr, stderr));
  if (!history_ || !editor_) throw std::bad_alloc();

  HistEvent event;
  history(history_.get(), &event, H_SETSIZE, kHistoryLines);
  history(history_.get(), &event, H_SETUNIQUE, 1);
  el_set(editor_.get(), EL_HIST, history, history_.get());
  el_set(editor_.get(), EL_CLIENTDATA, &state_);
  el_set(editor_.get(), EL_PROMPT, current_prompt);
  el_set(editor_.get(), EL_EDITOR, "emacs");
  el_set(editor_.get(), EL_SIGNAL, 1);
  el_set(editor_.get(), EL_BIND, "^W", "ed-delete-prev-word", nullptr);
  el_set(editor_.get(), EL_BIND, "\033[3~", "ed-delete-next-char", nullptr);
  el_source(editor_.get(), nullptr);  // first, because its `bind -v` forgets all bindings
  // While a line is edited, Ctrl-C is a key. As a signal it could come between two reads and be
  // missed, or reach another thread after this one has taken it for the end of the input.
  // `intr=` turns the signal off now, and `-intr` when libedit copies the terminal's keys again.
  el_set(editor_.get(), EL_SETTY, "-d", "intr=", "-intr", nullptr);
  el_set(editor_.get(), EL_ADDFN, "discard-message", "Discard the message", discard_message);
  el_set(editor_.get(), EL_BIND, "^C", "discard-message", nullptr);
  el_set(editor_.get(), EL_BIND, "-a", "^C", "discard-message", nullptr);  // in vi's command mode
}

std::optional<std::string> LineEditor::read(Interrupts& interrupts) {
  std::string message;
  for (state_ = {.prompt = "> "};; state_.prompt = ". ") {
    int count = 0;
    mask_redrawing_signals(SIG_UNBLOCK);
    const char* typed = el_gets(editor_.get(), &count);
    const bool discarded = state_.discarded || (count < 0 && errno == EINTR);
    reserve_signals();
    interrupts.take();  // one that came before this line is not meant for its reply
    if (typed == nullptr) {
      write(Stream::kError, "\n");
      return discarded ? std::optional<std::string>("") : std::nullopt;
    }
    std::string line = typed;
    if (line.ends_with('\n')) line.pop_back();
    HistEvent event;
    if (!line.empty()) history(history_.get(), &event, H_ENTER, line.c_str());
    if (!line.ends_with('\\')) return message + line;
    line.back() = '\n';
    message += line;
  }
}

}  // namespace lockstep::cli
