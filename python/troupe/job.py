"""An imported model, and the ways to run it."""

import dataclasses
import json
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from troupe import command, scratch, weights
from troupe.data import FileName, Source, by_name, linked_into, write
from troupe.errors import RefusedError
from troupe.model import Mode, Model
from troupe.result import Result
from troupe.settings import Group, Message, Optimizer, Settings
from troupe.snapshot import snapshot

JOB = "job.json"
Sources = Mapping[str, Source]
Shapes = Mapping[str, Sequence[int]]


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    text: str  # As `troupe plan` prints it.
    report: dict[str, Any]  # As with --json.

    def __repr__(self) -> str:
        return self.text

    @staticmethod
    def of(job: Message, flags: Mapping[str, command.Flag]) -> "Plan":
        with scratch.folder() as folder:
            _write_json(folder / JOB, job)
            text = command.run(["plan", str(folder)], flags)
            return Plan(
                text, json.loads(command.run(["plan", str(folder)], {**flags, "json": True}))
            )


class Job:
    """A model with the weights that it had when it was imported. Running it does not change it.

    `data` is an array, a tensor, a file or `Tokens` for each input, by name or as a tuple; without
    it the example serves. Other keywords are fields of `troupe.settings.Settings`, or else flags of
    the command, such as `ranks`, `layout`, `device` and `checkpoint_dir`.
    """

    def __init__(
        self, model: Model, variants: Callable[[Mode, Shapes], Model] | None = None
    ) -> None:
        """`variants` gives the model for a mode and for inputs of some shapes."""
        self.model = model
        self._variants = variants or (lambda *_: self.model)
        self._has_trained = False

    def train(self, data: Any = None, *, launcher: Sequence[str] = (), **keywords: Any) -> Result:
        """Ranks are threads, unless `launcher` starts them, as ["mpirun", "-n", "4"] does."""
        if self.model.loss is None:
            raise RefusedError("the job has no loss: give from_torch the labels, or `loss=`")
        settings, flags = _split(keywords)
        if flags.keys().isdisjoint(("checkpoint_dir", "load")):
            self._warn_if_trained("train")
        with scratch.folder() as folder:
            model = self._write(folder, data, settings)
            result = _train(
                folder, model, settings, flags, launcher=launcher, show=True, stops_cleanly=True
            )
        self._has_trained = True
        return result

    def step(
        self, tensors: Mapping[str, str], **keywords: Any
    ) -> tuple[Result, dict[str, torch.Tensor]]:
        """One quiet training step on the example. Also returns these tensors of the job, by key."""
        settings, flags = _split(keywords)
        with scratch.folder() as folder:
            model = self._write(folder, None, settings, list(tensors.values()))
            result = _train(folder, model, settings, flags | {"outputs": folder / "outputs"})
            values = _read(folder / "outputs", list(tensors.values()))
        return result, {name: values[tensor] for name, tensor in tensors.items()}

    def forward(self, data: Any = None, **flags: command.Flag) -> dict[str, torch.Tensor]:
        """The model's outputs and the loss for all rows as one batch, as in `eval()` mode."""
        if "load" not in flags:
            self._warn_if_trained("forward")
        with scratch.folder() as folder:
            model = self._write(folder, data, None)
            command.run(["run", str(folder)], {"outputs": folder / "outputs", **flags})
            values = _read(folder / "outputs", list(model.outputs.values()))
        return {name: values[tensor] for name, tensor in model.outputs.items()}

    def plan(self, *, sizes: Mapping[str, int] | None = None, **keywords: Any) -> Plan:
        """Memory, collectives and modelled time. Needs no data and no device.

        `sizes` replace the example's named sizes, as {"time": 8192} does.
        """
        settings, flags = _split(keywords)
        settings = dataclasses.replace(settings, steps=settings.steps or 1, evaluation_data=None)
        shapes = {name: list(each.shape) for name, each in self.model.examples.items()}
        names = {entry["name"]: entry.get("axis_names", []) for entry in self.model.inputs}
        if unknown := set(sizes or ()) - {
            label for labels in names.values() for label in labels[1:]
        }:
            raise RefusedError(
                f"the job has no size '{min(unknown)}'; its inputs' axes are {names}"
            )
        for name, labels in names.items():
            for axis, label in enumerate(labels):
                shapes[name][axis] = (sizes or {}).get(label, shapes[name][axis])
        sources = {name: Source([], tuple(shape)) for name, shape in shapes.items()}
        return Plan.of(self._message(sources, {}, settings)[1], flags)

    def save(self, folder: FileName, data: Any = None, **keywords: Any) -> None:
        """Writes a folder for `mpirun troupe run FOLDER`, which needs no Python."""
        settings, flags = _split(keywords)
        if flags:
            raise RefusedError(f"a job does not hold {list(flags)}; give flags to `troupe run`")
        target = Path(folder)
        target.mkdir(parents=True, exist_ok=True)
        # Beside the target, so that a refusal or a full disk leaves an earlier job there whole.
        with tempfile.TemporaryDirectory(dir=target) as draft:
            self._write(Path(draft), data, settings, links_data=True)
            if not Path(draft, weights.WEIGHTS).exists():  # It would be loaded before the index.
                Path(target, weights.WEIGHTS).unlink(missing_ok=True)
            for name in sorted(os.listdir(draft), key=JOB.__eq__):
                shutil.move(Path(draft, name), target / name)

    def _warn_if_trained(self, method: str) -> None:
        if self._has_trained:
            warnings.warn(
                f"Job.{method} starts from the weights of the import, and not from those of the "
                "last Job.train. To train and evaluate in a loop, use troupe.Trainer",
                stacklevel=3,
            )

    def _write(
        self,
        folder: Path,
        data: Any,
        settings: Settings | None,
        outputs: Sequence[str] = (),
        *,
        links_data: bool = False,
    ) -> Model:
        def sources_of(stem: str, data: Any) -> Sources:
            named = by_name(data, list(self.model.examples))
            if missing := [
                entry["name"] for entry in self.model.inputs if entry["name"] not in named
            ]:
                raise RefusedError(f"the {stem} lacks the input '{missing[0]}'")
            sources = {}
            for number, name in enumerate(each for each in self.model.examples if each in named):
                source = write(name, named[name], folder / f"{stem}-{number}.npy")
                sources[name] = (
                    linked_into(folder, f"{stem}-{number}", source) if links_data else source
                )
            rows = {name: source.shape[0] for name, source in sources.items() if source.shape}
            if len(set(rows.values())) > 1:
                raise RefusedError(
                    f"the inputs of the {stem} need equally many rows, but have {rows}"
                )
            return sources

        sources = sources_of("data", self.model.examples if data is None else data)
        held_out: Sources = {}
        if settings and settings.evaluation_data is not None:
            held_out = sources_of("held-out", settings.evaluation_data)
        model, job = self._message(sources, held_out, settings)
        _write_json(
            folder / JOB, job | ({"output": list(dict.fromkeys(outputs))} if outputs else {})
        )
        # Writing a tensor would part it from the one that it shares memory with.
        weights.write(
            folder, snapshot(model.weights) if not outputs else model.weights, model.files
        )
        return model

    def _message(
        self, sources: Sources, held_out: Sources, settings: Settings | None
    ) -> tuple[Model, Message]:
        """With no settings, a job that runs forward on all rows."""
        examples = self.model.examples
        rows = min((source.shape[0] for source in sources.values() if source.shape), default=None)
        batch = (settings.batch_size if settings else rows) or len(next(iter(examples.values())))
        shapes = {}
        for name, example in examples.items():
            shapes[name] = [
                batch,
                *((name in sources and sources[name].shape) or example.shape)[1:],
            ]
            if (other := name in held_out and held_out[name].shape) and list(other[1:]) != shapes[
                name
            ][1:]:
                raise RefusedError(
                    f"the held-out '{name}' has rows of shape {list(other[1:])}, but the data's "
                    f"are {shapes[name][1:]}. Pad them to one length"
                )
        trains = settings is not None and self.model.loss is not None
        mode = Mode.TRAIN_AND_EVALUATE if held_out else Mode.TRAIN
        try:
            model = self._variants(mode if trains else Mode.FORWARD, shapes)
        except RefusedError as error:
            raise type(error)(f"for a batch of shapes {shapes}: {error}") from error.__cause__

        inputs = []
        for entry in model.inputs:
            if (source := sources.get(name := entry["name"])) is None:
                raise RefusedError(f"the data lacks the input '{name}'")
            files = {"shape": shapes[name], "file": source.files, "tokens": source.tokens}
            if held_out:
                files["evaluation_file"] = held_out[name].files
            inputs.append(entry | files)
        variables = model.files.with_aliases(model.variables) if model.files else model.variables
        job = {"name": model.name, "input": inputs, "variable": variables, "op": model.ops}
        job["size_condition"] = model.conditions
        if settings is None or not trains:
            return model, job | {"output": list(dict.fromkeys(model.outputs.values()))}

        if settings.steps is None and rows is None:
            raise RefusedError("give `steps`, since the data is in files")
        train = {
            "loss": model.loss,
            "steps": max(1, (rows or 0) // batch) if settings.steps is None else settings.steps,
            "schedule": settings.schedule.message(),
            "precision": settings.precision.upper(),
            "two_pass": True,
            **_optimizer(settings.optimizer),
        }
        if settings.bf16_on_the_wire:
            train["bf16_on_the_wire"] = True
        if settings.groups:
            train["group"] = [_group(*numbered) for numbered in enumerate(settings.groups)]
        if settings.average_decay is not None:
            train["average"] = {"decay": settings.average_decay}
        for name in ("clip_norm", "shuffle", "micro_batches", "zero"):
            train[name] = getattr(settings, name)
        return model, job | {
            "seed": settings.seed,
            "nondeterministic": settings.nondeterministic,
            "variable": _with_overrides(variables, settings),
            "train": train,
            "evaluation": {"every": settings.evaluate_every} if held_out else None,
        }


def _train(
    folder: Path, model: Model, settings: Settings, flags: Mapping[str, Any], **how: Any
) -> Result:
    files = {"metrics": folder / "metrics", "save": folder / "end", **flags}
    if settings.average_decay is not None:
        files.setdefault("save_average", folder / "average")
    command.run(["run", str(folder)], files, **how)
    metrics = [json.loads(line) for line in Path(files["metrics"]).read_text().splitlines()]
    with safe_open(files["save"], framework="pt") as file:
        metadata = file.metadata() or {}
    batches = max((line["step"] for line in metrics), default=0) * (settings.micro_batches or 1)
    counters = {
        name: count + batches * model.counted.get(name, 1)
        for name, count in model.counters.items()
        if not count.is_meta
    }
    average_file = files.get("save_average")
    average = _read(average_file, model.changing) | counters if average_file else None
    trained = _read(files["save"], model.changing) | counters
    return Result(metrics, trained, average, metadata, model.saved_names)


def _optimizer(optimizer: Optimizer) -> Message:
    if not hasattr(optimizer, "message"):
        kinds = "troupe.AdamW or troupe.Adam, troupe.SGD or troupe.Muon"
        raise RefusedError(f"the optimizer must be {kinds}, not {type(optimizer)}")
    return optimizer.message()


def _group(number: int, group: Group) -> Message:
    schedule = group.schedule.message() if group.schedule else None
    return {"name": str(number), "schedule": schedule, **_optimizer(group.optimizer)}


def _split(keywords: Mapping[str, Any]) -> tuple[Settings, dict[str, Any]]:
    if isinstance(keywords.get("schedule"), str):
        raise RefusedError("`schedule` is the learning rate's; a pipeline's is `pipeline_schedule`")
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
