#pragma once

#include <string_view>

#include "base/error.h"
#include "cli/settings.h"

namespace lockstep::cli {

enum class Exit { kSuccess = 0, kFailure = 1, kUsage = 2, kLoss = 3, kInterrupted = 130 };

// A command or a setting that is wrong whatever the model. It ends the program with Exit::kUsage.
class UsageError : public Error {
 public:
  using Error::Error;
};

template <class... Args>
[[noreturn]] void fail_usage(fmt::format_string<Args...> format, Args&&... args) {
  throw UsageError(fmt::format(format, std::forward<Args>(args)...));
}

Exit run(const Settings& settings);
Exit serve(const Settings& settings);
Exit bench(const Settings& settings);
Exit bench_url(const Settings& settings);  // what bench() does with --url
Exit info(const Settings& settings);
Exit verify(const Settings& settings);
Exit eval(const Settings& settings);
Exit eval_tasks(const Settings& settings);  // what eval() does with --tasks
Exit quantize(const Settings& settings);
Exit doctor(const Settings& settings);
Exit pull(const Settings& settings);
Exit tokenize(const Settings& settings);

// A bit for each verb, so that a setting can name those that take it.
enum VerbBits : unsigned {
  kRun = 1U << 0,
  kBench = 1U << 1,  // without --url
  kInfo = 1U << 2,
  kPull = 1U << 3,
  kTokenize = 1U << 4,
  kServe = 1U << 5,
  kBenchUrl = 1U << 6,
  kVerify = 1U << 7,
  kEval = 1U << 8,  // without --tasks
  kQuantize = 1U << 9,
  kEvalTasks = 1U << 10,
  kDoctor = 1U << 11,
  kEitherBench = kBench | kBenchUrl,
  kEitherEval = kEval | kEvalTasks,
  kEveryVerb = ~0U,
};

struct Verb {
  std::string_view name;
  VerbBits bit;
  Exit (*perform)(const Settings&);
  std::string_view summary;
  std::string_view text_argument;  // the name of Settings::text, if the verb takes it
};

inline constexpr Verb kVerbs[] = {
    {"run", kRun, run, "Chat in the terminal, or answer once", "PROMPT"},
    {"serve", kServe, serve, "Answer many clients over HTTP"},
    {"bench", kEitherBench, bench, "Measure prefill and decode, or a server under load"},
    {"info", kInfo, info, "Describe a model: whether it fits, its memory plan and its routes"},
    {"doctor", kDoctor, doctor, "Check the driver, the card and every route"},
    {"verify", kVerify, verify,
     "Check that batching, drafts and the cache change no bit of a reply"},
    {"eval", kEitherEval, eval, "Measure perplexity or score tasks, alone or against a reference"},
    {"quantize", kQuantize, quantize, "Write a 16-bit model or drafter as a quantised file"},
    {"pull", kPull, pull, "Download a model and print its path"},
    {"tokenize", kTokenize, tokenize, "Print the token ids of a text", "TEXT"},
};

}  // namespace lockstep::cli
