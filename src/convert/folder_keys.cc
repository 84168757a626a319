#include "convert/folder_keys.h"

#include "base/error.h"
#include "formats/folder_config.h"
#include "formats/json_settings.h"
#include "text/template_source.h"
#include "text/vocabulary.h"

namespace lockstep {
namespace {

void add_hybrid_keys(const Checkpoint& folder, Metadata& keys) {
  const std::string family = keys.string("general.architecture");
  // How the rotary pairs are shared among the axes of an image. Text does not depend on it.
  const Metadata config =
      text_config(parse_json_settings(folder.companion("config.json").value_or("{}")));
  std::vector<int64_t> sections{11, 11, 10};
  for (const char* key : {"rope_parameters.mrope_section", "rope_scaling.mrope_section"}) {
    if (config.has(key)) sections = config.integers(key);
  }
  sections.resize(4);
  keys.set(family + ".rope.dimension_sections", std::move(sections));

  // llama.cpp wants an entry for the MTP block too.
  if (const std::string list = family + ".attention.recurrent_layers"; keys.has(list)) {
    std::vector<int64_t> recurrent = keys.integers(list);
    recurrent.resize(keys.integer(family + ".block_count"));
    keys.set(list, std::move(recurrent));
  }
}

void add_template_keys(const Checkpoint& folder, Metadata& keys) {
  const Tokenizer tokenizer(folder);
  const TemplateSource source = read_template_source(folder, tokenizer);
  if (source.text) keys.set("tokenizer.chat_template", *source.text);

  if (constexpr const char* kEnds = "tokenizer.ggml.eos_token_ids"; keys.has(kEnds)) {
    const int64_t end = keys.integers(kEnds).back();
    if (end >= 0 && end < tokenizer.size()) keys.set("tokenizer.ggml.eos_token_id", end);
  }
  for (const TokenName& name : kTokenNames) {
    const auto spelling = source.named_tokens.find(name.variable);
    if (spelling == source.named_tokens.end()) continue;
    const std::vector<Token> tokens = tokenizer.encode(spelling->second, Controls::kAsTokens);
    if (tokens.size() == 1) keys.set(name.gguf_key, int64_t{tokens.front()});
  }
}

}  // namespace

Metadata folder_keys(const Checkpoint& folder) {
  Metadata keys = folder.metadata();
  keys.set("general.type", std::string("model"));
  if (find_gguf_architecture(keys.string("general.architecture")).hybrid)
    add_hybrid_keys(folder, keys);
  const auto table = folder.tensors().find("token_embd.weight");
  if (table == folder.tensors().end()) return keys;  // a drafter uses its model's tokenizer

  add_template_keys(folder, keys);
  vocabulary_to_gguf(vocabulary_from_json(folder.companion("tokenizer.json").value_or(""),
                                          folder.companion("tokenizer_config.json").value_or("{}")),
                     table->second.rows, keys);
  return keys;
}

}  // namespace lockstep
