#!/usr/bin/env python3
"""Prints the job of a Llama-shaped model: RMS norm, rotary embeddings, grouped queries, SwiGLU."""

import argparse
import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # mypy names modules from the project's root, and Python from this folder.
    from examples.job_writer import JobWriter, quote
else:
    from job_writer import JobWriter, quote

STD = 0.02


def project(job: JobWriter, name: str, x: str, shape: list[int], std: float = STD) -> str:
    return job.op(name, "matmul", x, job.weight(f"{name}.w", shape, std))


def norm(job: JobWriter, name: str, x: str, width: int) -> str:
    return job.op(name, "rms_norm", x, job.vector(f"{name}.w", width, 1))


def residual_std(sizes: argparse.Namespace) -> float:
    """Keeps the variance that all the layers add to the residual stream independent of depth."""
    return STD / math.sqrt(2 * sizes.layers)


def attention(job: JobWriter, name: str, x: str, positions: str, sizes: argparse.Namespace) -> str:
    head_width = sizes.width // sizes.heads

    def heads(part: str, count: int) -> str:
        """Gives [batch, heads, time, width of a head]."""
        flat = project(job, part, x, [sizes.width, count * head_width])
        cut = job.op(f"{part}.cut", "reshape", flat, shape=[-1, sizes.context, count, head_width])
        return job.op(f"{part}.heads", "transpose", cut, perm=[0, 2, 1, 3])

    q = job.op(f"{name}.q.turned", "rotary", heads(f"{name}.q", sizes.heads), positions)
    k = job.op(f"{name}.k.turned", "rotary", heads(f"{name}.k", sizes.groups), positions)
    y = job.op(f"{name}.a", "attention", q, k, heads(f"{name}.v", sizes.groups), causal=True)
    y = job.op(f"{name}.a.cut", "transpose", y, perm=[0, 2, 1, 3])
    y = job.op(f"{name}.a.flat", "reshape", y, shape=[-1, sizes.context, sizes.width])
    return project(job, f"{name}.out", y, [sizes.width, sizes.width], residual_std(sizes))


def feed_forward(job: JobWriter, name: str, x: str, sizes: argparse.Namespace) -> str:
    gate = project(job, f"{name}.gate", x, [sizes.width, sizes.hidden])
    up = project(job, f"{name}.up", x, [sizes.width, sizes.hidden])
    y = job.op(f"{name}.gated", "mul", job.op(f"{name}.silu", "silu", gate), up)
    return project(job, f"{name}.down", y, [sizes.hidden, sizes.width], residual_std(sizes))


def llama(sizes: argparse.Namespace) -> str:
    job = JobWriter("llama")
    shape = [sizes.batch, sizes.context]
    source = f"file: {quote(sizes.file)} tokens {{ format: {sizes.format}"
    ids = job.input("ids", "I32", shape, f"{source} }}")
    labels = job.input("labels", "I32", shape, f"{source} next: true }}")

    positions = job.op("positions", "arange", stop=sizes.context, dtype="I32")
    table = job.weight("tokens", [sizes.vocabulary, sizes.width], STD)
    x = job.op("embedded", "embedding", table, ids)
    for layer in range(sizes.layers):
        name = f"h{layer}"
        y = attention(job, name, norm(job, f"{name}.norm1", x, sizes.width), positions, sizes)
        x = job.op(f"{name}.middle", "add", x, y)
        y = feed_forward(job, name, norm(job, f"{name}.norm2", x, sizes.width), sizes)
        x = job.op(name, "add", x, y)
    x = norm(job, "norm", x, sizes.width)
    logits = project(job, "logits", x, [sizes.width, sizes.vocabulary])
    loss = job.op("loss", "cross_entropy", logits, labels)

    job.add(f"""train {{
  loss: "{loss}" steps: {sizes.steps} shuffle: true clip_norm: 1
  adamw {{ lr: {sizes.lr} beta2: 0.95 weight_decay: 0.1 }}
  schedule {{ warmup_steps: {sizes.steps // 20} decay: COSINE final_lr: {sizes.lr / 10:g} }}
}}""")
    if sizes.held_out:
        job.add(f"evaluation {{ held_out_fraction: {sizes.held_out} }}")
    return job.text()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--layers", type=int, default=4, help="transformer blocks")
    parser.add_argument("--width", type=int, default=128, help="of the residual stream")
    parser.add_argument("--heads", type=int, default=4, help="of queries")
    parser.add_argument("--groups", type=int, default=2, help="heads of keys and values")
    parser.add_argument("--hidden", type=int, default=352, help="width of the feed-forward layer")
    parser.add_argument("--vocabulary", type=int, default=256, help="distinct token ids")
    parser.add_argument("--context", type=int, default=64, help="tokens in a window")
    parser.add_argument("--batch", type=int, default=12, help="windows in a step, over all ranks")
    parser.add_argument("--steps", type=int, default=2000, help="of training")
    parser.add_argument("--lr", type=float, default=1e-3, help="the peak learning rate")
    parser.add_argument("--file", default="input.txt", help="a path or a glob pattern")
    parser.add_argument(
        "--format", choices=["BYTES", "UINT16", "LLMC"], default="BYTES", help="of the tokens"
    )
    parser.add_argument("--held_out", type=float, default=0.1, help="share to evaluate on, or 0")
    sizes = parser.parse_args()
    if min(sizes.layers, sizes.heads, sizes.groups) < 1:
        parser.error("--layers, --heads and --groups must be 1 or more")
    if sizes.heads % sizes.groups or sizes.width % (2 * sizes.heads):
        parser.error("--groups must divide --heads, and twice --heads must divide --width")
    print(llama(sizes))


if __name__ == "__main__":
    main()
