// Decides whether a sidecar serves a shape. Whatever goes wrong, the answer is no and one warning.
#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "sidecar/session.h"

namespace lockstep::sidecar {

// What the layers of a back end share.
class Sessions {
 public:
  Sessions(std::string path, const Capacity& capacity, std::unique_ptr<Memory> memory);

  // A session that has passed its self-check, or null. The first call for a shape decides, and
  // logs the reason for a null. `obstacle` is the caller's own reason, if it has one.
  Session* find(const Shape& shape, std::string_view obstacle = {});

 private:
  std::unique_ptr<Session> start(const Shape& shape, std::string_view obstacle);

  std::string path_;
  Capacity capacity_;
  std::unique_ptr<Memory> memory_;
  std::vector<std::pair<Shape, std::unique_ptr<Session>>> decided_;
};

// For the memory plan: an upper bound on what one session takes on the device, for any advertised
// shape. Zero if the path is empty or not a sidecar's, of which it says nothing.
size_t device_bytes(const std::string& path, const Capacity& capacity);

}  // namespace lockstep::sidecar
