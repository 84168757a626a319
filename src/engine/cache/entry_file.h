// One entry as one file. docs/cache.md gives the format.
#pragma once

#include <compare>
#include <cstddef>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <system_error>
#include <vector>

#include "base/worker.h"
#include "engine/cache/key.h"

namespace lockstep::cache {

using Bytes = std::unique_ptr<std::byte[]>;

// Bytes that a job may still be filling, and that are not freed under it.
struct Filling {
  explicit Filling(Bytes empty) : bytes(std::move(empty)) {}
  Filling(Filling&&) = default;
  ~Filling() {
    if (job.valid()) job.wait();
  }

  Bytes bytes;
  Pending job;
};

// The two things that the cache keeps at a place in a prompt.
enum Part { kPage, kState, kParts };

struct EntryName {
  Key key;  // key_after(parent, tokens)
  Part part = kPage;

  friend auto operator<=>(const EntryName&, const EntryName&) = default;
};

struct Entry {
  EntryName name;
  Key parent;
  std::vector<Token> tokens;  // kEdgeTokens of them
  int end = 0;                // the position after its page
  size_t bytes = 0;           // of its contents
};

std::string file_name(const EntryName& name);
// Whether the name is one that write_entry() gives a file, finished or not.
bool is_entry_file(const std::filesystem::path& path);
size_t file_size_for(size_t bytes);

// The file gets its name only once it is whole.
std::error_code write_entry(const std::filesystem::path& folder, const Key& identity,
                            const Entry& entry, const std::byte* contents);
// Reads the header alone. Nothing unless it is sound, is of this identity, and fits the file.
std::optional<Entry> describe_entry(const std::filesystem::path& file, const Key& identity);
// Null unless the file is whole and is just this entry.
Bytes read_entry(const std::filesystem::path& folder, const Key& identity, const Entry& entry);

}  // namespace lockstep::cache
