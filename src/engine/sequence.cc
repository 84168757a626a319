#include "engine/sequence.h"

#include <algorithm>
#include <utility>

namespace lockstep {
namespace {

// Both are ways to ask for the likeliest token. As they stand, the first would overflow the logits
// and the second keep no token.
bool means_greedy(const Sampling& sampling) {
  return sampling.temperature < 1e-20F || sampling.top_p == 0;
}

}  // namespace

Sequence make_sequence(Request request, std::shared_ptr<Listener> listener,
                       const RequestLimits& limits, bool lookup) {
  check_request(request, limits);
  if (means_greedy(request.sampling)) request.sampling.temperature = 0;
  Sequence sequence{.request = std::move(request), .listener = std::move(listener)};
  const int prompt = sequence.prompt_size();
  const int longest_reply = std::min(sequence.request.max_tokens, limits.context - prompt);
  sequence.longest_reply = longest_reply;
  sequence.reply.reserve(longest_reply);
  if (lookup && longest_reply > 1) sequence.lookup.emplace(sequence.request.prompt, longest_reply);
  if (sequence.request.new_guide) sequence.guide = sequence.request.new_guide();
  // The model never reads a reply's last token.
  sequence.most_pages = divide_up(prompt + std::max(longest_reply - 1, 0), kPageTokens);
  sequence.pages.reserve(sequence.most_pages + 1);  // and one on loan
  sequence.swapped.reserve(sequence.most_pages);
  return sequence;
}

}  // namespace lockstep
