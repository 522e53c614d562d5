"""Calls one reward function, as TRL or verl would. Standard input is a socket, with a line of JSON each way."""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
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

# Linux's option for a process to adopt its descendants' orphans.
PR_SET_CHILD_SUBREAPER = 36


def root_of(file: Path) -> Path:
    """The folder from which `import` would reach the file."""
    root = file.parent
    while (root / "__init__.py").exists() and root != root.parent:
        root = root.parent
    return Path.cwd() if root == file.parent and file.is_relative_to(Path.cwd()) else root


def module_name(file: Path) -> str:
    """The name under which the file imports, which relative imports and process pools need. Its packages are loaded."""
    for root in [root_of(file), file.parent]:
        parts = [part for part in file.relative_to(root).with_suffix("").parts if part != "__init__"]
        # A package around the file may need more than the file does.
        with contextlib.suppress(Exception):
            spec = importlib.util.find_spec(".".join(parts))
            if spec is not None and spec.origin is not None and file.samefile(spec.origin):
                return spec.name
    return "reward_file"


def load(file: Path, source: bytes, name: str) -> Function:
    # The file may import its neighbours, but they must not hide the standard library.
    sys.path[:] = [*filter(None, sys.path), str(file.parent), str(root_of(file)), os.getcwd()]
    spec = importlib.util.spec_from_file_location(module_name(file), file)
    if spec is None:
        raise ImportError(f"{file} is not a .py file")
    module = sys.modules.get(spec.name)
    if module is None:
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        # Python's cached bytecode would miss an edit that keeps the file's size and the second of its time stamp.
        exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    function: Function | None = getattr(module, name, None)
    if not callable(function):
        present = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise LookupError(f"{file} has no function `{name}`; it has {present}")
    return function


def own_files(file: Path) -> list[str]:
    """The file and the neighbours that it has imported, without any library that is installed among them."""
    root, found = root_of(file), {file}
    for module in list(sys.modules.values()):
        path = inspect.getattr_static(module, "__file__", None)
        if isinstance(path, str) and Path(path).is_relative_to(root) and os.path.isfile(path):
            found.add(Path(path))
    libraries = (os.path.dirname(os.__file__), "site-packages", "dist-packages")
    return sorted(str(path) for path in found if path == file or not any(each in str(path) for each in libraries))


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
    extra_info = columns.get("extra_info") or {}
    if isinstance(extra_info, dict):
        # verl adds these two, and counts the prompt as a turn.
        extra_info = {"num_turns": 2, "rollout_reward_scores": {}, **extra_info}
    return {
        "data_source": columns.get("data_source"),
        "solution_str": call["texts"][0],
        "ground_truth": call["answer"] if row["truth"] is None else row["truth"],
        "extra_info": extra_info,
    }


def verl_batch_arguments(call: Any, row: Any) -> dict[str, Any]:
    each = [verl_arguments({**call, "texts": [text]}, row) for text in call["texts"]]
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
    }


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


def describe(error: BaseException) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith("<")]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}".encode(errors="replace").decode()


def send(socket: int, **reply: object) -> None:
    with open(socket, "w", closefd=False) as out:
        out.write(json.dumps(reply) + "\n")


def serve(socket: int) -> None:
    """The first request loads the function, and each later one calls it."""
    own, reward = os.getpid(), None
    # A child that the function forks must neither read requests nor answer them.
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.register_at_fork(after_in_child=lambda: os.dup2(nowhere, socket, inheritable=False))
    with open(socket, "rb", closefd=False) as requests:
        for request in map(json.loads, requests):
            reply: dict[str, object]
            try:
                if reward is None:
                    file = Path(os.path.abspath(request["path"]))
                    reward = Reward(file, request["source"].encode("latin-1"), request["function"])
                    reply = {"value": [request["id"], {"takes_groups": reward.takes_groups, "files": own_files(file)}]}
                else:
                    reply = {"value": [request["id"], reward.score(request)]}
            except Exception as error:
                reply = {"error": [request["id"], describe(error)]}
            sys.stdout.flush()
            if os.getpid() != own:
                os._exit(int("error" in reply))
            send(socket, **reply)


def children() -> list[int]:
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(stat.parent.name))
    return found


def guard(socket: int, child: int) -> NoReturn:
    """Ends all that the function has started, once the trainer or the function is gone. A thread could not, as a
    function that hangs may hold the interpreter's lock."""
    hang_up = select.poll()
    hang_up.register(socket, select.POLLHUP)
    try:
        ended = 0
        while ended != child and not hang_up.poll(0 if ended else 50):
            ended, status = os.waitpid(-1, os.WNOHANG)
            if ended == child:
                send(socket, ended=f"ended with status {os.waitstatus_to_exitcode(status)}")
    finally:
        # Each one's end makes orphans of its own children, even those that left the process group.
        with contextlib.suppress(OSError):
            while orphans := children():
                for orphan in orphans:
                    os.kill(orphan, signal.SIGKILL)
                for orphan in orphans:
                    os.waitpid(orphan, 0)
        os.killpg(0, signal.SIGKILL)
    raise SystemExit


def main() -> None:
    socket = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    if child := os.fork():
        guard(socket, child)
    serve(socket)


if __name__ == "__main__":
    main()
