// Prints the job of ResNet-50, as torchvision shapes it, on folders with a class in each subfolder.

#include <array>
#include <cmath>

#include "api/troupe.h"
#include "examples/print_job.h"

DEFINE_string(train, "train", "the folder of training images");
DEFINE_string(validation, "val", "the folder of held-out images");
DEFINE_int64(classes, 1000, "subfolders of --train");
DEFINE_int64(size, 224, "height and width of a crop");
DEFINE_int64(width, 64, "channels of the first stage");
DEFINE_int64(batch, 256, "images in a step, over all ranks");
DEFINE_int64(steps, 450'000, "of training");
DEFINE_int64(evaluate_every, 5000, "steps");

namespace api = troupe::api;
using api::Tensor;

constexpr std::array kBlocksInStage = {3, 4, 6, 3};
constexpr int64_t kExpansion = 4;

// A convolution, and then a batch norm whose weight starts at `scale`.
api::Sequential Convolution(int64_t inputs, int64_t outputs, int64_t kernel, int64_t stride = 1,
                            double scale = 1) {
  const double deviation = std::sqrt(2 / static_cast<double>(outputs * kernel * kernel));
  return api::Sequential(
      api::Conv2d(inputs, outputs, kernel,
                  {.stride = stride, .padding = kernel / 2, .bias = false, .deviation = deviation}),
      api::BatchNorm(outputs, {}, scale));
}

struct Bottleneck : api::Module {
  Bottleneck(int64_t channels, int64_t width, int64_t stride)
      : narrow(add("narrow", Convolution(channels, width, 1))),
        spatial(add("spatial", Convolution(width, width, 3, stride))),
        // With this scale at 0 a block starts as the identity, which steadies the first steps.
        widen(add("widen", Convolution(width, kExpansion * width, 1, 1, 0))),
        shortcut(add("shortcut", channels == kExpansion * width
                                     ? api::Sequential()
                                     : Convolution(channels, kExpansion * width, 1, stride))) {}

  Tensor forward(const Tensor& x) override {
    const Tensor y = widen(relu(spatial(relu(narrow(x)))));
    return relu(y + shortcut(x));
  }

  api::Module &narrow, &spatial, &widen, &shortcut;
};

struct ResNet50 : api::Module {
  api::Module& stem = add("stem", Convolution(3, FLAGS_width, 7, 2));
  api::Sequential& stages = add("stages", api::Sequential());
  api::Module& head =
      add("head", api::Linear(8 * kExpansion * FLAGS_width, FLAGS_classes, {.deviation = 0.01}));

  ResNet50() {
    int64_t channels = FLAGS_width;
    for (int stage = 0; stage < kBlocksInStage.size(); ++stage) {
      api::Sequential& blocks = stages.append(api::Sequential());
      const int64_t width = FLAGS_width << stage;
      for (int block = 0; block < kBlocksInStage[stage]; ++block) {
        blocks.append(Bottleneck(channels, width, stage > 0 && block == 0 ? 2 : 1));
        channels = kExpansion * width;
      }
    }
  }

  Tensor forward(const Tensor& pixels) override {
    const Tensor x = max_pool2d(relu(stem(pixels)), 3, {.stride = 2, .padding = 1});
    return head(mean(stages(x), {2, 3}));
  }
};

absl::StatusOr<std::string> WriteJob() {
  api::manual_seed(1);
  ResNet50 model;
  const api::Optimizer optimizer = api::Optimizer::sgd(
      model.parameters(), {.lr = 0.1 * static_cast<double>(FLAGS_batch) / 256,
                           .momentum = 0.9,
                           .weight_decay = 1e-4,
                           .schedule = {FLAGS_steps / 20, api::Schedule::kCosine}});
  for (const Tensor& parameter : model.parameters()) {
    if (parameter.dim() == 1) TROUPE_RETURN_IF_ERROR(optimizer.set_weight_decay(parameter, 0));
  }
  // ImageNet's usual treatment: held-out images are scaled to 256 for a crop of 224.
  const std::string images = "images { resize: " + std::to_string(FLAGS_size * 8 / 7) +
                             " crop: RANDOM_RESIZED flip: true"
                             " mean: [0.485, 0.456, 0.406] std: [0.229, 0.224, 0.225] }";
  const api::Input pixels = {
      "pixels", {FLAGS_batch, 3, FLAGS_size, FLAGS_size}, {}, FLAGS_train, FLAGS_validation,
      images};
  const api::Input labels = {"labels",    {FLAGS_batch},    {troupe::DType::kI32},
                             FLAGS_train, FLAGS_validation, "images { labels: true }"};
  api::Graph graph({.name = "resnet50",
                    .optimizer = optimizer,
                    .inputs = {pixels, labels},
                    .steps = FLAGS_steps,
                    .shuffle = true,
                    .evaluate_every = FLAGS_evaluate_every},
                   [&](const Tensor& x, const Tensor& y) {
                     return cross_entropy(model(x), y, {.label_smoothing = 0.1});
                   });
  return graph.job_text();
}

int main(int argc, char** argv) {
  return PrintJob(argc, argv, "prints the job of ResNet-50", WriteJob);
}
