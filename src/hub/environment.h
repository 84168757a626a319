#pragma once

#include <filesystem>
#include <string>

namespace lockstep::hub {

// The settings that `huggingface_hub` reads from environment variables.
struct Environment {
  std::filesystem::path cache;
  std::string endpoint;  // Without a slash at its end.
  std::string token;     // Empty if there is none.
  bool offline = false;
};

Environment read_environment();

}  // namespace lockstep::hub
