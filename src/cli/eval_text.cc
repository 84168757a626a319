#include "base/letter_case.h"
#include "cli/reports.h"
#include "cli/terminal.h"

namespace lockstep::cli {
namespace {

using Row = std::vector<std::string>;

// A standard error from fewer is itself uncertain by a quarter or more.
constexpr int kEnoughWindows = 10;

Row row(const char* name, const Estimate& estimate, int decimals) {
  return {name, fmt::format("{:.{}f}", estimate.value, decimals),
          estimate.error ? fmt::format("{:.{}f}", *estimate.error, decimals) : "-"};
}

}  // namespace

std::string EvalSide::text() const {
  return fmt::format("{}{}, {}, on {}", path, quant ? " as " + lower_case(traits(*quant).name) : "",
                     numerics.text(), device);
}

void print_text(const EvalReport& report) {
  std::vector<Row> heading{{"model", report.model.text()}};
  if (report.reference) heading.push_back({"reference", report.reference->text()});
  heading.push_back({"text", fmt::format("{} tokens", report.text_tokens)});
  heading.push_back(
      {"windows", fmt::format("{} of {} tokens, the last {} scored, in {:.1f} s", report.windows,
                              report.context, report.scored, report.seconds)});
  print_table(heading, "<<");

  std::vector<Row> table{{"", "value", "standard error"},
                         row("perplexity", report.quality.perplexity, 4)};
  if (const auto& divergence = report.quality.divergence) {
    table.push_back(row("reference's perplexity", divergence->reference_perplexity, 4));
    table.push_back(row("perplexity ratio", divergence->perplexity_ratio, 5));
    table.push_back(row("KL divergence, mean", divergence->mean, 7));
    table.push_back(row("KL divergence, 99th percentile", divergence->p99, 7));
    table.push_back(row("top-token agreement", divergence->agreement, 4));
  }
  print("\n");
  print_table(table, "<>>");
  if (report.windows < kEnoughWindows) {
    print(
        "\nStandard errors come from the spread between windows: take at least {} to trust them.\n",
        kEnoughWindows);
  }
}

}  // namespace lockstep::cli
