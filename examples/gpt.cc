// Trains a small GPT on the bytes of a file: one eager step, and then the same code as a graph.
//
//   mpirun -n 2 gpt FILE [STEPS]

#include <cstdlib>
#include <fstream>
#include <iostream>
#include <iterator>
#include <random>

#include "api/troupe.h"

namespace api = troupe::api;
using api::Tensor;

constexpr int64_t kLayers = 4, kHeads = 4, kWidth = 128, kContext = 64, kBatch = 12;
constexpr api::LinearOptions kProjection = {.bias = false, .deviation = 0.02};

struct Mlp : api::Module {
  api::Linear& up = add("up", api::Linear(kWidth, 4 * kWidth, kProjection));
  api::Linear& down = add("down", api::Linear(4 * kWidth, kWidth, kProjection));
  Tensor forward(const Tensor& x) override { return down(gelu(up(x))); }
};

struct Block : api::Module {
  api::Module& norm1 = add("norm1", api::LayerNorm(kWidth));
  api::Module& attention =
      add("attention", api::SelfAttention(kWidth, kHeads, {.causal = true, .deviation = 0.02}));
  api::Module& norm2 = add("norm2", api::LayerNorm(kWidth));
  api::Module& mlp = add("mlp", Mlp());
  Tensor forward(const Tensor& x) override {
    const Tensor y = x + attention(norm1(x));
    return y + mlp(norm2(y));
  }
};

struct Gpt : api::Module {
  api::Embedding& tokens = add("tokens", api::Embedding(256, kWidth, {.deviation = 0.02}));
  Tensor& positions = parameter("positions", {kContext, kWidth}, api::Init::normal(0.02));
  api::Sequential& blocks = add("blocks", api::Sequential());
  api::Module& norm = add("norm", api::LayerNorm(kWidth));
  api::Linear& head = add("head", api::Linear(kWidth, 256, kProjection));
  Gpt() {
    for (int layer = 0; layer < kLayers; ++layer) blocks.append(Block());
    head.weight = tokens.weight;
  }
  Tensor forward(const Tensor& ids) override { return head(norm(blocks(tokens(ids) + positions))); }
};

absl::Status Train(const std::vector<uint8_t>& text, int64_t steps) {
  const api::Placement everywhere = api::Placement::all();
  Gpt model;
  TROUPE_RETURN_IF_ERROR(model.to_global(everywhere));
  const api::Optimizer optimizer = api::Optimizer::adamw(
      model.parameters(), {.beta2 = 0.99, .clip_norm = 1, .schedule = {.warmup_steps = 20}});
  const auto loss_of = [&](const Tensor& windows) {
    return cross_entropy(model(slice(windows, 1, 0, -1)), slice(windows, 1, 1, kContext + 1));
  };
  api::Graph graph({.name = "gpt", .optimizer = optimizer}, loss_of);

  std::mt19937_64 draws;  // Every rank draws the same batch, and keeps its share.
  for (int64_t step = 1; step <= steps; ++step) {
    std::vector<int32_t> ids;
    for (int row = 0; row < kBatch; ++row) {
      std::copy_n(&text[draws() % (text.size() - kContext)], kContext + 1, std::back_inserter(ids));
    }
    const Tensor windows =
        api::from_values(ids, {kBatch, kContext + 1}, {.placement = everywhere, .sbp = "S(0)"});
    const Tensor loss = step == 1 ? loss_of(windows) : graph(windows);
    if (step == 1) {
      TROUPE_RETURN_IF_ERROR(loss.backward());
      TROUPE_RETURN_IF_ERROR(optimizer.step());
      optimizer.zero_grad();
    }
    if (step != 1 && step != steps && step % 100 != 0 && loss.ok()) continue;
    TROUPE_ASSIGN_OR_RETURN(const double value, loss.item());
    if (api::rank() == 0) std::cout << "step " << step << ": loss " << value << '\n' << std::flush;
  }
  return absl::OkStatus();
}

int main(int argc, char** argv) {
  std::ifstream file(argc > 1 ? argv[1] : "", std::ios::binary);
  std::vector<uint8_t> text;
  for (char byte = 0; file.get(byte);) text.push_back(byte);
  const int64_t steps = argc > 2 ? std::atoll(argv[2]) : 2000;
  const absl::Status status =
      text.size() > kContext && steps > 0
          ? api::launch({}, [&] { return Train(text, steps); })
          : troupe::Refusal("usage: gpt FILE [STEPS], with a file of over ", kContext, " bytes");
  if (!status.ok()) std::cerr << status.message() << '\n';
  return status.ok() ? 0 : 1;
}
