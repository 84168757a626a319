#include "text/bpe.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <random>
#include <string>

#include "base/error.h"
#include "formats/model_file.h"

namespace lockstep {
namespace {

constexpr Token kNoToken = -1;
constexpr size_t kMaxSlots = 32768;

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

Bpe::Bpe(const Vocabulary& vocabulary)
    : merges_(std::bit_ceil(2 * vocabulary.merges.size() + 1)), hash_seed_(std::random_device()()) {
  TokenIndex index = index_by_bytes(vocabulary.tokens);
  const auto is_control = [&](Token token) {
    return token != kNoToken && vocabulary.tokens[token].kind == TokenKind::kControl;
  };
  for (int byte = 0; byte < 256; ++byte) {
    const Token token = find_token(index, std::string(1, static_cast<char>(byte)));
    byte_tokens_[byte] = is_control(token) ? kNoToken : token;
  }

  for (uint32_t rank = 0; rank < vocabulary.merges.size(); ++rank) {
    const auto& [left, right] = vocabulary.merges[rank];
    const Merge merge = {find_token(index, left), find_token(index, right), rank,
                         find_token(index, left + right)};
    if (merge.left == kNoToken || merge.right == kNoToken || merge.result == kNoToken) {
      fail("the tokenizer's merge of {} and {} needs a token that it does not have", quote(left),
           quote(right));
    }
    // Of a pair that is listed twice, the later rank counts.
    if (!is_control(merge.result)) merges_[slot_of(merge.left, merge.right)] = merge;
  }

  if (vocabulary.whole_words) {
    std::erase_if(index, [&](const auto& entry) { return is_control(entry.second); });
    whole_words_ = std::move(index);
  }
}

size_t Bpe::slot_of(Token left, Token right) const {
  constexpr uint64_t kOdd = 0x9E3779B97F4A7C15;
  const uint64_t mixed = ((static_cast<uint64_t>(left) << 32 | right) ^ hash_seed_) * kOdd;
  for (size_t slot = (mixed ^ mixed >> 32) * kOdd >> 32;; ++slot) {
    slot &= merges_.size() - 1;
    const Merge& merge = merges_[slot];
    if (merge.left == kNoToken || (merge.left == left && merge.right == right)) return slot;
  }
}

const Bpe::Merge* Bpe::find_merge(Token left, Token right) const {
  const Merge& merge = merges_[slot_of(left, right)];
  return merge.left == kNoToken ? nullptr : &merge;
}

Bpe::Memo::Memo(size_t text_bytes) : slots_(std::bit_ceil(std::min(text_bytes / 4, kMaxSlots))) {}

void Bpe::encode(std::span<const std::string_view> words, Memo& memo,
                 std::vector<Token>& out) const {
  Word merger(*this);
  for (const std::string_view word : words) {
    Memo::Seen& seen = memo.slots_[std::hash<std::string_view>()(word) & (memo.slots_.size() - 1)];
    const auto begin = static_cast<uint32_t>(out.size());
    if (seen.word == word) {
      for (size_t i = seen.begin; i < seen.end; ++i) out.push_back(out[i]);
    } else if (const Token whole = find_token(whole_words_, word); whole != kNoToken) {
      out.push_back(whole);
    } else {
      merger.encode(word, out);
    }
    seen = {word, begin, static_cast<uint32_t>(out.size())};
  }
}

}  // namespace lockstep
