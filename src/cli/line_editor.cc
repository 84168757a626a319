#include "cli/line_editor.h"

#include <clocale>
#include <cstdio>
#include <new>

namespace lockstep::cli {
namespace {

constexpr int kHistoryLines = 1000;

char* current_prompt(EditLine* editor) {
  void* prompt = nullptr;
  el_get(editor, EL_CLIENTDATA, &prompt);
  return static_cast<std::string*>(prompt)->data();
}

}  // namespace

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
  el_set(editor_.get(), EL_CLIENTDATA, &prompt_);
  el_set(editor_.get(), EL_PROMPT, current_prompt);
  el_set(editor_.get(), EL_EDITOR, "emacs");
  el_set(editor_.get(), EL_SIGNAL, 1);
  el_set(editor_.get(), EL_BIND, "^W", "ed-delete-prev-word", nullptr);
  el_set(editor_.get(), EL_BIND, "\033[3~", "ed-delete-next-char", nullptr);
  el_source(editor_.get(), nullptr);
}

std::optional<std::string> LineEditor::read(Interrupts& interrupts) {
  interrupts.take();
  std::string message;
  for (prompt_ = "> ";; prompt_ = ". ") {
    int count = 0;
    const char* typed = el_gets(editor_.get(), &count);
    if (typed == nullptr) {
      write(Stream::kError, "\n");
      return interrupts.take() ? std::optional<std::string>("") : std::nullopt;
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
