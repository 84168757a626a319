#pragma once

#include <functional>
#include <memory>
#include <utility>

#include "ops/wrappers.h"

namespace lockstep::testing {

// Calls a function before each step.
class WatchedDevice : public WrappedDevice {
 public:
  WatchedDevice(Device& inner, Program::Pass before_step)
      : WrappedDevice(inner), before_step_(std::move(before_step)) {}
  WatchedDevice(Device& inner, std::function<void()> before_step)
      : WatchedDevice(inner, [call = std::move(before_step)](const Step&) { call(); }) {}

  std::unique_ptr<Backend> open(const Capacity& capacity) override {
    auto backend = std::make_unique<WatchedBackend>(WrappedDevice::open(capacity));
    backend->before_step = before_step_;
    return backend;
  }

 private:
  struct WatchedProgram : Program {
    void run(const Step& step) override {
      before_step(step);
      inner->run(step);
    }

    std::unique_ptr<Program> inner;
    Program::Pass before_step;
  };

  struct WatchedBackend : WrappedBackend {
    using WrappedBackend::WrappedBackend;

    std::unique_ptr<Program> make_program(Program::Pass pass) override {
      auto program = std::make_unique<WatchedProgram>();
      program->inner = WrappedBackend::make_program(std::move(pass));
      program->before_step = before_step;
      return program;
    }

    Program::Pass before_step;
  };

  Program::Pass before_step_;
};

}  // namespace lockstep::testing
