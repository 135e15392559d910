"""The script's own part of a checkpoint. It is JSON, so opening one runs no code.

Every step carries a snapshot, so that the ranks can save even if the script is killed.
"""

import base64
import json
from collections import Counter, OrderedDict, deque
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from safetensors.torch import load, save
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from troupe.errors import RefusedError

SEQUENCES = {each.__name__: each for each in (list, tuple, set, frozenset)}
MAPPINGS = {each.__name__: each for each in (dict, OrderedDict, Counter)}


def encode(value: Any, path: str) -> Any:
    """All but JSON's own scalars become a pair of a type and the contents."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return [
            "numpy",
            [value.dtype.name, value.shape, value.tolist(), isinstance(value, np.generic)],
        ]
    if isinstance(value, bool | int | float | str | None):
        return value
    if isinstance(value, torch.Tensor):
        return ["tensor", encode(save({"": value.detach().cpu().contiguous()}), path)]
    if isinstance(value, bytes):
        return ["bytes", base64.b64encode(value).decode()]
    if isinstance(value, Mapping):
        kind = type(value).__name__ if type(value) in MAPPINGS.values() else "dict"
        return [
            kind,
            [[encode(key, path), encode(each, f"{path}[{key!r}]")] for key, each in value.items()],
        ]
    if type(value) in SEQUENCES.values():
        return [
            type(value).__name__,
            [encode(each, f"{path}[{at}]") for at, each in enumerate(value)],
        ]
    raise RefusedError(
        f"{path} is a {type(value).__name__}, which a checkpoint cannot hold. It takes numbers, "
        "strings, tensors and arrays, in lists, tuples, sets and dicts"
    )


def decode(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    kind, contents = value
    if kind == "numpy":
        dtype, shape, numbers, is_scalar = contents
        array = np.array(numbers, dtype).reshape(shape)
        return array[()] if is_scalar else array
    if kind == "tensor":
        return load(decode(contents))[""]
    if kind == "bytes":
        return base64.b64decode(contents)
    if kind in MAPPINGS:
        return MAPPINGS[kind]({decode(key): decode(each) for key, each in contents})
    return SEQUENCES[kind](map(decode, contents))


class _Pace:
    """How often a loop steps a scheduler after each training step.

    A step's snapshot is taken before that, so a resume has to make up for it.
    """

    def __init__(self, scheduler: LRScheduler) -> None:
        self._scheduler = scheduler
        self._seen = scheduler.last_epoch
        self._leads: bool | None = None  # The loop steps it before the trainer.
        # The least of two, so that a scheduler that steps once an epoch has a pace of 0.
        self._gaps: deque[int] = deque(maxlen=2)

    def note_step(self) -> None:
        gap, self._seen = self._scheduler.last_epoch - self._seen, self._scheduler.last_epoch
        if self._leads is None:
            self._leads = gap > 0
        else:
            self._gaps.append(gap)

    def owed(self) -> int:
        usual = 0 if self._leads is not False else min(self._gaps, default=1)
        return max(0, usual - int(self._scheduler.last_epoch - self._seen))


class ScriptState:
    def __init__(self, objects: Mapping[str, Any], own: Mapping[str, Any]) -> None:
        """`objects` are the script's and `own` the trainer's, all with `state_dict`."""
        for name, each in objects.items():
            if not (hasattr(each, "state_dict") and hasattr(each, "load_state_dict")):
                hint = "; torchdata's StatefulDataLoader has them" * isinstance(
                    each, torch.utils.data.DataLoader
                )
                raise RefusedError(f"state['{name}'] lacks state_dict or load_state_dict{hint}")
        self._objects, self._own = dict(objects), own
        self._paces: dict[str, _Pace] = {}
        self._at_last_step: dict[str, Any] = {}

    def begin(self, saved: str | None) -> None:
        """Restores the checkpoint's state, if there is one."""
        if saved is not None:
            self._restore(json.loads(saved))
        self._paces = {
            name: _Pace(each)
            for name, each in self._objects.items()
            if isinstance(each, LRScheduler)
            and not isinstance(each, ReduceLROnPlateau)
            and hasattr(each, "last_epoch")
        }

    def _restore(self, saved: Mapping[str, Any]) -> None:
        if missing := [name for name in self._objects if name not in saved["objects"]]:
            raise RefusedError(
                f"the checkpoint has no state for {missing}, only for {list(saved['objects'])}"
            )
        for name, each in self._objects.items():
            each.load_state_dict(decode(saved["objects"][name]))
        for name, each in self._own.items():
            each.load_state_dict(decode(saved["own"][name]))
        for name, steps in saved["owed"].items():
            for _ in range(steps if name in self._objects else 0):
                self._objects[name].step()

    def at_step(self) -> str:
        """Just before a step is sent."""
        self._at_last_step = self._states()
        for pace in self._paces.values():
            pace.note_step()
        return self._text(self._at_last_step, owes=True)

    def now(self, *, complete: bool) -> str:
        """`complete` says that the loop has done all that follows its last step."""
        return self._text(self._states(), owes=not complete)

    def after_interruption(self) -> str:
        """The loop may have taken a batch that it never trained on, so loaders go back."""
        loaders = {
            name: each
            for name, each in self._at_last_step.items()
            if isinstance(self._objects[name], Iterable)
        }
        return self._text(self._states(skip=loaders) | loaders, owes=True)

    def _states(self, skip: Iterable[str] = ()) -> dict[str, Any]:
        return {
            name: encode(each.state_dict(), f"state['{name}']")
            for name, each in self._objects.items()
            if name not in skip
        }

    def _text(self, objects: Mapping[str, Any], *, owes: bool) -> str:
        own = {name: encode(each.state_dict(), name) for name, each in self._own.items()}
        owed = {name: pace.owed() for name, pace in self._paces.items() if owes}
        return json.dumps({"objects": objects, "own": own, "owed": owed})
