#include "grammar/schema/tags.h"

#include <array>
#include <bitset>

#include "grammar/schema/spelling.h"

namespace lockstep::grammar {
namespace {

constexpr int kMaxNameBytes = 256;

// The names that can stand in a tag.
const Language& tag_names() {
  static const Language names = Language::matching(R"(^[^>\r\n]+$)");
  return names;
}

// The kinds of value that are written as JSON, and the texts that may be read as each.
enum Form { kNull, kBoolean, kInteger, kFraction, kArray, kObject, kForms };
using Forms = std::bitset<kForms>;
constexpr std::array<std::string_view, kForms> kLooks = {
    "null|None",
    "true|false|True|False",
    R"(-?(0|[1-9]\d*)(\.0+)?([eE]\+?\d+)?)",
    R"(-?(0|[1-9]\d*)(\.\d+([eE][-+]?\d+)?|[eE]-\d+))",
    R"(\[\s*(([-\d"\[{]|true|false|null)[\s\S]*)?\])",
    R"(\{\s*("[\s\S]*)?\})"};

// The forms of which the shapes have some value.
Forms touched(const Shapes& shapes) {
  Forms forms;
  for (const Value* scalar : shapes.scalars) {
    if (scalar->kind == Kind::kNull) forms.set(kNull);
    if (scalar->kind == Kind::kBoolean) forms.set(kBoolean);
    if (scalar->kind != Kind::kNumber) continue;
    forms.set(kInteger);
    if (scalar->text.find_first_of(".eE") != std::string::npos) forms.set(kFraction);
  }
  for (const Numbers& numbers : shapes.numbers) {
    forms.set(kInteger).set(kFraction, forms[kFraction] || numbers.fractions);
  }
  return forms.set(kArray, !shapes.arrays.empty()).set(kObject, !shapes.objects.empty());
}

// The forms of which they have every value.
Forms covered(const Shapes& shapes) {
  Forms forms;
  forms[kNull] = touched(shapes)[kNull];
  forms[kBoolean] = std::ranges::count(shapes.scalars, Kind::kBoolean, &Value::kind) == 2;
  for (Numbers numbers : shapes.numbers) {
    if (numbers.free()) forms.set(kFraction);
    numbers.fractions = true;
    if (numbers.free()) forms.set(kInteger);
  }
  forms[kArray] = std::ranges::any_of(shapes.arrays, &Arrays::free);
  forms[kObject] = std::ranges::any_of(shapes.objects, &Objects::free);
  return forms;
}

class TagWriter {
 public:
  TagWriter(Builder& builder, Sets& sets, Writer& writer, const Shapes& root, const Tags& tags)
      : builder_(builder),
        sets_(sets),
        writer_(writer),
        root_(root),
        tags_(tags),
        begun_(tags.after_key.ends_with(tags.closer.front())) {}

  Node object(const Objects& objects) {
    const Listing listing = writer_.members(
        objects, {.key = [this](std::string_view name) { return key(name); },
                  .keys = [this](const Language& names) { return keys(names); },
                  .value = [&](Set set, auto name) { return value(set, expected(objects, name)); },
                  .separator = builder_.sequence({})});
    const Node members = add_listing(builder_, sets_, listing);
    return listing.may_be_empty() ? builder_.optional(members) : members;
  }

 private:
  Node key(std::string_view name) {
    if (name.size() > kMaxNameBytes || !tag_names().contains(name)) return builder_.choice({});
    return builder_.literal(fmt::format("{}{}{}", tags_.open, name, tags_.after_key));
  }

  Node keys(const Language& names) {
    const Node name = writer_.machine([&] {
      Machine machine = sets_.common(names, tag_names()).as_plain(0, kUnbounded, tags_.after_key);
      for (Machine::State& state : machine.states) {
        for (Machine::Edge& edge : state.edges) edge.counts = true;
      }
      machine.most = kMaxNameBytes + tags_.after_key.size();
      return machine;
    });
    return builder_.sequence({builder_.literal(tags_.open), name});
  }

  // A reader types a parameter by its name alone: it takes all alternatives together, and does not
  // follow patterns. These are the forms that it may expect beside those of the value's own set.
  Forms expected(const Objects& own, std::optional<std::string_view> name) {
    if (!name) return own.patterns.empty() ? Forms() : Forms().set();
    Forms forms;
    sets_.spend(root_.objects.size());
    for (const Objects& other : root_.objects) {
      const auto place = other.places.find(*name);
      if (&other == &own || place == other.places.end()) continue;
      const Shapes& shapes = sets_.shapes(other.properties[place->second].value);
      sets_.spend(shapes.scalars.size() / 8);
      forms |= touched(shapes);
    }
    return forms;
  }

  Node value(Set set, Forms expected) {
    const std::pair key(set, expected.to_ullong());
    if (const auto known = values_.find(key); known != values_.end()) return known->second;
    const auto exact = [&] { return closed_value(sets_.shapes(set), expected); };
    const Node closed = writer_.enforce(nullptr, exact, [&] { return free_text(); });
    return values_[key] = builder_.sequence({closed, builder_.literal(tags_.after_value)});
  }

  // The texts that cannot be taken for a value of these forms.
  Language unlike(Forms forms) {
    if (forms.none()) return Language::any();
    std::string looks;
    for (int form = 0; form < kForms; ++form) {
      if (forms[form]) looks += fmt::format("|{}", kLooks[form]);
    }
    return sets_.opposite(sets_.matching(fmt::format(R"(^\s*({})\s*$)", looks.substr(1))));
  }

  Node free_text() {
    if (!free_text_) free_text_ = text(Language::any(), {});
    return *free_text_;
  }

  Node text(const Language& language, Count length) {
    if (length.empty()) return builder_.choice({});
    return writer_.machine(
        [&] { return language.as_plain(length.least, length.most, tags_.closer, begun_); });
  }

  // A string must not be read as a value of another type that is then invalid.
  Node closed_value(const Shapes& shapes, Forms expected) {
    const Forms risky = (expected | touched(shapes)) & ~covered(shapes);
    if (risky.none() && std::ranges::any_of(shapes.strings, &Strings::free)) return free_text();

    const auto is_string = [](const Value* scalar) { return scalar->kind == Kind::kString; };
    std::vector<std::string> words;
    for (const Value* scalar : shapes.scalars) {
      if (!is_string(scalar)) continue;
      sets_.spend(1 + scalar->text.size());
      std::string word = scalar->text + std::string(tags_.closer);
      const bool ends_early = word.find(tags_.closer) < scalar->text.size() ||
                              (begun_ && word.starts_with(tags_.closer.substr(1)));
      if (!ends_early) words.push_back(std::move(word));
    }
    Shapes others = shapes;
    std::erase_if(others.scalars, is_string);
    others.strings.clear();
    std::vector<Node> options = {
        add_words(builder_, std::move(words)),
        builder_.sequence({writer_.value(others), builder_.literal(tags_.closer)})};
    for (const Strings& strings : shapes.strings) {
      const Language language = strings.language.value_or(Language::any());
      options.push_back(text(sets_.common(language, unlike(risky)), strings.length));
    }
    return builder_.choice(options);
  }

  Builder& builder_;
  Sets& sets_;
  Writer& writer_;
  const Shapes& root_;
  const Tags& tags_;
  bool begun_;  // what precedes a value is also the first byte of its closer
  std::map<std::pair<Set, uint64_t>, Node> values_;
  std::optional<Node> free_text_;
};

}  // namespace

Node add_tagged(Builder& builder, Sets& sets, Writer& writer, const Shapes& shapes,
                const Tags& tags) {
  TagWriter tag_writer(builder, sets, writer, shapes, tags);
  std::vector<Node> options;
  options.reserve(shapes.objects.size());
  for (const Objects& objects : shapes.objects) options.push_back(tag_writer.object(objects));
  return builder.choice(options);
}

}  // namespace lockstep::grammar
