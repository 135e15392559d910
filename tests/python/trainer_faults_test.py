"""Checkpoints, lost ranks, dead scripts, bad batches, pools and other hosts."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import resumable
import troupe
from loops import (
    MPIRUN,
    assert_same_weights,
    assert_trains_as_pytorch,
    batches,
    in_pytorch,
    llama,
    sgd,
)
from troupe.training.script_state import decode, encode

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")


def eventually(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def processes_with(folder):
    """Those that this test has started, which alone have its folder in their arguments."""
    found = {}
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            if str(folder) in (words := path.read_text(errors="replace")):
                found[int(path.parent.name)] = words.split("\0")
        except OSError:
            continue
    return found


def script_environment(**more):
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))} | more


@pytest.fixture
def scratch():
    """For Unix sockets, such as a DataLoader's, whose paths must be short."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        yield Path(name)


def weights_after(folder, **keywords):
    first = resumable.main(folder, keywords=json.dumps(keywords))
    return first, torch.load(folder / "weights")


@pytest.mark.parametrize(
    ("number", "step", "keywords"),
    [
        (signal.SIGKILL, 2, {}),
        (signal.SIGTERM, 6, {}),
        (signal.SIGINT, 4, {}),
        (signal.SIGKILL, 5, {"launcher": MPIRUN}),
    ],
)
def test_a_script_that_is_ended_resumes_bit_for_bit(number, step, keywords, tmp_path, scratch):
    words = [
        sys.executable,
        resumable.__file__,
        tmp_path / "broken",
        str(int(number)),
        str(step),
        json.dumps(keywords),
    ]
    assert (
        subprocess.run(words, env=script_environment(TMPDIR=str(scratch)), timeout=120).returncode
        == -number
    )
    eventually(lambda: not processes_with(tmp_path))
    assert not list(scratch.glob("troupe*"))
    first, resumed = weights_after(tmp_path / "broken", **keywords)
    assert first == step
    torch.testing.assert_close(
        resumed, weights_after(tmp_path / "whole", **keywords)[1], rtol=0, atol=0
    )


def test_a_finished_run_gives_its_weights_in_any_layout(tmp_path):
    _, weights = weights_after(tmp_path)
    for layout in (
        {},
        {"ranks": 2, "zero": 3},
        {"ranks": 2, "layout": "tensor=2"},
        {"ranks": 2, "layout": "pipeline=2"},
    ):
        first, again = weights_after(tmp_path, **layout)
        assert first == resumable.STEPS
        torch.testing.assert_close(again, weights, rtol=0, atol=0)


def test_an_exception_saves_and_another_layout_resumes(tmp_path):
    def adam(model):
        return torch.optim.Adam(model.parameters(), 0.01, eps=1e-4)

    def schedule(optimizer):
        return torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

    def run(stop, **layout):
        scheduler = schedule(optimizer := adam(model := llama()))
        with troupe.Trainer(
            model,
            optimizer,
            checkpoint_dir=tmp_path,
            state={"scheduler": scheduler},
            check=False,
            **layout,
        ) as trainer:
            for batch in batches()[trainer.steps :]:
                trainer.step(batch)
                if trainer.steps == 1:
                    trainer.checkpoint()
                scheduler.step()
                if trainer.steps == stop:
                    raise KeyError
        return model

    with pytest.raises(KeyError):
        run(3, ranks=2, layout="tensor=2")
    assert len(list(tmp_path.glob("step-*"))) == 2
    assert_same_weights(
        run(None, ranks=2, zero=3), in_pytorch(llama(), batches(), adam, schedule=schedule)[0]
    )


def test_state_is_data_and_comes_back_as_it_was():
    state = {1: (2.5, float("inf"), None), "a": [{b"\xff"}, np.int16(3)], ("b",): True}
    assert repr(decode(json.loads(json.dumps(encode(state, ""))))) == repr(state)
    arrays = [torch.randn(2, 3).bfloat16().T, np.arange(6, dtype=np.uint32).reshape(2, 3)]
    for got, wanted in zip(decode(encode(arrays, "")), arrays, strict=True):
        assert got.dtype == wanted.dtype and (got == wanted).all()
    with pytest.raises(troupe.RefusedError, match=r"x\['run'\] is a builtin_function"):
        encode({"run": print}, "x")


def test_a_refused_batch_changes_nothing_and_the_trainer_goes_on():
    model, data = llama(), batches()
    bad = data[0] | {"labels": data[0]["labels"] + 1000}
    peer, wanted = in_pytorch(model, data[:3])
    with (
        pytest.raises(troupe.TroupeError, match="but got"),
        troupe.Trainer(model, sgd(model), ranks=2) as trainer,
    ):
        with pytest.raises(troupe.TroupeError):
            trainer.step(bad)
        trainer.step(data[0])
        with pytest.raises(troupe.TroupeError, match="but got"):
            float(trainer.step(bad)["loss"])
        with pytest.raises(troupe.RefusedError, match="must share a batch"):
            trainer.step(data[0] | {"labels": data[0]["labels"][:1]})
        trainer.step(bad)
        later = trainer.step(data[1])
        with pytest.raises(troupe.TroupeError, match="but got"):
            float(later["loss"])
        assert float(later["loss"]) == pytest.approx(wanted[1]["loss"], rel=1e-4)
        trainer.step(data[2])
        trainer.step(bad)
    assert trainer.steps == 3
    assert_same_weights(model, peer)


def linear_trainer(**keywords):
    model = nn.Linear(2, 1)
    return troupe.Trainer(
        model, sgd(model), compute_loss=lambda m, x: m(x).mean(), check=False, **keywords
    )


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_pause_is_no_stall_but_a_lost_rank_raises(number, tmp_path):
    trainer = linear_trainer(launcher=MPIRUN, stall_timeout=2, crash_dir=tmp_path)
    with pytest.raises(troupe.RunError, match="rank 1"), trainer:
        trainer.step(torch.ones(2, 2))
        time.sleep(3 if number == signal.SIGSTOP else 0)
        assert float(trainer.step(torch.ones(2, 2))["loss"]) < 2
        for process in processes_with(tmp_path):
            if b"OMPI_COMM_WORLD_RANK=1\0" in Path(f"/proc/{process}/environ").read_bytes():
                os.kill(process, number)
        float(trainer.step(torch.ones(2, 2))["loss"])
    assert trainer.steps == 2
    eventually(lambda: not processes_with(tmp_path))


def test_only_the_holder_of_the_token_is_let_in():
    words = ["troupe", "attach", f"--script_network={troupe.training.line.network_identity()}"]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as ranks:
        try:
            print("s" * 32, file=ranks.stdin, flush=True)
            (address,) = ranks.stdout.readline().partition(" at ")[2].split()
            assert address.startswith("127.0.0.1:")
            with pytest.raises(OSError):
                troupe.training.line.Line(address, "t" * 32)
            troupe.training.line.Line(address, "s" * 32).close()
        finally:
            ranks.terminate()


@pytest.fixture
def pool(scratch):
    with subprocess.Popen(
        ["troupe", "serve", "--ranks=2", "--threads=1", f"--pool={scratch}/pool"]
    ) as server:
        try:
            eventually((scratch / "pool/socket").exists)
            yield scratch / "pool"
        finally:
            server.terminate()


def test_a_pool_trains_a_script_and_runs_and_cancels_jobs(pool, tmp_path):
    assert_trains_as_pytorch(llama(), batches(), pool=pool, layout="tensor=2")

    job = troupe.from_torch(nn.Linear(2, 1), torch.randn(4, 2), lambda y: y.square().mean())
    job.save(tmp_path / "job", steps=3)
    client = troupe.Pool(pool)
    assert [line["loss"] for line in client.submit(tmp_path / "job").follow()] == pytest.approx(
        job.train(steps=3).losses
    )
    endless = client.submit(
        (tmp_path / "job/job.json").read_bytes(),
        data_dir=tmp_path / "job",
        load=tmp_path / "job/weights.safetensors",
        steps=10**9,
    )
    eventually(lambda: endless.state == "running")
    endless.cancel()
    with pytest.raises(troupe.RunError, match="cancelled"):
        endless.follow()
    with pytest.raises(troupe.RefusedError, match="no field"):
        client.submit(b"nothing: 1")


def test_ranks_on_other_hosts(tmp_path):
    trial = "PATH=$PATH:/usr/sbin:/sbin unshare --net --mount --pid --fork --mount-proc "
    trial += "ip link add type veth"
    if subprocess.run(["sh", "-c", trial], capture_output=True).returncode != 0:
        pytest.skip("network namespaces need root and iproute2")
    # The cluster's head runs this in place of mpirun, and the script then starts that.
    head = tmp_path / "head"
    head.write_text(f"""#!{sys.executable}
import sys, loops
launcher = ["mpirun", *sys.argv[1:], "--host", "alder,birch", "-n", "2"]
flags = dict(launcher=launcher, zero=3, log_dir="{tmp_path}/logs")
loops.assert_trains_as_pytorch(loops.llama(), loops.batches(), **flags)
""")
    head.chmod(0o755)
    subprocess.run(
        ["tests/cluster/hosts.sh", tmp_path, head],
        env=script_environment(),
        check=True,
        timeout=120,
    )
    assert len(list(tmp_path.glob("logs/*.INFO"))) == 2


def test_batches_cross_tcp_where_memory_is_not_shared(monkeypatch):
    original = troupe.training.line.SharedMemory.__init__

    def elsewhere(memory):
        original(memory)
        memory.path = os.devnull

    monkeypatch.setattr(troupe.training.line.SharedMemory, "__init__", elsewhere)
    assert_trains_as_pytorch(llama(), batches(), launcher=MPIRUN, layout="pipeline=2")


@pytest.mark.parametrize(
    "keywords",
    [
        {"layout": "context=2", "recompute_cheap": True},
        {"layout": "pipeline=2", "micro_batches": 2, "pipeline_schedule": "zero_bubble"},
    ],
)
def test_a_script_takes_the_flags_of_other_axes_and_schedules(keywords):
    assert_trains_as_pytorch(llama(), batches(), ranks=2, **keywords)
