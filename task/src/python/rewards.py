"""Calls one reward function, as TRL or verl would. Standard input is a socket, with a line of JSON each way."""

from __future__ import annotations

import asyncio
import inspect
import json
from types import SimpleNamespace
from typing import Any

from stagger_copies import Reach, restore
from stagger_worker import Code, answer_each, logged, run, score_of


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
        **(trl_episode_arguments(call["episodes"]) if call["episodes"] else {}),
    }


def trl_episode_arguments(episodes: list[Any]) -> dict[str, Any]:
    arguments = {
        "prompts": [json.loads(episode["prompt"]) for episode in episodes],
        "completions": [json.loads(episode["messages"]) for episode in episodes],
    }
    if episodes[0]["environment"]:
        arguments["environments"] = [restore(episode["environment"]) for episode in episodes]
    return arguments


class Log:
    """What TRL's `log_metric` and `log_extra` are given in one call of a reward."""

    def __init__(self) -> None:
        self.metrics: dict[str, list[float]] = {}
        self.columns: dict[str, list[Any]] = {}

    def metric(self, name: str, value: float) -> None:
        self.metrics.setdefault(name, []).append(float(value))

    def extra(self, column: str, values: Any) -> None:
        self.columns.setdefault(column, []).extend(values)

    def of_sample(self, at: int, count: int) -> list[Any]:
        """The samples share each metric's weight, so that a step's figure is the mean of all that was logged. A column
        of another length says nothing of which value is whose, so each sample gets it whole."""
        metrics = [logged(name, sum(each) / len(each), len(each) / count) for name, each in self.metrics.items()]
        return metrics + [logged(name, each[at] if len(each) == count else each) for name, each in self.columns.items()]


class Reward:
    def __init__(self, code: Code, name: str) -> None:
        self.function, self.loop = code.load(name), asyncio.new_event_loop()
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

    def attributes(self) -> list[str] | None:
        """The names by which it may read an environment, unless it cannot be given one."""
        if self.arguments is not trl_arguments or not (self.takes_any or "environments" in self.parameters):
            return None
        words = Reach(self.function).words | set(self.parameters)
        return sorted(words) if "environments" in words else []

    def score(self, call: Any) -> list[Any]:
        arguments, log, count = self.arguments(call, json.loads(call["row"])), Log(), len(call["texts"])
        if self.arguments is trl_arguments:
            arguments.update(log_metric=log.metric, log_extra=log.extra)
        result = self.function(**{k: v for k, v in arguments.items() if self.takes_any or k in self.parameters})
        if inspect.isawaitable(result):
            result = self.loop.run_until_complete(result)
        scores = [score_of(each) for each in result] if self.takes_groups else [score_of(result)]
        if len(scores) != count:
            raise ValueError(f"it gave {len(scores)} scores for {count} completions")
        for at, score in enumerate(scores):
            score["logged"] += log.of_sample(at, count)
        return scores


def start(request: Any, code: Code) -> tuple[Any, dict[str, object]]:
    reward = Reward(code, request["function"])
    attributes = reward.attributes() if request["has_environments"] else None
    return reward.score, {"takes_groups": reward.takes_groups, "attributes": attributes}


if __name__ == "__main__":
    run(lambda socket: answer_each(socket, start))
