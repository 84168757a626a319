#include "grammar/grammar.h"

#include <algorithm>
#include <array>
#include <bit>
#include <unordered_map>

#include "grammar/parts.h"

namespace lockstep::grammar {
namespace {

using Kind = Part::Kind;

constexpr size_t kMaxBytes = 128 << 20;

uint64_t hash(const Machine& machine) {
  uint64_t value = 0;
  const auto mix = [&](uint64_t more) {
    value = (std::rotl(value, 23) ^ more) * 0x9E3779B97F4A7C15;
  };
  mix(machine.least);
  mix(machine.most);
  for (const Machine::State& state : machine.states) {
    mix(state.accepts);
    for (const Machine::Edge& edge : state.edges) {
      mix(int64_t{edge.target} << 17 | edge.counts << 16 | edge.first << 8 | edge.last);
    }
  }
  return value;
}

}  // namespace

struct Builder::Parts {
  Grammar draft;
  size_t bytes = 0;
  // Equal machines are one part, so that a matcher makes their masks once.
  std::unordered_multimap<uint64_t, Node> machines;

  void charge(size_t more) {
    if (more > kMaxBytes - bytes) {
      throw TooComplex(fmt::format("the grammar takes more than {} MiB", kMaxBytes >> 20));
    }
    bytes += more;
  }

  Node add(const Part& part) {
    charge(sizeof(part));
    draft.parts.push_back(part);
    return Node(draft.parts.size() - 1);
  }

  Part linked(Part part, std::span<const Node> children) {
    charge(children.size_bytes());
    part.begin = draft.links.size();
    for (const Node child : children) draft.links.push_back(static_cast<int>(child));
    part.end = draft.links.size();
    return part;
  }

  Part& operator[](Node node) { return draft.parts[static_cast<int>(node)]; }
};

Builder::Builder() : parts_(std::make_unique<Parts>()) {}
Builder::~Builder() = default;

Node Builder::literal(std::string_view bytes) {
  parts_->charge(bytes.size());
  std::string& text = parts_->draft.text;
  const int begin = text.size();
  text += bytes;
  return parts_->add(
      {.kind = Kind::kLiteral, .begin = begin, .end = static_cast<int>(text.size())});
}

Node Builder::machine(Machine machine) {
  Parts& parts = *parts_;
  const uint64_t key = hash(machine);
  for (auto [known, end] = parts.machines.equal_range(key); known != end; ++known) {
    if (parts.draft.machine(parts[known->second]).plain() == machine) return known->second;
  }
  auto counted = std::make_shared<const CountedMachine>(std::move(machine));
  parts.charge(counted->bytes_held());
  const int index = parts.draft.machines.size();
  parts.draft.machines.push_back(std::move(counted));
  const Node node = parts.add({.kind = Kind::kMachine, .begin = index, .end = index + 1});
  parts.machines.emplace(key, node);
  return node;
}

Node Builder::sequence(std::span<const Node> parts) {
  if (parts.empty()) return literal("");
  Node tail = parts.back();
  for (size_t head = parts.size() - 1; head-- > 0;) {
    tail = parts_->add(parts_->linked({.kind = Kind::kPair}, std::array{parts[head], tail}));
  }
  return tail;
}

Node Builder::choice(std::span<const Node> options) {
  if (options.size() == 1) return options[0];
  return parts_->add(parts_->linked({.kind = Kind::kChoice}, options));
}

Node Builder::repeat(Node item, int least, int most) {
  least = std::max(least, 0);
  if (least > most) return choice({});
  if (most == 0) return literal("");
  return parts_->add(
      parts_->linked({.kind = Kind::kRepeat, .least = least, .most = most}, std::array{item}));
}

Node Builder::declare() { return choice({}); }

void Builder::define(Node rule, Node body) {
  (*parts_)[rule] = parts_->linked({.kind = Kind::kChoice}, std::array{body});
}

std::shared_ptr<const Grammar> Builder::finish(Node root) {
  return finished(parts_->draft, static_cast<int>(root));
}

}  // namespace lockstep::grammar
