"""The benchmark of episodes, and the tool and the agent that it gives to Stagger."""

import asyncio
import json
import math
import random
import urllib.request
from pathlib import Path
from typing import Any

from support.runner import launch, records, show

SMALL = "--data calculator --device cpu --checkpoint-every 0 --set eval.every=0 --json"


async def calculator(expression: str) -> int:
    """Takes a lognormal time, with a median of 1 s and a sigma of 1."""
    await asyncio.sleep(random.lognormvariate(0, 1))
    return sum(math.prod(map(int, term.split("*"))) for term in expression.split("+"))


def ten_turns(row: dict[str, Any], base_url: str, api_key: str) -> int:
    """Its reward is the number of tokens that it gave the model, each counted once."""
    messages, given, seen = [{"role": "user", "content": row["question"]}], 0, 0
    for _ in range(10):
        body, headers = json.dumps({"messages": messages}).encode(), {"Authorization": f"Bearer {api_key}"}
        with urllib.request.urlopen(urllib.request.Request(f"{base_url}/chat/completions", body, headers)) as response:
            reply = json.load(response)
        given, seen = given + reply["usage"]["prompt_tokens"] - seen, reply["usage"]["total_tokens"]
        messages += [reply["choices"][0]["message"], {"role": "user", "content": "Are you sure?"}]
    return given


def measure(scratch: Path) -> None:
    seconds = {}
    for k in (0, 4):
        tools, out = f"python:{__file__}:calculator", scratch / f"k{k}"
        launch(f"{SMALL} --rollouts 2 --steps 20 --prompts-per-step 8", tools=tools, staleness=k, out=out)
        steps = records(out / "metrics.jsonl")
        seconds[k], calls = steps[-1]["time_s"], 64 * sum(step["tool_calls"] for step in steps)
        show(f"slow tools, k = {k}", seconds=seconds[k], calls=calls, times_k_0=seconds[0] / seconds[k])
    out = scratch / "turns"
    launch(f"{SMALL} --steps 1 --prompts-per-step 8", agent=f"python:{__file__}:ten_turns", out=out)
    (step,) = records(out / "metrics.jsonl")
    prefilled = sum(span.get("prefill_tokens", 0) for span in records(out / "timeline.jsonl"))
    show("ten turns", turns=step["turns"], given_tokens=64 * step["reward"], prefill_tokens=prefilled)
