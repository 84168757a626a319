// A model's files as one set of tensors and settings, whatever their container.
//
// Names, keys and values follow GGUF, as llama.cpp's converter writes it: a norm's weight is its
// whole gain, `ssm_a` is -exp(A_log), and GDN value head i reads key head i mod (key heads). Two
// things differ: rotary pairs are always (i, i + half), so a Llama GGUF's query and key rows are
// put back in that order; and an HFQM file keeps a key head's value heads together, which its key
// `ssm.grouped_heads` says.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "formats/metadata.h"
#include "formats/tensor.h"

namespace lockstep {

struct CheckpointOptions {
  // Quantise the 16- and 32-bit weight matrices as they are read: kQ8_0 or kIQ4_XS.
  std::optional<DType> quant;
  int threads = 0;  // for that work; zero is every core
};

class Checkpoint {
 public:
  // `path` is a GGUF file (any part of a split one), an HFQM file or a Hugging Face folder. Reads
  // headers only.
  static std::unique_ptr<Checkpoint> open(const std::filesystem::path& path,
                                          const CheckpointOptions& options = {});
  virtual ~Checkpoint() = default;

  virtual const Metadata& metadata() const = 0;

  // Every tensor of the text model, as read() returns it. Leading axes are folded into the rows.
  virtual const std::map<std::string, TensorInfo, std::less<>>& tensors() const = 0;
  virtual Tensor read(std::string_view name) const = 0;

  // The contents of a file that lies beside the weights of a folder, such as tokenizer.json, or
  // that an HFQM file holds in its metadata.
  virtual std::optional<std::string> companion(std::string_view file_name) const = 0;
};

}  // namespace lockstep
