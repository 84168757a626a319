#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "text/jinja/template.h"

namespace lockstep::jinja {

// A string that knows which of its bytes came from the data. Copies and slices share one buffer,
// and the text that ends a buffer extends it in place, so `a = a ~ b` in a loop takes linear time.
class Text {
 public:
  Text() = default;
  // Spends no budget. The buffer never changes, so threads may share it.
  explicit Text(std::string_view bytes, Origin origin = kTemplate);

  // Valid until this text, or one that it shares a buffer with, is appended to.
  std::string_view view() const {
    return buffer_ ? std::string_view(buffer_->bytes.data() + begin_, size_) : "";
  }
  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }

  // Offsets are in bytes.
  Text slice(size_t begin, size_t end) const;
  Origin origin_at(size_t offset) const;
  std::vector<Range> data_ranges() const;

  void append(const Text& other);
  void append(std::string_view bytes, Origin origin = kTemplate);

 private:
  struct Buffer {
    std::string bytes;
    std::vector<Range> from_data;
    bool extensible = false;
  };

  std::vector<Range>::const_iterator first_range_after(size_t offset) const;
  void move_to_own_buffer();
  void mark(size_t begin, size_t end, Origin origin);

  std::shared_ptr<Buffer> buffer_;
  size_t begin_ = 0;
  size_t size_ = 0;
};

}  // namespace lockstep::jinja
