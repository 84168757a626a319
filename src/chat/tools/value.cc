#include "chat/tools/value.h"

#include <algorithm>
#include <optional>

#include "base/letter_case.h"
#include "chat/tools/place.h"

namespace lockstep {
namespace {

using enum ValueType::Kind;

bool is_word(std::string_view text, const ValueType& type) {
  return std::ranges::find(type.words, text) != type.words.end();
}

bool is_plain_string(const ValueType& type) { return type.kinds == kString && type.words.empty(); }

// 5.0 is an integer to a schema, but not to every client.
std::string_view without_zero_fraction(std::string_view number) {
  const size_t last = number.find_last_not_of('0');
  return last != std::string_view::npos && number[last] == '.' ? number.substr(0, last) : number;
}

unsigned kind_of(std::string_view json) {
  switch (json[0]) {
    case 'n':
      return kNull;
    case 't':
    case 'f':
      return kBoolean;
    case '"':
      return kString;
    case '[':
      return kArray;
    case '{':
      return kObject;
    default:
      return without_zero_fraction(json).find_first_of(".-", 1) == json.npos ? kInteger : kFraction;
  }
}

// Qwen's templates write these in past calls, so they are no slips.
bool is_python_constant(std::string_view text) {
  return text == "None" || text == "True" || text == "False";
}

// Spellings that have a plain meaning only where a string is not admitted.
std::optional<std::string> constant_for(std::string_view text, const ValueType& type) {
  const std::string word = lower_case(trimmed(text));
  if (type.admits(kBoolean)) {
    const bool digits = !type.admits(kInteger);
    if (word == "true" || word == "yes" || (digits && word == "1")) return "true";
    if (word == "false" || word == "no" || (digits && word == "0")) return "false";
  }
  if (type.admits(kNull) && (word.empty() || word == "null" || word == "none")) return "null";
  return std::nullopt;
}

std::string value_of(std::string_view text, const ValueType& type, bool exact, bool unquote) {
  if (is_plain_string(type) || is_word(text, type)) return json_string(text);
  if (!exact && is_word(trimmed(text), type)) return json_string(trimmed(text));
  const bool may_be_string = type.admits(kString);
  if (auto constant = may_be_string ? std::nullopt : constant_for(text, type)) return *constant;

  LooseJson json;
  const bool valid = std::ranges::all_of(text, [&](char byte) { return json.push(byte); }) &&
                     json.finish(!may_be_string);
  if (!valid) return json_string(text);
  const std::string& value = json.output();
  const unsigned kind = kind_of(value);
  if (kind == kString) {
    const bool inner = unquote && (!may_be_string || (!exact && is_word(json.string(), type)));
    return inner ? value_of(json.string(), type, exact, false) : json_string(text);
  }
  if (may_be_string) {
    // A number that needs repair, such as 007 or +44, is more likely a name.
    const bool doubtful =
        exact ? (json.repaired() && !is_python_constant(text)) || trimmed(text) != text
              : json.repaired() && (kind == kInteger || kind == kFraction);
    if (doubtful || !type.admits(kind)) return json_string(text);
  }
  if (kind == kInteger && !type.admits(kFraction)) return std::string(without_zero_fraction(value));
  return value;
}

}  // namespace

std::string typed_value(std::string_view text, const ValueType& type, bool exact) {
  return value_of(text, type, exact, true);
}

ValueWriter::ValueWriter(const ValueType& type, bool exact)
    : type_(type), exact_(exact), json_([this] {
        if (json_.levels().size() == 1 && json_.levels()[0].closer == ']') {
          elements_end_ = json_.output().size();
        }
      }) {}

void ValueWriter::push(std::string_view text, std::string& out) {
  for (const char byte : text) {
    if (is_text_) {
      append_escaped({&byte, 1}, out);
      continue;
    }
    held_ += byte;
    if (broken_ || is_plain_string(type_) || !json_.push(byte)) {
      // A short text may still be a constant, or one of the schema's words.
      broken_ = true;
      if (is_plain_string(type_) || held_.size() > kHeldJsonBytes) cut(out);
    } else if (byte == ',' && json_.levels().size() == 1 && !json_.in_string() &&
               elements_end_ > kHeldJsonBytes && !type_.admits(kString)) {
      send_elements(elements_end_, out);
    }
  }
}

void ValueWriter::finish(std::string& out) {
  if (!is_text_ && sent_ == 0) {
    out += typed_value(held_, type_, exact_);
  } else if (!broken_ && json_.finish(true)) {
    send_elements(json_.output().size(), out);
  } else {
    cut(out);
    out += sent_ > 0 ? "\"}]" : "\"";
  }
}

// The rest of an array that broke goes into a last element that no tool will take for a good one.
void ValueWriter::cut(std::string& out) {
  if (is_text_) return;
  is_text_ = true;
  out += sent_ > 0 ? R"(,{"unparsed":")" : "\"";
  append_escaped(held_, out);
}

void ValueWriter::send_elements(size_t end, std::string& out) {
  out.append(json_.output(), sent_, end - sent_);
  sent_ = end;
  held_.clear();
}

}  // namespace lockstep
