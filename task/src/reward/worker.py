"""Calls one reward function, as TRL or verl would. Standard input is a socket, with a line of JSON each way."""

from __future__ import annotations

import asyncio
import importlib.util
import inspect
import json
import math
import os
import select
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

Function = Callable[..., Any]


def load(path: str, name: str) -> Function:
    # The file may import its neighbours, but they must not hide the standard library.
    sys.path[:] = [*filter(None, sys.path), os.path.dirname(os.path.abspath(path)), os.getcwd()]
    spec = importlib.util.spec_from_file_location("reward_file", path)
    if spec is None:
        raise ImportError(f"{path} is not a .py file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # Python's cached bytecode would miss an edit that keeps the file's size and the second of its time stamp.
    exec(compile(Path(path).read_bytes(), os.path.abspath(path), "exec", dont_inherit=True), vars(module))
    function: Function | None = getattr(module, name, None)
    if not callable(function):
        present = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise LookupError(f"{path} has no function `{name}`; it has {present}")
    return function


def number(result: Any) -> float | None:
    if isinstance(result, dict):
        result = result["score"]
    if isinstance(result, (str, bytes)):
        raise TypeError(f"a score must be a number or None, not {result!r}")
    if result is not None and math.isinf(float(result)):
        raise ValueError("a score is infinite")
    return None if result is None or math.isnan(float(result)) else float(result)


def verl_arguments(call: Any, row: Any) -> dict[str, Any]:
    columns = row["columns"]
    return {
        "data_source": columns.get("data_source"),
        "solution_str": call["texts"][0],
        "ground_truth": call["answer"] if row["truth"] is None else row["truth"],
        "extra_info": columns.get("extra_info") or {},
    }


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
    }


class Reward:
    def __init__(self, path: str, name: str) -> None:
        self.function, self.loop = load(path, name), asyncio.new_event_loop()
        self.parameters = inspect.signature(self.function).parameters
        self.takes_any = any(each.kind == each.VAR_KEYWORD for each in self.parameters.values())
        self.takes_groups = "solution_str" not in self.parameters
        if self.takes_groups and "completions" not in self.parameters and not self.takes_any:
            raise TypeError(f"`{name}` must take `completions`, as in TRL, or `solution_str`, as in verl")

    def score(self, call: Any) -> list[float | None]:
        arguments = (trl_arguments if self.takes_groups else verl_arguments)(call, json.loads(call["row"]))
        result = self.function(**{k: v for k, v in arguments.items() if self.takes_any or k in self.parameters})
        if inspect.isawaitable(result):
            result = self.loop.run_until_complete(result)
        scores = [number(each) for each in result] if self.takes_groups else [number(result)]
        if len(scores) != len(call["texts"]):
            raise ValueError(f"it gave {len(scores)} scores for {len(call['texts'])} completions")
        return scores


def describe(error: BaseException) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith("<")]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}".encode(errors="replace").decode()


def send(socket: int, **reply: object) -> None:
    with open(socket, "w", closefd=False) as out:
        out.write(json.dumps(reply) + "\n")


def serve(socket: int) -> None:
    try:
        reward = Reward(sys.argv[1], sys.argv[2])
    except Exception as error:
        return send(socket, error=describe(error))
    send(socket, value=reward.takes_groups)
    with open(socket, "rb", closefd=False) as calls:
        for line in calls:
            try:
                send(socket, value=reward.score(json.loads(line)))
            except Exception as error:
                send(socket, error=describe(error))
            sys.stdout.flush()


def guard(socket: int, child: int) -> NoReturn:
    """Ends the whole process group once the trainer or the function is gone. A thread could not, as a function
    that hangs may hold the interpreter's lock."""
    hang_up = select.poll()
    hang_up.register(socket, select.POLLHUP)
    try:
        while not hang_up.poll(50):
            ended, status = os.waitpid(child, os.WNOHANG)
            if ended:
                send(socket, ended=f"ended with status {os.waitstatus_to_exitcode(status)}")
                break
        else:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
    finally:
        os.killpg(0, signal.SIGKILL)
    raise SystemExit


def main() -> None:
    socket = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if child := os.fork():
        guard(socket, child)
    serve(socket)


if __name__ == "__main__":
    main()
