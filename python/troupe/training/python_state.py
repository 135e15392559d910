"""Finds the Python values that a trace takes as constants, so that a change is not missed.

It looks at modules' attributes, and at what the user's own code names: its globals, its closure,
and attributes and keys of those. It follows the user's functions a few calls deep.
"""

import contextlib
import dis
import functools
import itertools
import operator
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeGuard

import numpy as np
import torch

from troupe.importing.module_state import SCALARS

DEEPEST = 8
LONGEST_LIST = 64
LIBRARIES = ("torch", "transformers", "peft", "numpy")
Found = Iterator[tuple[str, Any]]


@functools.lru_cache(maxsize=1024)
def _names(code: CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The globals that the code reads, and all else that may be an attribute or a key."""
    loaded = [each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"]
    others = [*code.co_names, *(each for each in code.co_consts if isinstance(each, str))]
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            loaded += _names(inner)[0]
            others += _names(inner)[1]
    return tuple(dict.fromkeys(loaded)), tuple(dict.fromkeys(others))


def _is_users(function: Any) -> TypeGuard[FunctionType]:
    is_function = isinstance(function, FunctionType)
    return is_function and (function.__module__ or "").partition(".")[0] not in LIBRARIES


def _of_function(function: FunctionType, owner: Any, depth: int) -> Found:
    loaded, members = _names(function.__code__)
    if not _is_users(function):
        # A library's method may call one that the user has overridden.
        for name in members if owner is not None else ():
            if _is_users(method := getattr(type(owner), name, None)) and depth > 0:
                yield from _of_function(method, owner, depth - 1)
        return
    reached = {name: function.__globals__.get(name) for name in loaded} | {"self": owner}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It has no value yet.
            reached[name] = cell.cell_contents
    for name, value in reached.items():
        yield from _walk(name, value, members, depth)


def _walk(path: str, value: Any, members: tuple[str, ...], depth: int) -> Found:
    if isinstance(value, (*SCALARS, np.number)):
        yield path, repr(value)
    elif isinstance(value, torch.Tensor):
        yield path, id(value)
    elif depth <= 0 or isinstance(value, ModuleType | type):
        return
    elif isinstance(
        function := value.__func__ if isinstance(value, MethodType) else value, FunctionType
    ):
        yield from _of_function(function, getattr(value, "__self__", None), depth - 1)
    elif isinstance(value, functools.partial):
        yield from _walk(path, [value.func, *value.args, *value.keywords.values()], members, depth)
    elif isinstance(value, list | tuple):
        for index, each in enumerate(value if len(value) <= LONGEST_LIST else ()):
            yield from _walk(f"{path}[{index}]", each, members, depth - 1)
    else:
        held = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        for name in (*members, "__call__"):
            if name in held:
                yield from _walk(f"{path}.{name}", held[name], members, depth - 1)
            elif isinstance(method := getattr(type(value), name, None), FunctionType):
                yield from _of_function(method, value, depth - 1)


class PythonState:
    """It is asked in every step, and takes the CPU from ranks on this host, so it must be quick."""

    def __init__(self, modules: Mapping[torch.nn.Module, str]) -> None:
        self._modules = modules
        self._own_code = [each for each in modules if _is_users(type(each).forward)]
        self._tables = [vars(each) for each in modules]
        self._values: list[Any] = []  # Of all their attributes, when `_attributes` was made.
        self._attributes: dict[str, Any] = {}

    def constants(self, function: Any) -> dict[str, Any]:
        walks = [_walk("the function", function, (), DEEPEST)]
        walks += [_of_function(type(each).forward, each, DEEPEST // 2) for each in self._own_code]
        found: dict[str, Any] = {}
        for path, value in itertools.chain(*walks):
            found.setdefault(path, []).append(value)
        return self._present_attributes() | found

    def _present_attributes(self) -> dict[str, Any]:
        values = list(itertools.chain.from_iterable(map(dict.values, self._tables)))
        if len(values) != len(self._values) or any(map(operator.is_not, values, self._values)):
            self._values = values
            self._attributes = {
                f"{prefix}.{name}": id(value) if isinstance(value, torch.Tensor) else repr(value)
                for module, prefix in self._modules.items()
                for name, value in vars(module).items()
                if isinstance(value, (*SCALARS, torch.Tensor))
            }
        return self._attributes
