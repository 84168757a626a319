// probe_formats MODEL VALUES [QUANT]
//
// Prints a checkpoint's keys and tensors as JSON, and writes the tensors' values, decoded to F32
// and in the printed order, to the file VALUES.
#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>

#include "formats/checkpoint.h"
#include "formats/codec.h"
#include "support/plain_tensor.h"

int main(int argc, char** argv) try {
  using namespace lockstep;
  if (argc < 3) throw std::invalid_argument("usage: probe_formats MODEL VALUES [QUANT]");
  CheckpointOptions options;
  for (const TypeTraits& type : kTypes) {
    if (argc > 3 && type.name == argv[3]) options.quant = type.type;
  }
  const auto checkpoint = Checkpoint::open(argv[1], options);

  nlohmann::json report{{"tensors", nlohmann::json::array()}};
  for (const auto& [key, value] : checkpoint->metadata().values()) {
    report["keys"][key] = std::visit([](const auto& held) { return nlohmann::json(held); }, value);
  }
  std::ofstream out(argv[2], std::ios::binary);
  for (const auto& [name, info] : checkpoint->tensors()) {
    report["tensors"].push_back({name, traits(info.type).name, info.rows, info.columns});
    const std::vector<float> values = decode(read_plain(*checkpoint, name));
    out.write(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float));
  }
  std::cout << report << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
