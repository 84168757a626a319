// A Hugging Face folder's tensors under GGUF's names and conventions, and the way back.
#pragma once

#include <optional>
#include <span>

#include "formats/architectures.h"
#include "formats/contents.h"

namespace lockstep {

// Under an architecture's name, this key says that GDN value heads are in Hugging Face's order.
inline constexpr const char* kGroupedHeads = "ssm.grouped_heads";

// Whether the text model does without a tensor, as it does without a vision tower.
bool is_unused(std::string_view stored_name);

// Adds the text model's tensors to `contents`, which holds its keys, and counts an MTP layer in.
// Fails on a tensor that it does not know: leaving one out would change the answers silently.
void convert_tensors(const Architecture& architecture, const LazyTensors& stored,
                     Contents& contents);

// Follows tie_word_embeddings. Without the setting, a model is tied exactly if it stores no head.
void tie_head(const Metadata& config, LazyTensors& tensors);

struct FolderTensor {
  std::string name;
  LazyTensor tensor;
  bool is_matrix = false;    // the others come in F16, or in F32 where F16 would change them
  std::vector<float> input;  // a value for each column, moved as the columns were
};

// A checkpoint's tensor as its folder would hold it. Gives nothing for an MTP head's own copy of a
// table and for heads after the first, and fails on any other tensor without a counterpart.
std::optional<FolderTensor> as_in_folder(const Architecture& architecture, const Metadata& keys,
                                         std::string_view checkpoint_name, const LazyTensor& tensor,
                                         std::span<const float> input);

}  // namespace lockstep
