#pragma once

#include <memory>

#include "ops/store.h"

namespace lockstep::cuda {

std::unique_ptr<Store> make_store(size_t bytes);

}  // namespace lockstep::cuda
