#include "formats/checkpoint.h"

#include "base/log.h"
#include "base/units.h"
#include "formats/folder.h"
#include "formats/gguf.h"
#include "formats/model_file.h"
#include "formats/quantize.h"

namespace lockstep {
namespace {

// The largest real tokenizer.json has 35 MB.
constexpr size_t kMaxCompanionBytes = 128 << 20;

class FileCheckpoint final : public Checkpoint {
 public:
  FileCheckpoint(Contents contents, std::optional<std::filesystem::path> folder)
      : contents_(std::move(contents)), folder_(std::move(folder)) {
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
    if (!folder_ || !is_present(*folder_ / file_name)) return {};
    const auto file = map_model_file(*folder_ / file_name);
    if (file->text().size() > kMaxCompanionBytes) {
      fail("{} is over the limit of {}", file_name, format_bytes(kMaxCompanionBytes));
    }
    return std::string(file->text());
  }

 private:
  Contents contents_;
  std::optional<std::filesystem::path> folder_;
  std::map<std::string, TensorInfo, std::less<>> infos_;
};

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
  auto folder = folder_of(path);
  Contents contents = folder ? read_folder(*folder) : read_gguf(path);
  if (options.quant) quantize_on_read(contents.tensors, *options.quant, options.threads);
  return std::make_unique<FileCheckpoint>(std::move(contents), std::move(folder));
} catch (const Error& error) {
  // A message may hold keys and file names that the model's files chose.
  throw Error(log::printable(error.what()));
}

}  // namespace lockstep
