"""The temporary folder of one run, which goes however the script ends."""

import fcntl
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PREFIX = "troupe-"
LOCK = "scratch.lock"


class Terminated(BaseException):
    """A signal that would have ended the script at once, before the run had saved."""


@contextmanager
def folder() -> Iterator[Path]:
    _remove_abandoned()
    with deferring_termination(), tempfile.TemporaryDirectory(prefix=PREFIX) as name:
        draft = Path(name, "unlocked")
        with draft.open("w") as lock:
            # Only a file that is locked gets the name. Some file systems have no locks.
            with suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX)
                draft.rename(Path(name, LOCK))
            yield Path(name)


def _remove_abandoned() -> None:
    """A folder whose lock is free belonged to a script that was killed."""
    for path in Path(tempfile.gettempdir()).glob(f"{PREFIX}*/{LOCK}"):
        with suppress(OSError), path.open("r+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(path.parent)


@contextmanager
def deferring_termination() -> Iterator[None]:
    """Unwinds the stack on SIGTERM or SIGHUP, and only then lets the signal end the script."""
    received: list[int] = []

    def unwind(number: int, _frame: object) -> None:
        received.append(number)
        if len(received) == 1:
            raise Terminated

    # Only the main thread may set a handler, and one that the script has set is left alone.
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [
        number
        for number in (signal.SIGTERM, signal.SIGHUP)
        if is_main and signal.getsignal(number) == signal.SIG_DFL
    ]
    for number in numbers:
        signal.signal(number, unwind)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])
