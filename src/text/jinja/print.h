// Values as text, the way Python writes them.
#pragma once

#include <optional>

#include "text/jinja/value.h"

namespace lockstep::jinja {

// Python's str(). An undefined value prints as nothing.
Text to_text(const Value& value);

// The arguments of Python's json.dumps().
struct JsonStyle {
  bool ascii_only = false;
  bool sort_keys = false;
  std::optional<Text> indent;
  Text after_item{", "};
  Text after_key{": "};
};

Text to_json(const Value& value, const JsonStyle& style);

}  // namespace lockstep::jinja
