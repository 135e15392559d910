"""Gives views and in-place writes their PyTorch meaning, in a graph whose values never change."""

from collections.abc import Callable
from dataclasses import dataclass, field

from troupe.importing.graph import CannotConvertError, Value
from troupe.importing.writer import Writer


@dataclass
class Memory:
    """What a tensor shares with its views."""

    owner: str = ""  # Names the tensor if it outlives the forward pass, and so must not change.
    writes: int = 0


@dataclass(frozen=True)
class View:
    read: Callable[[Value], Value]  # From the parent's value.
    # From the parent's value and the view's new one, the parent's new one.
    write: Callable[[Value, Value], Value]


@dataclass(eq=False)
class Slot:
    """What one PyTorch tensor holds now."""

    value: Value
    memory: Memory = field(default_factory=Memory)
    parent: "Slot | None" = None
    view: View | None = None  # None with a parent: the same elements, but detached.
    seen: int = 0  # The writes to the memory that `value` has.

    def child(self, value: Value, view: View | None) -> "Slot":
        return Slot(value, self.memory, self, view, self.memory.writes)

    def read(self, writer: Writer) -> Value:
        if self.parent is not None and self.seen != self.memory.writes:
            above = self.parent.read(writer)
            self.value = (
                self.view.read(above) if self.view else writer.in_place_of(above, self.value)
            )
            self.seen = self.memory.writes
        return self.value

    def write(self, writer: Writer, value: Value) -> None:
        if self.memory.owner:
            raise CannotConvertError(f"it changes {self.memory.owner}")
        updates = [(self, value)]
        slot = self
        while slot.parent is not None:
            old = slot.parent.read(writer)
            value = slot.view.write(old, value) if slot.view else writer.in_place_of(value, old)
            slot = slot.parent
            updates.append((slot, value))
        self.memory.writes += 1
        for slot, value in updates:
            slot.value, slot.seen = value, self.memory.writes
