"""Rows and a reward from reasoning-gym, which makes puzzles of a hundred kinds. It needs `pip install reasoning-gym`.

python3 examples/gym_task.py chain_sum leg_counting > gym.jsonl
launch --model HuggingFaceTB/SmolLM2-135M-Instruct --data gym.jsonl --reward python:examples/gym_task.py:reward
"""

import functools
import json
import sys
from typing import Any

import reasoning_gym
from reasoning_gym.utils import extract_answer

ROWS_OF_EACH = 1000
HOW_TO_ANSWER = "End with your answer between <answer> and </answer>."
scorer_of = functools.cache(reasoning_gym.get_score_answer_fn)


def reward(completions: list[Any], data_source: list[str], entry: list[str], **_: Any) -> list[float]:
    """Each kind of puzzle has its own judge, which may give part of the credit."""
    texts = [completion[-1]["content"] for completion in completions]
    judged = zip(texts, data_source, entry, strict=True)
    return [scorer_of(kind)(extract_answer(text) or text, json.loads(puzzle)) for text, kind, puzzle in judged]


if __name__ == "__main__":
    for kind in sys.argv[1:]:
        for puzzle in reasoning_gym.create_dataset(kind, size=ROWS_OF_EACH, seed=0):
            prompt = [{"role": "system", "content": HOW_TO_ANSWER}, {"role": "user", "content": puzzle["question"]}]
            print(json.dumps({"prompt": prompt, "data_source": kind, "entry": json.dumps(puzzle)}))
