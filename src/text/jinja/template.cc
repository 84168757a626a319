#include "text/jinja/template.h"

#include <nlohmann/json.hpp>

#include "base/units.h"
#include "text/jinja/interpreter.h"
#include "text/jinja/limits.h"
#include "text/jinja/parser.h"

namespace lockstep::jinja {
namespace {

using Json = nlohmann::ordered_json;

Text text_from(const std::string& string, Origin origin) {
  Text text;
  text.append(string, origin);
  return text;
}

Value value_from(const Json& json, Origin origin, int depth);

Value traced_list(const Json& items, int depth) {
  List list;
  Origin origin = 0;
  for (const Json& item : items) list.append(value_from(item, origin++, depth + 1));
  return list;
}

void add_members(const Json& object, Origin origin, int depth, std::vector<Dict::Entry>& entries,
                 std::optional<std::string_view> traced = {}) {
  for (const auto& [key, member] : object.items()) {
    entries.emplace_back(text_from(key, origin), key == traced && member.is_array()
                                                     ? traced_list(member, depth + 1)
                                                     : value_from(member, origin, depth + 1));
  }
}

Value value_from(const Json& json, Origin origin, int depth) {
  check_depth(depth, kMaxNesting);
  if (json.is_string()) return text_from(json.get_ref<const std::string&>(), origin);
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_unsigned()) return Integer{json.get<uint64_t>()};
  if (json.is_number_integer()) return Integer{json.get<int64_t>()};
  if (json.is_number()) return json.get<double>();
  if (json.is_array()) {
    List list;
    for (const Json& item : json) list.append(value_from(item, origin, depth + 1));
    return list;
  }
  if (!json.is_object()) return None{};
  std::vector<Dict::Entry> entries;
  add_members(json, origin, depth, entries);
  return Dict(std::move(entries));
}

// Runs `work` on a fresh budget, and adds to its failure the line that it had reached, if any.
template <class Work>
auto with_line(Work work) {
  renew_budget();
  int line = 0;
  try {
    return work(line);
  } catch (const Raised&) {
    throw;
  } catch (const Error& error) {
    if (line == 0) fail("the chat template's input: {}", error.what());
    fail("chat template, line {}: {}", line, error.what());
  }
}

}  // namespace

Template::Template(std::string_view source) {
  if (source.size() > kMaxSourceBytes) {
    fail("the chat template is larger than {}", format_bytes(kMaxSourceBytes));
  }
  program_ = with_line([&](int& line) {
    line = 1;
    return std::make_shared<const Program>(parse(source, line));
  });
}

Rendered Template::render(const Json& data, const Json& constants,
                          std::optional<std::string_view> traced) const {
  return with_line([&](int& line) {
    std::vector<Dict::Entry> variables;
    add_members(constants, kTemplate, 0, variables);
    add_members(data, kOtherData, 0, variables, traced);
    const Text text = interpret(*program_, Dict(std::move(variables)), line);
    return Rendered{std::string(text.view()), text.data_ranges()};
  });
}

}  // namespace lockstep::jinja
