"""Runs the user's tools, environments and agent, for many episodes at once. Requests are answered in any order."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import json
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from stagger_schema import of_function
from stagger_worker import Function, describe, load, number, own_files, run, send

# An environment's public methods that are not tools.
RESERVED = ("reset", "get_reward")


async def call(thread: ThreadPoolExecutor, function: Function, /, *values: Any, **named: Any) -> Any:
    """A plain function runs on `thread`, so that other episodes go on while it waits."""
    if inspect.iscoroutinefunction(function):
        return await function(*values, **named)
    result = await asyncio.wrap_future(thread.submit(function, *values, **named))
    return await result if inspect.isawaitable(result) else result


def as_text(result: Any) -> str:
    """TRL takes a list for the parts of a message."""
    is_parts = isinstance(result, list) and all(isinstance(part, dict) and "text" in part for part in result)
    text = "".join(part["text"] for part in result) if is_parts and result else str(result)
    return text.encode(errors="replace").decode()


class Environment:
    """One instance, which serves episode after episode, as in TRL. Its plain methods all run on one thread, which
    database connections and browsers need."""

    def __init__(self) -> None:
        self.thread = ThreadPoolExecutor(1)
        self.instance: Any = None

    def tools(self) -> dict[str, Function]:
        methods = inspect.getmembers(type(self.instance), inspect.isfunction)
        return {name: getattr(self.instance, name) for name, _ in methods if name[0] != "_" and name not in RESERVED}

    def attributes(self) -> str:
        """Those that JSON can hold, for rewards that take `environments`."""
        found = {}
        for name, value in getattr(self.instance, "__dict__", {}).items():
            with contextlib.suppress(TypeError, ValueError, RecursionError):
                found[name] = json.loads(json.dumps(value))
        return json.dumps(found)


class Host:
    """Each public method is a kind of request."""

    def __init__(self) -> None:
        self.threads = ThreadPoolExecutor(max_workers=16_384)
        self.items: dict[str, list[Function]] = {"tools": [], "env": [], "agent": []}
        self.idle: list[Environment] = []
        self.in_use: dict[int, Environment] = {}
        self.files: list[list[str]] = []

    def import_items(self, items: list[Any]) -> None:
        for item in items:
            file, kind = Path(os.path.abspath(item["path"])), "class" if item["key"] == "env" else "function"
            self.items[item["key"]].append(load(file, item["source"].encode("latin-1"), item["name"], kind))
            self.files.append(own_files(file))

    async def _environment(self) -> Environment:
        if self.idle:
            return self.idle.pop()
        made = Environment()
        made.instance = await call(made.thread, self.items["env"][0])
        return made

    async def inspect(self) -> dict[str, Any]:
        tools, has_reward = list(self.items["tools"]), False
        if self.items["env"]:
            environment = await self._environment()
            if not callable(getattr(environment.instance, "reset", None)):
                raise TypeError("an environment needs a method `reset`")
            tools += environment.tools().values()
            has_reward = hasattr(environment.instance, "get_reward")
            self.idle.append(environment)
        for agent in self.items["agent"]:
            try:
                inspect.signature(agent).bind({}, "", "")
            except TypeError:
                raise TypeError("an agent must take three arguments: row, base_url and api_key") from None
        return {"tools": [of_function(tool) for tool in tools], "has_reward": has_reward, "files": self.files}

    async def reset(self, episode: int, row: str) -> str | None:
        environment = self.in_use[episode] = await self._environment()
        columns, parameters = json.loads(row)["columns"], inspect.signature(environment.instance.reset).parameters
        if all(each.kind != each.VAR_KEYWORD for each in parameters.values()):
            columns = {name: value for name, value in columns.items() if name in parameters}
        observation = await call(environment.thread, environment.instance.reset, **columns)
        return None if observation is None else as_text(observation)

    async def call(self, episode: int, name: str, arguments: dict[str, Any], most_chars: int) -> dict[str, Any]:
        environment, thread = self.in_use.get(episode), self.threads
        tools = {tool.__name__: tool for tool in self.items["tools"]}
        if environment is not None and name not in tools:
            tools, thread = environment.tools(), environment.thread
        try:
            text, failed = as_text(await call(thread, tools[name], **arguments)), False
        except Exception as error:
            text, failed = str({"error": str(error) or type(error).__name__}), True
        return {"text": text[:most_chars], "failed": failed}

    async def finish(self, episode: int) -> dict[str, Any]:
        environment, reward = self.in_use.pop(episode), None
        if hasattr(environment.instance, "get_reward"):
            reward = number(await call(environment.thread, environment.instance.get_reward))
        attributes = environment.attributes()
        self.idle.append(environment)
        return {"reward": reward, "attributes": attributes}

    async def abandon(self, episode: int) -> None:
        """An instance that failed may be in any state, so it is not used again."""
        self.in_use.pop(episode, None)

    async def play(self, row: str, base_url: str, api_key: str) -> float | None:
        return number(await call(self.threads, self.items["agent"][0], json.loads(row)["columns"], base_url, api_key))

    async def ping(self) -> None:
        """Its answer shows that no call holds the interpreter's lock or the event loop."""


def serve(socket: int) -> None:
    """The first request names the user's files."""
    own, host, loop = os.getpid(), Host(), asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    # The chat endpoint is on loopback, and its keys and requests must not go to a proxy.
    bypassed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    os.environ["no_proxy"] = bypassed if bypassed == "*" else f"{bypassed},127.0.0.1".lstrip(",")

    async def answer(request: Any) -> None:
        reply: dict[str, object]
        try:
            reply = {"value": [request["id"], await getattr(host, request["kind"])(**request["with"])]}
        except (Exception, asyncio.CancelledError) as error:
            reply = {"error": [request["id"], describe(error)]}
        sys.stdout.flush()
        if os.getpid() == own:
            send(socket, **reply)

    # The loop holds its tasks only weakly.
    tasks: set[asyncio.Task[None]] = set()

    def start(request: Any) -> None:
        task = loop.create_task(answer(request))
        tasks.add(task)
        task.add_done_callback(tasks.discard)

    with open(socket, "rb", closefd=False) as lines:
        # Outside the loop and on the main thread, since a file may start a loop of its own or set a signal's handler.
        first = json.loads(next(lines))
        try:
            host.import_items(first["with"]["items"])
        except Exception as error:
            return send(socket, error=[first["id"], describe(error)])
        send(socket, value=[first["id"], None])

        def listen() -> None:
            for line in lines:
                loop.call_soon_threadsafe(start, json.loads(line))

        threading.Thread(target=listen, daemon=True).start()
        try:
            loop.run_forever()
        except SystemExit as stop:
            # An ordinary exit would wait for the threads of every other episode.
            os._exit(stop.code if isinstance(stop.code, int) else 1)


if __name__ == "__main__":
    run(serve)
