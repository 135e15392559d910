"""The results of a step that may still be running."""

from collections.abc import Callable


class Scalar:
    """A number that is waited for only when it is read, as by `float()`."""

    def __init__(self, read: Callable[[], float]) -> None:
        self._read = read

    def __float__(self) -> float:
        return self._read()

    def item(self) -> float:
        return self._read()

    def __format__(self, specification: str) -> str:
        return format(self._read(), specification)

    def __repr__(self) -> str:
        return repr(self._read())
