"""Plans published training runs again, and compares the forecast with their measured steps.

./dev build && ./dev exec python bench/published_runs.py

The H100 runs are torchtitan's benchmarks of Llama 3.1. The A100 runs are from Korthikanti et al.,
"Reducing Activation Recomputation in Large Transformer Models" (table 5), and Narayanan et al.,
"Efficient Large-Scale Language Model Training on GPU Clusters Using Megatron-LM" (table 1, with the
step worked out from the rate). Runs in FP8 are left out, since Troupe has none.
"""

import json
import statistics
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from measure import troupe, verdict

Message = dict[str, object]
FULL, SELECTIVE = "--recompute", "--recompute_cheap"


@dataclass(frozen=True)
class Model:
    layers: int
    width: int
    heads: int
    hidden: int = 0  # Of a Llama. 0: a GPT.


@dataclass(frozen=True)
class Run:
    name: str
    model: Model
    batch: int
    ranks: int
    flags: str
    seconds: float


def transformer(model: Model, batch: int) -> Message:
    is_llama = model.hidden > 0
    time, vocabulary = (8192, 128_256) if is_llama else (2048, 51_200)
    width, head = model.width, model.width // model.heads
    ops: list[Message] = []
    variables: list[Message] = []

    def op(kind: str, *inputs: str, **attributes: object) -> str:
        ops.append({"output": [f"t{len(ops)}"], "input": inputs, kind: attributes})
        return f"t{len(ops) - 1}"

    def weight(*shape: int) -> str:
        variables.append({"name": f"w{len(variables)}", "shape": shape})
        return f"w{len(variables) - 1}"

    def linear(x: str, inputs: int, outputs: int) -> str:
        y = op("matmul", x, weight(inputs, outputs))
        return y if is_llama else op("add", y, weight(outputs))

    def norm(x: str) -> str:
        return op("rms_norm" if is_llama else "layer_norm", x, weight(width))

    def residual(x: str, change: str) -> str:
        return op("add", x, change if is_llama else op("dropout", change, rate=0.1))

    def heads(x: str, count: int, *, turns: bool) -> str:
        cut = op("reshape", linear(x, width, count * head), shape=[-1, time, count, head])
        swapped = op("transpose", cut, perm=[0, 2, 1, 3])
        return op("rotary", swapped, positions) if turns and is_llama else swapped

    positions = op("arange", stop=time, dtype="I32")
    table = weight(vocabulary, width)
    x = op("embedding", table, "ids")
    for _ in range(model.layers):
        h, groups = norm(x), 8 if is_llama else model.heads
        q, k = heads(h, model.heads, turns=True), heads(h, groups, turns=True)
        h = op("attention", q, k, heads(h, groups, turns=False), causal=True)
        h = op("reshape", op("transpose", h, perm=[0, 2, 1, 3]), shape=[-1, time, width])
        x = residual(x, linear(h, width, width))
        h, hidden = norm(x), model.hidden or 4 * width
        inner = op("silu" if is_llama else "gelu", linear(h, width, hidden))
        inner = op("mul", inner, linear(h, width, hidden)) if is_llama else inner
        x = residual(x, linear(inner, hidden, width))
    logits = op(
        "matmul", norm(x), weight(vocabulary, width) if is_llama else table, transpose_b=True
    )
    loss = op("cross_entropy", logits, "labels")
    inputs = [{"name": name, "dtype": "I32", "shape": [batch, time]} for name in ("ids", "labels")]
    train = {"loss": loss, "precision": "BF16", "bf16_on_the_wire": True, "adamw": {"lr": 1e-4}}
    return {"input": inputs, "variable": variables, "op": ops, "train": train}


def h100_runs() -> Iterator[Run]:
    small, large = Model(32, 4096, 32, 14336), Model(80, 8192, 64, 28672)
    for name, model, batch, ranks, tensor, recompute, seconds in (
        ("8B, not compiled", small, 16, 8, 1, SELECTIVE, 2.843),
        ("8B", small, 16, 8, 1, SELECTIVE, 2.457),
        ("8B", small, 256, 128, 1, SELECTIVE, 2.515),
        ("8B", small, 96, 64, 8, SELECTIVE, 2.807),
        ("70B", large, 512, 256, 8, FULL, 27.43),
    ):
        flags = f"--layout=data=-1,tensor={tensor} --zero=3 {recompute}"
        yield Run(f"Llama {name}", model, batch, ranks, flags, seconds)


def a100_runs() -> Iterator[Run]:
    # The model, the batch and a micro-batch's share; the ranks, tensor, pipeline and chunks.
    for name, model, batch, rows, ranks, tensor, stages, chunks, *steps in (
        ("22B", Model(48, 6144, 64), 4, 4, 8, 8, 1, 1, 1.42, 1.10),
        ("175B", Model(96, 12288, 96), 64, 1, 64, 8, 8, 3, 18.13, 13.75),
        ("530B", Model(105, 20480, 128), 280, 1, 280, 8, 35, 3, 49.05, 37.83),
        ("1T", Model(128, 25600, 160), 512, 1, 512, 8, 64, 1, 94.42, 71.49),
        ("1.7B", Model(24, 2304, 24), 512, 16, 32, 1, 1, 1, 3.53),
        ("3.6B", Model(30, 3072, 32), 512, 16, 64, 2, 1, 1, 3.70),
        ("7.5B", Model(36, 4096, 32), 512, 16, 128, 4, 1, 1, 3.70),
        ("18B", Model(40, 6144, 48), 1024, 8, 256, 8, 1, 1, 9.40),
        ("39B", Model(48, 8192, 64), 1536, 4, 512, 8, 2, 1, 14.45),
        ("76B", Model(60, 10240, 80), 1792, 2, 1024, 8, 4, 3, 16.06),
        ("145B", Model(80, 12288, 96), 2304, 2, 1536, 8, 8, 2, 24.82),
        ("310B", Model(96, 16384, 128), 2160, 1, 1920, 8, 16, 2, 37.61),
        ("530B", Model(105, 20480, 128), 2520, 1, 2520, 8, 35, 3, 54.08),
        ("1T", Model(128, 25600, 160), 3072, 1, 3072, 8, 64, 1, 102.63),
    ):
        count = batch * tensor * stages // (ranks * rows)
        flags = (
            f"--layout=data=-1,tensor={tensor},pipeline={stages} --chunks={chunks} "
            f"--micro_batches={count} --schedule=1f1b --zero=0"
        )
        for recompute, seconds in zip((FULL, SELECTIVE), steps, strict=False):
            yield Run(f"GPT {name}", model, batch, ranks, f"{flags} {recompute}", seconds)


def error_of(run: Run, hardware: str, folder: Path) -> float:
    job = folder / "job.json"
    job.write_text(json.dumps(transformer(run.model, run.batch)))
    flags = [f"--ranks={run.ranks}", f"--hardware={hardware}", "--json", *run.flags.split()]
    forecast: float = json.loads(troupe("plan", job, *flags, repeats=1).output)["step_seconds"]
    error = forecast / run.seconds - 1
    print(f"{run.name} on {run.ranks}: {forecast:.2f} s against {run.seconds} s, {error:+.0%}")
    return error


def main() -> int:
    met = []
    with tempfile.TemporaryDirectory() as name:
        for hardware, runs in (("h100", h100_runs()), ("a100", a100_runs())):
            errors = [abs(error_of(run, hardware, Path(name))) for run in runs]
            met.append(
                verdict(f"{hardware}: off on average", 100 * statistics.mean(errors), 15, "%")
            )
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
