"""troupe.transformers.Trainer against the class that it stands in for."""

import pytest
import torch
import torch.nn.functional as F
import transformers

import troupe.transformers
from loops import VOCABULARY, assert_same_weights, llama

LOGGED = ("loss", "grad_norm", "learning_rate", "eval_loss", "eval_right")


def rows(count, labelled):
    generator = torch.Generator().manual_seed(count)
    texts = [torch.randint(1, VOCABULARY, [4 + at % 5], generator=generator) for at in range(count)]
    return [{"input_ids": ids, "labels": labelled(ids)} for ids in texts]


def collate(some):
    pad = torch.nn.utils.rnn.pad_sequence
    ids, labels = ([row[name] for row in some] for name in ("input_ids", "labels"))
    labels = pad(labels, True, -100) if labels[0].dim() else torch.stack(labels)
    return {
        "input_ids": pad(ids, True),
        "attention_mask": (pad(ids, True) > 0).long(),
        "labels": labels,
    }


def bert():
    torch.manual_seed(0)
    rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 16,
    }
    return transformers.BertForSequenceClassification(
        transformers.BertConfig(vocab_size=VOCABULARY, initializer_range=0.2, **sizes, **rates)
    )


def right(prediction):
    return {"right": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}


def trainer_of(base, model, folder, labelled=lambda ids: ids, arguments=None, **keywords):
    settings = {
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 2,
    }
    settings |= {
        "learning_rate": 0.01,
        "adam_epsilon": 1e-4,
        "weight_decay": 0.1,
        "logging_steps": 1,
        "save_steps": 3,
    }
    settings |= {
        "eval_strategy": "epoch",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
        "use_cpu": True,
    }
    arguments = transformers.TrainingArguments(str(folder), **settings | (arguments or {}))
    return base(
        model,
        arguments,
        collate,
        rows(15, labelled),
        rows(9, labelled),
        compute_metrics=right,
        **keywords,
    )


def logs(trainer):
    return [
        {key: float(line[key]) for key in LOGGED if key in line}
        for line in trainer.state.log_history
    ]


def weighted(base):
    class Weighted(base):
        def compute_loss(self, model, inputs, return_outputs=False, **_):
            labels = inputs.pop("labels")
            outputs = model(**inputs)
            loss = F.cross_entropy(outputs.logits, labels, torch.tensor([1.0, 3.0])) / (
                1 + self.state.global_step
            )
            return (loss, outputs) if return_outputs else loss

    return Weighted


@pytest.mark.parametrize(
    ("build", "labelled", "subclass"),
    [
        (llama, lambda ids: ids, lambda base: base),
        (bert, lambda ids: ids[0] % 2, lambda base: base),
        (bert, lambda ids: ids[0] % 2, weighted),
    ],
    ids=["a sum over tokens", "a mean for each batch", "its own loss"],
)
def test_accumulation_logs_metrics_and_resuming(build, labelled, subclass, tmp_path):
    (
        peer := trainer_of(subclass(transformers.Trainer), build(), tmp_path / "peer", labelled)
    ).train()
    base = subclass(troupe.transformers.Trainer)
    (trainer := trainer_of(base, build(), tmp_path / "own", labelled, ranks=2, threads=1)).train()
    torch.testing.assert_close(logs(trainer), logs(peer), rtol=1e-3, atol=1e-4)
    assert_same_weights(trainer.model, peer.model, 1e-3)
    got, wanted = (each.predict(each.eval_dataset).predictions for each in (trainer, peer))
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-3)

    resumed = trainer_of(
        base, build(), tmp_path / "again", labelled, ranks=2, layout="tensor=2", check=False
    )
    resumed.train(resume_from_checkpoint=str(tmp_path / "own/checkpoint-3"))
    assert_same_weights(resumed.model, peer.model, 1e-3)


def test_bf16_is_the_ranks_precision(tmp_path):
    trainers = [
        trainer_of(
            troupe.transformers.Trainer, llama(), tmp_path, arguments={"bf16": half, "max_steps": 2}
        )
        for half in (True, False)
    ]
    mixed, wide = (each.train().training_loss for each in trainers)
    assert mixed == pytest.approx(wide, rel=0.02)
    assert mixed != wide


def test_what_cannot_be_honoured_is_refused_by_name(tmp_path):
    class Editing(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            pass

    for keywords, words in [
        ({"arguments": {"auto_find_batch_size": True}}, "auto_find_batch_size"),
        ({"arguments": {"optim": "adafactor"}}, "Adafactor"),
        ({"callbacks": [Editing()]}, "Editing.on_pre_optimizer_step"),
    ]:
        with pytest.raises(troupe.RefusedError, match=words):
            trainer_of(troupe.transformers.Trainer, llama(), tmp_path, **keywords).train()
