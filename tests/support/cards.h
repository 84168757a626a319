#pragma once

#include <string_view>

#include "ops/backend.h"

namespace lockstep::testing {

// Adds the limits in TEST_MULTIPROCESSORS and TEST_SHARED_BYTES, under which a GPU stands in for a
// smaller one. Those that the options have already stay.
DeviceOptions as_test_card(DeviceOptions options);

bool has_route(const Device& device, std::string_view name);

}  // namespace lockstep::testing
