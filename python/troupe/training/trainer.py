"""`troupe.Trainer`: a script keeps its model, optimiser, loader and loop, but has no ranks."""

import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, Self

import torch

from troupe import command, scratch
from troupe.data import FileName
from troupe.errors import RefusedError, TroupeError
from troupe.importing.call import named_outputs, unwrapped
from troupe.importing.emit import HALVES
from troupe.importing.graph import DTYPES, Value
from troupe.importing.meta import fill_unsaved_buffers
from troupe.importing.sizes import value_of
from troupe.importing.stored import Stored
from troupe.job import Plan
from troupe.settings import Message
from troupe.training import saving
from troupe.training.batches import Batch
from troupe.training.evaluation import evaluate_as_one
from troupe.training.metrics import Scalar
from troupe.training.optimizers import Optimizers
from troupe.training.programs import (
    Function,
    Traced,
    Traces,
    call_model,
    default_loss,
    loss_and_metrics,
)
from troupe.training.ranks import Ranks
from troupe.training.script_state import ScriptState
from troupe.training.session import Session, Work, placeholder
from troupe.training.variables import Variables
from troupe.weights import WeightFiles

PLAN_FLAGS = (
    "ranks",
    "device",
    "layout",
    "recompute",
    "recompute_cheap",
    "schedule",
    "pipeline_schedule",
    "chunks",
    "hardware",
    "memory_limit",
    "threads",
    "one_op_per_actor",
)


class Trainer:
    """Trains a model on ranks that stay up for a `with` block. docs/trainer.md is its manual.

    Args:
        model: any module. Several go in an `nn.ModuleDict`.
        optimizer: `torch.optim.SGD`, `Adam`, `AdamW` or `Muon`, or a list of them.
        compute_loss: takes the model and a batch. It gives a scalar, or that and a dict of scalars.
        weights: for a model on the meta device, a safetensors file, an index or a model's folder.
        state: objects with `state_dict` and `load_state_dict`, which checkpoints hold too.
        resume_from: a folder of checkpoints, for when `checkpoint_dir` has none.
        ema: the decay of a moving average of the weights.
        check: compares the first batch's gradients with PyTorch's.
        launcher: starts the ranks, as ["mpirun", "-n", "4"] does. Without it they are threads.
        pool: the folder of a running `troupe serve`, whose ranks to use.
        flags: of the command, such as `ranks`, `layout` and `device`.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
        *,
        compute_loss: Function | None = None,
        weights: FileName | None = None,
        precision: Literal["f32", "bf16", "tf32"] | None = None,
        checkpoint_dir: FileName | None = None,
        state: Mapping[str, Any] | None = None,
        resume_from: FileName | None = None,
        ema: float | None = None,
        clip_norm: float | None = None,
        micro_batches: int | None = None,
        zero: int | None = None,
        seed: int = 0,
        nondeterministic: bool = False,
        bf16_on_the_wire: bool = False,
        check: bool = True,
        launcher: Sequence[str] = (),
        pool: FileName | None = None,
        **flags: command.Flag,
    ) -> None:
        self._model = unwrapped(model)
        self._optimizers = Optimizers(optimizer)
        self._compute_loss = compute_loss or default_loss
        group_of = self._optimizers.group_of
        self._stored = Stored(
            {"": self._model}, {f"optimizer.{n}": each for n, each in enumerate(group_of)}
        )
        fill_unsaved_buffers(self._model, self._stored)
        self._traces = Traces(self._model, self._stored, group_of)
        files = WeightFiles.of(self._model, dict(self._stored.variables()), weights)
        self._variables = Variables(self._stored, group_of, files)
        self._state = ScriptState(
            state or {}, {"optimizer": self._optimizers, "variables": self._variables}
        )

        is_half = any(each.dtype in HALVES for each in self._stored.parameters.values())
        precision = precision or ("bf16" if is_half else "f32")
        if precision not in ("f32", "bf16", "tf32"):
            raise RefusedError(f'`precision` must be "f32", "bf16" or "tf32", not {precision!r}')
        if pool is not None and launcher:
            raise RefusedError("give `launcher` or `pool`, not both")
        self._job = {"seed": seed, "nondeterministic": nondeterministic}
        self._train: Message = {
            "precision": precision.upper(),
            "clip_norm": clip_norm,
            "micro_batches": micro_batches,
            "zero": zero,
            "bf16_on_the_wire": bf16_on_the_wire or None,
            "average": None if ema is None else {"decay": ema},
            "two_pass": True,
            "sgd": {},  # For the variables in no group, of which none is trained.
        }
        self._flags = flags | {
            "checkpoint_dir": _absolute(checkpoint_dir),
            "pool": pool,
            "load": files.source if files else None,
        }
        self._launcher, self._resume_from, self._is_unchecked = launcher, resume_from, check
        self._open: Session | None = None
        self._cleanup = ExitStack()
        self.steps = 0  # That are done or queued, in earlier runs too.

    def __enter__(self) -> Self:
        if self._open or self.steps:
            raise RefusedError(
                "a Trainer has one `with` block; go on in a new one, with `checkpoint_dir`"
            )
        self._variables.require_values()
        with ExitStack() as cleanup:
            cleanup.enter_context(scratch.deferring_termination())
            ranks = Ranks(self._flags, self._launcher)
            cleanup.callback(ranks.close)
            newest = ranks.connect(_absolute(self._resume_from) or "")
            if "steps" in newest and not newest.get("script_state"):
                raise RefusedError("the checkpoint is of `troupe run`, and not of a Trainer")
            self._state.begin(newest.get("script_state"))
            self.steps = int(newest.get("steps", 0))
            self._open, self._cleanup = Session(ranks, self._variables), cleanup.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        session = self._session
        try:
            with self._cleanup:
                session.wait_for_all()
                if not session.ranks.failure:
                    self._hand_back(session, error)
                if error is None:
                    session.settle()
                    if session.ranks.failure:
                        raise session.ranks.failure
        finally:
            self._open = None

    def _hand_back(self, session: Session, error: BaseException | None) -> None:
        if self._flags["checkpoint_dir"] and session.has_stepped:
            state = (
                self._state.now(complete=True)
                if error is None
                else self._state.after_interruption()
            )
            session.check_later(session.ranks.request({"checkpoint": {}, "script_state": state}))
        # A resume that was refused would only be refused again.
        has_news = session.allocated or (self.steps and error is None)
        if has_news and not isinstance(error, scratch.Terminated):
            own = {name: each for name, each in self._stored.variables() if not each.is_meta}
            self._variables.read(self._ready().ranks, own, average=False)

    @property
    def _session(self) -> Session:
        if self._open is None:
            raise RefusedError("the ranks are up only inside `with trainer:`")
        return self._open

    def step(self, batch: Any) -> dict[str, Scalar]:
        """Queues forward, backward and update. Reading one of the results waits for them."""
        session, variables = self._session, self._variables
        session.notice_failures()
        batch = Batch.of(batch)
        groups = self._optimizers.present()
        traced, work = self._training(batch, groups)
        if self._is_unchecked:
            self._traces.check(traced, batch)
            self._is_unchecked = False
        if not session.has_stepped and session.allocated is not work:
            session.allocate(work, batch.tensors)
        trace = traced.program.traces[0]
        counts = Counter(
            {
                name: count * (self._train["micro_batches"] or 1)
                for name, count in trace.counts.items()
            }
        )

        def undo() -> None:
            self.steps -= 1
            variables.counts -= counts

        variables.trained = traced.trained
        variables.running.update(
            each.attributes["name"] for effect in trace.effects for each in effect.inputs[3:]
        )
        variables.counts += counts
        self.steps += 1
        try:
            state = self._state.at_step() if self._flags["checkpoint_dir"] else None
            future = session.run(work, batch.tensors, {"group": groups}, script_state=state)
        except BaseException:
            undo()
            raise
        session.check_later(future, undo)
        self._optimizers.note_step()

        def read(field: str, index: int | None = None) -> float:
            session.settle(future)
            value = future.result().header.get(field, 0)
            return float(value if index is None else value[index])

        metrics = {
            name: Scalar(partial(read, "metric", index))
            for index, name in enumerate(traced.outputs)
        }
        return metrics | (
            {"grad_norm": Scalar(partial(read, "gradient_norm"))}
            if self._train["clip_norm"]
            else {}
        )

    def forward(
        self, batch: Any, *, ema: bool = False, function: Function = call_model
    ) -> dict[str, torch.Tensor]:
        """What `function(model, batch)` returns in eval mode, with the present weights."""
        self._session.settle()
        batch = Batch.of(batch)
        traced = self._traces.find(function, named_outputs, batch, trains=False)
        if not traced.outputs:
            raise RefusedError("the model returns no tensor")
        values = self._compute(traced, list(traced.outputs.values()), batch, ema=ema)
        return dict(zip(traced.outputs, values, strict=True))

    def evaluate(self, batches: Iterable[Any], *, ema: bool = False) -> dict[str, float]:
        """The loss and the reported scalars in eval mode, as if all the batches were one."""
        self._session.settle()
        if isinstance(batches, Mapping):
            raise RefusedError("`evaluate` takes an iterable of batches; put one batch in a list")
        find = partial(self._traces.find, self._compute_loss, loss_and_metrics, trains=False)
        tolerance = 1e-4 if self._train["precision"] == "F32" else 1e-2
        return evaluate_as_one(batches, find, partial(self._compute, ema=ema), tolerance)

    def checkpoint(self, folder: FileName | None = None) -> None:
        """Writes one in the background, or at once if it is to go in another folder."""
        session = self._session
        if folder is None and not self._flags["checkpoint_dir"]:
            raise RefusedError("a checkpoint needs the Trainer's `checkpoint_dir`")
        if folder is None and not session.has_stepped:
            return
        state = self._state.now(complete=False)
        request = {"checkpoint": {"folder": _absolute(folder)}, "script_state": state}
        future = self._ready().ranks.request(request)
        if folder is None:
            session.check_later(future)
        else:
            future.result()

    def load_into(self, model: torch.nn.Module, *, ema: bool = False) -> None:
        """Copies the present weights and buffers into the model, a part of it, or one like it."""
        self._session.settle()
        targets = self._matched(unwrapped(model).state_dict(keep_vars=True))
        if on_meta := [name for name, each in targets if each.is_meta]:
            raise RefusedError(
                f"the model's '{on_meta[0]}' is on the meta device, and can hold no value"
            )
        first = dict(reversed(targets))
        self._ready().pass_on_edits()
        self._variables.read(self._ready().ranks, first, average=self._average(ema))
        for name, target in targets:
            if target is not first[name]:  # The model lacks a tie.
                target.detach().copy_(first[name].detach())
        self._variables.note_versions()

    def state_dict(self, *, ema: bool = False) -> dict[str, torch.Tensor]:
        """A copy of the model's, with the present values."""
        self._session.settle()
        return self._fetch(self._model.state_dict(keep_vars=True), ema=ema)

    def load_state_dict(self, state: Mapping[str, torch.Tensor]) -> None:
        """Replaces some or all of the ranks' weights. The optimiser's state stays."""
        own = self._variables.own()
        self._ready().replace({name: each for name, each in self._matched(state) if name in own})

    def save_pretrained(
        self,
        folder: FileName,
        *,
        ema: bool = False,
        model: torch.nn.Module | None = None,
        max_shard_bytes: int = 1 << 30,
    ) -> None:
        """Writes what `from_pretrained` reads. Of a ModuleDict, by default the trained model."""
        self._session.settle()
        self._ready()
        own = self._variables.own()
        changing = {own[name] for name in self._variables.changing()}
        if model is None and isinstance(self._model, torch.nn.ModuleDict):
            trained = [
                each
                for each in self._model.values()
                if any(x in self._optimizers.group_of for x in each.parameters())
            ]
            model = trained[0] if len(trained) == 1 else None
        fetch = partial(self._fetch, ema=ema)
        saving.save_pretrained(
            self._model if model is None else model, Path(folder), fetch, changing, max_shard_bytes
        )

    def plan(self, batch: Any) -> Plan:
        """Memory, collectives and modelled time of a step. It needs no ranks and no weights."""
        batch = Batch.of(batch)
        traced, work = self._training(batch)
        inputs = [each | {"shape": batch.shapes[each["name"]]} for each in work.job["input"]]
        job = work.job | {"input": inputs, "variable": self._variables.messages(traced.trained)}
        return Plan.of(
            job, {name: each for name, each in self._flags.items() if name in PLAN_FLAGS}
        )

    def _training(self, batch: Batch, present: Sequence[Message] = ()) -> tuple[Traced, Work]:
        traced = self._traces.find(self._compute_loss, loss_and_metrics, batch, trains=True)
        if not traced.trained:
            raise RefusedError("the loss depends on none of the optimizer's parameters")
        if (earlier := self._variables.trained) and (differing := earlier ^ traced.trained):
            name = min(differing)
            raise RefusedError(
                f"'{name}' gets {'no' if name in earlier else 'a'} gradient from this batch, "
                "unlike in the earlier steps. A Trainer trains one set of parameters"
            )
        groups = self._optimizers.for_plans(present)
        if (key := repr(groups)) not in traced.derived:
            job, (loss, *metrics) = traced.job(list(traced.outputs.values()))
            train = self._train | {"loss": loss, "metric": metrics, "group": groups}
            traced.derived[key] = Work(self._job | job | {"train": train}, traced.trained)
        return traced, traced.derived[key]

    def _ready(self, batch: Batch | None = None) -> Session:
        """Makes sure that the ranks have the variables, also before the first step."""
        session = self._session
        if session.has_stepped or (session.allocated and self._variables.are_on_ranks()):
            return session
        with suppress(TroupeError), warnings.catch_warnings(action="ignore"):
            if batch:  # The layout of a real step suits the model, if this batch has a loss.
                session.allocate(self._training(batch)[1], batch.tensors)
                return session
        trained = self._variables.trained or self._variables.optimized()
        train = self._train | {"group": self._optimizers.for_plans()}
        work = placeholder(self._variables, trained, train)
        work.job |= self._job
        session.allocate(work, {"troupe/x": torch.zeros(1)})
        return session

    def _compute(
        self, traced: Traced, roots: Sequence[Value], batch: Batch, *, ema: bool
    ) -> list[torch.Tensor]:
        average = self._average(ema)
        session = self._ready(batch)
        if (key := tuple(roots)) not in traced.derived:
            job, names = traced.job(roots)
            train = self._train | {"group": self._optimizers.for_plans()}
            traced.derived[key] = Work(self._job | job | {"output": names, "train": train}, None)
        work = traced.derived[key]
        sizes = traced.program.sizes_for(batch.shapes) or {}
        outputs = {
            name: torch.empty(
                [value_of(size, sizes) for size in root.shape], dtype=DTYPES[root.dtype]
            )
            for name, root in zip(work.job["output"], roots, strict=True)
        }
        session.run(work, batch.tensors, {"average": average}).result().fill(outputs)
        return [outputs[name] for name in work.job["output"]]

    def _average(self, ema: bool) -> bool:
        if ema and self._train["average"] is None:
            raise RefusedError("the Trainer keeps no average; give it a decay as `ema`")
        return ema and self.steps > 0  # The first update starts it.

    def _matched(self, tensors: Mapping[str, torch.Tensor]) -> list[tuple[str, torch.Tensor]]:
        """Each tensor with its variable's name: by identity if it is the model's, else by name."""
        own = dict(self._stored.variables())
        roots = {name: names[0] for names in self._stored.names.values() for name in names}
        matched = []
        for name, tensor in tensors.items():
            root = (
                self._stored.names[tensor][0] if tensor in self._stored.names else roots.get(name)
            )
            if root not in own or own[root].shape != tensor.shape:
                raise RefusedError(
                    f"the Trainer's model has no '{name}' of shape {list(tensor.shape)}"
                )
            matched.append((root, tensor))
        return matched

    def _fetch(self, tensors: Mapping[str, torch.Tensor], *, ema: bool) -> dict[str, torch.Tensor]:
        matched = self._matched(tensors)
        copies = {root: torch.empty(each.shape, dtype=each.dtype) for root, each in matched}
        self._variables.read(self._ready().ranks, copies, average=self._average(ema))
        return {name: copies[root] for name, (root, _) in zip(tensors, matched, strict=True)}


def _absolute(path: FileName | None) -> str | None:
    """The ranks may have another working folder."""
    return None if path is None else str(Path(path).expanduser().absolute())
