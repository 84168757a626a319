#include "hub/listing.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/letter_case.h"
#include "base/log.h"
#include "base/mapped_file.h"
#include "base/units.h"
#include "hub/http.h"
#include "hub/names.h"

namespace lockstep::hub {
namespace {

using Json = nlohmann::json;

constexpr size_t kMaxJsonBytes = size_t{32} << 20;
constexpr int kMaxPages = 100;  // The hub puts 1,000 files on a page.

void check_size(size_t bytes, std::string_view what) {
  if (bytes > kMaxJsonBytes) fail("{} is larger than {}", what, format_bytes(kMaxJsonBytes));
}

struct Page {
  Json json;
  std::string link;
};

Page fetch_page(const Environment& environment, const std::string& repository,
                const std::string& path) {
  std::string body;
  const auto on_bytes = [&](uint64_t /*offset*/, std::string_view bytes) {
    check_size(body.size() + bytes.size(), "the hub's list of files");
    body += bytes;
  };
  std::string link = get(environment, {.path = fmt::format("/api/models/{}/{}", repository, path),
                                       .subject = repository,
                                       .on_bytes = on_bytes});
  return {Json::parse(body), std::move(link)};
}

// From `<https://host/path?query>; rel="next"` it takes only the query: the token goes with the
// next request, and a mirror may pass on the link of the hub behind it.
std::string next_query(const std::string& link) {
  const size_t end = link.find(">; rel=\"next\"");
  const size_t begin = link.find('?', link.rfind('<', end));
  return end != std::string::npos && begin < end ? link.substr(begin, end - begin) : "";
}

RemoteFile read_file(const Json& entry, const std::string& repository) {
  const bool in_lfs = entry.contains("lfs") && !entry["lfs"].is_null();
  const Json& blob = in_lfs ? entry["lfs"] : entry;
  RemoteFile file{entry.at("path"), blob.at("oid"), blob.at("size")};
  // The hub lists a gated repository to anyone, but with its hashes masked.
  if (file.hash.starts_with('*')) {
    fail("{} is gated: accept its terms on the hub, and set HF_TOKEN", repository);
  }
  if (!is_safe_path(file.path) || !is_hash(file.hash, in_lfs ? kSha256Digits : kSha1Digits)) {
    fail("the hub lists a file of {} with a name or a hash that is not valid: {}", repository,
         log::printable(file.path.substr(0, 100)));
  }
  return file;
}

}  // namespace

Listing fetch_listing(const Environment& environment, const std::string& repository) try {
  const Json head = fetch_page(environment, repository, "revision/main").json;
  Listing listing{head.value("id", repository), head.at("sha")};
  if (upper_case(listing.repository) != upper_case(repository)) listing.repository = repository;
  if (!is_hash(listing.commit, kSha1Digits)) {
    fail("the hub names a commit of {} that is not valid", repository);
  }
  std::string query = "?recursive=true";
  for (int pages = 0; !query.empty(); ++pages) {
    if (pages == kMaxPages) fail("{} has more than {} pages of files", repository, kMaxPages);
    const Page page = fetch_page(environment, listing.repository, "tree/" + listing.commit + query);
    for (const Json& entry : page.json) {
      if (entry.at("type") != "file") continue;
      const RemoteFile file = read_file(entry, repository);
      listing.files[file.path] = file;
    }
    query = next_query(page.link);
  }
  return listing;
} catch (const Json::exception&) {
  fail("what {} sends for {} is not a list of files", environment.endpoint, repository);
}

std::set<std::string> read_shard_names(const std::filesystem::path& index) try {
  const MappedFile file(index);
  check_size(file.text().size(), index.string());
  const Json json = Json::parse(file.text());
  std::set<std::string> names;
  for (const Json& name : json.at("weight_map")) names.insert(name.get<std::string>());
  return names;
} catch (const Json::exception&) {
  fail("{} is not an index of safetensors files", index.string());
}

}  // namespace lockstep::hub
