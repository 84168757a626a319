#include "formats/gguf_file.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <type_traits>

#include "base/numbers.h"
#include "base/units.h"
#include "formats/model_file.h"
#include "formats/widening.h"

namespace lockstep {
namespace {

static_assert(std::endian::native == std::endian::little);

// A damaged count can fit inside a file of many gigabytes, so the file's size is no sufficient
// bound. The largest real headers have 11 MB, 750,000 list items and 900 tensors.
constexpr uint64_t kMaxHeaderBytes = 128 << 20;
constexpr uint64_t kMaxListItems = 1 << 22;  // in all lists together
constexpr uint64_t kMaxEntries = 1 << 16;    // keys, and tensors
constexpr uint32_t kMaxRank = 4;

using Kind = GgufKind;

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
  if (cursor.read<uint32_t>() != kGgufMagic)
    fail("this is neither a GGUF file nor a model's folder");
  const auto version = cursor.read<uint32_t>();
  if (version != 0 && version % (1 << 24) == 0) fail("big-endian GGUF files are not supported");
  if (version != 2 && version != 3) fail("GGUF version {} is not supported (2 and 3 are)", version);
}

// The types that Lockstep can name and step over, but not compute with.
constexpr TypeTraits kForeignTypes[] = {
    {DType{9}, "Q8_1", 32, 36},      {DType{15}, "Q8_K", 256, 292},
    {DType{16}, "IQ2_XXS", 256, 66}, {DType{17}, "IQ2_XS", 256, 74},
    {DType{18}, "IQ3_XXS", 256, 98}, {DType{19}, "IQ1_S", 256, 50},
    {DType{22}, "IQ2_S", 256, 82},   {DType{24}, "I8", 1, 1},
    {DType{25}, "I16", 1, 2},        {DType{26}, "I32", 1, 4},
    {DType{27}, "I64", 1, 8},        {DType{28}, "F64", 1, 8},
    {DType{29}, "IQ1_M", 256, 56},   {DType{34}, "TQ1_0", 256, 54},
    {DType{35}, "TQ2_0", 256, 66},   {DType{39}, "MXFP4", 32, 17},
    {DType{40}, "NVFP4", 64, 36},    {DType{41}, "Q1_0", 128, 18},
};

// GGUF has no rotated type, whatever id Lockstep gives one.
const TypeTraits* find_type(std::span<const TypeTraits> types, uint32_t id) {
  const auto found = std::ranges::find(types, DType{id}, &TypeTraits::type);
  return found == types.end() || found->rotated ? nullptr : &*found;
}

std::string supported_types() {
  std::string names;
  for (const TypeTraits& type : kTypes) {
    if (!type.rotated) names += fmt::format("{}{}", names.empty() ? "" : ", ", type.name);
  }
  for (const Widening& widening : widenings()) names += fmt::format(", {}", widening.from.name);
  return names;
}

bool is_in_blocks_from(std::string_view tensor, int64_t first) {
  constexpr std::string_view kPrefix = "blk.";
  if (!tensor.starts_with(kPrefix)) return false;
  int64_t block = -1;
  std::from_chars(tensor.data() + kPrefix.size(), tensor.data() + tensor.size(), block);
  return block >= first;
}

const TypeTraits& tensor_type(std::string_view tensor, uint32_t id,
                              std::optional<int64_t> first_unread_block) {
  if (const TypeTraits* type = find_type(kTypes, id)) return *type;
  if (const Widening* widening = find_widening(DType{id})) return widening->from;
  const TypeTraits* foreign = find_type(kForeignTypes, id);
  if (foreign && first_unread_block && is_in_blocks_from(tensor, *first_unread_block)) {
    return *foreign;
  }
  fail("tensor {} has type {}, which is not supported ({} are)", quote(tensor),
       foreign ? std::string(foreign->name) : fmt::format("number {}", id), supported_types());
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
    const uint64_t start = cursor.position();
    metadata_.set(key, cursor.read_value());
    stored_.emplace(std::move(key), file_->text().substr(start, cursor.position() - start));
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

void GgufFile::add_tensors(LazyTensors& tensors, std::optional<int64_t> first_unread_block) const {
  naming_file(path_, [&] {
    // Tensors follow one another, so a damaged offset, type or shape shows as a gap or an overlap.
    uint64_t end = 0;
    for (const Record& record : records_) {
      const TypeTraits& type = tensor_type(record.name, record.type, first_unread_block);
      const uint64_t size = stored_size(record.name, type, record.shape);
      if (record.offset != round_up(end, alignment_)) {
        fail("tensor {} does not follow the one before it: the file is corrupt",
             quote(record.name));
      }
      end = record.offset + size;
    }
    if (end > 0) require_size(*file_, data_start_ + end);

    for (const Record& record : records_) {
      const Widening* widening = find_widening(DType{record.type});
      const TypeTraits* type = widening ? &widening->from : find_type(kTypes, record.type);
      if (type == nullptr) continue;
      const TensorInfo info =
          fold_shape(record.name, widening ? widening->to : type->type, record.shape);
      const auto bytes = file_->bytes().subspan(data_start_ + record.offset,
                                                stored_size(record.name, *type, record.shape));
      LazyTensor tensor = widening ? widened(*widening, record.name, info, bytes, file_)
                                   : unchanged({info, bytes, file_});
      if (!tensors.emplace(record.name, std::move(tensor)).second) {
        fail("tensor {} occurs twice in the model", quote(record.name));
      }
    }
  });
}

}  // namespace lockstep
