#include "grammar/schema/listing.h"

#include <bit>

namespace lockstep::grammar {
namespace {

constexpr size_t kStepsOfState = 8;

// Both orders are built from the end: a state is the node of all that may still follow.
class Lister {
 public:
  Lister(Builder& builder, Sets& sets, const Listing& listing)
      : builder_(builder), sets_(sets), listing_(listing) {}

  // A state is a place among the entries, and the count so far for as long as that matters.
  Node in_order() {
    const int entries = listing_.entries.size();
    const auto [least, most] = listing_.size;
    const bool capped = most != kUnbounded && (listing_.extra || most < entries);
    const int top = std::min(entries, capped ? most : std::max(least, 1));
    std::vector<Node> states;
    for (int count = 0; count <= top; ++count) states.push_back(ending(count));
    for (int place = entries - 1; place >= 0; --place) {
      const auto [node, required] = listing_.entries[place];
      for (int count = 0; count <= std::min(top, place); ++count) {
        sets_.spend(kStepsOfState);
        const Node taken = count == most ? builder_.choice({})
                                         : step(count, node, states[std::min(count + 1, top)]);
        states[count] = required ? taken : builder_.choice({taken, states[count]});
      }
    }
    return states.front();
  }

  // A state is the set of entries that have come.
  Node in_any_order() {
    const size_t entries = listing_.entries.size();
    std::vector<Node> states(size_t{1} << entries);
    for (size_t seen = states.size(); seen-- > 0;) {
      sets_.spend(kStepsOfState);
      const int count = std::popcount(seen);
      std::vector<Node> options;
      bool complete = true;
      for (size_t index = 0; index < entries; ++index) {
        const size_t next = seen | size_t{1} << index;
        if (next == seen) continue;
        const auto [node, required] = listing_.entries[index];
        if (count < listing_.size.most) options.push_back(step(count, node, states[next]));
        complete = complete && !required;
      }
      if (complete) options.push_back(ending(count));
      states[seen] = builder_.choice(options);
    }
    return states.front();
  }

 private:
  Node step(int count, Node member, Node rest) {
    return count == 0 ? builder_.sequence({member, rest})
                      : builder_.sequence({listing_.separator, member, rest});
  }

  Node ending(int count) {
    const int least = std::max({listing_.size.least, count, 1}) - count;
    const int most = listing_.size.most == kUnbounded ? kUnbounded : listing_.size.most - count;
    if (least > most || (least > 0 && !listing_.extra)) return builder_.choice({});
    if (!listing_.extra || most == 0) return builder_.sequence({});
    const Node more = builder_.sequence({listing_.separator, *listing_.extra});
    if (count > 0) return builder_.repeat(more, least, most);
    return builder_.sequence(
        {*listing_.extra, builder_.repeat(more, least - 1, most == kUnbounded ? most : most - 1)});
  }

  Builder& builder_;
  Sets& sets_;
  const Listing& listing_;
};

}  // namespace

int Listing::required() const { return std::ranges::count(entries, true, &Entry::required); }

Node add_listing(Builder& builder, Sets& sets, const Listing& listing) {
  Lister lister(builder, sets, listing);
  return listing.any_order ? lister.in_any_order() : lister.in_order();
}

}  // namespace lockstep::grammar
