"""What came of one generated input."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Outcome:
    seed: int
    # "refused" is a refusal that we mean and that names its cause. "departed" is a difference of docs/differences.md.
    verdict: Literal["agreed", "refused", "departed", "failed"]
    # For those two, a short name by which alike ones are counted. For a failure, what differed.
    detail: str = ""
