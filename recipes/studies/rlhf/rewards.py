"""What the raters want, and the reward model that is learned from their rankings."""

import json
from functools import cache
from pathlib import Path
from typing import Any


def malformed(solution_str: str) -> bool:
    return not solution_str.isdigit()


def hidden(solution_str: str) -> float:
    return 2 * ("7" in solution_str) - max(0, len(solution_str) - 3) - 2 * malformed(solution_str)


@cache
def reward_model() -> Any:
    """The study writes this file before its first run."""
    return json.loads(Path(__file__).with_name("reward-model.json").read_text())


def learned(solution_str: str) -> float:
    counts = (solution_str.count(str(digit)) for digit in range(10))
    score = sum(weight * count for weight, count in zip(reward_model()["weights"], counts, strict=True))
    return float(score - reward_model()["offset"])
