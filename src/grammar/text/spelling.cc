#include "grammar/text/spelling.h"

#include <algorithm>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "grammar/grammar.h"

namespace lockstep::grammar::text {
namespace {

constexpr size_t kMostLookups = 400'000;
constexpr std::pair<char, char> kShortEscapes[] = {{'"', '"'},  {'/', '/'},  {'\\', '\\'},
                                                   {'\b', 'b'}, {'\f', 'f'}, {'\n', 'n'},
                                                   {'\r', 'r'}, {'\t', 't'}};

// Appends the part of `edges` that lies in `first` to `last`, moved so that `first` is at `to`.
void copy_range(const Edges& edges, int first, int last, int to, Edges& out) {
  for (auto edge = std::ranges::lower_bound(edges, first, {}, &Edge::last);
       edge != edges.end() && edge->first <= last; ++edge) {
    append(out, {std::max(edge->first, first) - first + to, std::min(edge->last, last) - first + to,
                 edge->target});
  }
}

Edges range_of(const Edges& edges, int first, int last, int to) {
  Edges part;
  copy_range(edges, first, last, to, part);
  return part;
}

// Takes the last digit, of `bits` bits, off the values. `reader` makes the state that reads it.
template <class Reader>
Edges without_digit(const Edges& edges, int bits, Reader reader) {
  const int top = (1 << bits) - 1;
  Edges prefixes;
  int prefix = 0;
  for (const Edge& edge : edges) {
    for (prefix = std::max(prefix, edge.first >> bits); prefix <= edge.last >> bits;) {
      const int base = prefix << bits;
      const bool covered = edge.first <= base && base + top <= edge.last;
      const int end = covered ? (edge.last + 1) >> bits : prefix + 1;
      append(prefixes, {prefix, end - 1, reader(range_of(edges, base, base + top, 0))});
      prefix = end;
    }
  }
  return prefixes;
}

struct HashOfEdges {
  size_t operator()(const Edges& edges) const {
    return std::hash<std::string_view>()(
        {reinterpret_cast<const char*>(edges.data()), edges.size() * sizeof(Edge)});
  }
};

// Builds a machine. States within a character are shared by all that end alike.
class Speller {
 public:
  explicit Speller(size_t states) { machine_.states.resize(states); }

  Machine finish() { return std::move(machine_); }

  void define(int state, const Edges& bytes, bool counts, bool accepts) {
    machine_.states[state].accepts = accepts;
    machine_.states[state].edges.reserve(bytes.size());
    for (const Edge& edge : bytes) {
      machine_.states[state].edges.push_back(
          {static_cast<uint8_t>(edge.first), static_cast<uint8_t>(edge.last), counts, edge.target});
    }
  }

  void add_quote(int state, int target) {
    std::vector<Machine::Edge>& edges = machine_.states[state].edges;
    edges.insert(std::ranges::lower_bound(edges, '"', {}, &Machine::Edge::first),
                 {'"', '"', false, target});
  }

  // These two give the edges for the first bytes of the characters.
  Edges utf8(const Edges& characters) {
    Edges bytes = range_of(characters, 0, 0x7F, 0);
    append_lead_bytes(characters, bytes);
    return bytes;
  }

  Edges json(const Edges& characters) {
    Edges bytes = range_of(characters, ' ', '!', ' ');
    copy_range(characters, '#', '[', '#', bytes);
    if (const Edges letters = escapes(characters); !letters.empty()) {
      append(bytes, {'\\', '\\', state_of(letters)});
    }
    copy_range(characters, ']', 0x7F, ']', bytes);
    append_lead_bytes(characters, bytes);
    return bytes;
  }

 private:
  using Memo = std::unordered_map<Edges, Edges, HashOfEdges>;

  int state_of(const Edges& bytes) {
    if (++lookups_ > kMostLookups) {
      throw TooComplex("its strings would take too many states to spell");
    }
    const auto [entry, fresh] = states_.try_emplace(bytes, machine_.states.size());
    if (fresh) {
      machine_.states.emplace_back();
      define(entry->second, bytes, false, false);
    }
    return entry->second;
  }

  void append_lead_bytes(const Edges& characters, Edges& bytes) {
    if (characters.empty() || characters.back().last < 0x80) return;
    const auto [entry, fresh] =
        leads_.try_emplace(range_of(characters, 0x80, kLastCharacter, 0x80));
    const auto continuation = [&](const Edges& low) {
      return state_of(range_of(low, 0, 0x3F, 0x80));
    };
    constexpr int kStarts[] = {0x80, 0x800, 0x10000, kLastCharacter + 1};
    constexpr int kMarks[] = {0xC0, 0xE0, 0xF0};
    for (int form = 0; fresh && form < 3; ++form) {
      Edges values = range_of(characters, kStarts[form], kStarts[form + 1] - 1, kStarts[form]);
      for (int i = 0; i <= form; ++i) values = without_digit(values, 6, continuation);
      copy_range(values, 0, 0x1F, kMarks[form], entry->second);
    }
    bytes.insert(bytes.end(), entry->second.begin(), entry->second.end());
  }

  // What may follow a backslash.
  Edges escapes(const Edges& characters) {
    Edges letters;
    for (const auto& [character, letter] : kShortEscapes) {
      copy_range(characters, character, character, letter, letters);
    }
    if (!characters.empty() && (characters.front().first < ' ' || characters.back().last > '~')) {
      Edges units = range_of(characters, 0, 0xD7FF, 0);
      const Edges& high = high_surrogates(characters);
      copy_range(high, 0, 0x3FF, 0xD800, units);
      copy_range(characters, 0xE000, 0xFFFF, 0xE000, units);
      append(letters, {'u', 'u', four_digits(std::move(units))});
    }
    return letters;
  }

  const Edges& high_surrogates(const Edges& characters) {
    const auto [entry, fresh] =
        pairs_.try_emplace(range_of(characters, 0x10000, kLastCharacter, 0));
    if (fresh) {
      entry->second = without_digit(entry->first, 10, [&](const Edges& low) {
        const int digits = four_digits(range_of(low, 0, 0x3FF, 0xDC00));
        return state_of({{'\\', '\\', state_of({{'u', 'u', digits}})}});
      });
    }
    return entry->second;
  }

  int four_digits(Edges units) {
    const auto digit = [&](const Edges& values) {
      Edges bytes = range_of(values, 0, 9, '0');
      copy_range(values, 10, 15, 'A', bytes);
      copy_range(values, 10, 15, 'a', bytes);
      return state_of(bytes);
    };
    for (int i = 0; i < 3; ++i) units = without_digit(units, 4, digit);
    return digit(units);
  }

  Machine machine_;
  std::unordered_map<Edges, int, HashOfEdges> states_;
  Memo leads_;  // by the characters past ASCII
  Memo pairs_;  // by those past U+FFFF
  size_t lookups_ = 0;
};

}  // namespace

Machine in_utf8(const Automaton& automaton) {
  Speller speller(automaton.states.size());
  for (int state = 0; state < std::ssize(automaton.states); ++state) {
    speller.define(state, speller.utf8(automaton.edges(state)), true, automaton.accepts(state));
  }
  return speller.finish();
}

Machine in_json(const Automaton& automaton) {
  if (automaton.states.empty()) return {};
  // The opening quote comes first, so the automaton's states move up by one.
  const int end = automaton.states.size() + 1;
  Speller speller(end + 1);
  speller.add_quote(0, 1);
  for (int state = 1; state < end; ++state) {
    Edges characters = automaton.edges(state - 1);
    for (Edge& edge : characters) ++edge.target;
    speller.define(state, speller.json(characters), true, false);
    if (automaton.accepts(state - 1)) speller.add_quote(state, end);
  }
  speller.define(end, {}, false, true);
  return speller.finish();
}

}  // namespace lockstep::grammar::text
