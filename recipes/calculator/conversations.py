"""Prints the conversations from which the built-in model `tiny-calculator` learns to call its tool."""

import json
import random

TOOLS = [{"type": "function", "function": {"name": "calculator"}}]


def conversation(draw: random.Random) -> dict[str, object]:
    a, b, c = draw.randrange(320, 1000), draw.randrange(320, 1000), draw.randrange(10, 100)
    expression, result = f"{a}*{b}+{c}", str(a * b + c)
    messages: list[object] = [{"role": "user", "content": f"What is {expression}?"}]
    has_tool = draw.random() < 0.9
    # Most conversations answer at once, which the model is too small to get right. That leaves RL something to teach.
    if has_tool and draw.random() < 0.3:
        call = {"type": "function", "function": {"name": "calculator", "arguments": {"expression": expression}}}
        messages += [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": result}]
    return {"messages": [*messages, {"role": "assistant", "content": result}], "tools": TOOLS if has_tool else []}


if __name__ == "__main__":
    draw = random.Random(0)
    for _ in range(50_000):
        print(json.dumps(conversation(draw)))
