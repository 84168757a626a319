// What `quantize` wrote. The field names of its JSON are a public interface.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "convert/mix.h"

namespace lockstep::cli {

struct QuantizeReport {
  struct Calibration {
    size_t text_tokens = 0;
    size_t matrices = 0;  // that the text reached
    std::string device;
    double seconds = 0;
  };

  std::string model;
  std::string output;
  Mix mix;
  MixedTypes types;
  uint64_t file_bytes = 0;
  std::optional<Calibration> calibration;
  double seconds = 0;
};

void print_text(const QuantizeReport& report);
void print_json(const QuantizeReport& report);

}  // namespace lockstep::cli
