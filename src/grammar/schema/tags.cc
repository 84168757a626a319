#include "grammar/schema/tags.h"

#include "grammar/schema/spelling.h"

namespace lockstep::grammar {
namespace {

constexpr int kMaxNameBytes = 256;

// The names that can stand in a tag.
const Language& tag_names() {
  static const Language names = Language::matching(R"(^[^>\r\n]+$)");
  return names;
}

// A pattern for the texts that a reader would take for a value of another type, and that might
// then be invalid. Empty if there are none: every value of a free type is valid.
std::string mistakable(const Shapes& shapes) {
  std::string forms;
  const auto add = [&](const auto& list, Kind kind, std::string_view form) {
    const bool some = !list.empty() || std::ranges::count(shapes.scalars, kind, &Value::kind) > 0;
    if (some && (list.empty() || !list.front().free())) forms += fmt::format("|{}", form);
  };
  add(shapes.numbers, Kind::kNumber, R"(-?\d+(\.\d+)?([eE][-+]?\d+)?)");
  add(shapes.arrays, Kind::kArray, R"(\[\s*(([-\d"\[{]|true|false|null)[\s\S]*)?\])");
  add(shapes.objects, Kind::kObject, R"(\{\s*("[\s\S]*)?\})");
  if (std::ranges::count(shapes.scalars, Kind::kBoolean, &Value::kind) == 1) forms += "|true|false";
  return forms.empty() ? "" : fmt::format(R"(^\s*({})\s*$)", forms.substr(1));
}

class TagWriter {
 public:
  TagWriter(Builder& builder, Sets& sets, Writer& writer, const Tags& tags)
      : builder_(builder), sets_(sets), writer_(writer), tags_(tags) {}

  Node object(const Objects& objects) {
    const Listing listing =
        writer_.members(objects, {.key = [this](std::string_view name) { return key(name); },
                                  .keys = [this](const Language& names) { return keys(names); },
                                  .value = [this](Set set) { return value(set); },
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
    Machine machine = (names & tag_names()).as_plain(0, kUnbounded, tags_.after_key);
    for (Machine::State& state : machine.states) {
      for (Machine::Edge& edge : state.edges) edge.counts = true;
    }
    machine.most = kMaxNameBytes + tags_.after_key.size();
    return builder_.sequence({builder_.literal(tags_.open), writer_.machine(std::move(machine))});
  }

  Node value(Set set) {
    if (const auto known = values_.find(set); known != values_.end()) return known->second;
    const Node closed = writer_.enforce(
        nullptr, [&] { return closed_value(sets_.shapes(set)); }, [&] { return free_text(); });
    return values_[set] = builder_.sequence({closed, builder_.literal(tags_.after_value)});
  }

  Node free_text() {
    if (!free_text_) free_text_ = text(Language::any(), {});
    return *free_text_;
  }

  Node text(const Language& language, Count length) {
    if (length.empty()) return builder_.choice({});
    return writer_.machine(language.as_plain(length.least, length.most, tags_.closer));
  }

  Node closed_value(const Shapes& shapes) {
    const auto is_string = [](const Value* scalar) { return scalar->kind == Kind::kString; };
    const bool textual = !shapes.strings.empty() || std::ranges::any_of(shapes.scalars, is_string);
    const std::string pattern = textual ? mistakable(shapes) : "";
    if (pattern.empty() && !shapes.strings.empty() && shapes.strings.front().free()) {
      return free_text();
    }
    const Language safe = pattern.empty() ? Language::any() : ~sets_.matching(pattern);

    std::vector<std::string> words;
    for (const Value* scalar : shapes.scalars) {
      if (!is_string(scalar) || !safe.contains(scalar->text)) continue;
      sets_.spend(1 + scalar->text.size());
      std::string word = scalar->text + std::string(tags_.closer);
      if (word.find(tags_.closer) == scalar->text.size()) words.push_back(std::move(word));
    }
    Shapes others = shapes;
    std::erase_if(others.scalars, is_string);
    others.strings.clear();
    std::vector<Node> options = {
        add_words(builder_, std::move(words)),
        builder_.sequence({writer_.value(others), builder_.literal(tags_.closer)})};
    for (const Strings& strings : shapes.strings) {
      options.push_back(
          text(strings.language ? sets_.paid(*strings.language & safe) : safe, strings.length));
    }
    return builder_.choice(options);
  }

  Builder& builder_;
  Sets& sets_;
  Writer& writer_;
  const Tags& tags_;
  std::map<Set, Node> values_;
  std::optional<Node> free_text_;
};

}  // namespace

Node add_tagged(Builder& builder, Sets& sets, Writer& writer, const Shapes& shapes,
                const Tags& tags) {
  TagWriter tag_writer(builder, sets, writer, tags);
  std::vector<Node> options;
  options.reserve(shapes.objects.size());
  for (const Objects& objects : shapes.objects) options.push_back(tag_writer.object(objects));
  return builder.choice(options);
}

}  // namespace lockstep::grammar
