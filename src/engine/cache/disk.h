// The cache's files, which a thread of this object reads, writes and removes in the order asked.
// Nothing that happens to a file is an error here: what cannot be read back whole is a miss.
#pragma once

#include <chrono>
#include <cstddef>
#include <filesystem>
#include <future>
#include <memory>
#include <string_view>
#include <vector>

#include "engine/cache/entry_file.h"

namespace lockstep::cache {

class Disk {
 public:
  // Entries belong to an identity, and those of others are never seen. They count against `budget`
  // all the same, and make_room() removes them. Fails only if the folder cannot be made or used.
  Disk(const std::filesystem::path& folder, std::string_view identity, size_t budget);
  // Finishes the writes and removals.
  ~Disk();

  // What the folder held at the start, the oldest file first. Call it once.
  std::vector<Entry> take_found();

  // What an entry with so many bytes of contents takes of the budget.
  static size_t cost(size_t bytes);
  // Removes other identities' files, the oldest first, until the budget has `own` bytes for this
  // one's.
  void make_room(size_t own);

  void write(Entry entry, Filling contents);
  // Null unless the file is whole and is just this entry.
  std::future<Bytes> read(Entry entry);
  void remove(const EntryName& name);
  // It has no file, and no write is under way that could make one. This alone does not queue.
  bool lacks(const EntryName& name);

  // The writes that have failed since the last call. Each kind of failure is logged once.
  std::vector<EntryName> take_failures();
  // Waits, for at most so long, until no more than `bytes` are still to be written. Says if so.
  bool await_backlog(size_t bytes, std::chrono::milliseconds patience);

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace lockstep::cache
