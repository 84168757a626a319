#include "formats/hfqm_writer.h"

#include <algorithm>

#include "base/numbers.h"
#include "formats/folder_tensors.h"
#include "formats/hfqm_file.h"
#include "formats/hfqm_metadata.h"
#include "formats/hfqm_names.h"
#include "formats/model_file.h"

namespace lockstep {
namespace {

constexpr size_t kDataAlignment = 4096;

struct Entry {
  std::string source;  // the checkpoint's name
  FolderTensor stored;
  HfqmEncoding::Form form;

  TensorInfo info() const {
    return {form.type, stored.tensor.info.rows, stored.tensor.info.columns};
  }

  std::vector<int64_t> shape() const {
    const TensorInfo matrix = info();
    if (stored.name.ends_with("conv1d.weight")) return {matrix.rows, 1, matrix.columns};
    if (!stored.is_matrix && matrix.rows == 1) return {matrix.columns};
    return {matrix.rows, matrix.columns};
  }
};

template <class T>
void append(std::string& bytes, uint64_t value) {
  const auto field = static_cast<T>(value);
  bytes.append(reinterpret_cast<const char*>(&field), sizeof field);
}

void append_record(std::string& index, std::string_view name, const TensorInfo& info,
                   const std::vector<int64_t>& shape) {
  append<uint16_t>(index, name.size());
  index += name;
  append<uint8_t>(index, hfqm::type_id(info.type));
  append<uint8_t>(index, shape.size());
  for (const int64_t extent : shape) {
    if (extent > UINT32_MAX) fail("tensor {} is too large for HFQM", quote(name));
    append<uint32_t>(index, extent);
  }
  const int group = traits(info.type).block_values;
  append<uint32_t>(index, group > 1 ? group : 0);
  append<uint64_t>(index, stored_size(name, traits(info.type), shape));
}

// All that comes before the tensors' data.
std::string image_head(uint32_t architecture, const std::string& metadata,
                       const std::vector<Entry>& entries) {
  std::string index;
  uint32_t count = 0;
  for (const Entry& entry : entries) {
    append_record(index, entry.stored.name, entry.info(), entry.shape());
    if (entry.form.scaled) {
      append_record(index, hfqm::sidecar_name(entry.stored.name), {.type = DType::kF16},
                    {entry.info().columns});
    }
    count += entry.form.scaled ? 2 : 1;
  }
  const size_t data_start =
      round_up(hfqm::kHeaderBytes + metadata.size() + sizeof count + index.size(), kDataAlignment);
  std::string head(hfqm::kMagic);
  for (const uint32_t field : {hfqm::kVersion, architecture, count}) append<uint32_t>(head, field);
  append<uint64_t>(head, hfqm::kHeaderBytes);
  append<uint64_t>(head, data_start);
  head += metadata;
  append<uint32_t>(head, count);
  head += index;
  head.resize(data_start);
  return head;
}

uint32_t architecture_id(const Architecture& architecture) {
  if (architecture.drafter) return hfqm::kDrafter;
  if (architecture.hybrid) return hfqm::kHybrid;
  if (architecture.name == "llama") return hfqm::kLlama;
  return architecture.name == "qwen2" ? hfqm::kQwen2 : hfqm::kQwen3;
}

class Writer {
 public:
  Writer(const Checkpoint& checkpoint, const HfqmEncoding& encoding, const ByteSink& sink)
      : checkpoint_(checkpoint),
        architecture_(find_gguf_architecture(checkpoint.metadata().string("general.architecture"))),
        encoding_(encoding),
        sink_(sink) {
    for (const auto& [name, info] : checkpoint.tensors()) plan(name, info);
  }

  void write() {
    put(image_head(architecture_id(architecture_), hfqm::model_metadata(checkpoint_, architecture_),
                   trunk_));
    for (const Entry& entry : trunk_) write_tensor(entry);
    if (mtp_head_.empty()) return;

    std::string trailer(hfqm::kBundleMagic);
    append<uint64_t>(trailer, written_);
    put(image_head(hfqm::kMtpHead, hfqm::mtp_metadata(checkpoint_, architecture_), mtp_head_));
    for (const Entry& entry : mtp_head_) write_tensor(entry);
    put(trailer);
  }

 private:
  std::span<const float> input_of(const std::string& name) const {
    if (encoding_.statistics == nullptr) return {};
    const auto found = encoding_.statistics->find(name);
    return found == encoding_.statistics->end() ? std::span<const float>() : found->second;
  }

  void plan(const std::string& name, const TensorInfo& info) {
    const LazyTensor tensor{info, [this, name] { return checkpoint_.read(name); }};
    if (name == "rope_freqs.weight") {
      // With a folder's settings, the reader computes these.
      if (checkpoint_.companion("config.json")) return;
      trunk_.push_back({name, {.name = name, .tensor = as_f32(tensor)}, {DType::kF32}});
      return;
    }
    auto stored = as_in_folder(architecture_, checkpoint_.metadata(), name, tensor, input_of(name));
    if (!stored) return;
    const HfqmEncoding::Form form = stored->is_matrix
                                        ? encoding_.form(name, info)
                                        : HfqmEncoding::Form{stored->tensor.info.type};
    if (form.scaled && !traits(form.type).rotated) {
      fail("tensor {} cannot have AWQ scales in {}", quote(name), traits(form.type).name);
    }
    const bool mtp = stored->name.starts_with("mtp.");
    if (mtp) {
      const auto* own = std::ranges::find(hfqm::kMtpNames, stored->name, &hfqm::MtpName::in_folder);
      if (own == std::end(hfqm::kMtpNames)) fail("an MTP head has no tensor {}", quote(name));
      stored->name = own->stored;
    }
    (mtp ? mtp_head_ : trunk_).push_back({name, std::move(*stored), form});
  }

  void write_tensor(const Entry& entry) {
    Tensor tensor = entry.stored.tensor.read();
    if (entry.stored.is_matrix) {
      tensor = encoding_.encode(entry.source, tensor, entry.form, entry.stored.input);
    }
    const TensorInfo info = entry.info();
    if (tensor.type != info.type || tensor.bytes.size() != info.size_bytes() ||
        std::ssize(tensor.column_scales) != (entry.form.scaled ? info.columns : 0)) {
      fail("tensor {} was not encoded in the form that the index states", quote(entry.source));
    }
    std::vector<uint16_t> scales;
    for (const float scale : tensor.column_scales) {
      scales.push_back(float_to_f16(scale));
      if (f16_to_float(scales.back()) == scale) continue;
      fail("tensor {} has the AWQ scale {}, which F16 does not hold", quote(entry.source), scale);
    }
    put(tensor.bytes);
    if (!scales.empty()) put(scales);
  }

  template <class Range>
  void put(const Range& range) {
    const auto bytes = std::as_bytes(std::span(range));
    sink_(bytes);
    written_ += bytes.size();
  }

  const Checkpoint& checkpoint_;
  const Architecture& architecture_;
  const HfqmEncoding& encoding_;
  const ByteSink& sink_;
  std::vector<Entry> trunk_;
  std::vector<Entry> mtp_head_;
  uint64_t written_ = 0;
};

}  // namespace

void write_hfqm(const Checkpoint& checkpoint, const HfqmEncoding& encoding, const ByteSink& sink) {
  Writer(checkpoint, encoding, sink).write();
}

}  // namespace lockstep
