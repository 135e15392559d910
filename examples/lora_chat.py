"""Fine-tunes a chat model with LoRA, and saves an adapter that PEFT loads.

Each line of the data is a chat: {"messages": [{"role": "user", "content": "..."}, ...]}.
"""

import argparse
import json
from pathlib import Path

import peft
import torch
import transformers

import troupe


def main(arguments: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chats", type=Path)
    parser.add_argument("adapter", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--ranks", type=int, default=2)
    options = parser.parse_args(arguments)

    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    base = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear")
    model = peft.get_peft_model(base, lora).train()

    def collate(chats: list[list[dict[str, str]]]) -> dict[str, torch.Tensor]:
        texts = tokenizer.apply_chat_template(chats, tokenize=False)
        # Each new length compiles a plan, so there should be few.
        batch = tokenizer(
            texts,
            padding=True,
            pad_to_multiple_of=16,
            add_special_tokens=False,
            return_tensors="pt",
        )
        return {**batch, "labels": batch.input_ids.masked_fill(batch.attention_mask == 0, -100)}

    with options.chats.open(encoding="utf-8-sig") as lines:
        chats = [json.loads(line)["messages"] for line in lines if line.strip()]
    loader = torch.utils.data.DataLoader(chats, batch_size=4, shuffle=True, collate_fn=collate)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-4)
    scheduler = transformers.get_cosine_schedule_with_warmup(optimizer, 1, len(loader))

    losses = []
    with troupe.Trainer(model, optimizer, ranks=options.ranks, clip_norm=1.0) as trainer:
        for batch in loader:
            metrics = trainer.step(batch)
            scheduler.step()
            losses.append(float(metrics["loss"]))
            print(f"step {trainer.steps}: loss {losses[-1]:.4f}")
        trainer.save_pretrained(options.adapter)
    return losses


if __name__ == "__main__":
    main()
