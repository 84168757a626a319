#include "engine/cache/disk.h"

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <set>

#include "base/error.h"
#include "base/log.h"

namespace lockstep::cache {
namespace {

namespace fs = std::filesystem;

constexpr size_t kBlockBytes = 4096;

struct Listed {
  fs::path path;
  fs::file_time_type written;
  size_t bytes = 0;
};

// Whatever cannot be listed, or goes meanwhile, is left out.
std::vector<fs::directory_entry> list(const fs::path& folder) {
  std::vector<fs::directory_entry> entries;
  std::error_code error;
  for (fs::directory_iterator next(folder, error); next != fs::directory_iterator();
       next.increment(error)) {
    entries.push_back(*next);
  }
  return entries;
}

void list_entries(const fs::path& folder, std::vector<Listed>& files) {
  for (const fs::directory_entry& each : list(folder)) {
    std::error_code error;
    const Listed file{each.path(), each.last_write_time(error), each.file_size(error)};
    if (!error && is_entry_file(file.path)) files.push_back(file);
  }
}

void remove_file(const fs::path& path) {
  std::error_code ignored;
  fs::remove(path, ignored);
}

// Only its owner can change a folder's mode, so this also refuses one that another user has made.
std::error_code make_private_folder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (!error) fs::permissions(folder, fs::perms::owner_all, error);
  return error;
}

}  // namespace

struct Disk::Parts {
  void note_written(const Entry& entry, std::error_code error) {
    const std::lock_guard lock(mutex);
    backlog -= entry.bytes;
    changed.notify_all();
    if (!error) return;
    failures.push_back(entry.name);
    if (logged.insert(error).second) {
      log::warning("the cache cannot write to {}: {}", folder.string(), error.message());
    }
  }

  Key identity{};
  fs::path folder;  // of this identity
  size_t budget = 0;
  std::vector<Entry> found;
  std::vector<Listed> foreign;  // the oldest last
  size_t foreign_bytes = 0;

  std::mutex mutex;  // guards what follows
  std::condition_variable changed;
  size_t backlog = 0;
  std::vector<EntryName> failures;
  std::set<std::error_code> logged;

  Worker worker;
};

Disk::Disk(const fs::path& folder, std::string_view identity, size_t budget)
    : parts_(std::make_unique<Parts>()) {
  Parts& parts = *parts_;
  parts.identity = key_of(identity);
  parts.folder = folder / hex(parts.identity);
  parts.budget = budget;
  if (const std::error_code error = make_private_folder(parts.folder)) {
    fail("cannot use {} for the cache: {}", folder.string(), error.message());
  }

  std::vector<Listed> own;
  for (const fs::directory_entry& each : list(folder)) {
    if (!is_hex_key(each.path().filename().string())) continue;
    const bool is_own = each.path() == parts.folder;
    list_entries(each.path(), is_own ? own : parts.foreign);
  }
  std::ranges::sort(own, {}, &Listed::written);
  for (const Listed& file : own) {
    if (std::optional<Entry> entry = describe_entry(file.path, parts.identity)) {
      parts.found.push_back(std::move(*entry));
    } else {
      remove_file(file.path);
    }
  }
  std::ranges::sort(parts.foreign, std::greater(), &Listed::written);
  for (const Listed& file : parts.foreign) parts.foreign_bytes += round_up(file.bytes, kBlockBytes);
}

Disk::~Disk() = default;

std::vector<Entry> Disk::take_found() { return std::move(parts_->found); }

size_t Disk::cost(size_t bytes) { return round_up(file_size_for(bytes), kBlockBytes); }

void Disk::make_room(size_t own) {
  Parts& parts = *parts_;
  while (!parts.foreign.empty() && parts.foreign_bytes + own > parts.budget) {
    parts.foreign_bytes -= round_up(parts.foreign.back().bytes, kBlockBytes);
    parts.worker.post([path = std::move(parts.foreign.back().path)] { remove_file(path); });
    parts.foreign.pop_back();
  }
}

void Disk::write(Entry entry, Filling contents) {
  Parts& parts = *parts_;
  {
    const std::lock_guard lock(parts.mutex);
    parts.backlog += entry.bytes;
  }
  parts.worker.post([&parts, entry = std::move(entry), contents = std::move(contents)] {
    try {
      contents.job.get();
    } catch (const std::exception&) {
      return parts.note_written(entry, std::make_error_code(std::errc::io_error));
    }
    std::error_code error = make_private_folder(parts.folder);  // it may have been deleted
    if (!error) error = write_entry(parts.folder, parts.identity, entry, contents.bytes.get());
    parts.note_written(entry, error);
  });
}

std::future<Bytes> Disk::read(Entry entry) {
  return parts_->worker.post([&parts = *parts_, entry = std::move(entry)] {
    return read_entry(parts.folder, parts.identity, entry);
  });
}

void Disk::remove(const EntryName& name) {
  parts_->worker.post([path = parts_->folder / file_name(name)] { remove_file(path); });
}

bool Disk::lacks(const EntryName& name) {
  std::error_code ignored;
  return await_backlog(0, {}) && !fs::exists(parts_->folder / file_name(name), ignored);
}

std::vector<EntryName> Disk::take_failures() {
  const std::lock_guard lock(parts_->mutex);
  return std::exchange(parts_->failures, {});
}

bool Disk::await_backlog(size_t bytes, std::chrono::milliseconds patience) {
  std::unique_lock lock(parts_->mutex);
  return parts_->changed.wait_for(lock, patience, [&] { return parts_->backlog <= bytes; });
}

}  // namespace lockstep::cache
