#pragma once

#include <filesystem>

#include "hub/hub.h"
#include "hub/listing.h"

namespace lockstep::hub {

// Downloads a file of the listing to `blob`, by way of `blob`.incomplete, which it resumes. Only
// a file with the right checksum gets the final name. The caller holds the blob's lock.
void download(const Environment& environment, const Listing& listing, const RemoteFile& file,
              const std::filesystem::path& blob, const OnProgress& on_progress);

}  // namespace lockstep::hub
