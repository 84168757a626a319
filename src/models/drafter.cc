#include "models/drafter.h"

#include "models/dflash.h"
#include "models/mtp.h"

namespace lockstep {

DrafterInfo describe_drafter(const DrafterSource& source, const Device& device) {
  if (source.own == nullptr) return describe_mtp(source.target, device, source.kv);
  return describe_dflash(*source.own, read_config(source.target), device);
}

std::unique_ptr<Drafter> load_drafter(const DrafterSource& source, Backend& backend,
                                      const Capacity& capacity, Model& target,
                                      const Sampler& sampler) {
  if (source.own == nullptr) {
    return load_mtp(source.target, source.kv, backend, capacity, target, sampler);
  }
  return load_dflash(*source.own, backend, capacity, target, sampler);
}

}  // namespace lockstep
