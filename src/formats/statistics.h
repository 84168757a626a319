// What a calibration text shows of each weight matrix's input.
#pragma once

#include <map>
#include <string>
#include <vector>

namespace lockstep {

// By a tensor's name in its Checkpoint: the mean square of each column of its input. Matrices that
// share an input have equal entries. One that no text reached has none.
using InputStatistics = std::map<std::string, std::vector<float>, std::less<>>;

}  // namespace lockstep
