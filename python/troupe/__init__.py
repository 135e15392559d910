"""Bring a PyTorch model, train it with Troupe, and take the weights back."""

from troupe.data import Tokens
from troupe.errors import MismatchError, RefusedError, RunError, TroupeError, UnsupportedError
from troupe.importing import from_torch
from troupe.job import Job, Plan
from troupe.pool import Pool, Submission
from troupe.result import Result
from troupe.settings import SGD, Adam, AdamW, Group, Muon, Schedule
from troupe.training.trainer import Trainer

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "Group",
    "Job",
    "MismatchError",
    "Muon",
    "Plan",
    "Pool",
    "RefusedError",
    "Result",
    "RunError",
    "Schedule",
    "Submission",
    "Tokens",
    "Trainer",
    "TroupeError",
    "UnsupportedError",
    "from_torch",
]
