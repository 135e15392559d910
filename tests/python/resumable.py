"""A training script for tests to interrupt: FOLDER SIGNAL STEP KEYWORDS_AS_JSON."""

import json
import os
import signal
import sys

import torch
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

import troupe

STEPS = 9


def main(folder, number=0, step=0, keywords="{}"):
    """Sends itself the signal after that step. Otherwise it saves its weights in the folder."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
    data = torch.utils.data.TensorDataset(torch.randn(14, 4), torch.randn(14, 1))
    loader = StatefulDataLoader(
        data, 4, shuffle=True, num_workers=1, multiprocessing_context="fork", timeout=60
    )
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    with troupe.Trainer(
        model,
        optimizer,
        compute_loss=lambda model, batch: (model(batch[0]) - batch[1]).square().mean(),
        checkpoint_dir=f"{folder}/checkpoints",
        state={"loader": loader, "scheduler": scheduler},
        **{"check": False, "threads": 1} | json.loads(keywords),
    ) as trainer:
        first = trainer.steps
        while trainer.steps < STEPS:
            for batch in loader:
                metrics = trainer.step(batch)
                if trainer.steps == int(step):
                    float(metrics["loss"])
                    os.kill(os.getpid(), int(number))
                scheduler.step()
                if trainer.steps == STEPS:
                    break
    torch.save(model.state_dict(), f"{folder}/weights")
    return first


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits none.
    main(*sys.argv[1:])
