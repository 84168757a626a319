// The descriptors of cuDNN's backend API, with errors as exceptions.
#pragma once

#include <cudnn.h>

#include <array>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>

namespace lockstep::sidecar::cudnn {

// Throws "cuDNN failed to <action>: <status>: <cuDNN's own account>".
inline void check(cudnnStatus_t status, const char* action) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  std::array<char, 1024> account{};
  cudnnGetLastErrorString(account.data(), account.size());
  throw std::runtime_error(std::string("cuDNN failed to ") + action + ": " +
                           cudnnGetErrorString(status) + (account[0] != 0 ? ": " : "") +
                           account.data());
}

constexpr auto type_of(bool /*value*/) { return CUDNN_TYPE_BOOLEAN; }
constexpr auto type_of(int64_t /*value*/) { return CUDNN_TYPE_INT64; }
constexpr auto type_of(void* /*value*/) { return CUDNN_TYPE_VOID_PTR; }
constexpr auto type_of(cudnnHandle_t /*value*/) { return CUDNN_TYPE_HANDLE; }
constexpr auto type_of(cudnnDataType_t /*value*/) { return CUDNN_TYPE_DATA_TYPE; }
constexpr auto type_of(cudnnPointwiseMode_t /*value*/) { return CUDNN_TYPE_POINTWISE_MODE; }
constexpr auto type_of(cudnnBackendHeurMode_t /*value*/) { return CUDNN_TYPE_HEUR_MODE; }
constexpr auto type_of(cudnnReduceTensorOp_t /*value*/) {
  return CUDNN_TYPE_REDUCTION_OPERATOR_TYPE;
}

// Copies refer to one descriptor.
class Descriptor {
 public:
  using Name = cudnnBackendAttributeName_t;

  explicit Descriptor(cudnnBackendDescriptorType_t type) {
    cudnnBackendDescriptor_t made = nullptr;
    check(cudnnBackendCreateDescriptor(type, &made), "make a descriptor");
    raw_.reset(made, cudnnBackendDestroyDescriptor);
  }

  cudnnBackendDescriptor_t raw() const { return raw_.get(); }

  template <class T>
  Descriptor& set(Name name, const T& value) {
    return set(name, type_of(value), 1, &value);
  }
  template <class T, size_t kCount>
  Descriptor& set(Name name, const std::array<T, kCount>& values) {
    return set(name, type_of(values[0]), kCount, values.data());
  }
  Descriptor& set(Name name, const Descriptor& other) {
    const cudnnBackendDescriptor_t value = other.raw();
    return set(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &value);
  }
  template <class T>
  Descriptor& set(Name name, cudnnBackendAttributeType_t type, size_t count, const T* values) {
    check(cudnnBackendSetAttribute(raw(), name, type, count, static_cast<const void*>(values)),
          "set an attribute");
    return *this;
  }

  Descriptor& finalize(const char* action) {
    check(cudnnBackendFinalize(raw()), action);
    return *this;
  }

  // Returns how many values it gave. With no room, how many there are.
  template <class T>
  int64_t get(Name name, cudnnBackendAttributeType_t type, size_t room, T* values) const {
    int64_t count = 0;
    check(cudnnBackendGetAttribute(raw(), name, type, room, &count, static_cast<void*>(values)),
          "read an attribute");
    return count;
  }

 private:
  std::shared_ptr<void> raw_;
};

}  // namespace lockstep::sidecar::cudnn
