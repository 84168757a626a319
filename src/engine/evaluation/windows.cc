#include "engine/evaluation/windows.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace lockstep {

Windows::Windows(std::vector<Token> tokens, int length, int scored, std::optional<Token> leading)
    : tokens_(std::move(tokens)), length_(length), scored_(scored) {
  if (!leading) return;
  for (size_t first = 0; first < tokens_.size(); first += length) tokens_[first] = *leading;
}

WindowReader::WindowReader(const PlannedModel& planned)
    : capacity_(planned.capacity),
      backend_(planned.device->open(capacity_)),
      model_(*backend_, capacity_, *planned.checkpoint, planned.kv),
      program_(backend_->make_program([this](const Step& step) { model_.forward(step); })),
      pages_(capacity_.pages) {
  std::iota(pages_.begin(), pages_.end(), 0);
}

void WindowReader::read(std::span<const Token> window, int scored, const Visitor& visit) {
  const int rows = static_cast<int>(window.size()) - 1;
  for (int begin = 0; begin < rows;) {
    const int first_output = std::max(begin, rows - scored);
    const int reach = std::min(begin + capacity_.rows, first_output + capacity_.outputs);
    const int end = std::min(rows, reach / kPageTokens * kPageTokens);

    Step step{.tokens{window.begin() + begin, window.begin() + end},
              .lanes{{.position = begin,
                      .rows = end - begin,
                      .pages = std::span(pages_).first(divide_up(end, kPageTokens))}}};
    for (int at = first_output; at < end; ++at) {
      step.outputs.push_back({.row = at - begin, .position = at + 1, .token = window[at + 1]});
    }
    program_->run(step);

    const int outputs = static_cast<int>(step.outputs.size());
    visit(end - begin, window.first(end + 1).last(outputs),
          outputs > 0 ? model_.logits().read(outputs) : std::vector<float>());
    begin = end;
  }
}

}  // namespace lockstep
