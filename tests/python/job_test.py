"""Importing, data, settings, saving and errors, as a user meets them."""

import copy
import json
import os
import signal
import subprocess
import sys
import tempfile
import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

import troupe
import troupe_binary

MPIRUN = ["mpirun", "--oversubscribe", "--bind-to", "none", "-n", "2"]


class Bigram(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(256, 8)
        self.head = nn.Linear(8, 256)
        self.unused = nn.Linear(8, 256, bias=False)
        self.unused.weight = self.head.weight = self.table.weight
        self.spare = nn.Parameter(torch.ones(3))

    def forward(self, ids):
        return self.head(self.table(ids)).mT


@pytest.fixture(scope="module")
def model():
    return Bigram()


@pytest.fixture(scope="module")
def data():
    ids = torch.randint(256, (16, 6))
    return ids[:, :-1], ids[:, 1:]


@pytest.fixture
def job(model, data):
    return troupe.from_torch(model, (data[0][:4], data[1][:4]), nn.CrossEntropyLoss(), check=False)


def test_settings_mean_what_they_do_in_pytorch(model, data, job, capsys):
    peer = copy.deepcopy(model)
    groups = [{"params": [peer.table.weight, peer.spare]}, {"params": [peer.head.bias], "lr": 0.2}]
    optimizer = torch.optim.AdamW(groups, lr=0.1, betas=(0.8, 0.9), eps=1e-3)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 2))
    for ids, labels in zip(data[0].split(4), data[1].split(4), strict=True):
        optimizer.zero_grad()
        F.cross_entropy(peer(ids), labels).backward()
        nn.utils.clip_grad_norm_(peer.parameters(), 0.5)
        optimizer.step()
        schedule.step()

    result = job.train(
        data,
        optimizer=troupe.AdamW(lr=0.1, betas=(0.8, 0.9), eps=1e-3),
        schedule=troupe.Schedule(warmup_steps=2),
        clip_norm=0.5,
        per_parameter={"*.bias": {"lr_scale": 2}},
        launcher=MPIRUN,
        zero=1,
    )
    trained = Bigram()
    result.load_into(trained)
    torch.testing.assert_close(trained.state_dict(), peer.state_dict())
    assert result.weights.keys() == {"table.weight", "head.bias"}
    assert "step 4/4" in capsys.readouterr().out
    with pytest.raises(troupe.RefusedError, match=r"has no 'table\.weight' of shape"):
        result.load_into(nn.Linear(1, 1))


def test_data_as_arrays_and_files(data, job, tmp_path):
    wanted = job.train(data).losses
    np.save(tmp_path / "ids.npy", data[0])
    files = {"ids": tmp_path / "ids.npy", "target": data[1].numpy().astype(np.uint8)}
    assert job.train(files).losses == wanted

    text = tmp_path / "text"
    text.write_bytes(bytes(range(41)))
    windows = torch.arange(40).reshape(8, 5)
    tokens = troupe.Tokens(text, "bytes"), troupe.Tokens(text, "bytes", next=True)
    assert job.train(tokens, steps=2).losses == job.train((windows, windows + 1)).losses


def test_mixed_precision_is_near_float32_but_not_the_same():
    model = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.ReLU(), torch.nn.Linear(8, 3))
    data = (torch.randn(12, 6), torch.randint(3, (12,)))
    job = troupe.from_torch(model, data, torch.nn.functional.cross_entropy)
    wide, mixed = (job.train(batch_size=4, precision=each).losses for each in ("f32", "bf16"))
    assert mixed == pytest.approx(wide, rel=0.01)
    assert mixed != pytest.approx(wide, rel=1e-6)


def test_a_saved_folder_runs_without_python(data, job, tmp_path):
    job.save(tmp_path / "first", data, steps=3)
    folder = (tmp_path / "first").rename(tmp_path / "moved here")
    flags = [f"--save={tmp_path}/end", f"--metrics={tmp_path}/metrics"]
    subprocess.run([*MPIRUN, "troupe", "run", folder, *flags], check=True)
    result = job.train(data, steps=3, ranks=2)
    lines = (tmp_path / "metrics").read_text().splitlines()
    assert [json.loads(line)["loss"] for line in lines] == result.losses
    assert torch.equal(load_file(tmp_path / "end")["table.weight"], result.weights["table.weight"])


def test_a_plan_needs_no_data(job):
    plan = job.plan(ranks=8, batch_size=64, device="cpu")
    assert len(plan.report["peak_bytes"]) == 8
    assert sorted(name for each in plan.report["collectives"] for name in each["gradients"]) == [
        "head.bias",
        "table.weight",
    ]
    assert "Memory of each rank" in repr(plan)


def test_failures_carry_troupes_message(data, job):
    with pytest.raises(troupe.RunError, match=r"^step 1: .*but got 999"):
        job.train((data[0], torch.full_like(data[1], 999)))
    for arguments, keywords, words in [
        (data, {"ranks": 2, "layout": "tensor=3"}, "must multiply to the run's 2 ranks"),
        (data, {"rank": 2}, "did you mean 'ranks'"),
        (data, {"per_parameter": {"nothing": {}}}, "no parameter's name matches 'nothing'"),
        (data, {"optimizer": torch.optim.SGD([torch.ones(1)])}, "must be troupe.AdamW or"),
        ({"ids": data[0]}, {}, "lacks the input 'target'"),
        ({"idz": data[0]}, {}, "the example had only"),
        ((data[0][:, 1:], data[1]), {}, "for a batch of shapes"),
        ((data[0][:0], data[1][:0]), {}, "'ids' has no rows"),
        (([[1], [1, 2]], data[1]), {}, "pad its rows"),
        (("missing.npy", data[1]), {}, "missing.npy"),
    ]:
        with pytest.raises(troupe.RefusedError, match=words):
            job.train(arguments, **keywords)


def test_bad_models_and_examples_are_refused():
    class Branching(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    x = torch.ones(2, 2)
    for arguments, words in [
        ((nn.Linear(2, 2), x.numpy()), "must be a tensor"),
        ((nn.Linear(2, 2), (x, x[:1]), F.mse_loss), "must share a batch"),
        ((nn.Linear(2, 2), x, F.mse_loss), "and then the loss's"),
        ((nn.Linear(2, 2), x, lambda output: output), "must be a scalar"),
        ((Branching(), x), "a branch on a tensor's value"),
    ]:
        with pytest.raises(troupe.RefusedError, match=words):
            troupe.from_torch(*arguments)
    with pytest.raises(troupe.RefusedError, match="has no loss"):
        troupe.from_torch(nn.Linear(2, 2), x).train()


def test_a_job_that_has_trained_points_to_the_trainer(job):
    first = job.train().losses
    with pytest.warns(match=r"Job\.train starts from the weights of the import.*troupe\.Trainer"):
        assert job.train().losses == first
    with pytest.warns(match=r"Job\.forward starts from"):
        job.forward()


def test_rows_of_another_length_need_no_new_import(model, data, job):
    shorter = data[0][:, :3], data[1][:, :3]
    wanted = F.cross_entropy(model(shorter[0]), shorter[1])
    torch.testing.assert_close(job.forward(shorter)["loss"], wanted)
    assert job.train(shorter, batch_size=16).losses == pytest.approx([wanted.item()])


def test_eval_mode_gets_a_warning():
    with pytest.warns(match="in eval mode"):
        troupe.from_torch(nn.Linear(2, 2).eval(), torch.ones(1, 2), lambda output: output.sum())


def test_the_last_guard_catches_a_model_that_exports_something_else():
    class TwoFaced(nn.Linear):
        def forward(self, x):
            return super().forward(x) + (1 if torch.compiler.is_exporting() else 0)

    with pytest.raises(troupe.MismatchError, match="'loss' is off by 1"):
        troupe.from_torch(TwoFaced(2, 2), torch.ones(2, 2), lambda output: output.mean())


def test_importing_leaves_the_model_as_it_was():
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Dropout())
    before = copy.deepcopy(model.state_dict())
    job = troupe.from_torch(model, torch.randn(4, 2), lambda output: output.square().mean())
    assert all(module.training for module in model.modules())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    nn.init.zeros_(model[0].weight)
    assert torch.equal(job.model.weights["0.weight"], before["0.weight"])


def test_inputs_need_equally_many_rows(job, data):
    with pytest.raises(troupe.RefusedError, match=r"equally many rows.*13.*12"):
        job.train((data[0][:13], data[1][:12]), batch_size=4)


def test_a_task_of_a_cluster_job_can_import_and_plan(model, data, monkeypatch):
    for name in ("SLURM_NTASKS", "SLURM_STEP_NUM_TASKS", "WORLD_SIZE"):
        monkeypatch.setenv(name, "4")
    job = troupe.from_torch(model, data, nn.CrossEntropyLoss())
    assert "Memory of each rank" in job.plan().text


def test_saved_weights_keep_the_numbering_of_characters(job, tmp_path):
    (tmp_path / "text").write_text("cab" * 20)
    texts = [troupe.Tokens(tmp_path / "text", "characters", next=later) for later in (False, True)]
    job.train(tuple(texts), steps=1).save(tmp_path / "weights")
    with safe_open(tmp_path / "weights", framework="pt") as file:
        assert file.metadata() == {"format": "pt", "troupe.characters": "abc"}


ENDLESS = """
import sys, torch, troupe
data = torch.randn(8, 6), torch.randint(3, (8,))
job = troupe.from_torch(torch.nn.Linear(6, 3), data, torch.nn.CrossEntropyLoss(), check=False)
job.train(data, steps=10**9, threads=1, checkpoint_dir="store", metrics="metrics")
"""


def eventually(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_script_that_is_ended_leaves_a_checkpoint_and_nothing_else(
    number, job, tmp_path, monkeypatch
):
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    binary = os.path.dirname(os.path.abspath(troupe_binary.locate()[0]))
    variables = {"TMPDIR": str(tmp_path), "PYTHONPATH": path}
    variables["PATH"] = binary + os.pathsep + os.environ["PATH"]
    with subprocess.Popen(
        [sys.executable, "-c", ENDLESS], cwd=tmp_path, env=os.environ | variables
    ) as script:
        try:
            eventually(lambda: any(file.stat().st_size for file in tmp_path.glob("metrics")))
        finally:
            script.send_signal(number)
    assert script.returncode == -number
    if number == signal.SIGKILL:
        eventually(lambda: list(tmp_path.glob("store/step-*[0-9]")))
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
        eventually(lambda: job.plan() and not list(tmp_path.glob("troupe-*")))
    assert list(tmp_path.glob("store/step-*[0-9]"))
    assert not list(tmp_path.glob("troupe-*"))
