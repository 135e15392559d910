#!/usr/bin/env python3
"""Prints the job of ResNet-50, as torchvision shapes it, on folders with a class per subfolder."""

import argparse
import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # mypy names modules from the project's root, and Python from this folder.
    from examples.job_writer import JobWriter, quote
else:
    from job_writer import JobWriter, quote

BLOCKS_IN_STAGE = [3, 4, 6, 3]
EXPANSION = 4


def convolution(
    job: JobWriter, name: str, x: str, shape: list[int], stride: int = 1, scale: float = 1
) -> str:
    """A convolution with a weight of `shape`, then a batch norm whose weight starts at `scale`."""
    outputs, _, height, width = shape
    weight = job.weight(f"{name}.w", shape, math.sqrt(2 / (outputs * height * width)))
    x = job.op(name, "conv2d", x, weight, stride=[stride] * 2, padding=[height // 2, width // 2])
    return job.op(
        f"{name}.norm",
        "batch_norm",
        x,
        job.vector(f"{name}.norm.w", outputs, scale),
        job.vector(f"{name}.norm.b", outputs, 0),
        job.vector(f"{name}.norm.mean", outputs, 0, frozen=True),
        job.vector(f"{name}.norm.variance", outputs, 1, frozen=True),
    )


def relu(job: JobWriter, x: str) -> str:
    return job.op(f"{x}.relu", "relu", x)


def bottleneck(job: JobWriter, name: str, x: str, channels: int, width: int, stride: int) -> str:
    outputs = EXPANSION * width
    y = relu(job, convolution(job, f"{name}.narrow", x, [width, channels, 1, 1]))
    y = relu(job, convolution(job, f"{name}.spatial", y, [width, width, 3, 3], stride))
    # With this scale at 0 a block starts as the identity, which steadies the first steps.
    y = convolution(job, f"{name}.widen", y, [outputs, width, 1, 1], scale=0)
    if channels != outputs:
        x = convolution(job, f"{name}.shortcut", x, [outputs, channels, 1, 1], stride)
    return relu(job, job.op(name, "add", x, y))


def resnet50(sizes: argparse.Namespace) -> str:
    job = JobWriter("resnet50")
    files = f"file: {quote(sizes.train)} evaluation_file: {quote(sizes.validation)}"
    # ImageNet's usual treatment: held-out images are scaled to 256 for a crop of 224.
    images = (
        f"images {{ resize: {sizes.size * 8 // 7} crop: RANDOM_RESIZED flip: true "
        "mean: [0.485, 0.456, 0.406] std: [0.229, 0.224, 0.225] }"
    )
    x = job.input("pixels", "F32", [sizes.batch, 3, sizes.size, sizes.size], f"{files} {images}")
    labels = job.input("labels", "I32", [sizes.batch], f"{files} images {{ labels: true }}")

    channels = sizes.width
    x = relu(job, convolution(job, "stem", x, [channels, 3, 7, 7], stride=2))
    x = job.op("stem.pool", "max_pool2d", x, kernel=[3, 3], stride=[2, 2], padding=[1, 1])
    for stage, blocks in enumerate(BLOCKS_IN_STAGE):
        width = sizes.width * 2**stage
        for block in range(blocks):
            stride = 2 if stage > 0 and block == 0 else 1
            x = bottleneck(job, f"s{stage}.b{block}", x, channels, width, stride)
            channels = EXPANSION * width
    x = job.op("features", "mean", x, axes=[2, 3])
    x = job.op("head", "matmul", x, job.weight("head.w", [channels, sizes.classes], 0.01))
    logits = job.op("logits", "add", x, job.vector("head.b", sizes.classes, 0))
    loss = job.op("loss", "cross_entropy", logits, labels, label_smoothing=0.1)

    job.add(f"""train {{
  loss: "{loss}" steps: {sizes.steps} shuffle: true
  sgd {{ lr: {0.1 * sizes.batch / 256:g} momentum: 0.9 weight_decay: 1e-4 }}
  schedule {{ warmup_steps: {sizes.steps // 20} decay: COSINE }}
}}
evaluation {{ every: {sizes.evaluate_every} }}""")
    return job.text()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--train", default="train", help="the folder of training images")
    parser.add_argument("--validation", default="val", help="the folder of held-out images")
    parser.add_argument("--classes", type=int, default=1000, help="subfolders of --train")
    parser.add_argument("--size", type=int, default=224, help="height and width of a crop")
    parser.add_argument("--width", type=int, default=64, help="channels of the first stage")
    parser.add_argument("--batch", type=int, default=256, help="images in a step, over all ranks")
    parser.add_argument("--steps", type=int, default=450_000, help="of training")
    parser.add_argument("--evaluate_every", type=int, default=5000, help="steps")
    sizes = parser.parse_args()
    if sizes.width < 1:
        parser.error("--width must be 1 or more")
    print(resnet50(sizes))


if __name__ == "__main__":
    main()
