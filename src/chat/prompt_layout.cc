#include "chat/prompt_layout.h"

#include <algorithm>
#include <optional>

#include "chat/tools/place.h"

namespace lockstep {
namespace {

// So many of a text's last tokens may merge in another way once more text follows.
constexpr int kUnsettled = 4;
// The tokens that a second anchor in the system turn must save to be worth its checkpoint.
constexpr int kWorthAnAnchor = 256;

// The part of a prompt that shows one message, or else other data such as the tools. In tokens.
struct Block {
  const ShownMessage* message = nullptr;
  jinja::Range data;  // bytes, from the first that came from the request to the last
  int begin = 0;
  int end = 0;  // of its turn, or short of the data's end if no control token closes that
};

class Surveyor {
 public:
  Surveyor(std::span<const Message> given, std::span<const ShownMessage> shown,
           const jinja::Rendered& rendered, const Encoding& encoding, const Tokenizer& tokenizer)
      : given_(given), shown_(shown), rendered_(rendered), encoding_(encoding) {
    for (const jinja::Range& range : rendered.from_data) {
      if (blocks_.empty() || blocks_.back().data.origin != range.origin) {
        blocks_.push_back({range.origin < 0 ? nullptr : &shown[range.origin], range});
      }
      blocks_.back().data.end = range.end;
    }
    find_bounds(tokenizer);
  }

  PromptLayout layout() const {
    PromptLayout layout;
    if (blocks_.empty()) return layout;
    for (const Block& block : blocks_) {
      layout.hints.turns.push_back(block.end);
      add_starts(block, layout.message_starts);
    }
    std::vector<int>& anchors = layout.hints.anchors;
    anchors = opening_anchors();
    anchors.push_back(reasoning_anchor());
    anchors.push_back(note_anchor());
    // The opening of the reply is not shared if its reasoning, or all of it, is dropped.
    anchors.push_back(blocks_.back().end);
    for (std::vector<int>* counts : {&layout.hints.turns, &anchors}) {
      std::erase(*counts, 0);
      std::ranges::sort(*counts);
      counts->erase(std::unique(counts->begin(), counts->end()), counts->end());
    }
    return layout;
  }

 private:
  int tokens_before(size_t byte) const {
    return static_cast<int>(std::ranges::upper_bound(encoding_.ends, byte) -
                            encoding_.ends.begin());
  }
  int settled_before(size_t byte) const { return std::max(tokens_before(byte) - kUnsettled, 0); }

  // A turn ends with the first control token after its data, and the white space after that.
  void find_bounds(const Tokenizer& tokenizer) {
    const std::vector<Token>& tokens = encoding_.tokens;
    for (size_t index = 0; index < blocks_.size(); ++index) {
      Block& block = blocks_[index];
      Block* next = index + 1 < blocks_.size() ? &blocks_[index + 1] : nullptr;
      const int limit = tokens_before(next != nullptr ? next->data.begin : rendered_.text.size());
      int at = tokens_before(block.data.end);
      while (at < limit && !tokenizer.is_control(tokens[at])) ++at;
      const bool closed = at < limit;
      if (closed) ++at;
      while (at < limit && trimmed(tokenizer.bytes(tokens[at])).empty()) ++at;
      block.end = closed ? at : settled_before(block.data.end);
      if (next != nullptr) next->begin = at;
    }
  }

  // The token at which each part of a block's message begins. Its content ends the block's data.
  std::vector<int> part_starts(const Block& block) const {
    if (block.message == nullptr) return {};
    const size_t bytes = block.data.end - block.data.begin;
    const size_t size = block.message->content.find_last_not_of(kSpaces) + 1;
    std::vector<int> starts;
    for (const auto& [source, offset] : block.message->parts) {
      // A template may show a little of a message many times, and the parts must not multiply.
      if (starts.size() > bytes) break;
      const size_t rest = std::min(size - std::min(offset, size), bytes);
      starts.push_back(offset == 0 ? block.begin : tokens_before(block.data.end - rest));
    }
    return starts;
  }

  void add_starts(const Block& block, std::vector<MessageStart>& starts) const {
    const std::vector<int> tokens = part_starts(block);
    if (tokens.empty()) starts.push_back({block.begin});
    for (size_t part = 0; part < tokens.size(); ++part) {
      const size_t source = block.message->parts[part].source;
      const int index = given_[source].index.value_or(static_cast<int>(source));
      starts.push_back({tokens[part], index < 0 ? std::nullopt : std::optional(index)});
    }
  }

  // For a new conversation with the same system text, perhaps with more appended, or with only the
  // same tools. Templates put the tools before that text or after it.
  std::vector<int> opening_anchors() const {
    const auto body = std::ranges::find_if(blocks_, [](const Block& block) {
      return block.message != nullptr && !is_system(*block.message);
    });
    const std::span opening(blocks_.begin(), body);
    if (opening.empty()) return {};
    const auto system = std::ranges::find(opening, shown_.data(), &Block::message);
    if (system == opening.end()) return {opening.back().end};

    const int text_begin = settled_before(system->data.begin);
    const int text_end = settled_before(system->data.end);
    std::vector<int> anchors = {text_end};
    if (system != opening.begin() && text_end - text_begin >= kWorthAnAnchor) {
      anchors.push_back(text_begin);
    }
    if (opening.back().end - text_end >= kWorthAnAnchor) anchors.push_back(opening.back().end);
    return anchors;
  }

  // The first <think> from this byte on that the template wrote.
  size_t find_opening_tag(size_t from) const {
    for (size_t at = rendered_.text.find(kOpenTag, from); at != std::string::npos;
         at = rendered_.text.find(kOpenTag, at + 1)) {
      const auto range = std::ranges::upper_bound(rendered_.from_data, at, {}, &jinja::Range::end);
      if (range == rendered_.from_data.end() || range->begin > at) return at;
    }
    return std::string::npos;
  }

  // At the next question, most templates and some clients drop the reasoning since the last one.
  // Zero if there is none, or if the prompt shows that it will stay.
  int reasoning_anchor() const {
    const auto question = std::ranges::find_if(shown_.rbegin(), shown_.rend(), is_question);
    if (question == shown_.rend()) return 0;
    const auto chain = std::ranges::find_if(blocks_, [&](const Block& block) {
      return block.message != nullptr && block.message > &*question;
    });
    if (chain == blocks_.begin() || chain == blocks_.end()) return 0;
    const size_t tag = find_opening_tag(chain[-1].data.end);
    if (tag == std::string::npos) return 0;

    const auto reasoned = [](const Message& message) { return !message.reasoning.empty(); };
    const bool template_keeps = find_opening_tag(blocks_.front().data.end) < tag;
    const bool client_keeps = std::any_of(question, shown_.rend(), reasoned) ||
                              std::none_of(shown_.rbegin(), question, reasoned);
    if (template_keeps && client_keeps) return 0;
    const int parting = tokens_before(tag);
    const auto reply =
        std::find_if(chain, blocks_.end(), [&](const Block& block) { return block.end > parting; });
    return reply[-1].end;
  }

  // Some clients close each request with a system message that the next one lacks. Zero if there is
  // none, or if earlier ones have stayed.
  int note_anchor() const {
    const std::span body(std::ranges::find_if_not(given_, is_system), given_.end());
    if (std::ranges::count_if(body, is_system) != 1 || !is_system(body.back())) return 0;
    const Block& block = blocks_.back();
    const std::vector<int> starts = part_starts(block);
    if (starts.empty() || block.message->parts.back().source + 1 != given_.size()) return 0;
    return starts.size() == 1 ? block.begin : std::max(starts.back() - kUnsettled, 0);
  }

  std::span<const Message> given_;
  std::span<const ShownMessage> shown_;
  const jinja::Rendered& rendered_;
  const Encoding& encoding_;
  std::vector<Block> blocks_;  // in the order of the prompt
};

}  // namespace

PromptLayout lay_out(std::span<const Message> given, std::span<const ShownMessage> shown,
                     const jinja::Rendered& rendered, const Encoding& encoding,
                     const Tokenizer& tokenizer) {
  return Surveyor(given, shown, rendered, encoding, tokenizer).layout();
}

}  // namespace lockstep
