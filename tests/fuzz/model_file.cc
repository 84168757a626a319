// The input is a GGUF or an HFQM file, as its first bytes say.
#include "checkpoints.h"
#include "support.h"

void lockstep::fuzz::run(std::string_view input) { read_model(put_file("model", input)); }
