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

    def on_thread() -> Any:
        try:
            return function(*values, **named)
        except StopIteration as stop:
            # A future cannot carry this one, and would never end.
            raise RuntimeError("StopIteration") from stop

    result = await asyncio.wrap_future(thread.submit(on_thread))
    return await result if inspect.isawaitable(result) else result


def is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.keys() == {"type", "text"} and part["type"] == "text"


def as_text(result: Any) -> str:
    """As in TRL, a result may be the parts of a message."""
    is_parts = isinstance(result, list) and all(is_text_part(part) for part in result)
    text = "".join(part["text"] for part in result) if is_parts and result else str(result)
    return text.encode(errors="replace").decode()


class Environment:
    """One instance, which serves episode after episode, as in TRL. Its plain methods all run on one thread, which
    database connections and browsers need."""

    def __init__(self) -> None:
        self.thread = ThreadPoolExecutor(1)
        self.instance: Any = None
        self.is_busy = False

    async def call(self, method: Function, /, **arguments: Any) -> Any:
        # An episode makes one call at a time. So one that is still running has timed out, and holds its thread.
        if self.is_busy:
            self.thread = ThreadPoolExecutor(1)
        thread, self.is_busy = self.thread, True
        try:
            return await call(thread, method, **arguments)
        finally:
            self.is_busy &= thread is not self.thread

    def tools(self) -> dict[str, Function]:
        methods = inspect.getmembers(type(self.instance), inspect.isfunction)
        return {name: getattr(self.instance, name) for name, _ in methods if name[0] != "_" and name not in RESERVED}

    def attributes(self) -> str:
        """Those that JSON can hold, for rewards that take `environments`."""
        found = {}
        for name in dir(self.instance):
            with contextlib.suppress(Exception):
                if not name.startswith("__"):
                    found[name] = json.loads(json.dumps(getattr(self.instance, name)))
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
        made.instance = await made.call(self.items["env"][0])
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
        observation = await environment.call(environment.instance.reset, **columns)
        return None if observation is None else as_text(observation)

    async def call(self, episode: int, name: str, arguments: dict[str, Any], most_chars: int) -> dict[str, Any]:
        tools = {tool.__name__: tool for tool in self.items["tools"]}
        try:
            if name in tools:
                result = await call(self.threads, tools[name], **arguments)
            else:
                result = await self.in_use[episode].call(self.in_use[episode].tools()[name], **arguments)
            text, failed = as_text(result), False
        except Exception as error:
            text, failed = str({"error": str(error) or type(error).__name__}), True
        return {"text": text[:most_chars], "failed": failed}

    async def finish(self, episode: int, with_attributes: bool) -> dict[str, Any]:
        environment, reward = self.in_use.pop(episode), None
        if hasattr(environment.instance, "get_reward"):
            reward = number(await environment.call(environment.instance.get_reward))
        attributes = await environment.call(environment.attributes) if with_attributes else ""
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
