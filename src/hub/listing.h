// The JSON that says which files make up a model.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <set>
#include <string>

#include "hub/environment.h"

namespace lockstep::hub {

struct RemoteFile {
  std::string path;
  std::string hash;  // SHA-256 of a file in LFS, else git's SHA-1. It names the blob.
  uint64_t size = 0;
};

// The head of a repository's main branch. Every name and hash in it is safe to use in a path.
struct Listing {
  std::string repository;  // In the hub's own letter case.
  std::string commit;
  std::map<std::string, RemoteFile> files;
};

Listing fetch_listing(const Environment& environment, const std::string& repository);

// The files that a model.safetensors.index.json names.
std::set<std::string> read_shard_names(const std::filesystem::path& index);

}  // namespace lockstep::hub
