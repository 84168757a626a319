#include "grammar/alphabet.h"

#include <algorithm>
#include <array>
#include <set>
#include <span>
#include <vector>

namespace lockstep::grammar {
namespace {

using Position = CountedMachine::Position;

struct Range {
  uint8_t first = 0;
  uint8_t last = 0;
};

// Characters whose bytes lie in one range each.
struct Block {
  int alphabet;
  int length;
  std::array<Range, 4> bytes;
};

constexpr Range kTail{0x80, 0xBF};

// What JSON escapes is in none. U+2000 to U+203F wait for the last, as a pattern's dot does not
// match the line separators among them.
constexpr Block kBlocks[] = {
    {0, 1, {{{'a', 'z'}}}},
    {1, 1, {{{'A', 'Z'}}}},
    {1, 1, {{{'0', '9'}}}},
    {2, 1, {{{' ', ' '}}}},
    {3, 2, {{{0xC2, 0xDF}, kTail}}},
    {3, 3, {{{0xE0, 0xE0}, {0xA0, 0xBF}, kTail}}},
    {3, 3, {{{0xE1, 0xE1}, kTail, kTail}}},
    {3, 3, {{{0xE2, 0xE2}, {0x81, 0xBF}, kTail}}},
    {3, 3, {{{0xE3, 0xEC}, kTail, kTail}}},
    {3, 3, {{{0xED, 0xED}, {0x80, 0x9F}, kTail}}},
    {3, 3, {{{0xEE, 0xEF}, kTail, kTail}}},
    {3, 4, {{{0xF0, 0xF0}, {0x90, 0xBF}, kTail, kTail}}},
    {4, 1, {{{'!', '!'}}}},
    {4, 1, {{{'#', ';'}}}},
    {4, 1, {{{'=', '['}}}},
    {4, 1, {{{']', '~'}}}},
    {5, 1, {{{'<', '<'}}}},
    {5, 3, {{{0xE2, 0xE2}, {0x80, 0x80}, kTail}}},
};

constexpr int kPunctuated = 4;  // the first alphabet that is nearly all of a vocabulary
constexpr size_t kMaxProofSteps = 1 << 18;

bool begins(std::string_view bytes, const Block& block) {
  if (std::ssize(bytes) < block.length) return false;
  for (int index = 0; index < block.length; ++index) {
    const uint8_t byte = bytes[index];
    if (byte < block.bytes[index].first || byte > block.bytes[index].last) return false;
  }
  return true;
}

// Follows all words of an alphabet at once, a character at a time.
class Proof {
 public:
  Proof(const CountedMachine& machine, const Cover& claim) : machine_(machine), claim_(claim) {}

  std::optional<Cover> from(Position start) {
    std::vector<Position> level{start};
    std::set<Position> seen;
    bool returned = false;  // to a position whose words are known to go on
    for (; claim_.characters < kLongestWord && !level.empty(); ++claim_.characters) {
      reached_.clear();
      for (const Position at : level) {
        for (const Block& block : kBlocks) {
          if (block.alphabet > claim_.alphabet) break;
          follow(at, std::span(block.bytes).first(block.length));
          if ((refused_ && !reached_.empty()) || steps_ > kMaxProofSteps) return std::nullopt;
        }
      }
      if (refused_) return returned || ended_ ? std::nullopt : std::optional(claim_);
      std::ranges::sort(reached_);
      reached_.erase(std::unique(reached_.begin(), reached_.end()), reached_.end());
      returned |= std::erase_if(reached_, [&](Position at) { return !seen.insert(at).second; }) > 0;
      level.swap(reached_);
    }
    claim_.characters = kLongestWord;
    return claim_;
  }

 private:
  void follow(Position at, std::span<const Range> bytes) {
    ++steps_;
    if (bytes.empty()) {
      if (reached_.empty() || reached_.back() != at) reached_.push_back(at);
      return;
    }
    const Range range = bytes[0];
    int next = range.first;
    for (const Machine::Edge& edge : machine_.edges(at.state)) {
      if (edge.last < next) continue;
      if (edge.first > range.last || steps_ > kMaxProofSteps) break;
      if (edge.first > next) refused_ = true;
      next = edge.last + 1;
      if (claim_.characters == 0 && claim_.except[edge.first]) continue;
      if (const auto target = machine_.follow(at, edge)) {
        ended_ |= machine_.accepts(*target);
        follow(*target, bytes.subspan(1));
      } else {
        refused_ = true;
      }
    }
    if (next <= range.last) refused_ = true;
  }

  const CountedMachine& machine_;
  Cover claim_;
  std::vector<Position> reached_;
  bool refused_ = false;  // some word
  bool ended_ = false;    // the machine may end within some word
  size_t steps_ = 0;
};

// The ASCII bytes that have an edge to themselves, as the next byte of a closer has.
std::bitset<256> singled_out(const std::vector<Machine::Edge>& edges) {
  std::bitset<256> bytes;
  for (const Machine::Edge& edge : edges) {
    if (edge.first == edge.last && edge.first > ' ' && edge.first < 0x80) bytes.set(edge.first);
  }
  return bytes;
}

}  // namespace

Spelling spelling_of(std::string_view bytes) {
  Spelling spelling;
  while (!bytes.empty()) {
    const Block* const block =
        std::ranges::find_if(kBlocks, [&](const Block& each) { return begins(bytes, each); });
    if (block == std::end(kBlocks) || ++spelling.characters > kLongestWord) return {kAlphabets};
    spelling.alphabet = std::max(spelling.alphabet, block->alphabet);
    bytes.remove_prefix(block->length);
  }
  return spelling;
}

std::optional<Cover> find_cover(const CountedMachine& machine, Position at) {
  const std::bitset<256> except = singled_out(machine.edges(at.state));
  std::optional<Cover> cover;
  for (int alphabet = kAlphabets - 1; !cover && alphabet >= 0; --alphabet) {
    cover = Proof(machine, {alphabet}).from(at);
    if (!cover && alphabet >= kPunctuated) cover = Proof(machine, {alphabet, 0, except}).from(at);
  }
  return cover;
}

}  // namespace lockstep::grammar
