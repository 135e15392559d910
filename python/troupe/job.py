"""An imported model, and the ways to run it."""

import dataclasses
import json
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from troupe import command, scratch
from troupe.data import FileName, Source, by_name, write
from troupe.errors import RefusedError
from troupe.model import Model
from troupe.result import Result
from troupe.settings import Group, Message, Optimizer, Settings

JOB = "job.json"
WEIGHTS = "weights.safetensors"


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    text: str  # As `troupe plan` prints it.
    report: dict[str, Any]  # As with --json.

    def __repr__(self) -> str:
        return self.text


class Job:
    """A model with the weights that it had when it was imported. Running it does not change it.

    `data` is an array, a tensor, a file or `Tokens` for each input, by name or as a tuple; without
    it the example serves. Other keywords are fields of `troupe.settings.Settings`, or else flags of
    the command, such as `ranks`, `layout`, `device` and `checkpoint_dir`.
    """

    def __init__(self, model: Model) -> None:
        self.model = model

    def train(self, data: Any = None, *, launcher: Sequence[str] = (), **keywords: Any) -> Result:
        """Ranks are threads, unless `launcher` starts them, as ["mpirun", "-n", "4"] does."""
        if self.model.loss is None:
            raise RefusedError("the job has no loss: give from_torch the labels, or `loss=`")
        settings, flags = _split(keywords)
        with scratch.folder() as folder:
            self._write(folder, data, settings)
            files = {"metrics": folder / "metrics", "save": folder / "end"} | flags
            if settings.average_decay is not None:
                files.setdefault("save_average", folder / "average")
            command.run(["run", str(folder)], files, launcher=launcher, show=True)
            lines = Path(files["metrics"]).read_text().splitlines()
            weights = _read(files["save"], self.model.changing)
            with safe_open(files["save"], framework="pt") as file:
                metadata = file.metadata() or {}
            average_file = files.get("save_average")
            average = _read(average_file, self.model.changing) if average_file else None
        metrics = [json.loads(line) for line in lines]
        batches = max((line["step"] for line in metrics), default=0) * (settings.micro_batches or 1)
        counters = {name: count + batches for name, count in self.model.counters.items()}
        average = None if average is None else average | counters
        return Result(metrics, weights | counters, average, metadata)

    def forward(self, data: Any = None, **flags: command.Flag) -> dict[str, torch.Tensor]:
        """The model's outputs and the loss for all rows as one batch, as in `eval()` mode."""
        with scratch.folder() as folder:
            self._write(folder, data, None)
            command.run(["run", str(folder)], {"outputs": folder / "outputs", **flags})
            values = _read(folder / "outputs", list(self.model.outputs.values()))
        return {name: values[tensor] for name, tensor in self.model.outputs.items()}

    def plan(self, **keywords: Any) -> Plan:
        """Memory, collectives and modelled time. Needs no data and no device."""
        settings, flags = _split(keywords)
        settings = dataclasses.replace(settings, steps=settings.steps or 1, evaluation_data=None)
        sources = {entry["name"]: Source([]) for entry in self.model.inputs}
        with scratch.folder() as folder:
            _write_json(folder / JOB, self._message(sources, {}, settings))
            text = command.run(["plan", str(folder)], flags)
            return Plan(
                text, json.loads(command.run(["plan", str(folder)], flags | {"json": True}))
            )

    def save(self, folder: FileName, data: Any = None, **keywords: Any) -> None:
        """Writes a folder for `mpirun troupe run FOLDER`, which needs no Python."""
        settings, flags = _split(keywords)
        if flags:
            raise RefusedError(f"a job does not hold {list(flags)}; give flags to `troupe run`")
        target = Path(folder)
        target.mkdir(parents=True, exist_ok=True)
        # Beside the target, so that a refusal or a full disk leaves an earlier job there whole.
        with tempfile.TemporaryDirectory(dir=target) as draft:
            self._write(Path(draft), data, settings)
            for name in sorted(os.listdir(draft), key=JOB.__eq__):
                shutil.move(Path(draft, name), target / name)

    def _write(self, folder: Path, data: Any, settings: Settings | None) -> None:
        sources = self._write_data(folder, "data", self.model.examples if data is None else data)
        held_out = {}
        if settings and settings.evaluation_data is not None:
            held_out = self._write_data(folder, "held-out", settings.evaluation_data)
        _write_json(folder / JOB, self._message(sources, held_out, settings))
        save_file(self.model.weights, folder / WEIGHTS)

    def _write_data(self, folder: Path, stem: str, data: Any) -> dict[str, Source]:
        named = by_name(data, list(self.model.examples))
        sources = {}
        for number, entry in enumerate(self.model.inputs):
            name = entry["name"]
            if name not in named:
                raise RefusedError(f"the {stem} lacks the input '{name}'")
            sources[name] = write(
                name, named[name], entry["shape"], folder / f"{stem}-{number}.npy"
            )
        rows = {name: source.rows for name, source in sources.items() if source.rows}
        if len(set(rows.values())) > 1:
            raise RefusedError(f"the inputs of the {stem} need equally many rows, but have {rows}")
        return sources

    def _message(
        self,
        sources: Mapping[str, Source],
        held_out: Mapping[str, Source],
        settings: Settings | None,
    ) -> Message:
        """With no settings, a job that runs forward on all rows."""
        model = self.model
        rows = min((source.rows for source in sources.values() if source.rows), default=None)
        batch = (settings.batch_size if settings else rows) or len(
            next(iter(model.examples.values()))
        )
        inputs = []
        for entry in model.inputs:
            source = sources[entry["name"]]
            files = {
                "shape": [batch, *entry["shape"]],
                "file": source.files,
                "tokens": source.tokens,
            }
            if held_out:
                files["evaluation_file"] = held_out[entry["name"]].files
            inputs.append(entry | files)
        job = {"name": model.name, "input": inputs, "variable": model.variables, "op": model.ops}
        if settings is None or model.loss is None:
            return job | {"output": list(dict.fromkeys(model.outputs.values()))}

        if settings.steps is None and rows is None:
            raise RefusedError("give `steps`, since the data is in files")
        train = {
            "loss": model.loss,
            "steps": max(1, (rows or 0) // batch) if settings.steps is None else settings.steps,
            "schedule": settings.schedule.message(),
            "precision": settings.precision.upper(),
            **_optimizer(settings.optimizer),
        }
        if settings.groups:
            train["group"] = [_group(*numbered) for numbered in enumerate(settings.groups)]
        if settings.average_decay is not None:
            train["average"] = {"decay": settings.average_decay}
        for name in ("clip_norm", "shuffle", "micro_batches", "zero"):
            train[name] = getattr(settings, name)
        return job | {
            "seed": settings.seed,
            "nondeterministic": settings.nondeterministic,
            "variable": _with_overrides(model.variables, settings),
            "train": train,
            "evaluation": {"every": settings.evaluate_every} if held_out else None,
        }


def _optimizer(optimizer: Optimizer) -> Message:
    if not hasattr(optimizer, "message"):
        kinds = "troupe.AdamW or troupe.Adam, troupe.SGD or troupe.Muon"
        raise RefusedError(f"the optimizer must be {kinds}, not {type(optimizer)}")
    return optimizer.message()


def _group(number: int, group: Group) -> Message:
    schedule = group.schedule.message() if group.schedule else None
    return {"name": str(number), "schedule": schedule, **_optimizer(group.optimizer)}


def _split(keywords: Mapping[str, Any]) -> tuple[Settings, dict[str, Any]]:
    names = {field.name for field in dataclasses.fields(Settings)}
    settings = Settings(**{name: value for name, value in keywords.items() if name in names})
    return settings, {name: value for name, value in keywords.items() if name not in names}


def _with_overrides(variables: Sequence[Message], settings: Settings) -> list[Message]:
    by_root = {variable["name"]: dict(variable) for variable in variables}

    def roots(keyword: str, pattern: str) -> list[Message]:
        matches = [variable for variable in variables if fnmatchcase(variable["name"], pattern)]
        if not matches:
            raise RefusedError(f"{keyword}: no parameter's name matches '{pattern}'")
        return [by_root[variable.get("tied_to", variable["name"])] for variable in matches]

    for pattern, fields in settings.per_parameter.items():
        for root in roots("per_parameter", pattern):
            root.update(fields)
    for number, group in enumerate(settings.groups):
        patterns = [group.parameters] if isinstance(group.parameters, str) else group.parameters
        for root in (root for pattern in patterns for root in roots("groups", pattern)):
            if root.setdefault("group", str(number)) != str(number):
                raise RefusedError(f"'{root['name']}' is in groups {root['group']} and {number}")
    return list(by_root.values())


def _write_json(path: Path, job: Message) -> None:
    """An op to a line, so that a refusal's line number points at one."""

    def lines(value: Any) -> str:
        if not isinstance(value, list):
            return json.dumps(value)
        return "[" + ",".join(f"\n  {json.dumps(entry)}" for entry in value) + "]"

    fields = [f'"{name}": {lines(value)}' for name, value in job.items()]
    path.write_text("{" + ",\n".join(fields) + "}\n")


def _read(path: FileName, names: Sequence[str]) -> dict[str, torch.Tensor]:
    with safe_open(path, framework="pt") as file:
        return {name: file.get_tensor(name).clone() for name in names}
