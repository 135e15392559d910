"""Keeps the ranks' variables and programs in step with a script, and reports what they refuse."""

import itertools
import json
import warnings
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass

import torch

from troupe.errors import RefusedError
from troupe.settings import Message
from troupe.training.line import Box, Reply
from troupe.training.ranks import Ranks
from troupe.training.variables import Variables

Tensors = Mapping[str, torch.Tensor]


@dataclass(eq=False)
class Work:
    """A job without its variables."""

    job: Message
    trained: Collection[str] | None  # None for one that only gives outputs.
    number: int | None = None  # By which the ranks know it.
    allocation: int = 0  # That it was defined for.

    def boxes(self, tensors: Tensors) -> list[Box]:
        return [
            Box(each["name"], each["dtype"], tensors[each["name"]]) for each in self.job["input"]
        ]


def placeholder(variables: Variables, trained: Collection[str], train: Message) -> Work:
    """Trains the same variables as a real step would, so that it has the same optimiser state."""
    ops: list[Message] = [{"input": ["troupe/x"], "output": ["troupe/0"], "sum": {"axes": [0]}}]
    for number, name in enumerate(each for each in variables.own() if each in trained):
        flat, total = f"troupe/flat{number}", f"troupe/sum{number}"
        axes = list(range(variables.stored.parameters[name].dim()))
        ops.append({"input": [name, "troupe/0"], "output": [flat], "mul": {}})
        ops.append(
            {"input": [flat], "output": [total]}
            | ({"sum": {"axes": axes}} if axes else {"identity": {}})
        )
        ops.append(
            {"input": [f"troupe/{number}", total], "output": [f"troupe/{number + 1}"], "add": {}}
        )
    job = {"input": [{"name": "troupe/x", "dtype": "F32"}], "op": ops}
    return Work(
        job | {"train": train | {"loss": ops[-1]["output"][0], "micro_batches": 1}}, trained
    )


class Session:
    """Until the first step the layout is provisional, since it should suit that step."""

    def __init__(self, ranks: Ranks, variables: Variables) -> None:
        self.ranks, self._variables = ranks, variables
        self.has_stepped = False
        self.allocated: Work | None = None
        self._allocations = 0
        self._numbers = itertools.count(1)
        self._replaced: dict[str, torch.Tensor] = {}  # Since the start, until the first step.
        self._unchecked: deque[tuple[Future[Reply], Callable[[], None]]] = deque()
        self._unreported: BaseException | None = None

    def allocate(self, work: Work, tensors: Tensors) -> None:
        self.allocated = None
        self._allocations += 1
        self._variables.require_values()
        boxes = [
            {"name": x.name, "dtype": x.dtype, "shape": list(x.values.shape)}
            for x in work.boxes(tensors)
        ]
        self.ranks.request(
            {"allocate": self._define(work, work.trained or ()), "tensor": boxes}
        ).result()
        self._variables.upload(self.ranks, work.trained or ())
        self.ranks.request({"restore": True}).result()
        self._variables.write(self.ranks, self._replaced)
        self.allocated = work

    def _define(self, work: Work, trained: Collection[str]) -> int:
        if work.number is None or work.allocation != self._allocations:
            number = next(self._numbers)
            job = json.dumps(work.job | {"variable": self._variables.messages(trained)})
            self.ranks.request(
                {"define": {"program": number, "job": job, "trains": work.trained is not None}}
            ).result()
            work.number, work.allocation = number, self._allocations
        return work.number

    def run(self, work: Work, tensors: Tensors, run: Message, **request: object) -> Future[Reply]:
        assert self.allocated and self.allocated.trained is not None
        if work.number is None and not self._variables.are_on_ranks():
            raise RefusedError(
                "this reads a large tensor that the first step did not; register it as a buffer "
                "of the model"
            )
        self.pass_on_edits()
        program = self._define(work, self.allocated.trained)
        future = self.ranks.request(
            {"run": run | {"program": program}, **request}, work.boxes(tensors)
        )
        if work.trained is not None:
            self.has_stepped = True
            self._replaced = {}
        return future

    def replace(self, tensors: Tensors) -> None:
        self._variables.replace(self.ranks, tensors)
        if not self.has_stepped:
            self._replaced |= {name: each.detach().clone() for name, each in tensors.items()}

    def pass_on_edits(self) -> None:
        edited = self._variables.edited()
        changing = self._variables.changing() if edited else set()
        if stale := [name for name in edited if name in changing]:
            warnings.warn(
                f"the script has changed its '{stale[0]}', but the ranks have the present weights "
                "and do not see that. Use trainer.load_state_dict",
                stacklevel=4,
            )
        self._variables.write(
            self.ranks, {name: each for name, each in edited.items() if name not in changing}
        )

    def check_later(self, future: Future[Reply], undo: Callable[[], None] = lambda: None) -> None:
        """`undo` is called if the request turns out to have failed."""
        self._unchecked.append((future, undo))

    def notice_failures(self) -> None:
        """Does not wait. It raises only if the ranks are lost, since the caller's batch is good."""
        for error in self._failures([]):
            if error is self.ranks.failure:
                raise error
            warnings.warn(
                f"an earlier request failed, and the next read will raise: {error}", stacklevel=3
            )

    def wait_for_all(self) -> None:
        """Keeps any error for `settle`."""
        self._failures([future for future, _ in self._unchecked])

    def settle(self, through: Future[Reply] | None = None) -> None:
        """Waits for one request, or for all, and raises the first error that was not yet raised."""
        self._failures([through] if through else [future for future, _ in self._unchecked])
        error, self._unreported = self._unreported, None
        if error:
            raise error

    def _failures(self, awaited: Sequence[Future[Reply]]) -> list[BaseException]:
        wait(awaited)
        errors = []
        while self._unchecked and self._unchecked[0][0].done():
            future, undo = self._unchecked.popleft()
            if error := future.exception():
                undo()
                errors.append(error)
                self._unreported = self._unreported or error
        return errors
