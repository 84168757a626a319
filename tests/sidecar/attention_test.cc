// The CUDA back end's attention with a sidecar.
#include <gmock/gmock.h>

#include <set>

#include "backends/cuda/device.h"
#include "ops/attention_reference.h"
#include "sidecar/libraries.h"
#include "sidecar/session.h"
#include "support/cards.h"

namespace lockstep::testing {
namespace {

using ::testing::HasSubstr;

constexpr Capacity kCapacity{
    .rows = 320, .outputs = 1, .slots = 4, .context = 3 * sidecar::kSlabKeys, .pages = 24};
constexpr int kRowStride = 53;

class Gpu {
 public:
  explicit Gpu(const std::string& sidecar)
      : device_(cuda::open_device(as_test_card({.attention_sidecar = sidecar}))),
        backend_(device_->open(kCapacity)) {}

  Backend& backend() const { return *backend_; }

 private:
  std::unique_ptr<Device> device_;
  std::unique_ptr<Backend> backend_;
};

class CheckedLayer {
 public:
  CheckedLayer(const Gpu& gpu, const AttentionSpec& spec)
      : shape_(spec.shape),
        reference_(spec, kCapacity.pages),
        attention_(gpu.backend().make_attention(spec)),
        in_(gpu.backend().make_rows(kCapacity.rows, shape_.input_width())),
        out_(gpu.backend().make_operand(shape_.output_width())),
        program_(gpu.backend().make_program(
            [this](const Step& step) { attention_->run(step, *in_, *out_); })) {}

  std::string route() const { return std::string(attention_->route()); }

  // Runs a step of random rows, and compares some of each lane's with FP64. Returns them all.
  std::vector<float> step(std::initializer_list<Lane> lanes) {
    Step step{.lanes = lanes};
    for (int slot = 0; Lane & lane : step.lanes) {
      lane.slot = slot++;
      lane.first_row = step.rows();
      lane.pages = lane.pages.first(divide_up(lane.position + lane.rows, kPageTokens));
      step.tokens.resize(step.rows() + lane.rows);
    }
    std::vector<float> inputs = attention_rows(random_, shape_, step.rows());
    const auto input = [&](int row) { return &inputs[row * shape_.input_width()]; };
    for (const Lane& lane : step.lanes) {
      for (int i = 0; i < lane.rows; ++i) {
        reference_.avoid_ties(input(lane.first_row + i), lane.position + i);
        reference_.store(input(lane.first_row + i), lane.position + i, lane.pages);
      }
    }
    in_->write(inputs);
    program_->run(step);
    std::vector<float> outputs = out_->read(step.rows());

    const size_t width = shape_.output_width();
    for (const Lane& lane : step.lanes) {
      for (int i = lane.rows - 1; i >= 0; i -= kRowStride) {
        const int position = lane.position + i;
        const int last = shape_.causal ? position : lane.position + lane.rows - 1;
        const int row = lane.first_row + i;
        const auto expected = reference_.attend(input(row), position, lane.pages, last);
        EXPECT_LT(relative_error(std::span(outputs).subspan(row * width, width), expected),
                  kAttentionTolerance + operand_allowance(*out_, expected))
            << "at position " << position << " of lane " << lane.slot;
      }
    }
    return outputs;
  }

  // Returns the last step's rows, which are a reply and three prompts, on the grid and off it.
  std::vector<float> mixed_steps() {
    const std::vector<int32_t> a{7, 2, 11, 4, 0, 9, 13, 15}, b{3, 8}, c{5, 1, 12}, d{6};
    step({{.rows = 300, .pages = a}, {.rows = 9, .pages = b}});
    step({{.rows = 128, .pages = c}});
    return step({{.position = 9, .rows = 1, .pages = b, .replying = true},
                 {.position = 300, .rows = 171, .pages = a},
                 {.rows = 1, .pages = d},
                 {.position = 128, .rows = 64, .pages = c}});
  }

 private:
  AttentionShape shape_;
  Random random_{1};
  AttentionReference reference_;
  std::unique_ptr<Attention> attention_;
  std::unique_ptr<Rows> in_;
  std::unique_ptr<Operand> out_;
  std::unique_ptr<Program> program_;
};

class SidecarOnGpuTest : public ::testing::Test {
 protected:
  void SetUp() override {
    if (const auto reason = cuda::why_unavailable()) GTEST_SKIP() << *reason;
    if (!has_route(*cuda::open_device(as_test_card({})), "split-attention")) {
      GTEST_SKIP() << "a sidecar needs split-attention";
    }
  }
};

TEST_F(SidecarOnGpuTest, AWrongOneLeavesTheNativeBits) {
  const AttentionSpec spec = attention_spec({4, 2, 64});
  const Gpu plain(""), with_sidecar(fake_sidecar("idle"));
  CheckedLayer native(plain, spec);
  ::testing::internal::CaptureStderr();
  CheckedLayer first(with_sidecar, spec), second(with_sidecar, spec);
  const std::string log = ::testing::internal::GetCapturedStderr();
  EXPECT_THAT(log, HasSubstr("it failed the self-check"));
  EXPECT_EQ(std::ranges::count(log, '\n'), 1);
  EXPECT_EQ(first.route(), native.route());
  EXPECT_TRUE(same_bits(second.mixed_steps(), native.mixed_steps()));
}

class CudnnSidecarTest : public SidecarOnGpuTest {
 protected:
  void SetUp() override {
    if (!std::filesystem::exists(path())) GTEST_SKIP() << "the build found no cuDNN";
    SidecarOnGpuTest::SetUp();
  }

  static std::string path() { return built_file("liblockstep_cudnn.so"); }

  // The first that is advertised of each head size.
  static std::vector<AttentionShape> shapes() {
    std::vector<AttentionShape> shapes;
    std::set<int> sizes;
    for (const auto [heads, kv_heads, size] :
         sidecar::advertised_shapes(sidecar::load_library(path()))) {
      if (sizes.insert(size).second) shapes.push_back({heads, kv_heads, size, size == 256});
    }
    return shapes;
  }
};

TEST_F(CudnnSidecarTest, MatchesFp64InEveryFormat) {
  const Gpu gpu(path());
  for (AttentionShape shape : shapes()) {
    for (const bool causal : {true, false}) {
      SCOPED_TRACE(causal ? "causal" : "not causal");
      shape.causal = causal;
      for_each_spec({shape}, [&](const AttentionSpec& spec) {
        CheckedLayer layer(gpu, spec);
        ASSERT_EQ(layer.route(), "split-attention + sidecar:cudnn");
        layer.mixed_steps();
      });
    }
  }
}

// Each slab repeats a page of its own, so a wrong weight for any of them shows.
TEST_F(CudnnSidecarTest, MergesSlabs) {
  constexpr int kSlabPages = sidecar::kSlabKeys / kPageTokens;
  const Gpu gpu(path());
  CheckedLayer layer(gpu, attention_spec(shapes().front()));
  ASSERT_THAT(layer.route(), HasSubstr("sidecar"));
  const std::vector<int32_t> repeated{0, 1, 2};
  layer.step({{.rows = 3 * kPageTokens, .pages = repeated}});

  // The rows cross the end of the first slab, and then lie in a third.
  for (const int past : {kSlabPages - 1, 2 * kSlabPages + 100}) {
    std::vector<int32_t> pages(past);
    for (int page = 0; page < past; ++page) pages[page] = repeated[page / kSlabPages];
    pages.insert(pages.end(), {3, 4});
    layer.step({{.position = past * kPageTokens, .rows = 100, .pages = pages}});
  }
}

}  // namespace
}  // namespace lockstep::testing
