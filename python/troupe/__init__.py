"""Bring a PyTorch model, train it with Troupe, and take the weights back."""

from troupe.data import Tokens
from troupe.errors import MismatchError, RefusedError, RunError, TroupeError, UnsupportedError
from troupe.importing import from_torch
from troupe.job import Job, Plan
from troupe.result import Result
from troupe.settings import SGD, Adam, AdamW, Group, Muon, Schedule

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "Group",
    "Job",
    "MismatchError",
    "Muon",
    "Plan",
    "RefusedError",
    "Result",
    "RunError",
    "Schedule",
    "Tokens",
    "TroupeError",
    "UnsupportedError",
    "from_torch",
]
