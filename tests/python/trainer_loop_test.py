"""A Trainer's steps, results and weights, against the same loop in PyTorch."""

import copy
import itertools
import json
import subprocess
import time
from pathlib import Path

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import troupe
from loops import (
    MPIRUN,
    assert_same_weights,
    assert_trains_as_pytorch,
    batches,
    in_pytorch,
    llama,
    sgd,
    text,
)

LAYOUTS = {
    "one rank": {"check": True},
    "data": {"ranks": 2, "micro_batches": 2},
    "tensor": {"ranks": 2, "layout": "tensor=2"},
    "pipeline": {"ranks": 2, "layout": "pipeline=2", "micro_batches": 2},
    "zero 3": {"ranks": 2, "zero": 3},
    "auto": {"ranks": 2, "layout": "auto"},
    "mpirun": {"launcher": MPIRUN},
    "emulated gpus": {"ranks": 2, "device": "cuda"},
}


@pytest.fixture(params=LAYOUTS)
def layout(request, monkeypatch):
    if request.param == "emulated gpus":
        plugin = Path("tests/emulator/libtroupe_emulated_cuda.so").absolute()
        if not plugin.exists():
            pytest.skip("the emulated GPU needs the CUDA toolkit's headers")
        monkeypatch.setenv("TROUPE_CUDA_PLUGIN", str(plugin))
    return {"check": False, "threads": 1} | LAYOUTS[request.param]


def adamw(model):
    matrices, others = (
        [p for p in model.parameters() if (p.dim() > 1) == wide] for wide in (True, False)
    )
    groups = [{"params": matrices}, {"params": others, "weight_decay": 0}]
    return torch.optim.AdamW(groups, 0.01, eps=1e-4, weight_decay=0.1)


def one_cycle(optimizer):
    return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=8)


@pytest.mark.filterwarnings("error::UserWarning")
def test_changing_shapes_with_a_scheduler_and_clipping(layout):
    assert_trains_as_pytorch(llama(), batches(), adamw, schedule=one_cycle, clip_norm=1.0, **layout)


def test_forward_evaluate_and_the_average_use_the_present_weights(layout):
    model, data, held_out = llama(), batches()[:2], [text(3, 6, 9), text(1, 11, 9), text(2, 4, 9)]
    peers = [in_pytorch(model, data[:steps])[0].eval() for steps in range(3)]
    average = torch.optim.swa_utils.AveragedModel(
        peers[1], multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.75)
    )
    for peer in peers[1:]:
        average.update_parameters(peer)
    inputs = {"input_ids": held_out[0]["input_ids"]}
    with troupe.Trainer(model, sgd(model), ema=0.75, **layout) as trainer:
        for steps, peer in enumerate(peers):
            torch.testing.assert_close(
                trainer.forward(inputs)["logits"], peer(**inputs).logits, rtol=0, atol=2e-4
            )
            if steps < len(data):
                trainer.step(data[steps])
        counts = [(batch["labels"][:, 1:] != -100).sum().item() for batch in held_out]
        total = sum(
            peer(**batch).loss.item() * count for batch, count in zip(held_out, counts, strict=True)
        )
        assert trainer.evaluate(iter(held_out)) == pytest.approx(
            {"loss": total / sum(counts)}, rel=1e-4
        )
        torch.testing.assert_close(
            trainer.forward(inputs, ema=True)["logits"], average(**inputs).logits, rtol=0, atol=2e-4
        )
        trainer.load_into(other := llama(seed=1), ema=True)
    assert_same_weights(other, average.module)
    assert_same_weights(model, peer)


def mlp():
    return nn.Sequential(nn.Linear(5, 8, bias=False), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))


def points(count=4, rows=6):
    return [(torch.randn(rows, 5), torch.randint(3, (rows,))) for _ in range(count)]


def classify(model, batch):
    logits = model(batch[0])
    loss = F.cross_entropy(logits, batch[1])
    return loss, {
        "right": (logits.argmax(1) == batch[1]).float().mean(),
        "odds": loss.exp(),
        "top": logits.max(),
    }


@pytest.mark.parametrize("rows", [(4, 1, 3), (1, 4)])
def test_sharded_updates_and_images_with_fewer_rows_than_ranks(rows):
    layers = [nn.Conv2d(3, 64, 5), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Linear(64, 100))
    data = [(torch.randn(count, 3, 8, 8), torch.randint(100, (count,))) for count in rows]
    assert_trains_as_pytorch(model, data, loss=classify, ranks=2)


def test_several_optimisers_and_a_parameter_outside_them():
    def optimize(model):
        return [
            torch.optim.Muon([model[0].weight], 0.002),
            torch.optim.Adam(model[1].parameters(), 0.01, weight_decay=0.1),
            torch.optim.SGD([model[3].weight], 0.1, 0.9, nesterov=True),
        ]

    model = mlp()
    bias = model[3].bias.clone()
    # PyTorch's Muon iterates in bfloat16.
    assert_trains_as_pytorch(
        model, points(), optimize, classify, tolerance=1e-3, ranks=2, check=True
    )
    assert torch.equal(model[3].bias, bias)
    assert model[3].bias.requires_grad


def test_settings_that_start_at_zero():
    class Rising:
        def __init__(self, optimizer):
            self.group = optimizer.param_groups[0]

        def step(self):
            for name in ("lr", "momentum", "weight_decay"):
                self.group[name] += 0.1

    assert_trains_as_pytorch(
        mlp(), points(), lambda m: torch.optim.SGD(m.parameters(), 0), classify, Rising
    )


def test_new_settings_compile_nothing_and_new_shapes_trace_nothing(tmp_path):
    calls = itertools.count()

    def loss(model, batch):
        next(calls)
        return model(**batch["text"]).loss

    model = llama()
    scheduler = one_cycle(optimizer := adamw(model))
    with troupe.Trainer(
        model, optimizer, compute_loss=loss, check=False, log_dir=tmp_path, v=1
    ) as trainer:
        for length in (7, 7, 7, 9, 12, 9):
            trainer.step({"text": text(4, length), "sources": [f"page {length}"] * 4})
            scheduler.step()
    assert next(calls) == 1
    assert "".join(log.read_text() for log in tmp_path.glob("*.INFO")).count("at the peak") == 3


def test_compiling_that_dominates_is_said_once(capfd):
    model = llama()
    with troupe.Trainer(model, sgd(model), check=False, threads=1) as trainer:
        for length in range(4, 24):
            trainer.step(text(2, length))
    assert capfd.readouterr().err.count("pad_to_multiple_of") == 1


def test_reported_scalars_in_steps_and_over_unequal_batches():
    model, data = mlp(), points(1) + points(1, 1) + points(1, 3)
    wanted = classify(copy.deepcopy(model), data[0])[1]
    with troupe.Trainer(model, sgd(model), compute_loss=classify, ranks=2) as trainer:
        metrics = trainer.step(data[0])
        assert metrics.keys() == {"loss", "right", "odds", "top"}
        assert {name: float(metrics[name]) for name in wanted} == pytest.approx(
            {k: v.item() for k, v in wanted.items()}, rel=1e-4
        )
        assert f"{metrics['right']:.2f}" == f"{wanted['right']:.2f}"
        got = trainer.evaluate(data)
    loss, scalars = classify(model.eval(), [torch.cat(parts) for parts in zip(*data, strict=True)])
    assert got == pytest.approx(
        {name: each.item() for name, each in (scalars | {"loss": loss}).items()}, rel=1e-4
    )


@pytest.mark.parametrize(
    "mixed",
    [
        lambda y: (y @ y.T).logsumexp(1).mean(),
        lambda y: (y.softmax(0) * y).mean(),
        lambda y: y.var(0).sum(),
    ],
)
def test_a_loss_that_mixes_rows_is_evaluated_whole(mixed):
    model, data = nn.Linear(3, 3), [torch.randn(4, 3), torch.randn(3, 3)]
    with troupe.Trainer(model, sgd(model), compute_loss=lambda m, x: mixed(m(x))) as trainer:
        assert trainer.evaluate(data)["loss"] == pytest.approx(
            mixed(model(torch.cat(data))).item(), rel=1e-4
        )


def test_a_student_a_teacher_and_a_temperature(tmp_path):
    def distil(models, batch):
        with torch.no_grad():
            wanted = models["teacher"](batch["ids"]).logits.softmax(-1)
        got = (models["student"](batch["ids"]).logits / batch["temperature"]).log_softmax(-1)
        return F.kl_div(got, wanted, reduction="batchmean")

    models = nn.ModuleDict({"student": llama(), "teacher": llama(seed=1).eval()})
    data = [
        {"ids": each["input_ids"], "temperature": torch.tensor(1.0 + n)}
        for n, each in enumerate(batches())
    ]
    optimize = lambda m: torch.optim.SGD(m["student"].parameters(), 0.01)  # noqa: E731
    assert_trains_as_pytorch(models, data, optimize, distil, ranks=2, micro_batches=2, check=True)
    with troupe.Trainer(models, optimize(models), compute_loss=distil) as trainer:
        trainer.save_pretrained(tmp_path / "student")
    assert_same_weights(
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "student"),
        models["student"],
        0,
    )


def test_python_values_that_change_between_steps_are_followed():
    settings = {"weight": 1.0}

    def loss(model, batch):
        return settings["weight"] * classify(model, batch)[0]

    def feed(model):
        for step, batch in enumerate(data):
            settings["weight"], model[1].training = 1 / (1 + step), step < 5
            yield batch

    data, model = points(10), mlp()
    peer = copy.deepcopy(model)
    optimizer = sgd(peer)
    for batch in feed(peer):
        optimizer.zero_grad()
        loss(peer, batch).backward()
        optimizer.step()
    with (
        pytest.warns(match="'settings.weight' keeps changing"),
        troupe.Trainer(model, sgd(model), compute_loss=loss) as trainer,
    ):
        for batch in feed(model):
            trainer.step(batch)
    assert_same_weights(model, peer)


def test_a_teacher_that_the_script_updates_is_passed_on():
    models = nn.ModuleDict({"student": nn.Linear(3, 3), "teacher": nn.Linear(3, 3)})
    x = torch.randn(4, 3)

    def loss(models, x):
        return F.mse_loss(models["student"](x), models["teacher"](x))

    with troupe.Trainer(models, sgd(models["student"]), compute_loss=loss) as trainer:
        for _ in range(3):
            trainer.step(x)
            models["teacher"].weight.data.mul_(2)
            trainer.load_into(models)
            assert trainer.evaluate([x])["loss"] == pytest.approx(loss(models, x).item(), rel=1e-4)


def test_early_stopping_goes_back_to_the_best_weights():
    model, data = mlp(), points()
    with troupe.Trainer(model, sgd(model), compute_loss=classify) as trainer:
        trainer.step(data[0])
        best = trainer.state_dict()
        trainer.step(data[1])
        model.load_state_dict(best)
        with pytest.warns(match="Use trainer.load_state_dict"):
            trainer.step(data[2])
        trainer.load_state_dict(best)
    best["1.num_batches_tracked"] += 2
    torch.testing.assert_close(model.state_dict(), best, rtol=0, atol=0)


def test_a_model_on_the_meta_device_trains_from_its_files_and_saves_in_shards(tmp_path):
    (model := llama()).save_pretrained(tmp_path / "start", max_shard_size="4KB")
    peer, _ = in_pytorch(model, batches()[:2])
    with torch.device("meta"):
        empty = llama()
    with (
        pytest.raises(troupe.RefusedError, match="on the meta device"),
        troupe.Trainer(empty, sgd(empty)),
    ):
        pass
    plan = troupe.Trainer(empty, sgd(empty), ranks=8, zero=3, device="cpu").plan(text(16, 64))
    assert len(plan.report["peak_bytes"]) == 8
    model.save_pretrained(tmp_path / "end")
    with troupe.Trainer(
        empty, sgd(empty), weights=tmp_path / "start", ranks=2, layout="tensor=2"
    ) as trainer:
        for batch in batches()[:2]:
            trainer.step(batch)
        trainer.save_pretrained(tmp_path / "end", max_shard_bytes=4096)
    assert len(list(tmp_path.glob("end/model-*.safetensors"))) > 2
    assert_same_weights(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "end"), peer)


def test_an_adapter_on_a_16_bit_base(tmp_path):
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(llama().bfloat16(), lora)
    first = copy.deepcopy(model).float()
    peer, wanted = in_pytorch(first, batches())
    with troupe.Trainer(model, sgd(model), ranks=2) as trainer:
        losses = [float(trainer.step(batch)["loss"]) for batch in batches()]
        trainer.save_pretrained(tmp_path)
    assert losses == pytest.approx([step["loss"] for step in wanted], rel=0.02)
    assert losses != pytest.approx([step["loss"] for step in wanted], rel=1e-5)
    assert_same_weights(peft.PeftModel.from_pretrained(llama().bfloat16(), tmp_path), model, 0)
    start, got, end = (
        nn.utils.parameters_to_vector(each.float().parameters()) for each in (first, model, peer)
    )
    assert (got - end).norm() < 0.1 * (end - start).norm()


def test_what_is_not_supported_is_refused_by_name():
    model = mlp()
    (used := sgd(model)).state[model[0].weight]["momentum_buffer"] = 1
    for optimizer, keywords, words in [
        (torch.optim.RMSprop(model.parameters()), {}, "RMSprop"),
        (torch.optim.Adam(model.parameters(), amsgrad=True), {}, "`amsgrad`"),
        (torch.optim.SGD(model.parameters(), momentum=0.9, dampening=0.1), {}, "`dampening`"),
        ([sgd(model), sgd(model)], {}, "in two optimizers"),
        (used, {}, "state from earlier steps"),
        (sgd(model), {"state": {"loader": torch.utils.data.DataLoader([])}}, "StatefulDataLoader"),
        (sgd(model), {"rank": 2}, "did you mean 'ranks'"),
    ]:
        with (
            pytest.raises(troupe.RefusedError, match=words),
            troupe.Trainer(model, optimizer, **keywords),
        ):
            pass
    with pytest.raises(troupe.RefusedError, match="only inside `with"):
        troupe.Trainer(model, sgd(model)).step(points()[0])
    with troupe.Trainer(model, sgd(model), compute_loss=classify) as trainer:
        trainer.step(points()[0])
        with pytest.raises(troupe.RefusedError, match="keeps no average"):
            trainer.forward(points()[0][0], ema=True)
        model[3].bias.requires_grad = False
        with pytest.raises(troupe.RefusedError, match=r"'3\.bias' gets no gradient"):
            trainer.step(points()[0])


def test_a_trace_blames_a_slow_loader(tmp_path):
    model = mlp()
    with troupe.Trainer(
        model, sgd(model), compute_loss=classify, trace=tmp_path / "trace.json", trace_steps="2:4"
    ) as trainer:
        for batch in points(6):
            time.sleep(0.2)
            trainer.step(batch)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {event["args"]["step"] for event in events if "step" in event.get("args", {})} == {
        2,
        3,
        4,
    }
    assert "DataLoader" in subprocess.check_output(
        ["troupe", "trace", tmp_path / "trace.json"], text=True
    )
