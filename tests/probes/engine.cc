// probe_engine MODEL WINDOW MAX_TOKENS [LEADING] < tokens
//
// Calibrates on the CPU with a JSON list of tokens, and prints the statistics as JSON.
#include <iostream>
#include <nlohmann/json.hpp>

#include "backends/cpu/device.h"
#include "engine/calibration/calibration.h"

int main(int argc, char** argv) try {
  using namespace lockstep;
  if (argc < 4) {
    throw std::invalid_argument("usage: probe_engine MODEL WINDOW MAX_TOKENS [LEADING] < tokens");
  }
  CalibrationOptions options{.window = std::stoi(argv[2]), .max_tokens = std::stoi(argv[3])};
  if (argc > 4) options.leading = std::stoi(argv[4]);
  const std::vector<Token> tokens = nlohmann::json::parse(std::cin);
  const auto model = Checkpoint::open(argv[1]);
  std::cout << nlohmann::json(calibrate(*model, tokens, *cpu::open_device({}), options)) << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
