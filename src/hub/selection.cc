#include "hub/selection.h"

#include <fmt/format.h>

#include <map>
#include <regex>
#include <vector>

#include "base/error.h"
#include "base/letter_case.h"
#include "base/log.h"
#include "hub/listing.h"

namespace lockstep::hub {
namespace {

namespace fs = std::filesystem;
using Names = std::set<std::string>;

constexpr const char* kConfig = "config.json";
constexpr const char* kWeights = "model.safetensors";
constexpr const char* kIndex = "model.safetensors.index.json";

// One GGUF or HFQM model, in one file or several.
struct Packed {
  std::string
      quant;  // In upper case, such as "UD-Q4_K_XL" or "MQ4-XT". Empty if the name does not say.
  std::vector<std::string> parts;
};

std::string quant_in(const std::string& stem) {
  static const std::regex kQuant(
      R"((?:^|[-._/])((?:UD-)?(?:[IT]?Q\d|(?:MX|NV)FP4|B?FP?(?:16|32))[A-Z0-9_]*))");
  const std::string name = upper_case(stem);
  std::string quant;
  for (std::sregex_iterator match(name.begin(), name.end(), kQuant), end; match != end; ++match) {
    quant = (*match)[1];
  }
  return quant;
}

// A vision projector or a block for multi-token prediction, published beside the model.
bool is_accessory(const std::string& stem) {
  const std::string name = upper_case(stem);
  return name.find("MMPROJ") != std::string::npos ||
         fs::path(name).filename().string().starts_with("MTP-");
}

// A split model counts only if all its parts are there, and yields to the same model in one file.
std::vector<Packed> find_ggufs(const Names& files) {
  static const std::regex kName(R"((.*?)(?:-00001(-of-(\d{5})))?(\.gguf))", std::regex::icase);
  static const std::regex kPart(R"(-\d{5}-of-\d{5}$)");
  std::map<std::string, Packed> by_stem;
  for (const std::string& file : files) {
    std::smatch match;
    if (!std::regex_match(file, match, kName)) continue;
    const std::string stem = match[1];
    if (is_accessory(stem) || std::regex_search(stem, kPart)) continue;
    Packed model{quant_in(stem), {file}};
    const size_t count = match[3].matched ? std::stoul(match[3]) : 1;
    while (model.parts.size() < count && files.contains(model.parts.back())) {
      model.parts.push_back(fmt::format("{}-{:05}{}{}", stem, model.parts.size() + 1,
                                        match[2].str(), match[4].str()));
    }
    if (files.contains(model.parts.back())) by_stem[stem] = model;  // "a.gguf" sorts after "a-0".
  }
  std::vector<Packed> models;
  models.reserve(by_stem.size());
  for (auto& [stem, model] : by_stem) models.push_back(std::move(model));
  return models;
}

// hipfire names a model's mix in its extension. A drafter's, and any type's, may be just ".hfq".
void add_hfqms(const Names& files, std::vector<Packed>& models) {
  for (const std::string& file : files) {
    const std::string extension = upper_case(fs::path(file).extension().string());
    if (extension == ".HFQ") models.push_back({"", {file}});
    if (!extension.starts_with(".MQ4")) continue;
    const bool drafter = upper_case(file).find("DFLASH") != std::string::npos;
    models.push_back({drafter ? "" : extension.substr(1), {file}});
  }
}

// `wanted` is a quant or a file name.
const Packed* find_model(const std::vector<Packed>& models, const std::string& wanted) {
  const std::string key = upper_case(wanted);
  const Packed* found = nullptr;
  for (const Packed& model : models) {
    if (model.quant != key && upper_case(model.parts[0]) != key) continue;
    if (found) {
      fail("{} fits both {} and {}: put the file's name after the colon", wanted, found->parts[0],
           model.parts[0]);
    }
    found = &model;
  }
  return found;
}

// Unsloth's UD- mixes may hold types that do not load, so one is taken only by name.
const Packed& choose_model(const ModelName& name, const std::vector<Packed>& models) {
  if (name.quant.empty() && models.size() == 1 && !models[0].quant.starts_with("UD-")) {
    return models[0];
  }
  std::vector<std::string> defaults = {"IQ4_XS", "Q4_K_M", "Q8_0", "MQ4-XTS", "MQ4", "MQ4-XT"};
  if (!name.preferred_quant.empty()) defaults.insert(defaults.begin(), name.preferred_quant);
  for (const std::string& wanted : name.quant.empty() ? defaults : std::vector{name.quant}) {
    if (const Packed* model = find_model(models, wanted)) return *model;
  }
  Names choices;
  for (const Packed& model : models)
    choices.insert(model.quant.empty() ? model.parts[0] : model.quant);
  fail("{} has no {}; after a colon, name one of: {}", name.repository,
       name.quant.empty() ? "IQ4_XS, Q4_K_M, Q8_0 or MQ4" : name.quant, fmt::join(choices, ", "));
}

// The weights come last, so that a snapshot with all of them also has the small files.
fs::path gather_folder(const ModelName& name, const Names& files, const Provide& provide) {
  const fs::path config = provide(kConfig);
  for (const char* file : {"generation_config.json", "tokenizer.json", "tokenizer_config.json",
                           "chat_template.jinja"}) {
    if (files.contains(file)) provide(file);
  }
  const Names shards = files.contains(kIndex) ? read_shard_names(provide(kIndex)) : Names{kWeights};
  for (const std::string& shard : shards) {
    if (!files.contains(shard)) {
      fail("{} lacks {}, which its index names", name.repository,
           log::printable(shard.substr(0, 100)));
    }
  }
  for (const std::string& shard : shards) provide(shard);
  return config.parent_path();
}

}  // namespace

fs::path gather_model(const ModelName& name, const Names& files, const Provide& provide) {
  const bool has_folder =
      files.contains(kConfig) && (files.contains(kWeights) || files.contains(kIndex));
  if (has_folder && name.quant.empty()) return gather_folder(name, files, provide);
  std::vector<Packed> models = find_ggufs(files);
  add_hfqms(files, models);
  if (models.empty() && has_folder) {
    fail("{} has no GGUF files: leave out ':{}', and use --quant to quantise it while loading",
         name.repository, name.quant);
  }
  if (models.empty()) {
    fail("{} holds no complete safetensors or GGUF model, and no MQ4 file", name.repository);
  }
  const std::vector<std::string>& parts = choose_model(name, models).parts;
  fs::path first = provide(parts[0]);
  for (size_t i = 1; i < parts.size(); ++i) provide(parts[i]);
  return first;
}

}  // namespace lockstep::hub
