#include "hub/hub.h"

#include "base/log.h"
#include "hub/cache.h"
#include "hub/download.h"
#include "hub/selection.h"

namespace lockstep::hub {
namespace {

namespace fs = std::filesystem;

fs::path download_model(const Environment& environment, const ModelName& name,
                        const Listing& listing, const OnProgress& on_progress) {
  const RepositoryCache cache(environment.cache, listing.repository);
  std::set<std::string> files;
  for (const auto& [path, file] : listing.files) files.insert(path);
  fs::path model = gather_model(name, files, [&](const std::string& path) {
    const RemoteFile& file = listing.files.at(path);
    return cache.provide(listing.commit, file, [&](const fs::path& blob) {
      download(environment, listing, file, blob, on_progress);
    });
  });
  cache.set_main(listing.commit);
  return model;
}

// The main branch may have moved on for another quant of the repository, so older snapshots count.
std::optional<fs::path> find_cached(const Environment& environment, const ModelName& name) {
  for (const fs::path& snapshot : RepositoryCache(environment.cache, name.repository).snapshots()) {
    try {
      return gather_model(name, files_in(snapshot),
                          [&](const std::string& path) { return snapshot / path; });
    } catch (const Error& error) {
      log::debug("in {}: {}", snapshot.string(), error.what());
    }
  }
  return {};
}

fs::path pull_online(const Environment& environment, const ModelName& name,
                     const OnProgress& on_progress) {
  bool listed = false;
  try {
    const Listing listing = fetch_listing(environment, name.repository);
    listed = true;
    return download_model(environment, name, listing, on_progress);
  } catch (const Error& error) {
    // Without a listing, the cause does not matter: a login page or an expired token is as good as
    // no network. With one, an old copy must not hide a bad checksum or a full disk.
    if (listed && !dynamic_cast<const Unreachable*>(&error)) throw;
    const auto cached = find_cached(environment, name);
    if (!cached) throw;
    log::warning("{}; using {}", error.what(), cached->string());
    return *cached;
  }
}

}  // namespace

bool is_model_name(std::string_view text) { return parse_model_name(text).has_value(); }

fs::path pull(std::string_view name, const OnProgress& on_progress,
              std::string_view preferred_quant) try {
  auto parsed = parse_model_name(name);
  if (!parsed) fail("'{}' is not of the form owner/repo or owner/repo:QUANT", log::printable(name));
  parsed->preferred_quant = preferred_quant;
  const Environment environment = read_environment();
  if (!environment.offline) return pull_online(environment, *parsed, on_progress);
  if (auto cached = find_cached(environment, *parsed)) return *cached;
  throw Unreachable(fmt::format("HF_HUB_OFFLINE is set, and {} holds no complete copy of {}",
                                environment.cache.string(), name));
} catch (const fs::filesystem_error& error) {
  fail("cannot use {} in the download cache: {}", error.path1().string(), error.code().message());
}

}  // namespace lockstep::hub
