"""Trains a chat model on preferences against a frozen copy of itself, by DPO.

Each line of the data is {"prompt": "...", "chosen": "...", "rejected": "..."}.
"""

import argparse
import copy
import json
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers

import troupe

BETA = 0.1
ANSWERS = ("chosen", "rejected")
Tensors = dict[str, torch.Tensor]


def log_likelihood(model: torch.nn.Module, texts: Tensors) -> torch.Tensor:
    logits = model(texts["ids"], attention_mask=texts["mask"], use_cache=False).logits
    return -F.cross_entropy(logits[:, :-1].mT, texts["labels"][:, 1:], reduction="none").sum(1)


def dpo_loss(
    models: torch.nn.ModuleDict, batch: dict[str, Tensors]
) -> tuple[torch.Tensor, Tensors]:
    chosen, rejected = (
        log_likelihood(models["policy"], batch[answer])
        - log_likelihood(models["reference"], batch[answer])
        for answer in ANSWERS
    )
    margin = BETA * (chosen - rejected)
    return -F.logsigmoid(margin).mean(), {"margin": margin.mean()}


def main(arguments: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--ranks", type=int, default=2)
    options = parser.parse_args(arguments)

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model, padding_side="right")
    policy = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    reference = copy.deepcopy(policy).requires_grad_(False)
    models = torch.nn.ModuleDict({"policy": policy.train(), "reference": reference})

    def encode(pairs: list[dict[str, str]], answer: str) -> Tensors:
        chats = [[{"role": "user", "content": pair["prompt"]}] for pair in pairs]
        prompts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
        texts = [
            prompt + pair[answer] + tokenizer.eos_token
            for prompt, pair in zip(prompts, pairs, strict=True)
        ]
        batch = tokenizer(
            texts,
            padding=True,
            pad_to_multiple_of=16,
            add_special_tokens=False,
            return_tensors="pt",
        )
        starts = torch.tensor(
            [len(ids) for ids in tokenizer(prompts, add_special_tokens=False).input_ids]
        )
        counts = (
            torch.arange(batch.input_ids.shape[1]) >= starts[:, None]
        ) & batch.attention_mask.bool()
        return {
            "ids": batch.input_ids,
            "mask": batch.attention_mask,
            "labels": batch.input_ids.masked_fill(~counts, -100),
        }

    with options.pairs.open(encoding="utf-8-sig") as lines:
        pairs = [json.loads(line) for line in lines if line.strip()]
    loader = torch.utils.data.DataLoader(
        pairs, batch_size=4, collate_fn=lambda some: {each: encode(some, each) for each in ANSWERS}
    )
    optimizer = torch.optim.AdamW(policy.parameters(), lr=1e-6)

    losses = []
    with troupe.Trainer(models, optimizer, compute_loss=dpo_loss, ranks=options.ranks) as trainer:
        for batch in loader:
            metrics = trainer.step(batch)
            losses.append(float(metrics["loss"]))
            print(f"step {trainer.steps}: loss {losses[-1]:.4f}, margin {metrics['margin']:.4f}")
        trainer.save_pretrained(options.output)
    tokenizer.save_pretrained(options.output)
    return losses


if __name__ == "__main__":
    main()
