// Which files of a repository a model needs.
#pragma once

#include <filesystem>
#include <functional>
#include <set>
#include <string>

#include "hub/names.h"

namespace lockstep::hub {

// Makes a file of the repository available in a snapshot, and gives its path there.
using Provide = std::function<std::filesystem::path(const std::string& file)>;

// Has `provide` bring what the model needs from among `files`, and returns the model's path. Fails
// if the files hold no such model, or only part of it.
std::filesystem::path gather_model(const ModelName& name, const std::set<std::string>& files,
                                   const Provide& provide);

}  // namespace lockstep::hub
