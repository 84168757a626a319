#include "convert/conversion.h"

#include <algorithm>

#include "base/numbers.h"
#include "base/thread_pool.h"
#include "convert/folder_keys.h"
#include "convert/streamed_checkpoint.h"
#include "formats/architectures.h"
#include "formats/gguf.h"
#include "formats/gguf_writer.h"
#include "formats/hfqm.h"
#include "formats/hfqm_writer.h"
#include "formats/model_file.h"
#include "formats/tensor_encoder.h"
#include "models/config.h"
#include "text/tokenizer.h"

namespace lockstep {
namespace {

// Encodes the tensors of one file, and counts their values.
class Encoder {
 public:
  Encoder(const MixedTypes& types, int threads, const Conversion::Progress& progress)
      : pool_(threads), progress_(progress) {
    for (const auto& [name, info] : types.tensors) {
      if (traits(info.type).block_values > 1) total_ += info.rows * info.columns;
    }
  }

  // A large table takes long, so it goes in slices of rows with a report after each. A rotated
  // matrix stays whole, since its rows share their column scales.
  Tensor encode(std::string_view name, const Tensor& from, DType type,
                std::span<const float> input) {
    if (type == from.type) return from;
    const int64_t slice_rows = divide_up(kValuesPerThread * pool_.size(), from.columns);
    if (traits(type).rotated || from.rows <= slice_rows)
      return encode_rows(name, from, type, input);

    const TensorInfo info{type, from.rows, from.columns};
    std::vector<std::byte> bytes;
    bytes.reserve(info.size_bytes());
    for (int64_t first = 0; first < from.rows; first += slice_rows) {
      const Tensor slice = rows_of(from, first, std::min(slice_rows, from.rows - first));
      const Tensor encoded = encode_rows(name, slice, type, input);
      bytes.insert(bytes.end(), encoded.bytes.begin(), encoded.bytes.end());
    }
    return make_tensor(info, std::move(bytes));
  }

 private:
  static constexpr int64_t kValuesPerThread = 1 << 19;  // in a slice

  Tensor encode_rows(std::string_view name, const Tensor& from, DType type,
                     std::span<const float> input) {
    Tensor encoded = encode_tensor(name, from, type, input, pool_);
    done_ += from.rows * from.columns;
    progress_(done_, total_);
    return encoded;
  }

  ThreadPool pool_;
  const Conversion::Progress& progress_;
  int64_t done_ = 0;
  int64_t total_ = 0;
};

void refuse_quantised(const std::filesystem::path& path, const Checkpoint& source) {
  for (const auto& [name, info] : source.tensors()) {
    if (traits(info.type).block_values == 1) continue;
    fail("{} is quantised already (tensor {}); start from the 16-bit model", path.string(),
         quote(name));
  }
  if (is_hfqm(path)) {
    fail("{} is an HFQM file; start from a Hugging Face folder or a GGUF file", path.string());
  }
}

void refuse_for_experts(const Mix& mix, bool calibrated) {
  if (!mix.is_gguf()) {
    fail(
        "--quant {} makes an HFQM file, which cannot hold a mixture of experts; choose a GGUF "
        "mix, such as iq4_xs",
        mix.name);
  }
  if (calibrated)
    fail("a mixture of experts cannot be calibrated; quantise it without --calibrate");
}

StoredKeys gguf_keys(const std::filesystem::path& path, const Checkpoint& source,
                     int64_t file_type) {
  Metadata labels;
  labels.set("general.file_type", file_type);
  labels.set("general.quantization_version", int64_t{2});
  StoredKeys keys = store_keys(labels);
  const bool folder = source.companion("config.json").has_value();
  keys.merge(folder ? store_keys(folder_keys(source)) : read_stored_keys(path));
  return keys;
}

}  // namespace

Conversion::Conversion(const std::filesystem::path& source, const Mix& mix, bool calibrated)
    : mix_(mix), source_(open_streamed(source)) {
  refuse_quantised(source, *source_);
  const Architecture& architecture =
      find_gguf_architecture(source_->metadata().string("general.architecture"));
  if (architecture.experts) refuse_for_experts(mix, calibrated);
  if (!architecture.drafter) {
    // What these refuse would not load from the result either.
    read_config(*source_);
    const Tokenizer tokenizer(*source_);
  }
  types_ = choose_types(*source_, mix, calibrated);
  if (mix.file_type) keys_ = gguf_keys(source, *source_, *mix.file_type);
}

uint64_t Conversion::tensor_bytes() const {
  uint64_t bytes = 0;
  for (const auto& [name, info] : types_.tensors) bytes += info.size_bytes();
  return bytes;
}

void Conversion::write(OutputFile& file, const InputStatistics& statistics, int threads,
                       const Progress& progress) const {
  Encoder encoder(types_, threads, progress);
  const auto sink = [&](std::span<const std::byte> bytes) { file.write(bytes); };
  const auto type_of = [&](std::string_view name) {
    return types_.tensors.at(std::string(name)).type;
  };
  if (mix_.is_gguf()) {
    const auto encode = [&](std::string_view name, const Tensor& tensor, DType type) {
      const auto input = statistics.find(name);
      return encoder.encode(name, tensor, type,
                            input == statistics.end() ? std::span<const float>{} : input->second);
    };
    write_gguf(*source_, keys_, {.type = type_of, .encode = encode}, sink);
    return;
  }
  const auto form_of = [&](std::string_view name, const TensorInfo& /*info*/) {
    const DType type = type_of(name);
    return HfqmEncoding::Form{type, traits(type).rotated && statistics.contains(name)};
  };
  const auto encode = [&](std::string_view name, const Tensor& matrix,
                          const HfqmEncoding::Form& form, std::span<const float> input) {
    return encoder.encode(name, matrix, form.type, input);
  };
  write_hfqm(*source_, {.form = form_of, .encode = encode, .statistics = &statistics}, sink);
}

}  // namespace lockstep
