#include "formats/checkpoint.h"

#include "base/log.h"
#include "base/units.h"
#include "formats/folder.h"
#include "formats/gguf.h"
#include "formats/hfqm.h"
#include "formats/model_file.h"
#include "formats/ngram_table.h"
#include "formats/quantize.h"

namespace lockstep {
namespace {

// The largest real tokenizer.json has 35 MB.
constexpr size_t kMaxCompanionBytes = 128 << 20;

class FileCheckpoint final : public Checkpoint {
 public:
  FileCheckpoint(Contents contents, Companions companions)
      : contents_(std::move(contents)), companions_(std::move(companions)) {
    for (const auto& [name, tensor] : contents_.tensors) infos_.emplace(name, tensor.info);
  }

  const Metadata& metadata() const override { return contents_.metadata; }
  const std::map<std::string, TensorInfo, std::less<>>& tensors() const override { return infos_; }

  Tensor read(std::string_view name) const override {
    const auto found = contents_.tensors.find(name);
    if (found == contents_.tensors.end()) fail("the model has no tensor {}", name);
    return found->second.read();
  }

  std::optional<std::string> companion(std::string_view file_name) const override {
    return companions_ ? companions_(file_name) : std::nullopt;
  }

 private:
  Contents contents_;
  Companions companions_;
  std::map<std::string, TensorInfo, std::less<>> infos_;
};

std::optional<std::string> read_companion(const std::filesystem::path& path) {
  if (!is_present(path)) return {};
  const auto file = map_model_file(path);
  if (file->text().size() > kMaxCompanionBytes) {
    fail("{} is over the limit of {}", path.filename().string(), format_bytes(kMaxCompanionBytes));
  }
  return std::string(file->text());
}

// The folder that the path stands for, or nothing for a GGUF file.
std::optional<std::filesystem::path> folder_of(const std::filesystem::path& path) {
  std::error_code ignored;
  if (std::filesystem::is_directory(path, ignored)) return path;
  if (!has_extension(path, ".safetensors") || !is_present(path)) return {};
  auto folder = path.has_parent_path() ? path.parent_path() : ".";
  if (!is_present(folder / "config.json")) {
    fail("{} holds weights alone: it needs config.json and the tokenizer's files beside it",
         path.string());
  }
  return folder;
}

}  // namespace

std::unique_ptr<Checkpoint> Checkpoint::open(const std::filesystem::path& path,
                                             const CheckpointOptions& options) try {
  Contents contents;
  Companions companions;
  if (is_hfqm(path)) {
    HfqmModel model = read_hfqm(path);
    contents = std::move(model.contents);
    companions = std::move(model.companions);
  } else if (const auto folder = folder_of(path)) {
    contents = read_folder(*folder);
    companions = [folder = *folder](std::string_view name) {
      return read_companion(folder / name);
    };
  } else {
    contents = read_gguf(path);
  }
  for (const auto& [name, tensor] : contents.tensors) {
    if (is_ngram_table(name)) turn_off_read_ahead(tensor.read());
  }
  if (options.quant) quantize_on_read(contents.tensors, *options.quant, options.threads);
  return std::make_unique<FileCheckpoint>(std::move(contents), std::move(companions));
} catch (const Error& error) {
  // A message may hold keys and file names that the model's files chose.
  throw Error(log::printable(error.what()));
}

}  // namespace lockstep
