#include "text/jinja/text.h"

#include <algorithm>

#include "base/units.h"
#include "text/jinja/limits.h"

namespace lockstep::jinja {

Text::Text(std::string_view bytes, Origin origin) : size_(bytes.size()) {
  if (bytes.empty()) return;
  buffer_ = std::make_shared<Buffer>();
  buffer_->bytes = bytes;
  if (origin != kTemplate) buffer_->from_data.push_back({0, size_, origin});
}

Text Text::slice(size_t begin, size_t end) const {
  if (begin >= end) return {};
  Text part = *this;
  part.begin_ += begin;
  part.size_ = end - begin;
  return part;
}

std::vector<Range>::const_iterator Text::first_range_after(size_t offset) const {
  return std::partition_point(buffer_->from_data.cbegin(), buffer_->from_data.cend(),
                              [&](const Range& range) { return range.end <= begin_ + offset; });
}

Origin Text::origin_at(size_t offset) const {
  const auto range = first_range_after(offset);
  const bool within = range != buffer_->from_data.end() && range->begin <= begin_ + offset;
  return within ? range->origin : kTemplate;
}

std::vector<Range> Text::data_ranges() const {
  std::vector<Range> ranges;
  if (empty()) return ranges;
  const size_t end = begin_ + size_;
  for (auto range = first_range_after(0); range != buffer_->from_data.end() && range->begin < end;
       ++range) {
    ranges.push_back({std::max(range->begin, begin_) - begin_, std::min(range->end, end) - begin_,
                      range->origin});
  }
  return ranges;
}

void Text::append(const Text& other) {
  const size_t start = size_;
  const std::vector<Range> ranges = other.data_ranges();
  append(other.view());
  for (const Range& range : ranges) mark(start + range.begin, start + range.end, range.origin);
}

void Text::append(std::string_view bytes, Origin origin) {
  if (bytes.empty()) return;
  if (size_ + bytes.size() > kMaxStringBytes) {
    fail("a string grows beyond {}", format_bytes(kMaxStringBytes));
  }
  const Text before = *this;  // Keeps `bytes` alive where they are this text's own.
  if (!buffer_ || !buffer_->extensible || begin_ + size_ != buffer_->bytes.size()) {
    move_to_own_buffer();
  }
  spend_memory(bytes.size());
  buffer_->bytes.append(bytes);
  size_ += bytes.size();
  if (origin != kTemplate) mark(before.size_, size_, origin);
}

void Text::move_to_own_buffer() {
  auto buffer = std::make_shared<Buffer>(Buffer{{}, data_ranges(), true});
  spend_memory(sizeof(Buffer) + size_ + (buffer->from_data.size() * sizeof(Range)));
  buffer->bytes = view();
  buffer_ = std::move(buffer);
  begin_ = 0;
}

void Text::mark(size_t begin, size_t end, Origin origin) {
  std::vector<Range>& ranges = buffer_->from_data;
  if (!ranges.empty() && ranges.back().end == begin_ + begin && ranges.back().origin == origin) {
    ranges.back().end = begin_ + end;
  } else {
    spend_memory(sizeof(Range));
    ranges.push_back({begin_ + begin, begin_ + end, origin});
  }
}

}  // namespace lockstep::jinja
