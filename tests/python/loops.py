"""A small language model, its batches, and the PyTorch loop that a Trainer is held to."""

import copy

import torch
import transformers

import troupe

VOCABULARY = 41
# Rows and lengths that ranks and micro-batches do not divide, and a repeat.
SHAPES = [(4, 7), (4, 12), (3, 9), (1, 5), (4, 7)]
MPIRUN = ["mpirun", "--oversubscribe", "--bind-to", "none", "-n", "2"]


def llama(seed=0, **settings):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": VOCABULARY}
    settings = {"initializer_range": 0.2, "tie_word_embeddings": True} | settings
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **settings))


def text(rows, length, seed=0):
    generator = torch.Generator().manual_seed(seed + 100 * length)
    ids = torch.randint(VOCABULARY, (rows, length), generator=generator)
    mask = torch.arange(length) < torch.randint(3, length + 1, (rows, 1), generator=generator)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def batches():
    return [text(*shape, seed) for seed, shape in enumerate(SHAPES)]


def own_loss(model, batch):
    return model(**batch).loss


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def in_pytorch(model, data, optimize=sgd, loss=own_loss, schedule=None, clip_norm=None):
    """Trains a copy. Returns that, and each step's loss and gradient norm."""
    model = copy.deepcopy(model)
    optimizer = optimize(model)
    optimizers = optimizer if isinstance(optimizer, list) else [optimizer]
    scheduler = schedule and schedule(optimizer)
    history = []
    for batch in data:
        model.zero_grad()
        value = loss(model, batch)
        (value := value[0] if isinstance(value, tuple) else value).backward()
        history.append({"loss": value.item()})
        if clip_norm:
            history[-1]["grad_norm"] = torch.nn.utils.clip_grad_norm_(
                model.parameters(), clip_norm
            ).item()
        for each in [*optimizers, *filter(None, [scheduler])]:
            each.step()
    return model, history


def assert_same_weights(got, wanted, tolerance=2e-4):
    torch.testing.assert_close(
        got.state_dict(), wanted.state_dict(), rtol=tolerance, atol=tolerance
    )


def assert_trains_as_pytorch(
    model, data, optimize=sgd, loss=own_loss, schedule=None, tolerance=2e-4, **keywords
):
    peer, wanted = in_pytorch(model, data, optimize, loss, schedule, keywords.get("clip_norm"))
    optimizer = optimize(model)
    scheduler = schedule and schedule(optimizer)
    history = []
    with troupe.Trainer(
        model, optimizer, compute_loss=loss, **{"check": False, "threads": 1} | keywords
    ) as trainer:
        for batch in data:
            history.append(trainer.step(batch))
            if scheduler:
                scheduler.step()
        assert trainer.steps == len(data)
    got = [{name: float(step[name]) for name in wanted[0]} for step in history]
    torch.testing.assert_close(got, wanted, rtol=tolerance, atol=tolerance)
    assert_same_weights(model, peer, tolerance)
