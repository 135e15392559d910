// A small language model with a tie and dropout, and its data.
#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "api/creation.h"
#include "api/layers.h"
#include "api/scope.h"
#include "tests/api/ranks.h"
#include "tests/comm/subprocess.h"

namespace troupe::api {

inline constexpr int64_t kVocabulary = 64;
inline constexpr int64_t kWidth = 8;
inline constexpr int64_t kBatch = 6;
inline constexpr int64_t kTime = 4;
inline constexpr int64_t kSteps = 4;

struct Block : Module {
  Module& norm = add("norm", RMSNorm(kWidth));
  Module& attention =
      add("attention",
          SelfAttention(kWidth, 2,
                        {.causal = true, .rotary_base = 100, .dropout = 0.1, .bias = false}));
  Linear& up = add("up", Linear(kWidth, 12));
  Linear& down = add("down", Linear(12, kWidth));
  Module& drop = add("drop", Dropout(0.2));
  Tensor forward(const Tensor& x) override {
    const Tensor y = x + drop(attention(norm(x)));
    return y + drop(down(gelu(up(y))));
  }
};

struct Model : Module {
  Embedding& tokens = add("tokens", Embedding(kVocabulary, kWidth, {.deviation = 0.3}));
  Sequential& blocks = add("blocks", Sequential());
  Block& first = blocks.append(Block());
  Block& second = blocks.append(Block());
  Linear& head = add("head", Linear(kWidth, kVocabulary, {.bias = false}));
  Model() { head.weight = tokens.weight; }

  Tensor Loss(const Tensor& ids, const Tensor& labels) {
    const Tensor x = first(tokens(ids));
    const Scope stage({.placement = second.up.weight.placement()});
    return cross_entropy(head(second(x)), labels);
  }
};

inline int32_t TokenAt(int64_t position) { return static_cast<int32_t>(position * position % 23); }

inline Tensor Batch(int64_t step, int64_t shift, const TensorOptions& options) {
  std::vector<int32_t> ids(kBatch * kTime);
  for (int64_t index = 0; index < ids.size(); ++index) {
    ids[index] = TokenAt(step * kBatch * kTime + index + shift);
  }
  return from_values(ids, {kBatch, kTime}, options);
}

// The losses of a job that reads those tokens from the file "text" beside it.
inline Floats TroupeRun(const std::string& job_path, int ranks,
                        std::vector<std::string> flags = {}) {
  {
    std::ofstream text(ScratchFile("text"), std::ios::binary);
    for (int position = 0; position < 200; ++position)
      text.put(static_cast<char>(TokenAt(position)));
  }
  const std::string metrics = ScratchFile("metrics.jsonl");
  std::filesystem::remove(metrics);  // A run that resumes would keep the earlier lines.
  flags.insert(flags.begin(), {"launcher/troupe", "run", job_path, absl::StrCat("--ranks=", ranks),
                               "--device=cpu", "--threads=1", "--metrics=" + metrics});
  const ProcessResult result = RunProcess(flags);
  EXPECT_EQ(result.exit_status, 0) << result.errors;
  Floats losses;
  std::ifstream lines(metrics);
  const std::string key = "\"loss\":";
  for (std::string line; std::getline(lines, line);) {
    if (const size_t at = line.find(key); at != std::string::npos) {
      losses.push_back(std::stof(line.substr(at + key.size())));
    }
  }
  return losses;
}

}  // namespace troupe::api
