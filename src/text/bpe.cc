#include "text/bpe.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <numeric>
#include <string>
#include <tuple>

#include "base/error.h"
#include "formats/model_file.h"

namespace lockstep {
namespace {

constexpr Token kNoToken = -1;
constexpr size_t kMaxSlots = 8192;

using TokenIndex = std::unordered_map<std::string_view, Token>;

// Added tokens are in it too, since a merge may name one. A normal token of equal bytes wins.
TokenIndex index_by_bytes(std::span<const TokenEntry> tokens) {
  TokenIndex index(tokens.size());
  for (Token id = 0; id < std::ssize(tokens); ++id) {
    if (tokens[id].kind == TokenKind::kUnused) continue;
    const auto [entry, is_new] = index.emplace(tokens[id].bytes, id);
    if (!is_new && tokens[id].kind == TokenKind::kNormal) entry->second = id;
  }
  return index;
}

Token find_token(const TokenIndex& index, std::string_view bytes) {
  const auto found = index.find(bytes);
  return found == index.end() ? kNoToken : found->second;
}

}  // namespace

// A word's symbols as a linked list, and a heap of the merges that were possible at some time.
class Bpe::Word {
 public:
  explicit Word(const Bpe& bpe) : bpe_(bpe) {}

  void encode(std::string_view bytes, std::vector<Token>& out) {
    symbols_.clear();
    for (const char byte : bytes) {
      const Token token = bpe_.byte_tokens_[static_cast<uint8_t>(byte)];
      if (token != kNoToken) symbols_.push_back({token, size() - 1, size() + 1, nullptr});
    }
    for (int at = 0; at < size(); ++at) offer(at);
    while (!heap_.empty()) {
      std::ranges::pop_heap(heap_, std::greater());
      const uint64_t entry = heap_.back();
      heap_.pop_back();
      const auto at = static_cast<int>(entry & UINT32_MAX);
      if (symbols_[at].merge != nullptr && symbols_[at].merge->rank == entry >> 32) merge(at);
    }
    for (int at = 0; at < size(); at = symbols_[at].next) out.push_back(symbols_[at].token);
  }

 private:
  struct Symbol {
    Token token;
    int previous;
    int next;
    const Merge* merge;  // with the next symbol, if there is one
  };

  int size() const { return static_cast<int>(symbols_.size()); }

  void offer(int at) {
    Symbol& symbol = symbols_[at];
    symbol.merge =
        symbol.next < size() ? bpe_.find_merge(symbol.token, symbols_[symbol.next].token) : nullptr;
    if (symbol.merge == nullptr) return;
    heap_.push_back(uint64_t{symbol.merge->rank} << 32 | static_cast<uint32_t>(at));
    std::ranges::push_heap(heap_, std::greater());
  }

  void merge(int at) {
    Symbol& left = symbols_[at];
    Symbol& right = symbols_[left.next];
    left.token = left.merge->result;
    left.next = right.next;
    right.merge = nullptr;
    if (left.next < size()) symbols_[left.next].previous = at;
    offer(at);
    if (left.previous >= 0) offer(left.previous);
  }

  const Bpe& bpe_;
  std::vector<Symbol> symbols_;
  std::vector<uint64_t> heap_;  // rank, then position
};

Bpe::Bpe(const Vocabulary& vocabulary) : first_merge_(vocabulary.tokens.size() + 1) {
  TokenIndex index = index_by_bytes(vocabulary.tokens);
  const auto is_control = [&](Token token) {
    return token != kNoToken && vocabulary.tokens[token].kind == TokenKind::kControl;
  };
  for (int byte = 0; byte < 256; ++byte) {
    const Token token = find_token(index, std::string(1, static_cast<char>(byte)));
    byte_tokens_[byte] = is_control(token) ? kNoToken : token;
  }

  merges_.reserve(vocabulary.merges.size());
  for (uint32_t rank = 0; rank < vocabulary.merges.size(); ++rank) {
    const auto& [left, right] = vocabulary.merges[rank];
    const Merge merge = {find_token(index, left), find_token(index, right), rank,
                         find_token(index, left + right)};
    if (merge.left == kNoToken || merge.right == kNoToken || merge.result == kNoToken) {
      fail("the tokenizer's merge of {} and {} needs a token that it does not have", quote(left),
           quote(right));
    }
    if (is_control(merge.result)) continue;
    merges_.push_back(merge);
    ++first_merge_[merge.left + 1];
  }
  // Of a pair that is listed twice, the later rank counts.
  std::ranges::sort(merges_, [](const Merge& a, const Merge& b) {
    return std::tie(a.left, a.right, b.rank) < std::tie(b.left, b.right, a.rank);
  });
  std::partial_sum(first_merge_.begin(), first_merge_.end(), first_merge_.begin());

  if (vocabulary.whole_words) {
    std::erase_if(index, [&](const auto& entry) { return is_control(entry.second); });
    whole_words_ = std::move(index);
  }
}

const Bpe::Merge* Bpe::find_merge(Token left, Token right) const {
  const Merge* end = merges_.data() + first_merge_[left + 1];
  const Merge* found =
      std::ranges::lower_bound(merges_.data() + first_merge_[left], end, right, {}, &Merge::right);
  return found != end && found->right == right ? found : nullptr;
}

void Bpe::encode(std::span<const std::string_view> words, std::vector<Token>& out) const {
  // Words repeat, so each slot remembers where the tokens of its latest word are.
  struct Seen {
    std::string_view word;
    size_t begin = 0;
    size_t end = 0;
  };
  std::vector<Seen> slots(std::bit_ceil(std::min(words.size(), kMaxSlots)));
  Word merger(*this);
  for (const std::string_view word : words) {
    Seen& seen = slots[std::hash<std::string_view>()(word) & (slots.size() - 1)];
    const size_t begin = out.size();
    if (seen.word == word) {
      for (size_t i = seen.begin; i < seen.end; ++i) out.push_back(out[i]);
    } else if (const Token whole = find_token(whole_words_, word); whole != kNoToken) {
      out.push_back(whole);
    } else {
      merger.encode(word, out);
    }
    seen = {word, begin, out.size()};
  }
}

}  // namespace lockstep
