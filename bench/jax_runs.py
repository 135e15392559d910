"""Hands a GPT and its data to jax_gpt.py."""

import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from batches import Batch
from models import Gpt
from pytorch_runs import Run
from workloads import RATE, Workload


def run_jax(python: Path, model: Gpt, data: Batch, workload: Workload) -> Run:
    ids, labels = (each.unflatten(0, (workload.steps, -1)).numpy() for each in data)
    weights = {name: each.numpy() for name, each in model.state_dict().items()}
    block = model.blocks[0]
    settings = {"layers": len(model.blocks), "heads": block.heads, "gelu": block.gelu}
    settings |= {"rate": RATE, "clip_norm": workload.clip_norm}
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "start.npz"), ids=ids, labels=labels, **weights)
        Path(folder, "settings.json").write_text(json.dumps(settings))
        subprocess.run([python, Path(__file__).with_name("jax_gpt.py"), folder], check=True)
        return Run(*json.loads(Path(folder, "run.json").read_text()))
