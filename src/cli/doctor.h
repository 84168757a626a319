#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "backends/cuda/installation.h"
#include "doctor/checks.h"

namespace lockstep::cli {

struct DoctorReport {
  cuda::Installation installation;
  std::string device;  // that the other verbs would use
  size_t free_bytes = 0;
  std::vector<doctor::Finding> findings;
  std::vector<std::string> advice;
  std::vector<std::string> failures;
};

std::string_view result_name(doctor::Finding::Result result);
// "sm_86" or "sm_90a".
std::string kernels_name(const cuda::Card& card);

void print_json(const DoctorReport& report);

}  // namespace lockstep::cli
