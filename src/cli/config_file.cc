#include <toml++/toml.h>

#include <map>

#include "cli/input.h"
#include "cli/setting_sources.h"
#include "cli/setting_table.h"
#include "cli/values.h"

namespace lockstep::cli {
namespace {

constexpr size_t kMostBytes = 64 << 10;

std::string scalar_text(const toml::node& node, std::string_view source) {
  if (const auto* text = node.as_string()) return text->get();
  if (const auto* whole = node.as_integer()) return std::to_string(whole->get());
  if (const auto* real = node.as_floating_point()) return fmt::format("{}", real->get());
  if (const auto* truth = node.as_boolean()) return truth->get() ? "true" : "false";
  fail_usage("{} must be one string, number or boolean", source);
}

std::vector<std::string> texts(const toml::node& node, Field::Shape shape,
                               std::string_view source) {
  if (!node.is_array() || shape != Field::Shape::kList) return {scalar_text(node, source)};
  std::vector<std::string> items;
  for (const toml::node& item : *node.as_array()) items.push_back(scalar_text(item, source));
  return items;
}

class ConfigFile {
 public:
  ConfigFile(const std::string& path, const Verb& verb, Settings& settings)
      : path_(path), verb_(verb), settings_(settings) {}

  void apply() {
    const toml::table root = parse();
    apply_keys(root, nullptr);
    for (const auto& [key, node] : root) {
      if (node.is_table()) apply_keys(*node.as_table(), &verb_named(key));
    }
  }

 private:
  toml::table parse() const {
    try {
      return toml::parse(read_text_file(path_, kMostBytes));
    } catch (const toml::parse_error& error) {
      fail_usage("{}:{}: not valid TOML: {}", path_, error.source().begin.line,
                 error.description());
    }
  }

  std::string place(const toml::key& key) const {
    return fmt::format("{}:{}: {}", path_, key.source().begin.line, key.str());
  }

  const Verb& verb_named(const toml::key& key) const {
    for (const Verb& verb : kVerbs) {
      if (verb.name == lower_case(key.str())) return verb;
    }
    fail_usage("{} is not a verb; name the table after one, such as [run]", place(key));
  }

  // `owner` is the verb that the table is named after, or null at the top of the file.
  void apply_keys(const toml::table& table, const Verb* owner) {
    const unsigned verbs = owner ? owner->bit : kEveryVerb;
    std::map<const Setting*, std::string_view> spellings;
    for (const auto& [key, node] : table) {
      if (!owner && node.is_table()) continue;
      const std::string source = place(key);
      const Setting* known = find_setting(key.str(), verbs);
      if (!known) {
        fail_usage("{} is not a setting{}; `lockstep {} --help` lists them", source,
                   owner ? " of this verb" : "", (owner ? *owner : verb_).name);
      }
      if (const auto [earlier, first] = spellings.emplace(known, key.str()); !first) {
        fail_usage("{} is also set as {}; remove one", source, earlier->second);
      }
      if (const Setting* setting = find_setting(key.str(), verbs & verb_.bit)) {
        setting->field.assign(settings_, texts(node, setting->field.shape, source), source);
      }
    }
  }

  const std::string& path_;
  const Verb& verb_;
  Settings& settings_;
};

}  // namespace

void apply_config_file(const std::string& path, const Verb& verb, Settings& settings) {
  ConfigFile(path, verb, settings).apply();
}

}  // namespace lockstep::cli
