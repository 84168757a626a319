#include "hub/download.h"

#include <fmt/format.h>
#include <openssl/evp.h>

#include <array>
#include <memory>

#include "base/mapped_file.h"
#include "base/units.h"
#include "hub/http.h"
#include "hub/names.h"
#include "hub/open_file.h"

namespace lockstep::hub {
namespace {

namespace fs = std::filesystem;

// Of the kind that the file is listed with.
class Checksum {
 public:
  explicit Checksum(const RemoteFile& file) {
    const bool is_git = file.hash.size() == kSha1Digits;
    check(context_ ? EVP_DigestInit(context_.get(), is_git ? EVP_sha1() : EVP_sha256()) : 0);
    if (is_git) add(fmt::format("blob {}{}", file.size, '\0'));
  }

  void add(std::string_view bytes) {
    check(EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size()));
  }

  std::string finish() {
    std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
    unsigned size = 0;
    check(EVP_DigestFinal(context_.get(), digest.data(), &size));
    return fmt::format("{:02x}", fmt::join(digest.begin(), digest.begin() + size, ""));
  }

 private:
  static void check(int result) {
    if (result != 1) fail("OpenSSL cannot compute a checksum");
  }

  std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> context_{EVP_MD_CTX_new(), EVP_MD_CTX_free};
};

// The .incomplete file, with the checksum of what it holds.
class PartialFile {
 public:
  PartialFile(const RemoteFile& file, const fs::path& blob)
      : file_(file),
        blob_(blob),
        path_(blob.string() + ".incomplete"),
        out_(path_),
        checksum_(file) {
    if (fs::file_size(path_) > file.size) out_.clear();
    size_ = fs::file_size(path_);
    const uint64_t available = fs::space(path_).available;
    if (file.size - size_ > available) {
      fail("the disk is too full for {}: it needs {} in {}, and {} are free", file.path,
           format_bytes(file.size - size_), path_.parent_path().string(), format_bytes(available));
    }
    if (size_ > 0) checksum_.add(MappedFile(path_).text());
  }

  uint64_t size() const { return size_; }

  void write(uint64_t offset, std::string_view bytes) {
    if (offset < size_) {  // The server sends the whole file instead of its end.
      out_.clear();
      checksum_ = Checksum(file_);
      size_ = 0;
    }
    if (bytes.size() > file_.size - size_) discard("is longer than the hub lists it");
    out_.append(bytes);
    checksum_.add(bytes);
    size_ += bytes.size();
  }

  void finish() {
    if (checksum_.finish() != file_.hash) discard("does not match its checksum");
    out_.publish_as(blob_);
  }

 private:
  [[noreturn]] void discard(std::string_view fault) {
    fs::remove(path_);
    fail("the download of {} {} and was discarded: try again", file_.path, fault);
  }

  const RemoteFile& file_;
  fs::path blob_;
  fs::path path_;
  OpenFile out_;
  Checksum checksum_;
  uint64_t size_ = 0;
};

}  // namespace

void download(const Environment& environment, const Listing& listing, const RemoteFile& file,
              const fs::path& blob, const OnProgress& on_progress) {
  PartialFile partial(file, blob);
  const auto report = [&] {
    if (on_progress) on_progress({file.path, partial.size(), file.size});
  };
  Request request{
      .path = fmt::format("/{}/resolve/{}/{}", listing.repository, listing.commit,
                          escape_path(file.path)),
      .subject = fmt::format("{} of {}", file.path, listing.repository),
      .on_bytes = [&](uint64_t offset, std::string_view bytes) { partial.write(offset, bytes); },
      .on_wait =
          [&] {
            if (partial.size() < file.size) report();
          }};
  // A connection that breaks is opened again for as long as each one gets further.
  while (partial.size() < file.size) {
    request.offset = partial.size();
    try {
      get(environment, request);
    } catch (const Unreachable&) {
      if (partial.size() <= request.offset) throw;
    }
    if (partial.size() <= request.offset) fail("the hub sends only a part of {}", request.subject);
  }
  report();
  partial.finish();
}

}  // namespace lockstep::hub
