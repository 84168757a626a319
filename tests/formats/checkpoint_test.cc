#include "formats/checkpoint.h"

#include <gtest/gtest.h>
#include <sys/resource.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <random>

#include "base/error.h"
#include "base/mapped_file.h"
#include "support/data.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
using testing::pocket;

TEST(Metadata, FallsBackOnlyForAnAbsentKey) {
  Metadata metadata;
  metadata.set("count", int64_t{3});
  metadata.set("name", "pocket");
  EXPECT_EQ(metadata.number("count", 7), 3.0);
  EXPECT_EQ(metadata.integer("absent", 7), 7);
  EXPECT_EQ(metadata.string("absent", "other"), "other");
  EXPECT_THROW(metadata.integer("absent"), Error);
  EXPECT_THROW(metadata.integer("name", 7), Error);
  EXPECT_THROW(metadata.strings("name"), Error);
}

TEST(Checkpoint, UnchangedTensorsAreViewsThatOutliveIt) {
  for (const char* model : {"target", "pocket-IQ4_XS.gguf"}) {
    auto checkpoint = Checkpoint::open(pocket() / model);
    const Tensor first = checkpoint->read("blk.0.ffn_up.weight");
    EXPECT_EQ(first.bytes.data(), checkpoint->read("blk.0.ffn_up.weight").bytes.data());
    EXPECT_THROW(checkpoint->read("blk.9.ffn_up.weight"), Error);
    const std::vector copy(first.bytes.begin(), first.bytes.end());
    checkpoint.reset();
    EXPECT_TRUE(std::ranges::equal(first.bytes, copy));
  }
}

TEST(Checkpoint, OnlyAFolderHasCompanions) {
  const auto folder = Checkpoint::open(pocket() / "target");
  EXPECT_EQ(folder->companion("tokenizer.json"),
            MappedFile(pocket() / "target/tokenizer.json").text());
  EXPECT_FALSE(folder->companion("absent.json"));
  EXPECT_FALSE(Checkpoint::open(pocket() / "pocket-IQ4_XS.gguf")->companion("target/config.json"));
}

TEST(Checkpoint, QuantisedBytesDoNotDependOnTheThreads) {
  const auto read = [](int threads) {
    return Checkpoint::open(pocket() / "target", {DType::kIQ4_XS, threads})
        ->read("blk.0.ssm_out.weight");
  };
  EXPECT_TRUE(std::ranges::equal(read(1).bytes, read(3).bytes));
}

struct Victim {
  const char* name;
  const char* model;
  const char* file;
  size_t header_bytes;  // at least
};

// Damages one file in a copy of the pocket models.
class Damage : public ::testing::TestWithParam<Victim> {
 protected:
  void SetUp() override {
    std::string folder = fs::temp_directory_path() / "lockstep-XXXXXX";
    ASSERT_NE(mkdtemp(folder.data()), nullptr);
    folder_ = folder;
    fs::copy(pocket() / GetParam().model, folder_ / GetParam().model);
    original_ = MappedFile(file()).text();
  }
  void TearDown() override { fs::remove_all(folder_); }

  fs::path file() const { return folder_ / GetParam().file; }
  size_t size() const { return original_.size(); }
  size_t header_bytes() const { return std::min(GetParam().header_bytes, size()); }

  void write(size_t offset, std::string_view bytes) const {
    std::ofstream(file(), std::ios::in | std::ios::binary).seekp(offset) << bytes;
  }
  void restore(size_t offset, size_t count) const {
    write(offset, original_.substr(offset, count));
  }

  // A model that opens must be readable to the last byte of each tensor.
  bool is_refused() const {
    try {
      const auto checkpoint = Checkpoint::open(folder_ / GetParam().model);
      for (const auto& [name, info] : checkpoint->tensors()) {
        const Tensor tensor = checkpoint->read(name);
        EXPECT_EQ(tensor.bytes.size(), info.size_bytes());
        [[maybe_unused]] const volatile std::byte last = tensor.bytes.back();
      }
      return false;
    } catch (const Error& error) {
      EXPECT_EQ(std::strchr(error.what(), '\n'), nullptr) << error.what();
      return true;
    }
  }

 private:
  fs::path folder_;
  std::string original_;
};

TEST_P(Damage, TruncationIsAlwaysRefused) {
  ASSERT_FALSE(is_refused());
  std::mt19937 random(1);
  // The last byte of a JSON file is a line end, which it does not need.
  for (size_t length = size() - 2;; length -= 1 + random() % (1 + length / 8)) {
    fs::resize_file(file(), length);
    ASSERT_TRUE(is_refused()) << "at " << length;
    if (length == 0) break;
  }
}

TEST_P(Damage, CorruptionNeverCrashesOrTakesMuchMemory) {
  const auto peak_kib = [] {
    rusage usage{};
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss;
  };
  const int64_t before = peak_kib();
  const std::string_view patterns[] = {
      "\xFF\xFF\xFF\xFF\xFF\xFF\xFF\xFF",
      "\xFF\xFF\xFF\x7F",
      {"\0\0\0\0", 4},
      "\n",
      "-",
      "0",
      "99999999",
      "1e999",
      "[",
      "\"",
  };
  std::mt19937 random(2);
  int refused = 0;
  for (int trial = 0; trial < 600; ++trial) {
    // The counts are at the start of a header, and GGUF's list of tensors is at its end.
    const size_t reach = trial % 3 == 0 ? header_bytes() : header_bytes() / 16;
    const size_t distance = random() % reach;
    const size_t offset = trial % 3 == 1 ? header_bytes() - 1 - distance : distance;
    const std::string bytes = random() % 2 ? std::string(1, static_cast<char>(random()))
                                           : std::string(patterns[random() % std::size(patterns)]);
    write(offset, bytes.substr(0, size() - offset));
    SCOPED_TRACE(trial);
    refused += is_refused();
    restore(offset, bytes.size());
  }
  EXPECT_GT(refused, 100);
  EXPECT_FALSE(is_refused());
  EXPECT_LT(peak_kib() - before, 64 << 10);
}

INSTANTIATE_TEST_SUITE_P(
    Files, Damage,
    ::testing::Values(Victim{"Gguf", "pocket-IQ4_XS.gguf", "pocket-IQ4_XS.gguf", 67104},
                      Victim{"Safetensors", "target", "target/model.safetensors", 8320},
                      Victim{"Config", "target", "target/config.json", SIZE_MAX}),
    [](const auto& test) { return test.param.name; });

}  // namespace
}  // namespace lockstep
