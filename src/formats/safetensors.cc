#include "formats/safetensors.h"

#include <algorithm>
#include <cstring>
#include <set>

#include "formats/json_settings.h"
#include "formats/model_file.h"

namespace lockstep {
namespace {

constexpr TypeTraits kInt64{DType{27}, "I64", 1, sizeof(int64_t)};
constexpr size_t kMaxIntegers = 1024;  // in a tensor

struct Record {
  std::string name;
  std::optional<TensorInfo> info;  // none for integers
  uint64_t offset = 0;
  uint64_t size = 0;
};

DType tensor_type(std::string_view tensor, std::string_view dtype) {
  for (const DType type : {DType::kF32, DType::kF16, DType::kBF16}) {
    if (traits(type).name == dtype) return type;
  }
  fail("tensor {} has type {}, which is not supported (F32, F16, BF16 are)", quote(tensor),
       quote(dtype));
}

Record read_record(const Metadata& header, const std::string& name) {
  const std::string dtype = header.string(name + ".dtype");
  std::span<const int64_t> shape;  // a scalar's is empty
  if (header.has(name + ".shape")) shape = header.integers(name + ".shape");
  std::optional<TensorInfo> info;
  if (dtype != kInt64.name || stored_size(name, kInt64, shape) > kMaxIntegers * sizeof(int64_t)) {
    info = fold_shape(name, tensor_type(name, dtype), shape);
  }
  const uint64_t size = info ? info->size_bytes() : stored_size(name, kInt64, shape);
  const std::vector<int64_t>& range = header.integers(name + ".data_offsets");
  if (range.size() != 2 || range[0] < 0 || range[1] < range[0] ||
      static_cast<size_t>(range[1] - range[0]) != size) {
    fail("the offsets of tensor {} do not fit its shape: the file is corrupt", quote(name));
  }
  return {name, info, static_cast<uint64_t>(range[0]), size};
}

// In the order of their data, which they must fill without gap or overlap.
std::vector<Record> read_records(const Metadata& header) {
  constexpr std::string_view kTypeField = ".dtype";
  std::vector<Record> records;
  for (const auto& [key, value] : header.values()) {
    if (key.ends_with(kTypeField) && !key.starts_with("__metadata__.")) {
      records.push_back(read_record(header, key.substr(0, key.size() - kTypeField.size())));
    }
  }
  std::ranges::sort(records, {}, &Record::offset);
  uint64_t end = 0;
  for (const Record& record : records) {
    if (record.offset != end) {
      fail("tensor {} does not follow the one before it: the file is corrupt", quote(record.name));
    }
    end += record.size;
  }
  return records;
}

void add_tensors(const std::shared_ptr<const MappedFile>& file, Safetensors& stored) {
  uint64_t header_bytes = 0;
  require_size(*file, sizeof header_bytes + 1);
  std::memcpy(&header_bytes, file->bytes().data(), sizeof header_bytes);
  const std::string_view rest = file->text().substr(sizeof header_bytes);
  if (header_bytes > UINT32_MAX || rest[0] != '{') fail("this is not a safetensors file");
  const uint64_t data_start = sizeof header_bytes + header_bytes;
  require_size(*file, data_start);

  const std::vector<Record> records =
      read_records(parse_json_settings(rest.substr(0, header_bytes), kMaxTensorListBytes));
  if (records.empty()) return;
  require_size(*file, data_start + records.back().offset + records.back().size);
  for (const Record& record : records) {
    const auto bytes = file->bytes().subspan(data_start + record.offset, record.size);
    if (stored.contains(record.name)) {
      fail("tensor {} occurs twice in the model", quote(record.name));
    }
    if (record.info) {
      stored.tensors[record.name] = unchanged({*record.info, bytes, file});
    } else {
      std::vector<int64_t>& values = stored.integers[record.name];
      values.resize(bytes.size() / sizeof(int64_t));
      std::memcpy(values.data(), bytes.data(), bytes.size());
    }
  }
}

void add_file(const std::filesystem::path& path, Safetensors& tensors) {
  const auto file = map_model_file(path);
  naming_file(path, [&] { add_tensors(file, tensors); });
}

// Only the names are judged: in the Hugging Face cache every file is a link out of its folder.
std::set<std::filesystem::path> shard_names(const Metadata& weight_map) {
  std::set<std::filesystem::path> shards;
  for (const auto& [tensor, value] : weight_map.values()) {
    const std::string name = weight_map.string(tensor);
    const auto shard = std::filesystem::path(name).lexically_normal();
    if (!shard.has_filename() || shard.is_absolute() || name.find("..") != std::string::npos ||
        name.find('\0') != std::string::npos) {
      fail("the shard {} is not a file inside the folder", quote(name));
    }
    shards.insert(shard);
  }
  if (shards.empty()) fail("weight_map names no shards");
  return shards;
}

Safetensors read_shards(const std::filesystem::path& index) {
  const Metadata weight_map = section(read_json_settings(index, kMaxTensorListBytes), "weight_map");
  Safetensors tensors;
  for (const auto& shard : naming_file(index, [&] { return shard_names(weight_map); })) {
    const auto path = index.parent_path() / shard;
    if (!is_present(path)) fail("{} is missing: it is a shard of the model", path.string());
    add_file(path, tensors);
  }
  for (const auto& [name, value] : weight_map.values()) {
    if (!tensors.contains(name)) {
      fail("{} puts tensor {} in {}, which lacks it", index.string(), quote(name),
           quote(weight_map.string(name)));
    }
  }
  return tensors;
}

}  // namespace

Safetensors read_safetensors(const std::filesystem::path& folder) {
  if (const auto whole = folder / "model.safetensors"; is_present(whole)) {
    Safetensors tensors;
    add_file(whole, tensors);
    return tensors;
  }
  if (const auto index = folder / "model.safetensors.index.json"; is_present(index)) {
    return read_shards(index);
  }
  fail("{} has neither model.safetensors nor model.safetensors.index.json{}", folder.string(),
       is_present(folder / "pytorch_model.bin") ? ", and pytorch_model.bin is not supported" : "");
}

}  // namespace lockstep
