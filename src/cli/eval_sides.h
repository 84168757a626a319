// What `eval` runs: the model, and perhaps a reference.
#pragma once

#include <memory>

#include "cli/loading.h"
#include "cli/reports.h"
#include "engine/evaluation/windows.h"
#include "text/tokenizer.h"

namespace lockstep::cli {

// A model under its settings. It is known to fit its device, and none of its weights is read.
struct Side {
  Side(Settings chosen, std::shared_ptr<Device> opened);

  EvalSide description() const;

  Settings settings;
  std::shared_ptr<Device> device;
  ModelFiles files;
  Tokenizer tokenizer;
  PlannedModel planned;
};

enum class ReferenceVocabulary { kSame, kAny };

// Nothing unless the model's settings ask for one.
std::unique_ptr<Side> open_reference(const Side& model, ReferenceVocabulary vocabulary);

}  // namespace lockstep::cli
