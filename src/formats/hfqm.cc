#include "formats/hfqm.h"

#include <algorithm>
#include <fstream>

#include "base/numbers.h"
#include "formats/codec.h"
#include "formats/folder_config.h"
#include "formats/folder_tensors.h"
#include "formats/gguf.h"
#include "formats/hfqm_file.h"
#include "formats/hfqm_names.h"
#include "formats/json_settings.h"
#include "formats/model_file.h"

namespace lockstep {
namespace {

using hfqm::JsonMembers;
using hfqm::Record;

// Whoever looks up single rows of a table cannot rotate them back.
LazyTensor unrotated(const LazyTensor& table) {
  const TensorInfo info{DType::kF16, table.info.rows, table.info.columns, &traits(table.info.type)};
  const auto read = [=] {
    const Tensor whole = table.read();
    Tensor row = whole;
    row.rows = 1;
    std::vector<uint16_t> values(info.rows * info.columns);
    for (int64_t i = 0; i < info.rows; ++i) {
      row.bytes = whole.row(i);
      std::ranges::transform(decode(row), &values[i * info.columns], float_to_f16);
    }
    return make_tensor(info, std::move(values));
  };
  return {info, read};
}

[[noreturn]] void refuse_experts() {
  fail("this model is a mixture of experts, which is not supported in HFQM: use a GGUF file");
}

class Reader {
 public:
  explicit Reader(const hfqm::File& file) : file_(file), members_(file.trunk.metadata) {}

  Contents read() && {
    if (file_.trunk.architecture == hfqm::kHybridExperts) refuse_experts();
    if (file_.trunk.architecture == hfqm::kMtpHead) {
      fail("this is an MTP head, which loads only as part of its model's file");
    }
    std::vector<Record> records = file_.trunk.records;
    std::erase_if(records, [](const Record& record) { return is_unused(record.name); });
    if (members_.contains("gguf_meta")) {
      read_from_gguf(std::move(records));
    } else {
      read_from_folder(records);
    }
    for (const char* table :
         {"token_embd.weight", "selector_predecessor.weight", "selector_successor.weight"}) {
      const auto found = contents_.tensors.find(table);
      if (found != contents_.tensors.end() && traits(found->second.info.type).rotated) {
        found->second = unrotated(found->second);
      }
    }
    return std::move(contents_);
  }

 private:
  std::string key(std::string_view name) const {
    return fmt::format("{}.{}", architecture_.name, name);
  }

  Metadata settings(const char* member) const {
    const auto found = members_.find(member);
    if (found == members_.end()) return {};
    return naming_file(member, [&] { return parse_json_settings(found->second); });
  }

  void read_from_folder(const std::vector<Record>& records) {
    if (!members_.contains("config")) fail("the metadata has no config, so this is not a model");
    const Metadata config = text_config(settings("config"));
    architecture_ = architecture_of(config);
    contents_ = convert_config(architecture_, config);
    add_end_tokens(config, contents_.metadata);
    const Metadata generation = settings("generation_config");
    add_sampling_defaults(generation, contents_.metadata);
    add_end_tokens(generation, contents_.metadata);
    add_tensors(file_.tensors(records));
    if (!architecture_.drafter) tie_head(config, contents_.tensors);
  }

  // Such a file's `config` is only an excerpt.
  void read_from_gguf(std::vector<Record> records) {
    Metadata& keys = contents_.metadata;
    keys = hfqm::parse_gguf_keys(members_.at("gguf_meta"));
    architecture_ = find_gguf_architecture(keys.string("general.architecture"));
    // An MTP head is counted in again if the file holds one.
    const int64_t blocks = keys.integer(key("block_count"));
    const int64_t prediction_blocks = keys.integer(key("nextn_predict_layers"), 0);
    if (prediction_blocks < 0 || prediction_blocks >= blocks || blocks > INT32_MAX) {
      fail("the model cannot have {} blocks, {} of them for MTP", blocks, prediction_blocks);
    }
    keys.set(key("block_count"), blocks - prediction_blocks);
    keys.set(key("nextn_predict_layers"), int64_t{0});

    const bool verbatim = is_verbatim_gguf(records);
    if (verbatim && architecture_.hybrid) {
      fail("a hybrid that hipfire converted from GGUF is not supported: use the GGUF file itself");
    }
    if (verbatim) {
      for (Record& record : records) std::ranges::reverse(record.shape);
    }
    LazyTensors stored = file_.tensors(records);
    if (auto divisors = stored.extract("rope_freqs.weight")) {
      contents_.tensors.insert(std::move(divisors));
    }
    add_tensors(std::move(stored));
    if (verbatim && architecture_.name == "llama") {
      if (std::ranges::any_of(records, &Record::is_sidecar)) {
        fail("AWQ scales are not supported in a Llama model that hipfire converted from GGUF");
      }
      move_pairs_apart(contents_);
    }
  }

  // hipfire renames a GGUF file's tensors, but keeps their order of axes and of rows.
  bool is_verbatim_gguf(const std::vector<Record>& records) const {
    const int64_t width = contents_.metadata.integer(key("embedding_length"));
    return std::ranges::any_of(records, [&](const Record& record) {
      return record.name.ends_with("embed_tokens.weight") && record.shape.size() == 2 &&
             record.shape[0] == width && record.shape[1] != width;
    });
  }

  void add_tensors(LazyTensors stored) {
    if (architecture_.experts) refuse_experts();
    if (architecture_.hybrid) contents_.metadata.set(key(kGroupedHeads), int64_t{1});
    if (file_.mtp_head) {
      for (auto& [name, tensor] : mtp_tensors(file_.mtp_head->records)) {
        const auto* known = std::ranges::find(hfqm::kMtpNames, name, &hfqm::MtpName::stored);
        const std::string_view in_folder =
            known == std::end(hfqm::kMtpNames) ? name : known->in_folder;
        if (!stored.emplace(in_folder, std::move(tensor)).second) {
          fail("tensor {} occurs twice in the model", quote(in_folder));
        }
      }
    }
    convert_tensors(architecture_, stored, contents_);
  }

  // The model runs without a head whose types are not supported, and the head without a copy of
  // the model's head for a smaller vocabulary.
  LazyTensors mtp_tensors(std::vector<Record> records) const {
    std::erase_if(records,
                  [](const Record& record) { return record.name.starts_with("lm_head_draft."); });
    if (!std::ranges::all_of(records, &Record::is_supported)) return {};
    return file_.tensors(records);
  }

  const hfqm::File& file_;
  const JsonMembers& members_;
  Architecture architecture_;
  Contents contents_;
};

std::optional<std::string> find_companion(const JsonMembers& members, std::string_view file_name) {
  if (members.contains("gguf_meta")) return {};
  for (const std::string name : {"config", "generation_config", "tokenizer", "tokenizer_config"}) {
    const auto found = members.find(name);
    if (file_name != name + ".json" || found == members.end()) continue;
    if (name != "tokenizer") return std::string(found->second);
    std::string tokenizer = hfqm::parse_json_string(found->second);
    if (tokenizer != "{}") return tokenizer;
  }
  return {};
}

}  // namespace

bool is_hfqm(const std::filesystem::path& path) {
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(path, ignored)) return false;
  std::string start(hfqm::kMagic.size(), '\0');
  std::ifstream(path, std::ios::binary).read(start.data(), std::ssize(start));
  return start == hfqm::kMagic;
}

HfqmModel read_hfqm(const std::filesystem::path& path) {
  const auto mapped = map_model_file(path);
  return naming_file(path, [&] {
    const hfqm::File file(mapped);
    Contents contents = Reader(file).read();
    if (!contents.metadata.has("general.name")) {
      contents.metadata.set("general.name", path.stem().string());
    }
    // `mapped` keeps the members' text alive.
    Companions companions = [mapped, members = file.trunk.metadata](std::string_view file_name) {
      return find_companion(members, file_name);
    };
    return HfqmModel{std::move(contents), std::move(companions)};
  });
}

}  // namespace lockstep
