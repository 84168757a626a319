#include "formats/folder.h"

#include "formats/folder_config.h"
#include "formats/folder_family.h"
#include "formats/folder_tensors.h"
#include "formats/fused_tensors.h"
#include "formats/hfqm.h"
#include "formats/json_settings.h"
#include "formats/model_file.h"
#include "formats/safetensors.h"

namespace lockstep {
namespace {

[[noreturn]] void fail_without_config(const std::filesystem::path& folder) {
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; entry != end;
       entry.increment(error)) {
    const bool gguf = has_extension(entry->path(), ".gguf");
    if (gguf || is_hfqm(entry->path())) {
      fail("{} has no config.json; for {} model give its file, such as {}", folder.string(),
           gguf ? "a GGUF" : "an HFQM", entry->path().string());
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

  Safetensors stored = read_safetensors(folder);
  naming_file(folder, [&] {
    if (architecture.experts) folder::stack_experts(config.integer("num_experts"), stored.tensors);
    if (architecture.streams) folder::take_ngram_table(architecture, stored, contents);
    if (!stored.integers.empty()) {
      fail("tensor {} has type 'I64', which is not supported for weights",
           quote(stored.integers.begin()->first));
    }
    convert_tensors(architecture, stored.tensors, contents);
    split_fused(architecture, contents);
    if (!architecture.drafter) tie_head(config, contents.tensors);
  });
  return contents;
}

}  // namespace lockstep
