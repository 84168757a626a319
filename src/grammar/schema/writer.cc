#include "grammar/schema/writer.h"

#include "grammar/schema/spelling.h"
#include "grammar/text/number.h"

namespace lockstep::grammar {
namespace {

constexpr size_t kMaxInAnyOrder = 8;
constexpr size_t kMaxSubsets = 512;  // of all the objects of one tool
constexpr size_t kMaxDistinct = 10;
constexpr size_t kMaxClasses = 32;
constexpr size_t kStepsOfState = 12;

template <class Make>
Node cached(std::map<std::string, Node>& cache, const std::string& key, const Make& make) {
  if (const auto known = cache.find(key); known != cache.end()) return known->second;
  return cache.emplace(key, make()).first->second;
}

}  // namespace

Writer::Writer(Builder& builder, Sets& sets, bool arguments)
    : builder_(builder), sets_(sets), arguments_(arguments), gap_(add_gap(builder)) {
  const Node colon = add_words(builder, {":", ": "});
  json_ = {.key =
               [this, colon](std::string_view name) {
                 std::vector<std::string> words;
                 spell_string(name, words);
                 return builder_.sequence({add_words(builder_, std::move(words)), colon});
               },
           .keys =
               [this, colon](const Language& names) {
                 return builder_.sequence(
                     {machine([&] { return names.as_json(0, kUnbounded); }), colon});
               },
           .value = [this](Set set, auto /*name*/) { return rule(set); },
           .separator = builder.sequence({builder.literal(","), gap_})};
}

Node Writer::machine(const std::function<Machine()>& make) {
  return sets_.paid([&] {
    Machine made = make();
    // Each character of a least length may cost a pass over the states.
    sets_.spend(made.states.size() * (kStepsOfState + std::min(made.least, 1024) / 4));
    return builder_.machine(std::move(made));
  });
}

Node Writer::enforce(const Value* keyword, const std::function<Node()>& exact,
                     const std::function<Node()>& loose) {
  try {
    return keyword ? blaming(*keyword, exact) : exact();
  } catch (const Error&) {
    if (!arguments_) throw;
    sets_.spend(Sets::kStepsOfFailure);
    return loose();
  }
}

Node Writer::rule(Set set) {
  const auto [entry, added] = rules_.try_emplace(set);
  if (added) undefined_.emplace_back(set, entry->second = builder_.declare());
  return entry->second;
}

void Writer::define_rules() {
  for (; !undefined_.empty(); undefined_.pop_front()) {
    const auto [set, node] = undefined_.front();
    const auto exact = [&, set = set] { return value(sets_.shapes(set)); };
    builder_.define(node, enforce(nullptr, exact, [&] { return rule(Set::kAll); }));
  }
}

Node Writer::value(const Shapes& shapes) {
  std::vector<std::string> words;
  for (const Value* scalar : shapes.scalars) {
    sets_.spend(1 + scalar->text.size());
    spell_scalar(*scalar, words);
  }
  std::vector<Node> options = {add_words(builder_, std::move(words))};
  for (const Numbers& numbers : shapes.numbers) options.push_back(number(numbers));
  for (const Strings& strings : shapes.strings) options.push_back(string(strings));
  for (const Arrays& arrays : shapes.arrays) options.push_back(array(arrays));
  for (const Objects& objects : shapes.objects) {
    const Listing listing = members(objects, json_);
    options.push_back(
        enclosed("{}", add_listing(builder_, sets_, listing), listing.may_be_empty()));
  }
  return builder_.choice(options);
}

Node Writer::number(const Numbers& numbers) {
  NumberSet set{numbers.integers, numbers.fractions};
  std::string key = fmt::format("{} {}", numbers.integers, numbers.fractions);
  const auto add_bound = [&](Numbers::Bound bound, std::vector<NumberSet::Bound>& bounds) {
    if (bound.value) bounds.push_back({bound.value->text, bound.exclusive});
    key += fmt::format(" {} {}", bound.value ? bound.value->text : "", bound.exclusive);
  };
  add_bound(numbers.minimum, set.minimums);
  add_bound(numbers.maximum, set.maximums);
  for (const Value* divisor : numbers.divisors) {
    key += " " + set.multiples_of.emplace_back(divisor->text);
  }
  sets_.spend(key.size() / 8);
  const auto loose = [&] {
    if (numbers.divisors.empty())
      return machine([&] { return number_machine({true, numbers.fractions}); });
    return number({numbers.integers, numbers.fractions, numbers.minimum, numbers.maximum});
  };
  return cached(plain_, key, [&] {
    const Value* keyword = numbers.divisors.empty() ? numbers.keyword : numbers.divisors.front();
    return enforce(keyword, [&] { return machine([&] { return number_machine(set); }); }, loose);
  });
}

Node Writer::string(const Strings& strings) {
  const Count length = strings.length;
  if (length.empty()) return builder_.choice({});
  const auto exact = [&] {
    const Language language = strings.language.value_or(Language::any());
    return machine([&] { return language.as_json(length.least, length.most); });
  };
  const auto make = [&] {
    return strings.free() ? exact() : enforce(strings.keyword, exact, [&] { return string({}); });
  };
  if (strings.language) return make();
  return cached(plain_, fmt::format("{} {}", length.least, length.most), make);
}

Node Writer::array(const Arrays& arrays) {
  if (arrays.size.empty()) return builder_.choice({});
  const auto any = [&] { return items(arrays); };
  const auto distinct = [&] { return distinct_items(arrays); };
  const bool unique = arrays.unique && arrays.size.most > 1;
  return enclosed("[]", unique ? enforce(arrays.unique, distinct, any) : any(),
                  arrays.size.least == 0);
}

Node Writer::items(const Arrays& arrays) {
  const auto [least, most] = arrays.size;
  if (most == 0) return builder_.choice({});
  const auto further = [&](Set set) { return builder_.sequence({json_.separator, rule(set)}); };
  const int head = std::clamp<int>(arrays.prefix.size(), 1, most);
  sets_.spend(head * 4);
  Node tail = head == most ? builder_.sequence({})
                           : builder_.repeat(further(arrays.rest), std::max(least - head, 0),
                                             most == kUnbounded ? most : most - head);
  for (int index = head - 1; index > 0; --index) {
    tail = builder_.sequence({further(arrays.item(index)), tail});
    if (index >= least) tail = builder_.optional(tail);
  }
  return builder_.sequence({rule(arrays.item(0)), tail});
}

Node Writer::distinct_items(const Arrays& arrays) {
  const Shapes& item = sets_.shapes(arrays.rest);
  if (!arrays.prefix.empty() || item.scalars.size() > kMaxDistinct ||
      item.numbers.size() + item.strings.size() + item.arrays.size() + item.objects.size() > 0) {
    fail("its items are not from a list of at most {} scalars", kMaxDistinct);
  }
  Listing listing{.any_order = true, .size = arrays.size, .separator = json_.separator};
  for (const Value* scalar : item.scalars) listing.entries.push_back({value({{scalar}})});
  return add_listing(builder_, sets_, listing);
}

Listing Writer::members(const Objects& objects, const MemberForm& form) {
  Listing listing{.size = objects.size, .separator = form.separator};
  for (const auto& [name, set, required, placed] : objects.properties) {
    if (set == Set::kNone && !required) continue;
    sets_.spend(8 + name.size() / 8);
    const Node member = builder_.sequence({form.key(name), form.value(set, name)});
    listing.entries.push_back({member, required});
  }
  listing.any_order = afford_any_order(listing.entries.size());
  if (objects.rest == Set::kNone) return listing;
  listing.extra = extra_member(objects, form);
  // Undeclared names may repeat, so only one of them is sure to count.
  if (listing.size.least > listing.required() + 1 && !listing.size.empty()) {
    if (!arguments_) throw Refusal(*objects.keyword, "it counts on several undeclared properties");
    listing.size.least = listing.required() + 1;
  }
  return listing;
}

// The patterns cut the undeclared names into classes, each with one set of values.
Node Writer::extra_member(const Objects& objects, const MemberForm& form) {
  std::vector<std::string> declared;
  declared.reserve(objects.properties.size());
  for (const Objects::Property& each : objects.properties) declared.emplace_back(each.name);
  std::vector<Objects::Pattern> classes = {{sets_.opposite(sets_.one_of(declared)), objects.rest}};
  for (const auto& [names, set] : objects.patterns) {
    const Language others = sets_.opposite(names);
    std::vector<Objects::Pattern> cut;
    for (const Objects::Pattern& each : classes) {
      cut.push_back({sets_.common(each.names, names), sets_.both(each.value, set)});
      cut.push_back({sets_.common(each.names, others), each.value});
    }
    std::erase_if(cut,
                  [](const auto& each) { return each.value == Set::kNone || each.names.empty(); });
    if (cut.size() > kMaxClasses) {
      throw TooComplex(
          fmt::format("the schema's patternProperties overlap in more than {} ways", kMaxClasses));
    }
    classes = std::move(cut);
  }
  std::vector<Node> options;
  options.reserve(classes.size());
  for (const auto& [names, set] : classes) {
    options.push_back(builder_.sequence({form.keys(names), form.value(set, std::nullopt)}));
  }
  return builder_.choice(options);
}

Node Writer::enclosed(std::string_view brackets, Node members, bool may_be_empty) {
  const Node filled = builder_.sequence({members, gap_});
  return builder_.sequence({builder_.literal(brackets.substr(0, 1)), gap_,
                            may_be_empty ? builder_.optional(filled) : filled,
                            builder_.literal(brackets.substr(1))});
}

bool Writer::afford_any_order(size_t entries) {
  if (!arguments_ || entries > kMaxInAnyOrder) return false;
  const size_t subsets = size_t{1} << entries;
  if (subsets_ + subsets > kMaxSubsets) return false;
  subsets_ += subsets;
  return true;
}

}  // namespace lockstep::grammar
