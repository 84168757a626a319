// One test body for every back end and route:
//
//   class AttentionTest : public DeviceTest {};
//   TEST_P(AttentionTest, ...) { auto backend = device().open(...); }
//   LOCKSTEP_ON_EVERY_TARGET(AttentionTest);
#pragma once

#include <gtest/gtest.h>

#include <memory>
#include <ostream>
#include <string>
#include <vector>

#include "ops/backend.h"

namespace lockstep::testing {

struct Target {
  std::string name;
  bool cuda = false;
  bool portable = false;  // with every route turned off
  bool ampere = false;    // with the routes that need sm_90 turned off

  friend std::ostream& operator<<(std::ostream& out, const Target& target) {
    return out << target.name;
  }
};

std::vector<Target> targets();

// Skips a CUDA target on a machine that cannot run it.
class DeviceTest : public ::testing::TestWithParam<Target> {
 protected:
  void SetUp() override;

  Device& device() { return *device_; }
  // Another device of this target; `options.routes_off` adds to the target's own.
  static std::unique_ptr<Device> open_device(DeviceOptions options);

 private:
  std::unique_ptr<Device> device_;
};

#define LOCKSTEP_ON_EVERY_TARGET(Suite)                                                  \
  INSTANTIATE_TEST_SUITE_P(, Suite, ::testing::ValuesIn(::lockstep::testing::targets()), \
                           [](const auto& test) { return test.param.name; })

}  // namespace lockstep::testing
