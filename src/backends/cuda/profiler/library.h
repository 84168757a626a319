#pragma once

#include <dlfcn.h>

#include <string>

namespace lockstep::cuda {

// A library that is loaded at run time. It stays loaded, since it may have started threads.
class SharedLibrary {
 public:
  explicit SharedLibrary(const std::string& name)
      : handle_(dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL)), failure_(handle_ ? "" : dlerror()) {}

  // Leaves null if the library or the function is missing.
  template <class Function>
  void find(Function*& function, const char* name) {
    function = reinterpret_cast<Function*>(handle_ ? dlsym(handle_, name) : nullptr);
    if (function == nullptr && failure_.empty()) failure_ = std::string("it lacks ") + name;
  }

  // Empty if nothing was missing.
  const std::string& failure() const { return failure_; }

 private:
  void* handle_;
  std::string failure_;
};

}  // namespace lockstep::cuda
