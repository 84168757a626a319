#include "backends/cpu/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <limits>
#include <optional>
#include <string>

#include "base/error.h"
#include "base/numbers.h"

namespace lockstep::cpu {
namespace {

namespace fs = std::filesystem;

constexpr size_t kCacheLine = 64;

// The number after the word `key`; without a key, the one that begins the file.
std::optional<size_t> read_number(const fs::path& path, std::string_view key = {}) {
  std::ifstream file(path);
  for (std::string word; word != key && file >> word;) {
  }
  size_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

size_t read_kibibytes(const char* path, std::string_view key) {
  const auto number = read_number(path, key);
  if (!number) fail("cannot read '{}' from {}", key, path);
  return *number << 10;
}

// Where a version of control groups keeps its figures. Cached files are not counted as used.
struct GroupFiles {
  std::string_view marker;  // before the group's path, in /proc/self/cgroup
  std::string_view root;
  std::string_view limit;
  std::string_view used;
};

constexpr GroupFiles kGroupVersions[] = {
    {"0::/", "/sys/fs/cgroup", "memory.max", "anon"},
    {":memory:/", "/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"},
};

// The least room that a group or any of its ancestors has left.
size_t room_in(const GroupFiles& files, fs::path group) {
  size_t room = std::numeric_limits<size_t>::max();
  for (;; group = group.parent_path()) {
    const fs::path folder = files.root / group;
    if (const auto limit = read_number(folder / files.limit)) {
      const size_t used = read_number(folder / "memory.stat", files.used).value_or(0);
      room = std::min(room, *limit - std::min(*limit, used));
    }
    if (group.empty()) return room;
  }
}

}  // namespace

std::shared_ptr<std::byte[]> map_zeros(size_t bytes) {
  if (bytes == 0) return nullptr;
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) fail("cannot reserve {} bytes of memory: {}", bytes, strerror(errno));
  return {static_cast<std::byte*>(start), [bytes](std::byte* data) { munmap(data, bytes); }};
}

std::shared_ptr<std::byte[]> HugeArena::allocate_bytes(size_t bytes) {
  bytes = round_up(bytes, kCacheLine);
  if (bytes > left_) {
    left_ = std::max(bytes, kChunk) + kHugePage;
    chunk_ = map_zeros(left_);
    next_ = chunk_.get();
    std::align(kHugePage, bytes, next_, left_);
    madvise(next_, left_, MADV_HUGEPAGE);
  }
  auto* start = static_cast<std::byte*>(next_);
  next_ = start + bytes;
  left_ -= bytes;
  return {chunk_, start};
}

size_t available_memory() {
  size_t available = read_kibibytes("/proc/meminfo", "MemAvailable:");
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    for (const GroupFiles& files : kGroupVersions) {
      if (const size_t at = line.find(files.marker); at != std::string::npos) {
        const fs::path group = line.substr(at + files.marker.size());
        available = std::min(available, room_in(files, group.relative_path()));
      }
    }
  }
  return available;
}

size_t resident_memory() { return read_kibibytes("/proc/self/status", "VmRSS:"); }

}  // namespace lockstep::cpu
