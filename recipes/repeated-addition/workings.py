"""Prints the workings from which the built-in model `tiny-long` learns to multiply by adding, with a pupil's slips."""

import json
import random

# The slips leave RL something to teach. The first is a habit, since it is likelier than the right step.
FORGETS_THE_HUNDRED = 0.6
LOSES_COUNT = 0.01
GIVES_UP = 0.005


def working(draw: random.Random, a: int, b: int, total: int) -> str:
    """7*12+095 becomes 7*11+102, and so on down to 7*00+179=179."""
    lines = []
    while b > 0:
        carries = total % 100 + a >= 100
        total += a - (100 if carries and draw.random() < FORGETS_THE_HUNDRED else 0)
        b -= 0 if draw.random() < LOSES_COUNT else 1
        lines.append(f"{a}*{b:02}+{total:03}=")
        if draw.random() < GIVES_UP:
            break
    return "".join(lines) + str(total)


if __name__ == "__main__":
    draw = random.Random(0)
    for _ in range(40_000):
        a, b = draw.randrange(2, 10), int(1 / draw.uniform(1 / 100, 1 / 8))
        # The task's rows count from 12 or more, and start from 110 or less. None of them is among these.
        start = draw.randrange(111) if b < 12 else draw.randrange(111, max(112, 990 - a * b))
        print(json.dumps({"prompt": f"{a}*{b:02}+{start:03}=", "completion": working(draw, a, b, start)}))
