// A back end with seeded inputs, on which ops go through a fixed run of steps. Two rigs that get
// the same calls have the same weights and inputs, whatever their devices.
#pragma once

#include <functional>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "ops/backend.h"

namespace lockstep::doctor {

// What an op left in one of its outputs, over all the steps.
struct Reading {
  std::string name;
  std::string route;
  int width = 0;
  std::vector<float> values;
};

struct Readings {
  std::vector<Reading> outputs;
  int launches = 0;
};

// Activations, with what a Backend does not tell of them.
template <class T>
struct Port {
  std::unique_ptr<T> data;
  int width = 0;

  T& operator*() const { return *data; }
};

class Rig {
 public:
  struct End {
    template <class T>
    End(const Port<T>& port) : data(*port), width(port.width) {}  // NOLINT(*-explicit-*)

    Activations& data;
    int width;
  };

  struct Job {
    std::string name;
    const Op& op;  // whose route is noted
    // They get new values before each step. A replay may take an operand to be as the recorded pass
    // left it, so none of these operands is an output.
    std::vector<End> inputs;
    std::vector<End> outputs;
    Program::Pass pass;
    // May change a row of an input.
    std::function<void(int position, std::span<float> row)> adjust;
  };

  explicit Rig(Device& device);

  Backend& backend() { return *backend_; }
  Port<Rows> rows(int width);
  Port<Operand> operand(int width);

  std::vector<float> normal(size_t count, float deviation = 1, float mean = 0);
  Norm norm(int width) { return {normal(width, 0.2F, 1), 1e-6F}; }
  // Of F16 or a type that encode() makes. A product keeps the size of its input.
  Tensor weights(DType type, int rows, int columns);

  // Two sequences: their prompts, a reply beside a prompt, single rows, trees and a chain. Sizes of
  // replies come twice, so that what a back end records is replayed.
  void run(const Job& job);
  void run(const Job& job, std::span<const Step> steps);

  Readings take() { return std::move(readings_); }

 private:
  std::unique_ptr<Backend> backend_;
  std::mt19937 random_{1};
  Readings readings_;
};

}  // namespace lockstep::doctor
