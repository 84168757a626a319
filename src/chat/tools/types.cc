#include "chat/tools/types.h"

namespace lockstep {

ToolTypes::ToolTypes(std::span<const Tool> tools) {
  for (const Tool& tool : tools) schemas_.emplace(tool.name, tool.parameters);
}

}  // namespace lockstep
