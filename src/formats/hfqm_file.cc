#include "formats/hfqm_file.h"

#include <openssl/sha.h>

#include <array>
#include <cstring>
#include <utility>

#include "base/units.h"
#include "formats/model_file.h"

namespace lockstep::hfqm {
namespace {

constexpr uint32_t kOverlayFlag = 1U << 31;
constexpr std::string_view kOverlayMagic = "HFQMDOV1";
constexpr size_t kMaxOverlayBytes = 64 << 20;
constexpr uint32_t kMaxTensors = 1 << 16;
constexpr size_t kMaxNameBytes = 256;
constexpr int kMaxRank = 8;

// Reads fields from the front of a part of the file.
class Cursor {
 public:
  explicit Cursor(std::string_view bytes) : rest_(bytes) {}

  std::string_view take(size_t size) {
    if (size > rest_.size()) fail("the index runs into the tensors' data: the file is corrupt");
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }

  template <class T>
  T read() {
    T value;
    const std::string_view field = take(sizeof value);
    std::memcpy(&value, field.data(), field.size());
    return value;
  }

 private:
  std::string_view rest_;
};

void require_bytes(std::string_view bytes, uint64_t size) {
  if (bytes.size() >= size) return;
  fail("the file is truncated, {} short of {}: download it again",
       format_bytes(size - bytes.size()), format_bytes(size));
}

std::string_view take_last(std::string_view& bytes, size_t size) {
  const std::string_view last = bytes.substr(bytes.size() - size);
  bytes.remove_suffix(size);
  return last;
}

// Takes a bundled image and its trailer off the end, if they are there.
std::optional<std::string_view> take_bundle(std::string_view& bytes) {
  constexpr size_t kTrailerBytes = kBundleMagic.size() + sizeof(uint64_t);
  if (bytes.size() < kTrailerBytes) return {};
  Cursor trailer(bytes.substr(bytes.size() - kTrailerBytes));
  if (trailer.take(kBundleMagic.size()) != kBundleMagic) return {};
  bytes.remove_suffix(kTrailerBytes);
  const auto offset = trailer.read<uint64_t>();
  if (offset == 0 || offset > bytes.size() || !bytes.substr(offset).starts_with(kMagic)) {
    fail("the MTP head is not where the trailer says: the file is corrupt");
  }
  return take_last(bytes, bytes.size() - offset);
}

// Takes the overlay and its footer off the end.
JsonMembers take_overlay(std::string_view& bytes) {
  constexpr size_t kFooterBytes = 12 + SHA256_DIGEST_LENGTH + kOverlayMagic.size();
  if (bytes.size() < kFooterBytes || !bytes.ends_with(kOverlayMagic)) {
    fail("the metadata overlay is missing from the end, so the file is truncated or corrupt");
  }
  Cursor footer(take_last(bytes, kFooterBytes));
  const auto size = footer.read<uint64_t>();
  if (const auto version = footer.read<uint32_t>(); version != 1) {
    fail("version {} of the metadata overlay is not supported (1 is)", version);
  }
  if (size > kMaxOverlayBytes) {
    fail("the metadata overlay is over the limit of {}", format_bytes(kMaxOverlayBytes));
  }
  if (size > bytes.size()) fail("the metadata overlay is longer than the file, which is corrupt");
  const std::string_view json = take_last(bytes, size);
  std::array<unsigned char, SHA256_DIGEST_LENGTH> hash{};
  SHA256(reinterpret_cast<const unsigned char*>(json.data()), json.size(), hash.data());
  if (footer.read<decltype(hash)>() != hash) {
    fail("the metadata overlay does not match its checksum: the file is corrupt");
  }
  return take_json_object(json).members;
}

// Without its bytes, whose count comes second.
std::pair<Record, uint64_t> read_record(Cursor& index) {
  constexpr uint64_t kMaxBytes = uint64_t{1} << 42;  // so that no sum overflows
  Record record;
  record.name = index.take(index.read<uint16_t>());
  if (record.name.size() > kMaxNameBytes) {
    fail("the name of tensor {} is longer than {} bytes", quote(record.name), kMaxNameBytes);
  }
  record.type = index.read<uint8_t>();
  const int rank = index.read<uint8_t>();
  if (rank > kMaxRank) fail("tensor {} has {} axes: the file is corrupt", quote(record.name), rank);
  for (int axis = 0; axis < rank; ++axis) record.shape.push_back(index.read<uint32_t>());
  index.read<uint32_t>();  // the size of a group, which follows from the type
  const auto size = index.read<uint64_t>();
  if (size > kMaxBytes) {
    fail("tensor {} has an impossible size: the file is corrupt", quote(record.name));
  }
  return {std::move(record), size};
}

// Takes an image off the front, and its overlay off the end.
Image take_image(std::string_view& bytes) {
  require_bytes(bytes, kHeaderBytes);
  Cursor header(bytes.substr(kMagic.size()));
  const auto flagged = header.read<uint32_t>();
  if (const uint32_t version = flagged & ~kOverlayFlag; version != kVersion) {
    fail("HFQM version {} is not supported ({} is)", version, kVersion);
  }
  Image image;
  image.architecture = header.read<uint32_t>();
  const auto count = header.read<uint32_t>();
  const auto metadata_start = header.read<uint64_t>();
  const auto data_start = header.read<uint64_t>();
  if (count > kMaxTensors) fail("{} tensors are over the limit of {}", count, kMaxTensors);
  if (metadata_start < kHeaderBytes || metadata_start >= data_start) {
    fail("the header's offsets are out of order: the file is corrupt");
  }
  require_bytes(bytes, data_start);

  auto [members, rest] = take_json_object(bytes.substr(0, data_start).substr(metadata_start));
  Cursor index(rest);
  if (const auto listed = index.read<uint32_t>(); listed != count) {
    fail("the index lists {} tensors and the header {}: the file is corrupt", listed, count);
  }
  std::vector<uint64_t> starts = {data_start};
  for (uint32_t i = 0; i < count; ++i) {
    auto [record, size] = read_record(index);
    image.records.push_back(std::move(record));
    starts.push_back(starts.back() + size);
  }
  require_bytes(bytes, starts.back());
  for (uint32_t i = 0; i < count; ++i) {
    image.records[i].bytes = bytes.substr(starts[i], starts[i + 1] - starts[i]);
  }
  bytes.remove_prefix(starts.back());
  image.metadata = (flagged & kOverlayFlag) != 0 ? take_overlay(bytes) : std::move(members);
  return image;
}

}  // namespace

File::File(std::shared_ptr<const MappedFile> mapped) : file(std::move(mapped)) {
  // An overlay ends either the trunk or the whole file.
  std::string_view rest = file->text();
  std::optional<std::string_view> bundle = take_bundle(rest);
  trunk = take_image(rest);
  if (!bundle) {
    std::string_view before_overlay = file->text().substr(0, rest.end() - file->text().begin());
    bundle = take_bundle(before_overlay);
  }
  if (bundle) {
    mtp_head = naming_file("its MTP head", [&] { return take_image(*bundle); });
  } else if (rest.starts_with(kMagic)) {
    fail("an MTP head follows the model without its trailer: the file is truncated");
  }
}

}  // namespace lockstep::hfqm
