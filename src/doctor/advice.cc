#include "doctor/advice.h"

#include <fmt/format.h>

#include <algorithm>

namespace lockstep::doctor {
namespace {

constexpr int kOldestCapability = 70;

// A toolkit's machine code runs on any driver of its major version.
bool has_old_driver(const cuda::Installation& installation) {
  return installation.driver > 0 && installation.driver / 1000 < installation.toolkit / 1000;
}

std::string build_for(const cuda::Gpu& gpu) {
  const int capability = gpu.capability;
  const char* toolkit = capability < 75     ? " with CUDA 12"
                        : capability >= 100 ? " with CUDA 12.8 or newer"
                                            : "";
  return fmt::format(
      "build for it{}: `./dev build` on this machine, or "
      "-DLOCKSTEP_CUDA_ARCHITECTURES={}{}",
      toolkit, capability, capability == 90 ? "a" : "");
}

std::string unusable_gpu_advice(const cuda::Installation& installation) {
  const std::string toolkit = version_name(installation.toolkit);
  if (installation.toolkit == 0) {
    return "to use an NVIDIA GPU, install the CUDA toolkit, 12.4 or newer, and build again";
  }
  if (installation.driver == 0) {
    return fmt::format(
        "to use an NVIDIA GPU, install a driver for CUDA {} or newer; a container "
        "must also be given the GPU, as by `docker run --gpus all`",
        toolkit);
  }
  if (has_old_driver(installation)) {
    return fmt::format(
        "the driver is for CUDA {}: install one for {} or newer, or build with an "
        "older toolkit",
        version_name(installation.driver), toolkit);
  }
  if (!installation.gpu) {
    return "the driver shows no GPU: see whether `nvidia-smi` lists one, and CUDA_VISIBLE_DEVICES "
           "hides it";
  }
  const cuda::Gpu& gpu = *installation.gpu;
  if (gpu.capability < kOldestCapability) {
    return fmt::format("the {} is older than sm_{}, the oldest that serves: use --device cpu",
                       gpu.name, kOldestCapability);
  }
  // The driver compiles PTX only of toolkits that it knows.
  const bool behind = installation.driver < installation.toolkit;
  return fmt::format("unless another program holds the {} or its memory, {}{}", gpu.name,
                     behind ? fmt::format("install a driver for CUDA {}, or ", toolkit) : "",
                     build_for(gpu));
}

}  // namespace

std::string version_name(int cuda_version) {
  return fmt::format("{}.{}", cuda_version / 1000, cuda_version % 1000 / 10);
}

bool wastes_gpu(const cuda::Installation& installation) {
  return installation.obstacle && (installation.gpu || has_old_driver(installation));
}

std::optional<std::string> gpu_advice(const cuda::Installation& installation) {
  if (installation.obstacle || !installation.gpu) return unusable_gpu_advice(installation);
  const cuda::Gpu& gpu = *installation.gpu;
  const std::vector<std::string> forgone = cuda::forgone_routes(gpu);
  if (forgone.empty()) return std::nullopt;
  return fmt::format("the {} runs kernels for sm_{}, and so lacks {} of its tuned routes; {}",
                     gpu.name, gpu.card.architecture / 10, forgone.size(), build_for(gpu));
}

std::optional<std::string> route_advice(std::span<const Finding> findings,
                                        std::vector<std::string> routes_off, bool on_gpu) {
  const size_t before = routes_off.size();
  for (const Finding& finding : findings) {
    if (finding.result == Finding::Result::kFailed) routes_off.push_back(finding.route);
  }
  if (routes_off.size() == before) return std::nullopt;
  if (std::ranges::find(routes_off, kPortable) != routes_off.end()) {
    return on_gpu ? "the GPU fails without any tuned route: free its memory, or try a newer "
                    "driver; until then use --device cpu"
                  : "the CPU fails without any tuned route: check that memory is free, and build "
                    "again on this machine";
  }
  return fmt::format(
      "run with --disable-route {0} (or LOCKSTEP_DISABLE_ROUTE={0}), and report this "
      "output{1}",
      fmt::join(routes_off, ","), on_gpu ? "; a newer driver may also help" : "");
}

}  // namespace lockstep::doctor
