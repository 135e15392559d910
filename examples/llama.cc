// Prints the job of a Llama-shaped model. No parameter is used, so none takes memory at any size.

#include <cmath>

#include "api/troupe.h"
#include "examples/print_job.h"

DEFINE_int64(layers, 4, "transformer blocks");
DEFINE_int64(width, 128, "of the residual stream");
DEFINE_int64(heads, 4, "of queries");
DEFINE_int64(groups, 2, "heads of keys and values");
DEFINE_int64(hidden, 352, "width of the feed-forward layer");
DEFINE_int64(vocabulary, 256, "distinct token ids");
DEFINE_int64(context, 64, "tokens in a window");
DEFINE_int64(batch, 12, "windows in a step, over all ranks");
DEFINE_int64(steps, 2000, "of training");
DEFINE_double(lr, 1e-3, "the peak learning rate");
DEFINE_string(file, "input.txt", "a path or a glob pattern");
DEFINE_string(format, "BYTES", "of the tokens: BYTES, UINT16 or LLMC");
DEFINE_double(held_out, 0.1, "share to evaluate on, or 0");

namespace api = troupe::api;
using api::Tensor;

constexpr double kDeviation = 0.02;

// Keeps the variance that all the layers add to the residual stream independent of depth.
double ResidualDeviation() { return kDeviation / std::sqrt(2 * FLAGS_layers); }

api::Linear Projection(int64_t inputs, int64_t outputs, double deviation = kDeviation) {
  return {inputs, outputs, {.bias = false, .deviation = deviation}};
}

struct FeedForward : api::Module {
  api::Module& gate = add("gate", Projection(FLAGS_width, FLAGS_hidden));
  api::Module& up = add("up", Projection(FLAGS_width, FLAGS_hidden));
  api::Module& down = add("down", Projection(FLAGS_hidden, FLAGS_width, ResidualDeviation()));

  Tensor forward(const Tensor& x) override {
    const Tensor gates = silu(gate(x));
    return down(gates * up(x));
  }
};

struct Block : api::Module {
  api::Module& norm1 = add("norm1", api::RMSNorm(FLAGS_width));
  api::Module& attention =
      add("attention", api::SelfAttention(FLAGS_width, FLAGS_heads,
                                          {.key_value_heads = FLAGS_groups,
                                           .causal = true,
                                           .rotary_base = 10000,
                                           .bias = false,
                                           .deviation = kDeviation,
                                           .out_deviation = ResidualDeviation()}));
  api::Module& norm2 = add("norm2", api::RMSNorm(FLAGS_width));
  api::Module& mlp = add("mlp", FeedForward());

  Tensor forward(const Tensor& x) override {
    const Tensor y = x + attention(norm1(x));
    return y + mlp(norm2(y));
  }
};

struct Llama : api::Module {
  api::Module& tokens =
      add("tokens", api::Embedding(FLAGS_vocabulary, FLAGS_width, {.deviation = kDeviation}));
  api::Sequential& blocks = add("blocks", api::Sequential());
  api::Module& norm = add("norm", api::RMSNorm(FLAGS_width));
  api::Module& head = add("head", Projection(FLAGS_width, FLAGS_vocabulary));

  Llama() {
    for (int64_t layer = 0; layer < FLAGS_layers; ++layer) blocks.append(Block());
  }
  Tensor forward(const Tensor& ids) override { return head(norm(blocks(tokens(ids)))); }
};

api::Input Tokens(const std::string& name, const std::string& more) {
  return {.name = name,
          .shape = {FLAGS_batch, FLAGS_context},
          .options = {.dtype = troupe::DType::kI32},
          .file = FLAGS_file,
          .format = "tokens { format: " + FLAGS_format + more + " }"};
}

absl::StatusOr<std::string> WriteJob() {
  api::manual_seed(1);
  Llama model;
  const api::Schedule schedule = {FLAGS_steps / 20, api::Schedule::kCosine, FLAGS_lr / 10};
  const api::Optimizer optimizer = api::Optimizer::adamw(
      model.parameters(),
      {.lr = FLAGS_lr, .beta2 = 0.95, .weight_decay = 0.1, .clip_norm = 1, .schedule = schedule});
  for (const Tensor& parameter : model.parameters()) {
    if (parameter.dim() == 1) TROUPE_RETURN_IF_ERROR(optimizer.set_weight_decay(parameter, 0));
  }
  api::Graph graph(
      {.name = "llama",
       .optimizer = optimizer,
       .inputs = {Tokens("ids", ""), Tokens("labels", " next: true")},
       .steps = FLAGS_steps,
       .shuffle = true,
       .held_out_fraction = FLAGS_held_out},
      [&](const Tensor& ids, const Tensor& labels) { return cross_entropy(model(ids), labels); });
  return graph.job_text();
}

int main(int argc, char** argv) {
  return PrintJob(argc, argv,
                  "prints a job with RMS norm, rotary embeddings, grouped queries and SwiGLU",
                  WriteJob);
}
