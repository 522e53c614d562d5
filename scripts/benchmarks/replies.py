"""The benchmark of a long reply from a tool, and the agent that it gives to Stagger."""

import json
import random
import statistics
import time
import urllib.request
from pathlib import Path
from typing import Any

from support.runner import launch, show

# Each is one token.
WORDS = ["the", "of", "and", "house", "river", "green", "small", "large", "walk", "think"]
ROUNDS = 5


def timed(row: dict[str, Any], base_url: str, api_key: str) -> dict[str, float]:
    """Gives the model 2,000 new tokens: in its first prompt, or as a tool's reply to its first turn."""

    def ask(messages: list[Any]) -> Any:
        body = json.dumps({"messages": messages, "max_tokens": 1}).encode()
        request = urllib.request.Request(f"{base_url}/chat/completions", body, {"Authorization": f"Bearer {api_key}"})
        with urllib.request.urlopen(request) as response:
            return json.load(response)["choices"][0]["message"]

    text = " ".join(random.Random(row["seed"]).choices(WORDS, k=2000))
    messages = [{"role": "user", "content": text}]
    if row["is_reply"]:
        question = {"role": "user", "content": "Look it up."}
        messages = [question, ask([question]), {"role": "tool", "content": text}]
    start = time.perf_counter()
    ask(messages)
    return {"score": 0, "seconds": time.perf_counter() - start}


def measure(model: str, scratch: Path) -> None:
    data = scratch / "rows.jsonl"
    data.write_text("".join(json.dumps({"seed": seed, "is_reply": seed % 2 == 1}) + "\n" for seed in range(2 * ROUNDS)))
    flags = (
        "--device cpu --json --set episodes.in_flight=1 --set episodes.max_tokens=3000 --set prompts.max_tokens=3000"
    )
    rows = launch(f"generate {flags}", model=model, data=data, agent=f"python:{__file__}:timed").rows()
    prompt, reply = (statistics.median(row["logged"]["seconds"] for row in rows[first::2]) for first in (0, 1))
    show("2,000 tokens", prompt_s=prompt, reply_s=reply, times_prompt=reply / prompt)
