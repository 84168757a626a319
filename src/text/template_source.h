// A model's chat template and the tokens that it may name, whichever file they came from.
#pragma once

#include <array>
#include <map>
#include <optional>
#include <string>

#include "formats/checkpoint.h"
#include "text/tokenizer.h"

namespace lockstep {

struct TokenName {
  const char* variable;  // in templates and in tokenizer_config.json
  const char* gguf_key;
};

inline constexpr std::array<TokenName, 4> kTokenNames = {{
    {"bos_token", "tokenizer.ggml.bos_token_id"},
    {"eos_token", "tokenizer.ggml.eos_token_id"},
    {"pad_token", "tokenizer.ggml.padding_token_id"},
    {"unk_token", "tokenizer.ggml.unknown_token_id"},
}};

struct TemplateSource {
  std::optional<std::string> text;
  std::map<std::string, std::string> named_tokens;  // spellings, by variable
};

// `tokenizer` is the checkpoint's.
TemplateSource read_template_source(const Checkpoint& checkpoint, const Tokenizer& tokenizer);

}  // namespace lockstep
