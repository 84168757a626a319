// An HFQM file's metadata. Most of it is a tokenizer, so members are parsed only when asked for.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "formats/metadata.h"

namespace lockstep::hfqm {

// The text of each member that is not null.
using JsonMembers = std::map<std::string, std::string_view, std::less<>>;

struct JsonObject {
  JsonMembers members;
  std::string_view rest;  // what follows its closing brace
};

// Splits the object that `text` starts with, and checks its size and nesting.
JsonObject take_json_object(std::string_view text);

// The value of a member that is a string.
std::string parse_json_string(std::string_view text);

// The member `gguf_meta`, which holds a GGUF file's keys.
Metadata parse_gguf_keys(std::string_view text);

}  // namespace lockstep::hfqm
