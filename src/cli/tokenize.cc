#include <fmt/format.h>

#include "cli/input.h"
#include "cli/loading.h"
#include "cli/reports.h"
#include "cli/terminal.h"
#include "cli/verbs.h"
#include "text/tokenizer.h"

namespace lockstep::cli {

Exit tokenize(const Settings& settings) {
  const std::optional<std::string> text = given_text(settings);
  if (!text) fail_usage("give a TEXT, --prompt-file, or text on standard input");
  const Tokenizer tokenizer(*ModelFiles(settings).checkpoint);

  TokenizeReport report;
  report.tokens = tokenizer.encode(*text, settings.raw ? Controls::kAsTokens : Controls::kAsText);
  if (settings.json) {
    for (const Token& token : report.tokens) report.pieces.push_back(tokenizer.decode({&token, 1}));
    print_json(report);
  } else {
    cli::print("{}\n", fmt::join(report.tokens, " "));
  }
  return Exit::kSuccess;
}

}  // namespace lockstep::cli
