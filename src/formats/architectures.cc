#include "formats/architectures.h"

#include <string>

#include "formats/model_file.h"

namespace lockstep {
namespace {

constexpr Architecture kArchitectures[] = {
    {.name = "qwen35", .model_type = "qwen3_5", .head_size = 256, .hybrid = true},
    {.name = "qwen35moe",
     .model_type = "qwen3_5_moe",
     .head_size = 256,
     .hybrid = true,
     .experts = true},
    {.name = "qwen4exp",
     .model_type = "qwen4_exp",
     .head_size = 256,
     .hybrid = true,
     .experts = true,
     .streams = true},
    {.name = "llama", .model_type = "llama"},
    {.name = "qwen2", .model_type = "qwen2"},
    {.name = "qwen3", .model_type = "qwen3", .head_size = 128},
};

const Architecture& find(std::string_view Architecture::* field, std::string_view wanted) {
  std::string supported;
  for (const Architecture& architecture : kArchitectures) {
    if (architecture.*field == wanted) return architecture;
    supported += fmt::format("{}{}", supported.empty() ? "" : ", ", architecture.*field);
  }
  fail("the architecture {} is not supported ({} are)", quote(wanted), supported);
}

}  // namespace

const Architecture& find_gguf_architecture(std::string_view name) {
  return name == kDflash.name ? kDflash : find(&Architecture::name, name);
}

const Architecture& find_folder_architecture(std::string_view model_type) {
  // The text model of a multimodal family, saved alone, has this suffix.
  constexpr std::string_view kTextOnly = "_text";
  if (model_type.ends_with(kTextOnly)) model_type.remove_suffix(kTextOnly.size());
  return find(&Architecture::model_type, model_type);
}

}  // namespace lockstep
