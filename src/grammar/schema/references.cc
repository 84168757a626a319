#include "grammar/schema/references.h"

#include <algorithm>
#include <charconv>

namespace lockstep::grammar {
namespace {

std::string_view text_of(const Value& schema, std::string_view keyword) {
  const Value* found = schema.find(keyword);
  return found && found->kind == Kind::kString ? std::string_view(found->text) : "";
}

std::string_view before_fragment(std::string_view uri) { return uri.substr(0, uri.find('#')); }

// What "#" means at a value: the nearest schema around it with an address of its own.
const Value* resource_of(const Value* value) {
  while (value->parent && before_fragment(text_of(*value, "$id")).empty()) value = value->parent;
  return value;
}

const Value* member(const Value& parent, std::string_view step) {
  if (parent.kind == Kind::kArray) {
    size_t index = parent.members.size();
    std::from_chars(step.data(), step.data() + step.size(), index);
    const bool found = index < parent.members.size() && parent.members[index]->key == step;
    return found ? parent.members[index] : nullptr;
  }
  std::string key;
  for (size_t at = 0; at < step.size(); ++at) {
    const std::string_view pair = step.substr(at, 2);
    key += pair == "~1" ? '/' : step[at];
    if (pair == "~0" || pair == "~1") ++at;
  }
  return parent.find(key);
}

std::string percent_decoded(std::string_view text) {
  std::string decoded;
  for (size_t at = 0; at < text.size(); ++at) {
    uint8_t byte = 0;
    const char* digits = text.data() + at + 1;
    const bool escaped = text[at] == '%' && at + 2 < text.size() &&
                         std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2;
    decoded += escaped ? static_cast<char>(byte) : text[at];
    if (escaped) at += 2;
  }
  return decoded;
}

}  // namespace

References::References(const std::deque<Value>& document) {
  for (const Value& value : document) {
    const std::string_view id = text_of(value, "$id");
    if (!before_fragment(id).empty()) resources_.emplace(before_fragment(id), &value);
    const std::string_view anchor = id.starts_with('#') ? id.substr(1) : text_of(value, "$anchor");
    if (!anchor.empty()) anchors_.emplace(std::pair(resource_of(&value), anchor), &value);
  }
}

const Value* References::target(const Value& reference) const {
  if (reference.kind != Kind::kString) return nullptr;
  const std::string_view uri = reference.text;
  const std::string_view address = before_fragment(uri);
  const Value* value = resource_of(&reference);
  if (!address.empty()) {
    const auto resource = resources_.find(address);
    if (resource == resources_.end()) return nullptr;
    value = resource->second;
  }
  const std::string fragment =
      percent_decoded(uri.substr(std::min(address.size() + 1, uri.size())));
  if (!fragment.empty() && !fragment.starts_with('/')) {
    const auto anchor = anchors_.find({value, fragment});
    return anchor == anchors_.end() ? nullptr : anchor->second;
  }
  for (std::string_view rest = fragment; value && !rest.empty();) {
    const size_t end = std::min(rest.find('/', 1), rest.size());
    value = member(*value, rest.substr(1, end - 1));
    rest.remove_prefix(end);
  }
  return value;
}

}  // namespace lockstep::grammar
