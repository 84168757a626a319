#include "formats/folder.h"

#include "formats/folder_config.h"
#include "formats/folder_tensors.h"
#include "formats/json_settings.h"
#include "formats/model_file.h"
#include "formats/safetensors.h"

namespace lockstep {
namespace {

[[noreturn]] void fail_without_config(const std::filesystem::path& folder) {
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; entry != end;
       entry.increment(error)) {
    if (has_extension(entry->path(), ".gguf")) {
      fail("{} has no config.json; for a GGUF model give its file, such as {}", folder.string(),
           entry->path().string());
    }
  }
  if (error) fail("cannot read {}: {}", folder.string(), error.message());
  fail("{} has no config.json, so it is not a model's folder", folder.string());
}

// The folder's name, or the repository's where it is .../models--OWNER--NAME/snapshots/COMMIT.
std::string model_name(const std::filesystem::path& folder) {
  std::error_code ignored;
  const auto path = std::filesystem::canonical(folder, ignored);
  const std::string repository = path.parent_path().parent_path().filename().string();
  if (path.parent_path().filename() == "snapshots" && repository.starts_with("models--")) {
    return repository.substr(repository.rfind("--") + 2);
  }
  return path.filename().string();
}

// Without the setting, a model is tied exactly if it stores no head.
void tie_head(const Metadata& config, LazyTensors& tensors) {
  if (!config.has("tie_word_embeddings")) return;
  if (config.integer("tie_word_embeddings") != 0) {
    tensors.erase("output.weight");
  } else if (!tensors.contains("output.weight")) {
    fail("tie_word_embeddings is false, but the model has no tensor lm_head.weight");
  }
}

}  // namespace

Contents read_folder(const std::filesystem::path& folder) {
  const auto config_path = folder / "config.json";
  if (!is_present(config_path)) fail_without_config(folder);
  const Metadata config = text_config(read_json_settings(config_path));
  Architecture architecture;
  Contents contents;
  naming_file(config_path, [&] {
    architecture = architecture_of(config);
    contents = convert_config(architecture, config);
    add_end_tokens(config, contents.metadata);
  });
  contents.metadata.set("general.name", model_name(folder));

  if (const auto path = folder / "generation_config.json"; is_present(path)) {
    const Metadata generation = read_json_settings(path);
    naming_file(path, [&] {
      add_sampling_defaults(generation, contents.metadata);
      add_end_tokens(generation, contents.metadata);
    });
  }

  const LazyTensors stored = read_safetensors(folder);
  naming_file(folder, [&] {
    convert_tensors(architecture, stored, contents);
    if (!architecture.drafter) tie_head(config, contents.tensors);
  });
  return contents;
}

}  // namespace lockstep
