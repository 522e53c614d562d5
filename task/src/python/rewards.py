"""Calls one reward function, as TRL or verl would. Standard input is a socket, with a line of JSON each way."""

from __future__ import annotations

import asyncio
import inspect
import json
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from stagger_worker import answer_each, load, number, run


def verl_arguments(call: Any, row: Any) -> dict[str, Any]:
    columns = row["columns"]
    extra_info = columns.get("extra_info") or {}
    if isinstance(extra_info, dict):
        # verl adds these two, and counts the prompt as a turn.
        extra_info = {"num_turns": 2, "rollout_reward_scores": {}, **extra_info}
        for episode in call["episodes"]:
            messages = json.loads(episode["prompt"]) + json.loads(episode["messages"])
            extra_info.update(num_turns=2 * episode["turns"], messages=messages)
    return {
        "data_source": columns.get("data_source"),
        "solution_str": call["texts"][0],
        "ground_truth": call["answer"] if row["truth"] is None else row["truth"],
        "extra_info": extra_info,
    }


def verl_batch_arguments(call: Any, row: Any) -> dict[str, Any]:
    each = [
        verl_arguments({**call, "texts": [text], "episodes": call["episodes"][at : at + 1]}, row)
        for at, text in enumerate(call["texts"])
    ]
    return {f"{name}s": [one[name] for one in each] for name in each[0]}


def trl_arguments(call: Any, row: Any) -> dict[str, Any]:
    texts, prompt = call["texts"], row["prompt"]
    columns = {"answer": call["answer"], **row["columns"], "prompts": prompt}
    return {
        **{name: [value] * len(texts) for name, value in columns.items() if name not in ("prompt", "completion")},
        "completions": texts if isinstance(prompt, str) else [[{"role": "assistant", "content": t}] for t in texts],
        "completion_ids": call["ids"] if all(call["ids"]) else None,
        "trainer_state": SimpleNamespace(global_step=call["step"], max_steps=call["steps"]),
        "log_metric": lambda *_, **__: None,
        "log_extra": lambda *_, **__: None,
        **(trl_episode_arguments(call["episodes"]) if call["episodes"] else {}),
    }


def trl_episode_arguments(episodes: list[Any]) -> dict[str, Any]:
    arguments = {
        "prompts": [json.loads(episode["prompt"]) for episode in episodes],
        "completions": [json.loads(episode["messages"]) for episode in episodes],
    }
    if episodes[0]["environment"]:
        # Each environment lives in another process, so this is a copy of its attributes.
        arguments["environments"] = [SimpleNamespace(**json.loads(episode["environment"])) for episode in episodes]
    return arguments


class Reward:
    def __init__(self, file: Path, source: bytes, name: str) -> None:
        self.function, self.loop = load(file, source, name), asyncio.new_event_loop()
        self.parameters = inspect.signature(self.function).parameters
        self.takes_any = any(each.kind == each.VAR_KEYWORD for each in self.parameters.values())
        self.takes_groups = "solution_str" not in self.parameters
        if not self.takes_groups:
            self.arguments = verl_arguments
        elif "solution_strs" in self.parameters:
            self.arguments = verl_batch_arguments
        elif "completions" in self.parameters or self.takes_any:
            self.arguments = trl_arguments
        else:
            raise TypeError(f"`{name}` must take `completions`, as in TRL, or `solution_str`, as in verl")

    def score(self, call: Any) -> list[float | None]:
        arguments = self.arguments(call, json.loads(call["row"]))
        result = self.function(**{k: v for k, v in arguments.items() if self.takes_any or k in self.parameters})
        if inspect.isawaitable(result):
            result = self.loop.run_until_complete(result)
        scores = [number(each) for each in result] if self.takes_groups else [number(result)]
        if len(scores) != len(call["texts"]):
            raise ValueError(f"it gave {len(scores)} scores for {len(call['texts'])} completions")
        return scores


def start(request: Any, file: Path, source: bytes) -> tuple[Any, dict[str, object]]:
    reward = Reward(file, source, request["function"])
    return reward.score, {"takes_groups": reward.takes_groups}


if __name__ == "__main__":
    run(lambda socket: answer_each(socket, start))
