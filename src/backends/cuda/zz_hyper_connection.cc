#include "backends/cuda/ops.h"
#include "base/error.h"
#include "ops/hyper_connection.h"
namespace lockstep::cuda {
std::unique_ptr<HyperConnection> make_hyper_connection(Context&, const HyperConnectionSpec&) { fail("hyper_connection is not written yet"); }
}
