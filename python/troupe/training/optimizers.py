"""Reads the settings of a script's own optimisers. They never step: the ranks do."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from troupe import settings
from troupe.errors import RefusedError
from troupe.settings import Message

# A subclass may update in any way, so the class must be just one of these.
RULES: dict[type, type[settings.Optimizer]] = {
    torch.optim.SGD: settings.SGD,
    torch.optim.Adam: settings.Adam,
    torch.optim.AdamW: settings.AdamW,
    torch.optim.Muon: settings.Muon,
}
UNSUPPORTED = ("amsgrad", "maximize", "dampening", "differentiable")
# These are data on the device. A change in any other setting needs another plan.
SCHEDULED = ("lr", "beta1", "beta2", "momentum", "weight_decay")


def _number(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_number(each) for each in value]
    return value.item() if hasattr(value, "item") else value


class Optimizers:
    def __init__(self, given: torch.optim.Optimizer | Sequence[torch.optim.Optimizer]) -> None:
        self._optimizers: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
        for optimizer in self._optimizers:
            name = f"{type(optimizer).__module__}.{type(optimizer).__name__}"
            if type(optimizer) not in RULES:
                raise RefusedError(
                    f"the optimizer must be torch.optim's SGD, Adam, AdamW or Muon, not {name}"
                )
            if any(optimizer.state.values()):
                raise RefusedError(
                    f"the {name} has state from earlier steps, which the ranks cannot take over. "
                    "Give a new one, and resume with `checkpoint_dir`"
                )
            if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
                raise RefusedError(f"the {name} has a step hook, which would never run")
        self.group_of: dict[torch.Tensor, int] = {}
        for number, (_, group) in enumerate(self._groups()):
            for parameter in group["params"]:
                if self.group_of.setdefault(parameter, number) != number:
                    raise RefusedError(
                        f"a parameter of shape {list(parameter.shape)} is in two optimizers"
                    )
        if not self.group_of:
            raise RefusedError("the optimizer has no parameters")
        self._count = len(self._groups())
        # A momentum needs state, which the plans keep even if it later falls to 0.
        self._momenta: dict[int, float] = {}
        self.present()

    def _groups(self) -> list[tuple[torch.optim.Optimizer, dict[str, Any]]]:
        return [(each, group) for each in self._optimizers for group in each.param_groups]

    def present(self) -> list[Message]:
        """A job's groups, with the settings as they are now."""
        if len(self._groups()) != self._count:
            raise RefusedError("the optimizer has gained a group; go on in a new Trainer")
        messages = []
        for number, (optimizer, group) in enumerate(self._groups()):
            if option := next((name for name in UNSUPPORTED if group.get(name)), None):
                raise RefusedError(
                    f"{type(optimizer).__name__}'s option `{option}` is not supported"
                )
            rule = settings.AdamW if group.get("decoupled_weight_decay") else RULES[type(optimizer)]
            values = {field.name: _number(group[field.name]) for field in dataclasses.fields(rule)}
            if rule is settings.SGD and values["momentum"]:
                self._momenta.setdefault(number, values["momentum"])
            messages.append({"name": str(number), **rule(**values).message()})
        return messages

    def for_plans(self, present: Sequence[Message] = ()) -> list[Message]:
        """The same with fixed numbers for all that may change without a new plan."""
        messages = []
        for number, group in enumerate(present or self.present()):
            rule = next(key for key in group if key != "name")
            fixed = {key: 0.5 for key in group[rule] if key in SCHEDULED}
            if rule == "sgd" and number not in self._momenta:
                fixed["momentum"] = 0
            messages.append(group | {rule: group[rule] | fixed})
        return messages

    def note_step(self) -> None:
        """A scheduler warns if it steps before its optimiser has."""
        for optimizer in self._optimizers:
            optimizer._opt_called = True

    def state_dict(self) -> Mapping[str, Any]:
        groups = [
            {key: each for key, each in group.items() if key not in ("params", "param_names")}
            for _, group in self._groups()
        ]
        return {"groups": groups, "momenta": self._momenta}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if len(state["groups"]) != self._count:
            raise RefusedError(
                f"the checkpoint has {len(state['groups'])} groups of parameters, and the "
                f"optimizer {self._count}"
            )
        for (_, group), saved in zip(self._groups(), state["groups"], strict=True):
            group.update(saved)
        self._momenta = state["momenta"]
        self.note_step()
