"""Times the import of a large and of a real model, and a layer of experts against transformers'.

./dev build && ./dev python bench/importing.py
"""

import contextlib
import io
import resource
import statistics
import sys
import time

import torch
import transformers
from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock

import troupe
from measure import verdict

STEPS = 12


def large_model() -> list[bool]:
    start = time.perf_counter()
    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=80,
        num_attention_heads=64,
        num_key_value_heads=8,
        max_position_embeddings=8192,
    )
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config).bfloat16()
    ids = torch.zeros(1, 8192, dtype=torch.long)
    job = troupe.from_torch(model, {"input_ids": ids, "labels": ids})
    job.plan(
        batch_size=64,
        precision="bf16",
        device="cuda",
        ranks=64,
        layout="tensor=8,pipeline=8",
        micro_batches=64,
    )
    seconds = time.perf_counter() - start
    whose = (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    peak = sum(resource.getrusage(who).ru_maxrss << 10 for who in whose)
    return [
        verdict("Llama 3 70B, imported and planned", seconds, 60, " s"),
        verdict("  its memory", peak / 1e9, 4, " GB"),
    ]


def real_model() -> bool:
    model = transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    ids = torch.randint(model.config.vocab_size, (2, 512))
    start = time.perf_counter()
    troupe.from_torch(model.train(), {"input_ids": ids, "labels": ids})
    return verdict("SmolLM2-135M, imported and checked", time.perf_counter() - start, 10, " s")


def experts() -> bool:
    x = torch.randn(4, 512, 512)
    peers = {}
    for way in ("eager", "grouped_mm"):
        config = transformers.MixtralConfig(
            hidden_size=512,
            intermediate_size=1024,
            num_local_experts=16,
            experts_implementation=way,
        )
        layer = torch.nn.Sequential(torch.nn.Linear(512, 512), MixtralSparseMoeBlock(config))
        for parameter in layer.parameters():
            torch.nn.init.normal_(parameter, std=0.02)
        optimizer = torch.optim.SGD(layer.parameters(), 1e-3, fused=True)
        seconds = []
        for _ in range(STEPS):
            start = time.perf_counter()
            optimizer.zero_grad()
            layer(x).square().mean().backward()
            optimizer.step()
            seconds.append(time.perf_counter() - start)
        peers[way] = round(1000 * statistics.median(seconds))
    job = troupe.from_torch(layer, x, lambda y: y.square().mean())
    with contextlib.redirect_stdout(io.StringIO()):
        result = job.train(steps=STEPS, optimizer=troupe.SGD(1e-3), device="cpu")
    own = statistics.median(line["step_ms"] for line in result.metrics)
    print(f"ms a step with 2 of 16 experts: {own:.0f}, and in transformers {peers}")
    return verdict("  over transformers' best", own / min(peers.values()), 1, "x")


def main() -> int:
    return 0 if all([*large_model(), real_model(), experts()]) else 1


if __name__ == "__main__":
    sys.exit(main())
