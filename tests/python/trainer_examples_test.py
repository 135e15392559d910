"""The example scripts, against the same scripts on PyTorch.

They use tiny random models. With TROUPE_REAL_MODELS=1 they download their own.
"""

import contextlib
import json
import os
import random
import runpy

import peft
import pytest
import tokenizers
import torch
import transformers

import troupe.transformers
from loops import VOCABULARY, llama

WORDS = ["the", "a", "film", "song", "is", "was", "very", "quite", "rather", "long", "new"]
IS_REAL = bool(os.environ.get("TROUPE_REAL_MODELS"))


class PyTorchTrainer(contextlib.AbstractContextManager):
    def __init__(self, model, optimizer, *, ranks, clip_norm=float("inf"), compute_loss=None):
        self.model, self.optimizer, self.clip_norm, self.steps = model, optimizer, clip_norm, 0
        self.compute_loss = compute_loss or (lambda model, batch: (model(**batch).loss, {}))

    def __exit__(self, *_):
        pass

    def step(self, batch):
        self.optimizer.zero_grad()
        loss, metrics = self.compute_loss(self.model, batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.clip_norm)
        self.optimizer.step()
        self.steps += 1
        return {name: each.item() for name, each in (metrics | {"loss": loss}).items()}

    def save_pretrained(self, folder):
        folder.mkdir()


def sentence(ending):
    return " ".join([*random.choices(WORDS, k=random.randint(2, 20)), ending])


def tiny(model, folder):
    words = ["<pad>", "<unk>", "<end>", "user", "assistant", "good", "bad", *WORDS]
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "<unk>")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        eos_token="<end>",
        model_input_names=["input_ids", "attention_mask"],
    )
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }} {{ m.content }} <end> {% endfor %}"
    )
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    return str(folder)


def assert_follows_pytorch(script, records, model, tmp_path, monkeypatch, *flags):
    """Returns the folder that Troupe's run wrote."""
    (tmp_path / "data").write_text("".join(json.dumps(each) + "\n" for each in records))
    flags = [*flags] if IS_REAL else [*flags, "--model", tiny(model, tmp_path / "model")]
    main = runpy.run_path(f"examples/{script}.py")["main"]
    losses = main([str(tmp_path / "data"), str(tmp_path / "troupe"), *flags])
    monkeypatch.setattr(troupe, "Trainer", PyTorchTrainer)
    monkeypatch.setattr(
        troupe.transformers, "Trainer", lambda *a, ranks, **k: transformers.Trainer(*a, **k)
    )
    wanted = main([str(tmp_path / "data"), str(tmp_path / "pytorch"), *flags])
    assert len(set(wanted)) > 2
    assert losses == pytest.approx(wanted, abs=1e-3)
    print("largest difference:", max(abs(a - b) for a, b in zip(losses, wanted, strict=True)))
    return tmp_path / "troupe"


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)


def test_lora_on_chats(tmp_path, monkeypatch):
    roles = {"user": "good", "assistant": "bad"}
    chats = [
        {"messages": [{"role": role, "content": sentence(end)} for role, end in roles.items()]}
        for _ in range(18)
    ]
    adapter = assert_follows_pytorch("lora_chat", chats, llama(), tmp_path, monkeypatch)
    tuned = peft.AutoPeftModelForCausalLM.from_pretrained(adapter)
    assert all(each.any() for name, each in tuned.named_parameters() if "lora_B" in name)


def test_classification_stops_early(tmp_path, monkeypatch):
    config = transformers.DistilBertConfig(
        vocab_size=VOCABULARY, dim=16, n_layers=2, n_heads=2, hidden_dim=32, initializer_range=0.2
    )
    texts = [
        {"text": sentence(["bad", "good"][number % 2]), "label": number % 2} for number in range(24)
    ]
    model = transformers.DistilBertModel(config)
    folder = assert_follows_pytorch("classify", texts, model, tmp_path, monkeypatch, "--dropout=0")
    (best,) = folder.glob("checkpoint-*")
    assert json.loads((best / "trainer_state.json").read_text())["epoch"] < 10
    assert (best / "model.safetensors").read_bytes() == (folder / "model.safetensors").read_bytes()


def test_preferences(tmp_path, monkeypatch):
    pairs = [
        {"prompt": sentence("is"), "chosen": sentence("good"), "rejected": sentence("bad")}
        for _ in range(14)
    ]
    folder = assert_follows_pytorch("preferences", pairs, llama(), tmp_path, monkeypatch)
    _, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
