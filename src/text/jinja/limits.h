// What an untrusted template may spend. An ordinary one renders 10,000 messages that hold 32 MB
// well within these.
#pragma once

#include <cstddef>

namespace lockstep::jinja {

inline constexpr size_t kMaxSourceBytes = size_t{1} << 20;
inline constexpr size_t kMaxNameBytes = 256;
// Of tags and expressions in the source, and of lists and mappings in a value.
inline constexpr int kMaxNesting = 200;
// Of tags, expressions and macro calls that are under way at one time.
inline constexpr int kMaxRecursion = 1500;
// Of any string, the output included.
inline constexpr size_t kMaxStringBytes = size_t{128} << 20;
inline constexpr size_t kMaxListItems = size_t{1} << 20;
// A step is one tag, one expression, one item visited or kBytesPerStep bytes searched.
inline constexpr size_t kMaxSteps = 50'000'000;
inline constexpr size_t kBytesPerStep = 16;
// All that one rendering allocates, whether or not it is freed again.
inline constexpr size_t kMaxAllocatedBytes = size_t{1} << 30;
// What a node of a std::map takes beside its key and its value.
inline constexpr size_t kMapNodeBytes = 48;

// The budget belongs to the calling thread, so that no operation on a value can go uncounted for
// want of an argument. Each `spend` fails once the budget is gone.
void renew_budget();
void spend_steps(size_t steps = 1);
void spend_memory(size_t bytes);
inline void spend_search(size_t bytes) { spend_steps(1 + (bytes / kBytesPerStep)); }

// Counts one level of `depth` while it lives, and fails past `limit`.
class Level {
 public:
  Level(int& depth, int limit);
  ~Level() { --depth_; }
  Level(const Level&) = delete;
  Level& operator=(const Level&) = delete;

 private:
  int& depth_;
};

void check_depth(int depth, int limit);

}  // namespace lockstep::jinja
