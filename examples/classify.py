"""Fine-tunes a text classifier with transformers' Trainer, and stops when its F1 stops rising.

Each line of the data is {"text": "...", "label": 0 or 1}. Every fifth is held out.
"""

import argparse
import json
from pathlib import Path

import torch
import transformers

import troupe.transformers


def f1(prediction: transformers.EvalPrediction) -> dict[str, float]:
    said, true = prediction.predictions.argmax(-1) == 1, prediction.label_ids == 1
    return {"f1": float(2 * (said & true).sum() / max(1, said.sum() + true.sum()))}


def main(arguments: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--dropout", type=float, default=0.1)
    options = parser.parse_args(arguments)

    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    rates = dict.fromkeys(("dropout", "attention_dropout", "seq_classif_dropout"), options.dropout)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(options.model, **rates)
    with options.texts.open(encoding="utf-8-sig") as lines:
        records = [json.loads(line) for line in lines if line.strip()]
    rows = [
        {**tokenizer(each["text"], truncation=True), "label": each["label"]} for each in records
    ]

    trainer = troupe.transformers.Trainer(
        model,
        transformers.TrainingArguments(
            str(options.output),
            num_train_epochs=10,
            logging_steps=1,
            eval_strategy="epoch",
            save_strategy="epoch",
            save_total_limit=1,
            metric_for_best_model="f1",
            load_best_model_at_end=True,
        ),
        data_collator=transformers.DataCollatorWithPadding(tokenizer, pad_to_multiple_of=16),
        train_dataset=[row for number, row in enumerate(rows) if number % 5],
        eval_dataset=rows[::5],
        compute_metrics=f1,
        callbacks=[transformers.EarlyStoppingCallback(early_stopping_patience=2)],
        ranks=options.ranks,
    )
    trainer.train()
    trainer.save_model()
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]


if __name__ == "__main__":
    main()
