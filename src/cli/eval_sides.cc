#include "cli/eval_sides.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace lockstep::cli {
namespace {

Settings reference_settings(const Settings& model) {
  const Settings::Reference& changes = model.reference;
  Settings settings = model;
  settings.model = changes.model.value_or(model.model);
  settings.quant = changes.quant.value_or(changes.model ? std::nullopt : model.quant);
  settings.device = changes.device.value_or(model.device);
  settings.kv = changes.kv.value_or(model.kv);
  settings.prefill_activations = changes.prefill_activations.value_or(model.prefill_activations);
  return settings;
}

// A GGUF file also lists the padding as tokens, so the tokenizers' sizes may differ.
void require_same_vocabulary(const Side& model, const Side& reference) {
  const int logits = read_config(*model.files.checkpoint).vocabulary;
  const int others = read_config(*reference.files.checkpoint).vocabulary;
  if (logits != others)
    fail("its vocabulary has {} tokens, but the model's has {}", others, logits);
  for (Token id = 0; id < std::min(model.tokenizer.size(), reference.tokenizer.size()); ++id) {
    if (model.tokenizer.bytes(id) == reference.tokenizer.bytes(id)) continue;
    fail("its vocabulary is not the model's: token {} is {:?}, not {:?}", id,
         reference.tokenizer.bytes(id), model.tokenizer.bytes(id));
  }
}

}  // namespace

Side::Side(Settings chosen, std::shared_ptr<Device> opened)
    : settings(std::move(chosen)),
      device(std::move(opened)),
      files(settings),
      tokenizer(*files.checkpoint) {
  EngineOptions options = engine_options(settings, files);
  options.draft = {};
  options.tokens = tokenizer.size();
  planned = {.device = device.get(),
             .checkpoint = files.checkpoint.get(),
             .kv = settings.kv,
             .capacity = plan_memory(*device, *files.checkpoint, options).capacity};
}

EvalSide Side::description() const {
  return {files.path.string(), settings.quant, device->name(), Numerics(settings, *device)};
}

std::unique_ptr<Side> open_reference(const Side& model, ReferenceVocabulary vocabulary) {
  if (!model.settings.reference.wanted()) return nullptr;
  const Settings settings = reference_settings(model.settings);
  const bool same_device = settings.device == model.settings.device &&
                           settings.prefill_activations == model.settings.prefill_activations;
  try {
    auto reference =
        std::make_unique<Side>(settings, same_device ? model.device : open_device(settings));
    if (vocabulary == ReferenceVocabulary::kSame) require_same_vocabulary(model, *reference);
    if (reference->description() == model.description()) {
      log::warning("the reference is the same model under the same settings");
    }
    return reference;
  } catch (const Error& error) {
    fail("the reference cannot be used: {}", error.what());
  }
}

}  // namespace lockstep::cli
