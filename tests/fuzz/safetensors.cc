// The input's parts are the files of a model's folder: config.json, generation_config.json, the
// index of shards and the weights. The second and the third may be empty.
#include "checkpoints.h"
#include "support.h"

void lockstep::fuzz::run(std::string_view input) {
  put_file("config.json", take_part(input));
  put_file("generation_config.json", take_part(input));
  const std::string_view index = take_part(input);
  put_file("model.safetensors.index.json", index);
  put_file("model.safetensors", index.empty() ? input : "");
  put_file("shard", index.empty() ? "" : input);
  read_model(scratch_folder());
}
