#include "text/jinja/print.h"

#include <utf8proc.h>

#include <cmath>
#include <set>

#include "text/jinja/limits.h"
#include "text/jinja/operators.h"
#include "text/jinja/strings.h"

namespace lockstep::jinja {
namespace {

std::string format_float(double number) {
  if (std::isnan(number)) return "nan";
  const std::string digits = fmt::format("{}", number);
  return digits.find_first_of(".ei") == std::string::npos ? digits + ".0" : digits;
}

// `escape` gives a character's spelling, or nothing to leave it as it is.
template <class Escape>
void append_quoted(Text& out, const Text& text, std::string_view quote, Escape escape) {
  spend_steps(text.size() / 4);
  out.append(quote);
  size_t copied = 0;
  for (size_t offset = 0; offset < text.size();) {
    const Character character = character_at(text.view(), offset);
    if (const std::string spelling = escape(character.code); !spelling.empty()) {
      out.append(text.slice(copied, offset));
      out.append(spelling, text.origin_at(offset));
      copied = offset + character.size;
    }
    offset += character.size;
  }
  out.append(text.slice(copied, text.size()));
  out.append(quote);
}

// The escapes that Python and JSON have in common.
std::string short_escape(char32_t code, char32_t quote) {
  if (code == quote || code == '\\') return {'\\', static_cast<char>(code)};
  return code == '\n' ? "\\n" : code == '\r' ? "\\r" : code == '\t' ? "\\t" : "";
}

bool is_printable(char32_t code) {
  if (code < 0x80) return code >= ' ' && code != 0x7F;
  const auto category = utf8proc_category(static_cast<utf8proc_int32_t>(code));
  return category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS;
}

std::string python_escape(char32_t code, char32_t quote) {
  if (std::string spelling = short_escape(code, quote); !spelling.empty()) return spelling;
  if (is_printable(code)) return {};
  const uint32_t number = code;
  if (number <= 0xFF) return fmt::format("\\x{:02x}", number);
  return number <= 0xFFFF ? fmt::format("\\u{:04x}", number) : fmt::format("\\U{:08x}", number);
}

std::string json_escape(char32_t code, bool ascii_only) {
  if (std::string spelling = short_escape(code, '"'); !spelling.empty()) return spelling;
  if (code == '\b') return "\\b";
  if (code == '\f') return "\\f";
  if (code >= ' ' && (code < 0x7F || !ascii_only)) return {};
  const uint32_t number = code;
  if (number <= 0xFFFF) return fmt::format("\\u{:04x}", number);
  return fmt::format("\\u{:04x}\\u{:04x}", 0xD800 + ((number - 0x10000) >> 10),
                     0xDC00 + (number & 0x3FF));
}

// Python's repr().
void append_python(Text& out, const Value& value) {
  spend_steps();
  if (const auto* text = value.get<Text>()) {
    const auto holds = [&](char quote) { return text->view().find(quote) != std::string::npos; };
    const std::string_view quote = holds('\'') && !holds('"') ? "\"" : "'";
    append_quoted(out, *text, quote, [&](char32_t code) { return python_escape(code, quote[0]); });
  } else if (const auto* list = value.get<List>()) {
    out.append(list->is_tuple() ? "(" : "[");
    for (const Value& item : *list) {
      if (&item != list->begin()) out.append(", ");
      append_python(out, item);
    }
    out.append(!list->is_tuple() ? "]" : list->size() == 1 ? ",)" : ")");
  } else if (const auto* dict = value.get<Dict>()) {
    out.append("{");
    for (const Dict::Entry& entry : dict->entries()) {
      if (&entry != dict->entries().data()) out.append(", ");
      append_python(out, entry.first);
      out.append(": ");
      append_python(out, entry.second);
    }
    out.append("}");
  } else if (value.is<bool>()) {
    out.append(value.truthy() ? "True" : "False");
  } else if (value.is<Integer>()) {
    out.append(fmt::format("{}", value.integer()));
  } else if (value.is<double>()) {
    out.append(format_float(value.number()));
  } else if (value.is<None>() || value.is<Undefined>()) {
    out.append(value.is<None>() ? "None" : "Undefined");
  } else {
    fail("cannot print {}", value.describe());
  }
}

class JsonWriter {
 public:
  JsonWriter(const JsonStyle& style, Text& out) : style_(style), out_(out) {}

  void write(const Value& value, int level) {
    spend_steps();
    if (const auto* text = value.get<Text>()) {
      append_quoted(out_, *text, "\"",
                    [&](char32_t code) { return json_escape(code, style_.ascii_only); });
    } else if (const auto* list = value.get<List>()) {
      write_group("[", "]", list->size(), level, [&](size_t i) { write((*list)[i], level + 1); });
    } else if (const auto* dict = value.get<Dict>()) {
      write_object(*dict, level);
    } else {
      out_.append(scalar(value));
    }
  }

 private:
  static std::string scalar(const Value& value) {
    if (value.is<None>()) return "null";
    if (value.is<bool>()) return value.truthy() ? "true" : "false";
    if (!value.is_number()) fail("cannot write {} as JSON", value.describe());
    if (std::isnan(value.number())) return "NaN";
    if (std::isinf(value.number())) return value.number() < 0 ? "-Infinity" : "Infinity";
    return std::string(to_text(value).view());
  }

  void write_object(const Dict& dict, int level) {
    std::vector<const Dict::Entry*> entries;
    for (const Dict::Entry& entry : dict.entries()) entries.push_back(&entry);
    if (style_.sort_keys) {
      const auto precedes = [](const Dict::Entry* left, const Dict::Entry* right) {
        return compare(left->first, right->first) < 0;
      };
      const std::multiset sorted(entries.begin(), entries.end(), precedes);
      entries.assign(sorted.begin(), sorted.end());
    }
    write_group("{", "}", entries.size(), level, [&](size_t i) {
      const auto& [key, value] = *entries[i];
      write(key.template is<Text>() ? key : Value(Text(scalar(key))), level + 1);
      out_.append(style_.after_key);
      write(value, level + 1);
    });
  }

  template <class WriteItem>
  void write_group(const char* open, const char* close, size_t size, int level, WriteItem item) {
    out_.append(open);
    for (size_t i = 0; i < size; ++i) {
      if (i > 0) out_.append(style_.after_item);
      start_line(level + 1);
      item(i);
    }
    if (size > 0) start_line(level);
    out_.append(close);
  }

  void start_line(int level) {
    if (!style_.indent) return;
    spend_steps(level);
    out_.append("\n");
    for (int i = 0; i < level; ++i) out_.append(*style_.indent);
  }

  const JsonStyle& style_;
  Text& out_;
};

}  // namespace

Text to_text(const Value& value) {
  if (const auto* text = value.get<Text>()) return *text;
  Text out;
  if (!value.is<Undefined>()) append_python(out, value);
  return out;
}

Text to_json(const Value& value, const JsonStyle& style) {
  Text out;
  JsonWriter(style, out).write(value, 0);
  return out;
}

}  // namespace lockstep::jinja
