#pragma once

#include <cstdint>
#include <string>

namespace lockstep {

// "512 B", "3.8 MiB", "14.1 GiB".
std::string format_bytes(uint64_t bytes);

}  // namespace lockstep
