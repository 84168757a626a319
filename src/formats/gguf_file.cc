#include "formats/gguf_file.h"

#include <algorithm>
#include <bit>
#include <type_traits>

#include "base/numbers.h"
#include "base/units.h"
#include "formats/model_file.h"

namespace lockstep {
namespace {

static_assert(std::endian::native == std::endian::little);

// A damaged count can fit inside a file of many gigabytes, so the file's size is no sufficient
// bound. The largest real headers have 11 MB, 750,000 list items and 900 tensors.
constexpr uint64_t kMaxHeaderBytes = 128 << 20;
constexpr uint64_t kMaxListItems = 1 << 22;  // in all lists together
constexpr uint64_t kMaxEntries = 1 << 16;    // keys, and tensors
constexpr uint32_t kMaxRank = 4;

enum class Kind : uint32_t {
  kU8,
  kI8,
  kU16,
  kI16,
  kU32,
  kI32,
  kF32,
  kBool,
  kString,
  kList,
  kU64,
  kI64,
  kF64
};

// Reads the header's fields in turn.
class Cursor {
 public:
  explicit Cursor(std::string_view file) : file_(file) {}

  uint64_t position() const { return position_; }

  template <class T>
  T read() {
    if constexpr (std::is_same_v<T, std::string>) {
      return std::string(take(read<uint64_t>()));
    } else {
      T value;
      take(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
      return value;
    }
  }

  uint64_t read_entry_count(std::string_view of) {
    const auto count = read<uint64_t>();
    if (count > kMaxEntries)
      fail("the header lists {} {}; the limit is {}", count, of, kMaxEntries);
    return count;
  }

  Metadata::Value read_value() {
    auto kind = read<Kind>();
    const bool list = kind == Kind::kList;
    if (list) kind = read<Kind>();
    switch (kind) {
      case Kind::kU8:
      case Kind::kBool:
        return read_as<uint8_t, int64_t>(list);
      case Kind::kI8:
        return read_as<int8_t, int64_t>(list);
      case Kind::kU16:
        return read_as<uint16_t, int64_t>(list);
      case Kind::kI16:
        return read_as<int16_t, int64_t>(list);
      case Kind::kU32:
        return read_as<uint32_t, int64_t>(list);
      case Kind::kI32:
        return read_as<int32_t, int64_t>(list);
      case Kind::kU64:
      case Kind::kI64:
        return read_as<int64_t, int64_t>(list);
      case Kind::kF32:
        return read_as<float, double>(list);
      case Kind::kF64:
        return read_as<double, double>(list);
      case Kind::kString:
        return read_as<std::string, std::string>(list);
      case Kind::kList:
        fail("the header holds a list of lists, which Lockstep does not read");
    }
    fail("the header holds a value of the unknown kind {}: the file is corrupt",
         static_cast<uint32_t>(kind));
  }

 private:
  void require(uint64_t bytes) const {
    if (bytes > file_.size() - position_) {
      fail("the header runs past the end: the file is truncated or corrupt; download it again");
    }
    if (bytes > kMaxHeaderBytes - position_) {
      fail("the header is over the limit of {}: the file is corrupt",
           format_bytes(kMaxHeaderBytes));
    }
  }

  std::string_view take(uint64_t bytes) {
    require(bytes);
    position_ += bytes;
    return file_.substr(position_ - bytes, bytes);
  }

  template <class Stored, class Kept>
  Metadata::Value read_as(bool list) {
    if (!list) return Kept{read<Stored>()};
    const auto count = read<uint64_t>();
    if (count > kMaxListItems - list_items_) {
      fail("the header's lists have over {} items: the file is corrupt", kMaxListItems);
    }
    list_items_ += count;
    require(count * std::min(sizeof(Stored), sizeof(uint64_t)));  // a string starts with its length
    std::vector<Kept> items(count);
    for (Kept& item : items) item = Kept{read<Stored>()};
    return items;
  }

  std::string_view file_;
  uint64_t position_ = 0;
  uint64_t list_items_ = 0;
};

void read_magic_and_version(Cursor& cursor) {
  constexpr uint32_t kMagic = 0x46554747;  // "GGUF"
  if (cursor.read<uint32_t>() != kMagic) fail("this is neither a GGUF file nor a model's folder");
  const auto version = cursor.read<uint32_t>();
  if (version != 0 && version % (1 << 24) == 0) fail("big-endian GGUF files are not supported");
  if (version != 2 && version != 3) fail("GGUF version {} is not supported (2 and 3 are)", version);
}

std::string foreign_type_name(uint32_t id) {
  static constexpr std::pair<uint32_t, std::string_view> kNames[] = {
      {2, "Q4_0"},     {3, "Q4_1"},   {6, "Q5_0"},   {7, "Q5_1"},     {9, "Q8_1"},
      {10, "Q2_K"},    {11, "Q3_K"},  {15, "Q8_K"},  {16, "IQ2_XXS"}, {17, "IQ2_XS"},
      {18, "IQ3_XXS"}, {19, "IQ1_S"}, {21, "IQ3_S"}, {22, "IQ2_S"},   {24, "I8"},
      {25, "I16"},     {26, "I32"},   {27, "I64"},   {28, "F64"},     {29, "IQ1_M"},
      {34, "TQ1_0"},   {35, "TQ2_0"}, {39, "MXFP4"}, {40, "NVFP4"},   {41, "Q1_0"},
  };
  for (const auto& [known, name] : kNames) {
    if (known == id) return std::string(name);
  }
  return fmt::format("number {}", id);
}

DType tensor_type(std::string_view tensor, uint32_t id) {
  std::string supported;
  for (const TypeTraits& type : kTypes) {
    if (static_cast<uint32_t>(type.type) == id) return type.type;
    supported += fmt::format("{}{}", supported.empty() ? "" : ", ", type.name);
  }
  fail("tensor {} has type {}, which is not supported ({} are)", quote(tensor),
       foreign_type_name(id), supported);
}

}  // namespace

GgufFile::GgufFile(std::filesystem::path path)
    : path_(std::move(path)), file_(map_model_file(path_)) {
  naming_file(path_, [&] { read_header(); });
}

void GgufFile::read_header() {
  Cursor cursor(file_->text());
  read_magic_and_version(cursor);
  const uint64_t tensors = cursor.read_entry_count("tensors");
  const uint64_t keys = cursor.read_entry_count("keys");
  for (uint64_t i = 0; i < keys; ++i) {
    auto key = cursor.read<std::string>();
    if (metadata_.has(key)) fail("the key {} occurs twice: the file is corrupt", quote(key));
    metadata_.set(std::move(key), cursor.read_value());
  }
  for (uint64_t i = 0; i < tensors; ++i) {
    Record& record = records_.emplace_back(Record{.name = cursor.read<std::string>()});
    const auto rank = cursor.read<uint32_t>();
    if (rank > kMaxRank)
      fail("tensor {} has {} axes: the file is corrupt", quote(record.name), rank);
    record.shape.resize(rank);
    for (uint32_t axis = rank; axis-- > 0;) record.shape[axis] = cursor.read<int64_t>();
    record.type = cursor.read<uint32_t>();
    record.offset = cursor.read<uint64_t>();
  }
  alignment_ = metadata_.integer("general.alignment", 32);
  if (!std::has_single_bit(alignment_) || alignment_ > UINT32_MAX) {
    fail("general.alignment is {}, not a 32-bit power of two", alignment_);
  }
  data_start_ = round_up(cursor.position(), alignment_);
}

void GgufFile::add_tensors(LazyTensors& tensors) const {
  naming_file(path_, [&] {
    // Tensors follow one another, so a damaged offset, type or shape shows as a gap or an overlap.
    std::vector<TensorInfo> infos;
    uint64_t end = 0;
    for (const Record& record : records_) {
      infos.push_back(fold_shape(record.name, tensor_type(record.name, record.type), record.shape));
      if (record.offset != round_up(end, alignment_)) {
        fail("tensor {} does not follow the one before it: the file is corrupt",
             quote(record.name));
      }
      end = record.offset + infos.back().size_bytes();
    }
    if (end > 0) require_size(*file_, data_start_ + end);

    for (size_t i = 0; i < records_.size(); ++i) {
      const Record& record = records_[i];
      const auto bytes = file_->bytes().subspan(data_start_ + record.offset, infos[i].size_bytes());
      if (!tensors.emplace(record.name, unchanged({infos[i], bytes, file_})).second) {
        fail("tensor {} occurs twice in the model", quote(record.name));
      }
    }
  });
}

}  // namespace lockstep
