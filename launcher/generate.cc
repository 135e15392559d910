// `troupe generate`

#include "runtime/drivers/generate.h"

#include <gflags/gflags.h>

#include <cmath>
#include <iostream>
#include <utility>

#include "job/passes/import.h"
#include "launcher/ranks.h"
#include "runtime/data/tokenizer.h"

DEFINE_string(prompt, "", "the text to continue, or its ids for a job that reads token files");
DEFINE_int64(tokens, 500, "how many tokens to draw");
DEFINE_double(temperature, 0.8, "divides the logits; 0 always takes the likeliest token");
DEFINE_int64(top_k, 0, "draw only from this many likeliest tokens; the default is all");
DEFINE_uint64(seed, 0, "of the draws");

namespace troupe {
namespace {

absl::StatusOr<RankMain> Prepare(Launched& launched) {
  if (launched.options.load().empty())
    return Refusal("'troupe generate' needs the weights: give --load");
  if (FLAGS_tokens < 0 || FLAGS_top_k < 0 ||
      !(FLAGS_temperature >= 0 && std::isfinite(FLAGS_temperature))) {
    return Refusal("--tokens, --top_k and --temperature must be 0 or more");
  }
  // The data is opened only for a job that is sound.
  TROUPE_RETURN_IF_ERROR(Import(launched.file, {.ranks = launched.ranks}).status());
  TROUPE_ASSIGN_OR_RETURN(
      const Tokenizer tokenizer,
      Tokenizer::Open(launched.file.job, DataFolder(launched.file, launched.options),
                      launched.options.load()));
  TROUPE_ASSIGN_OR_RETURN(const std::vector<int64_t> prompt, tokenizer.Encode(FLAGS_prompt));
  const Sampling sampling{FLAGS_temperature, FLAGS_top_k, tokenizer.vocabulary(), FLAGS_seed};
  return [=, &launched](Transport& host) -> absl::Status {
    TROUPE_ASSIGN_OR_RETURN(const std::vector<int64_t> drawn,
                            Generate(launched.file, launched.options, sampling, prompt,
                                     FLAGS_tokens, launched.process, host));
    if (host.rank() == 0)
      std::cout << FLAGS_prompt << tokenizer.Decode(drawn) << '\n' << std::flush;
    return absl::OkStatus();
  };
}

int GenerateMain(const Command& command, std::span<const std::string> arguments) {
  return LaunchRanks(command, arguments, DefaultLayout::kTensorParallel, Prepare);
}

}  // namespace

Command GenerateCommand() {
  return {"generate",
          "Continues a text with the language model that a job trains. Several ranks share its "
          "weights.",
          WithWorldFlags({"load", "prompt", "tokens", "temperature", "top_k", "seed", "data_dir",
                          "ranks", "device", "threads"}),
          GenerateMain};
}

}  // namespace troupe
