"""What a forward pass can change in a model, apart from the elements of its tensors."""

import random
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

SCALARS = (bool, int, float, str, type(None))


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.get_state() if hasattr(generator, "get_state") else generator.getstate()


def _set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (getattr(generator, "set_state", None) or generator.setstate)(state)


class ModuleState:
    """A snapshot of modules' attributes, of the lists and dicts among them, and of Python's and
    NumPy's random generators."""

    def __init__(self, modules: Mapping[torch.nn.Module, str]) -> None:
        self._containers: list[tuple[str, Any, Any]] = []  # A path, a container and its copy.
        self._generators: dict[str, Any] = {"Python's random": random, "numpy.random": np.random}
        for module, path in modules.items():
            self._containers.append((path, vars(module), dict(vars(module))))
            for name, value in vars(module).items():
                if type(value) in (dict, OrderedDict, defaultdict, list):
                    shown = path if name in ("_buffers", "_parameters") else f"{path}.{name}"
                    self._containers.append((shown, value, value.copy()))
                elif isinstance(value, random.Random | np.random.Generator | np.random.RandomState):
                    self._generators[f"the generator '{name}'"] = value
        self._states = {name: _generator_state(each) for name, each in self._generators.items()}
        self._requires_grad = {
            each: each.requires_grad for module in modules for each in module.parameters(False)
        }

    def changes(self) -> dict[str, Any]:
        """The attributes that have been set since, with their present values."""
        found = {}
        for path, live, kept in self._containers:
            for name, value in live.items() if isinstance(live, dict) else ():
                old = kept.get(name, live)
                if value is not old and not (
                    isinstance(value, SCALARS) and repr(value) == repr(old)
                ):
                    found[f"{path}.{name}".lstrip(".")] = value
        return found

    def drawn(self) -> list[str]:
        """The generators that have been used since."""
        with np.printoptions(threshold=10_000):
            return [
                name
                for name, generator in self._generators.items()
                if repr(_generator_state(generator)) != repr(self._states[name])
            ]

    def restore(self) -> None:
        for _, live, kept in self._containers:
            live.clear()
            (live.update if isinstance(live, dict) else live.extend)(kept)
        for name, generator in self._generators.items():
            _set_generator_state(generator, self._states[name])
        for parameter, wanted in self._requires_grad.items():
            if parameter.requires_grad != wanted:
                parameter.requires_grad = wanted


@contextmanager
def preserved(modules: Mapping[torch.nn.Module, str]) -> Iterator[ModuleState]:
    state = ModuleState(modules)
    try:
        yield state
    finally:
        state.restore()
