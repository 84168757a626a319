#include "engine/cache/entry_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <random>
#include <type_traits>
#include <utility>

#include "base/digest.h"
#include "base/error.h"

namespace lockstep::cache {
namespace {

constexpr std::array<char, 8> kMagic = {'L', 'S', 'C', 'A', 'C', 'H', 'E', '\n'};
constexpr uint32_t kVersion = 1;
constexpr std::array<const char*, kParts> kExtensions = {".page", ".state"};
constexpr const char* kUnfinished = ".partial";

struct Header {
  std::array<char, 8> magic = kMagic;
  uint32_t version = kVersion;
  uint32_t part = 0;
  Key identity{};
  Key parent{};
  int32_t end = 0;
  std::array<Token, kEdgeTokens> tokens{};
  uint64_t bytes = 0;

  friend bool operator==(const Header&, const Header&) = default;
};
static_assert(sizeof(Header) == 352 && std::has_unique_object_representations_v<Header>);

Header header_of(const Key& identity, const Entry& entry) {
  Header header{.part = entry.name.part,
                .identity = identity,
                .parent = entry.parent,
                .end = entry.end,
                .bytes = entry.bytes};
  std::ranges::copy(entry.tokens, header.tokens.begin());
  return header;
}

uint64_t checksum(const Header& header, const std::byte* contents) {
  return digest({contents, header.bytes}, digest(std::as_bytes(std::span(&header, 1))));
}

struct Close {
  void operator()(std::FILE* file) const { std::fclose(file); }
};
using File = std::unique_ptr<std::FILE, Close>;

// It follows no link, and waits for no pipe.
File open_file(const std::filesystem::path& path, int flags, const char* mode) {
  const int file = open(path.c_str(), flags | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, 0600);
  return File(file >= 0 ? fdopen(file, mode) : nullptr);
}

bool get(const File& file, void* to, size_t bytes) {
  return std::fread(to, 1, bytes, file.get()) == bytes;
}

bool put(const File& file, const void* from, size_t bytes) {
  return std::fwrite(from, 1, bytes, file.get()) == bytes;
}

}  // namespace

std::string file_name(const EntryName& name) { return hex(name.key) + kExtensions[name.part]; }

bool is_entry_file(const std::filesystem::path& path) {
  const std::filesystem::path extension = path.extension();
  return is_hex_key(path.filename().string().substr(0, 2 * sizeof(Key))) &&
         (extension == kUnfinished || std::ranges::count(kExtensions, extension) > 0);
}

size_t file_size_for(size_t bytes) { return sizeof(Header) + bytes + sizeof(uint64_t); }

// It does not wait for the disk: what a loss of power tears fails its checksum.
std::error_code write_entry(const std::filesystem::path& folder, const Key& identity,
                            const Entry& entry, const std::byte* contents) {
  const std::filesystem::path path = folder / file_name(entry.name);
  const std::string partial =
      fmt::format("{}.{:08x}{}", path.string(), std::random_device{}(), kUnfinished);
  const Header header = header_of(identity, entry);
  const uint64_t sum = checksum(header, contents);
  File file = open_file(partial, O_WRONLY | O_CREAT | O_EXCL, "wb");
  if (file && put(file, &header, sizeof header) && put(file, contents, entry.bytes) &&
      put(file, &sum, sizeof sum) && std::fclose(file.release()) == 0 &&
      std::rename(partial.c_str(), path.c_str()) == 0) {
    return {};
  }
  const std::error_code error(errno, std::generic_category());
  unlink(partial.c_str());
  return error;
}

std::optional<Entry> describe_entry(const std::filesystem::path& file, const Key& identity) {
  const File opened = open_file(file, O_RDONLY, "rb");
  Header header;
  struct stat status{};
  if (!opened || !get(opened, &header, sizeof header) || header.part >= kParts ||
      fstat(fileno(opened.get()), &status) != 0) {
    return std::nullopt;
  }
  Entry entry{.name = {key_after(header.parent, header.tokens), static_cast<Part>(header.part)},
              .parent = header.parent,
              .tokens = {header.tokens.begin(), header.tokens.end()},
              .end = header.end,
              .bytes = header.bytes};
  const bool sound = header == header_of(identity, entry) &&
                     file.filename() == file_name(entry.name) &&
                     std::cmp_equal(status.st_size, file_size_for(entry.bytes));
  return sound ? std::optional(std::move(entry)) : std::nullopt;
}

Bytes read_entry(const std::filesystem::path& folder, const Key& identity, const Entry& entry) {
  const File file = open_file(folder / file_name(entry.name), O_RDONLY, "rb");
  Header header;
  if (!file || !get(file, &header, sizeof header) || header != header_of(identity, entry)) {
    return nullptr;
  }
  Bytes contents = std::make_unique_for_overwrite<std::byte[]>(entry.bytes);
  uint64_t sum = 0;
  const bool whole = get(file, contents.get(), entry.bytes) && get(file, &sum, sizeof sum) &&
                     sum == checksum(header, contents.get());
  return whole ? std::move(contents) : nullptr;
}

}  // namespace lockstep::cache
