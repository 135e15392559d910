"""What this package raises."""


class TroupeError(Exception):
    """The base of the others."""


class RefusedError(TroupeError, ValueError):
    """The model, the data or a setting must change. Nothing has run."""


class UnsupportedError(RefusedError):
    """The model uses ops that Troupe lacks. The message lists them all."""


class MismatchError(TroupeError):
    """The imported job does not compute what the model does."""


class RunError(TroupeError, RuntimeError):
    """A run began, and failed."""
