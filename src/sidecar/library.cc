#include "sidecar/library.h"

#include <dlfcn.h>

#include <filesystem>

#include "base/error.h"

namespace lockstep::sidecar {
namespace {

// Far more than attention needs, and little enough that sums of sizes cannot overflow.
constexpr uint64_t kMostWorkspaceBytes = uint64_t{1} << 40;

template <class Function>
Function* find_function(void* library, const char* name) {
  void* found = dlsym(library, name);
  if (found == nullptr) fail("it does not export {}", name);
  return reinterpret_cast<Function*>(found);
}

std::string shape_text(const Shape& shape) {
  return fmt::format("{}/{}x{}", shape.query_heads, shape.kv_heads, shape.head_size);
}

}  // namespace

const LockstepSidecar& load_library(const std::string& path) {
  // A bare name would be looked for in the system's folders.
  void* library = dlopen((std::filesystem::path(".") / path).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) fail("it cannot be loaded: {}", dlerror());

  const int32_t abi =
      find_function<decltype(lockstep_sidecar_abi)>(library, "lockstep_sidecar_abi")();
  if (abi != LOCKSTEP_SIDECAR_ABI) {
    fail("it has ABI {}, and this program has ABI {}", abi, LOCKSTEP_SIDECAR_ABI);
  }
  const auto* table = find_function<decltype(lockstep_sidecar)>(library, "lockstep_sidecar")();
  if (!table || !table->name || !table->open || !table->attend || !table->close || !table->shapes ||
      table->shape_count <= 0 || table->workspace_bytes > kMostWorkspaceBytes) {
    fail("what lockstep_sidecar returns has a field that is null or out of range");
  }
  return *table;
}

std::span<const Shape> advertised_shapes(const LockstepSidecar& library) {
  return {library.shapes, static_cast<size_t>(library.shape_count)};
}

bool same_shape(const Shape& a, const Shape& b) {
  return a.query_heads == b.query_heads && a.kv_heads == b.kv_heads && a.head_size == b.head_size;
}

void check_advertised(const LockstepSidecar& library, const Shape& shape) {
  std::string others;
  for (const Shape& each : advertised_shapes(library)) {
    if (same_shape(each, shape)) return;
    others += (others.empty() ? "" : ", ") + shape_text(each);
  }
  fail("the model's heads are {}, and it was built for {}", shape_text(shape), others);
}

}  // namespace lockstep::sidecar
