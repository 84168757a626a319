#include "convert/streamed_checkpoint.h"

#include <mutex>

#include "base/error.h"

namespace lockstep {
namespace {

// Opening reads the headers, which takes far less time than encoding this much.
constexpr size_t kBytesPerMapping = 128 << 20;

class StreamedCheckpoint final : public Checkpoint {
 public:
  explicit StreamedCheckpoint(std::filesystem::path path)
      : path_(std::move(path)), headers_(Checkpoint::open(path_)) {}

  const Metadata& metadata() const override { return headers_->metadata(); }
  const std::map<std::string, TensorInfo, std::less<>>& tensors() const override {
    return headers_->tensors();
  }
  std::optional<std::string> companion(std::string_view file_name) const override {
    return headers_->companion(file_name);
  }

  Tensor read(std::string_view name) const override {
    const std::scoped_lock lock(mutex_);
    if (!reader_) reader_ = Checkpoint::open(path_);
    Tensor tensor = reader_->read(name);
    const auto known = tensors().find(name);
    if (known == tensors().end() || known->second.type != tensor.type ||
        known->second.rows != tensor.rows || known->second.columns != tensor.columns) {
      fail("{} changed while it was read", path_.string());
    }
    mapped_bytes_ += tensor.bytes.size();
    if (mapped_bytes_ >= kBytesPerMapping) {
      reader_.reset();  // the tensor keeps its own file mapped
      mapped_bytes_ = 0;
    }
    return tensor;
  }

 private:
  std::filesystem::path path_;
  std::unique_ptr<Checkpoint> headers_;
  mutable std::mutex mutex_;
  mutable std::unique_ptr<Checkpoint> reader_;
  mutable size_t mapped_bytes_ = 0;
};

}  // namespace

std::unique_ptr<Checkpoint> open_streamed(const std::filesystem::path& path) {
  return std::make_unique<StreamedCheckpoint>(path);
}

}  // namespace lockstep
