// From an HFQM file's records to tensors.
#include <algorithm>
#include <cmath>

#include "formats/codec.h"
#include "formats/hfqm_file.h"
#include "formats/model_file.h"

namespace lockstep::hfqm {
namespace {

constexpr std::string_view kSidecarEnd = ".awq_scale.weight";

struct StoredType {
  uint8_t id;
  std::string_view name;
  std::optional<DType> type = {};  // none if Lockstep does not decode it
};

constexpr StoredType kStoredTypes[] = {
    {1, "F16", DType::kF16},
    {2, "F32", DType::kF32},
    {16, "BF16", DType::kBF16},
    {3, "Q8", DType::kQ8_0},
    {4, "Q4_K", DType::kQ4_K},
    {13, "MQ4", DType::kMQ4},
    {44, "MQ4V2", DType::kMQ4V2},
    {0, "Q4F16G64"},
    {5, "Q8HFQ"},
    {6, "HFQ4G256"},
    {7, "HFQ4G128"},
    {8, "HFQ6G256"},
    {14, "MQ8"},
    {15, "MQ6"},
    {17, "MQ3"},
    {18, "MQ2"},
    {19, "MQ2-Lloyd"},
    {20, "MQ3-Lloyd"},
    {21, "HFP4"},
    {24, "MFP4"},
    {30, "MQ4-Lloyd"},
    {31, "MQ5"},
    {45, "MQ4C"},
    {47, "MQ6V2"},
    {48, "MQ5V2"},
    {49, "MQ3V2"},
    {50, "MQ2V2"},
    {52, "MQ4V2-Lloyd"},
    {53, "MQ4G128V2"},
};

StoredType find_type(uint8_t id) {
  const auto* found = std::ranges::find(kStoredTypes, id, &StoredType::id);
  return found == std::end(kStoredTypes) ? StoredType{id, "unknown"} : *found;
}

DType supported_type(const Record& record) {
  const StoredType stored = find_type(record.type);
  if (stored.type) return *stored.type;
  std::string supported;
  for (const StoredType& each : kStoredTypes) {
    if (each.type) supported += fmt::format("{}{}", supported.empty() ? "" : ", ", each.name);
  }
  fail("tensor {} has type {} (id {}), which is not supported ({} are)", quote(record.name),
       stored.name, record.type, supported);
}

Tensor view(const Record& record, const TensorInfo& info, std::shared_ptr<const void> owner) {
  if (record.bytes.size() != info.size_bytes()) {
    fail("tensor {} has {} bytes, but its shape and type call for {}: the file is corrupt",
         quote(record.name), record.bytes.size(), info.size_bytes());
  }
  return {info, std::as_bytes(std::span(record.bytes)), std::move(owner)};
}

LazyTensor make_lazy(const Record& record, const std::shared_ptr<const MappedFile>& file) {
  const DType type = supported_type(record);
  if (record.shape.size() < 3 || record.shape.back() % traits(type).block_values == 0) {
    return unchanged(view(record, fold_shape(record.name, type, record.shape), file));
  }
  // A convolution's blocks run on over the ends of its short rows.
  const TensorInfo info = fold_shape(record.name, DType::kF32, record.shape);
  const int64_t flat[] = {info.rows * info.columns};
  const Tensor blocks = view(record, fold_shape(record.name, type, flat), file);
  return {info, [=] { return make_tensor(info, decode(blocks)); }};
}

LazyTensor with_scales(const std::string& name, const LazyTensor& matrix,
                       const LazyTensor& sidecar) {
  if (!traits(matrix.info.type).rotated) {
    fail("tensor {} has AWQ scales, but its type {} takes none", quote(name),
         traits(matrix.info.type).name);
  }
  if (sidecar.info.rows * sidecar.info.columns != matrix.info.columns) {
    fail("tensor {} has {} columns, but {} AWQ scales", quote(name), matrix.info.columns,
         sidecar.info.rows * sidecar.info.columns);
  }
  const auto read = [=] {
    Tensor tensor = matrix.read();
    tensor.column_scales = decode(sidecar.read());
    for (const float scale : tensor.column_scales) {
      if (scale > 0 && std::isnormal(scale)) continue;
      fail("tensor {} has the AWQ scale {}: the file is corrupt", quote(name), scale);
    }
    return tensor;
  };
  return {matrix.info, read};
}

}  // namespace

uint8_t type_id(DType type) {
  const auto* found = std::ranges::find(kStoredTypes, type, &StoredType::type);
  if (found == std::end(kStoredTypes)) fail("HFQM has no type {}", traits(type).name);
  return found->id;
}

std::string sidecar_name(std::string_view matrix) {
  constexpr std::string_view kWeight = ".weight";
  if (matrix.ends_with(kWeight)) matrix.remove_suffix(kWeight.size());
  return fmt::format("{}{}", matrix, kSidecarEnd);
}

bool Record::is_supported() const { return find_type(type).type.has_value(); }

bool Record::is_sidecar() const { return name.ends_with(kSidecarEnd); }

LazyTensors File::tensors(const std::vector<Record>& records) const {
  LazyTensors tensors;
  LazyTensors sidecars;
  for (const Record& record : records) {
    LazyTensors& kind = record.is_sidecar() ? sidecars : tensors;
    if (!kind.emplace(record.name, make_lazy(record, file)).second) {
      fail("tensor {} occurs twice in the model", quote(record.name));
    }
  }
  for (auto& [name, tensor] : tensors) {
    if (const auto sidecar = sidecars.extract(sidecar_name(name))) {
      tensor = with_scales(name, tensor, sidecar.mapped());
    }
  }
  if (!sidecars.empty()) {
    fail("the AWQ scales {} belong to no matrix of the model", quote(sidecars.begin()->first));
  }
  return tensors;
}

}  // namespace lockstep::hfqm
