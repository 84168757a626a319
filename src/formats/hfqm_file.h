// The HFQM container of hipfire, version 1. It knows no model.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/mapped_file.h"
#include "formats/contents.h"
#include "formats/hfqm_json.h"

namespace lockstep::hfqm {

inline constexpr std::string_view kMagic = "HFQM";
inline constexpr std::string_view kBundleMagic = "HFBNDMTP";
inline constexpr uint32_t kVersion = 1;
inline constexpr size_t kHeaderBytes = 32;

// Architecture ids.
inline constexpr uint32_t kLlama = 0, kQwen3 = 1, kHybrid = 5, kHybridExperts = 6, kQwen2 = 7;
inline constexpr uint32_t kDrafter = 20, kMtpHead = 21;

// Fails if HFQM has no such type.
uint8_t type_id(DType type);

// The name of the tensor that holds a matrix's AWQ scales.
std::string sidecar_name(std::string_view matrix);

struct Record {
  std::string name;
  uint8_t type = 0;
  std::vector<int64_t> shape;  // outermost first
  std::string_view bytes;

  bool is_supported() const;
  bool is_sidecar() const;
};

// A header, its metadata and its tensors. A file holds one, or two with a bundled MTP head.
struct Image {
  uint32_t architecture = 0;
  JsonMembers metadata;  // the overlay's, where there is one
  std::vector<Record> records;
};

// Its views lie in `file`.
struct File {
  explicit File(std::shared_ptr<const MappedFile> mapped);

  // Checks the records' types and sizes, and gives each matrix the scales of its sidecar.
  LazyTensors tensors(const std::vector<Record>& records) const;

  std::shared_ptr<const MappedFile> file;
  Image trunk;
  std::optional<Image> mtp_head;
};

}  // namespace lockstep::hfqm
