"""Runs the user's tools, environments and agent, for many episodes at once. Requests are answered in any order."""

from __future__ import annotations

import asyncio
import base64
import functools
import inspect
import io
import json
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from stagger_calls import Call, NeedsMainThread, Outcome, Scheduler, Stopped, Terms, Thread
from stagger_copies import copy_of
from stagger_schema import of_function
from stagger_taskset import Taskset
from stagger_worker import Code, Function, describe, flush_output, run, score_of, send

# An environment's public methods that are not tools.
RESERVED = ("reset", "get_reward")
# Where a part may have its image: as in TRL, for OpenAI, in `datasets` and in MCP.
IMAGE_FIELDS = ("image", "image_url", "bytes", "base64", "data", "url", "path")
# Unicode keeps this out of all text.
IMAGE_PLACE = "\ufdd2"


class Raised(Exception):
    """Carries whatever the user's code raised, even what would end a task or the loop."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class NotText(Exception):
    pass


def value_of(outcome: Outcome) -> Any:
    if outcome.error is not None:
        raise Raised(outcome.error)
    return outcome.value


def is_picture(value: Any) -> bool:
    return any(kind.__module__ == "PIL.Image" for kind in type(value).__mro__)


def data_url(image: Any) -> Any:
    """Of a PIL image, a file's bytes or its path. Anything else is passed on, to be read or refused."""
    if is_picture(image):
        file = io.BytesIO()
        # PNG has no inks.
        (image.convert("RGB") if image.mode in ("CMYK", "YCbCr") else image).save(file, "PNG", compress_level=1)
        image = file.getvalue()
    elif isinstance(image, (str, os.PathLike)) and os.path.isfile(image):
        image = Path(image).read_bytes()
    return f"data:image/*;base64,{base64.b64encode(image).decode()}" if isinstance(image, bytes) else image


def image_in(part: Any) -> Any:
    """Nothing, unless it is an image or a part that holds one. A search's result that links to one is text."""
    if is_picture(part):
        return data_url(part)
    kind = part.get("type") if isinstance(part, dict) else None
    if kind in ("audio", "video") and kind in part:
        raise NotText(f"it gave the model a part of the type `{kind}`, and a model takes only text and images")
    if kind not in ("image", "image_url", "input_image"):
        return None
    images = {field: data_url(part[field]) for field in IMAGE_FIELDS if part.get(field) is not None}
    is_link = {field: field in ("url", "path") and not str(own).startswith("data:") for field, own in images.items()}
    return next((own for field, own in images.items() if not is_link[field]), None)


def as_shown(result: Any) -> dict[str, Any]:
    """Its text, and the image for each `IMAGE_PLACE` in that. As in TRL, a result may be the parts of a message."""
    parts = list(result) if isinstance(result, (list, tuple)) else [result]
    images = [image_in(part) for part in parts]
    are_texts = [isinstance(own, dict) and own.keys() == {"type", "text"} and own["type"] == "text" for own in parts]
    if not any(images) and not (isinstance(result, list) and parts and all(are_texts)):
        parts, images, are_texts = [result], [None], [False]
    text = "".join(
        IMAGE_PLACE if image else str(part["text"] if is_text else part).replace(IMAGE_PLACE, "\ufffd")
        for part, image, is_text in zip(parts, images, are_texts, strict=True)
    )
    return {"text": text.encode(errors="replace").decode(), "images": list(filter(None, images)), "error": None}


def error_text(error: BaseException) -> str:
    """As TRL shows it, but never empty, and never a bare exit status."""
    try:
        said = str(error)
    except Exception:
        said = ""
    name = type(error).__name__
    return str({"error": said if said and isinstance(error, Exception) else f"{name}: {said}" if said else name})


class Environment:
    """One instance, which serves episode after episode, as in TRL. Its plain methods all run on one thread, which
    database connections and browsers need."""

    def __init__(self, kind: int, scheduler: Scheduler) -> None:
        self.kind, self.owner, self.scheduler = kind, f"environment {kind}", scheduler
        self.thread: Thread = scheduler.main if self.owner in scheduler.needs_main else ThreadPoolExecutor(1)
        self.instance: Any = None
        self.was_interrupted = self.has_lost_thread = False
        self.interrupted: Call | None = None

    async def run(self, terms: Terms, method: Function, arguments: dict[str, Any], then: Function) -> Outcome:
        call = Call(terms, self.owner, method, arguments, then)
        if self.interrupted is not None and self.interrupted.inside and self.thread is not self.scheduler.main:
            # That call may hold its thread for ever.
            self.thread, self.has_lost_thread = ThreadPoolExecutor(1), True
        call.thread, call.has_lost_thread = self.thread if call.is_plain else None, self.has_lost_thread
        outcome = await self.scheduler.run(call)
        self.interrupted = call if isinstance(outcome.error, Stopped) else None
        self.was_interrupted |= self.interrupted is not None
        return outcome

    def is_reusable(self) -> bool:
        is_misplaced = self.owner in self.scheduler.needs_main and self.thread is not self.scheduler.main
        return not (is_misplaced or self.was_interrupted)

    def tools(self) -> dict[str, Function]:
        methods = inspect.getmembers(type(self.instance), inspect.isfunction)
        return {name: getattr(self.instance, name) for name, _ in methods if name[0] != "_" and name not in RESERVED}


class Host:
    """Each public method is a kind of request."""

    def __init__(self, items: list[Any]) -> None:
        # Agents wait for the model, so none is held back for another.
        self.scheduler = Scheduler(all_at_once=any(item["key"] in ("agent", "taskset") for item in items))
        self.items: dict[str, list[Function]] = {"tools": [], "env": [], "agent": []}
        self.files: list[list[str]] = []
        self.taskset: Taskset | None = None
        for item in items:
            if item["key"] == "taskset":
                self.taskset = Taskset(item["id"], item["settings"], **item["run"])
                continue
            code, kind = Code(item), "class" if item["key"] == "env" else "function"
            self.items[item["key"]].append(code.load(item["name"], kind))
            self.files.append(code.files())
        self.idle: list[list[Environment]] = [[] for _ in self.items["env"]]
        self.in_use: dict[int, Environment] = {}

    async def _environment(self, terms: Terms, kind: int) -> Environment:
        while self.idle[kind]:
            if (idle := self.idle[kind].pop()).is_reusable():
                return idle
        made = Environment(kind, self.scheduler)
        outcome = await made.run(terms, self.items["env"][kind], {}, lambda instance: instance)
        if isinstance(outcome.error, NeedsMainThread):
            return await self._environment(terms, kind)
        made.instance = value_of(outcome)
        return made

    async def inspect(self, terms: Terms) -> dict[str, Any]:
        tools, environments = [of_function(tool) for tool in self.items["tools"]], []
        for kind, idle in enumerate(self.idle):
            environment = await self._environment(terms, kind)
            if not callable(getattr(environment.instance, "reset", None)):
                raise TypeError("an environment needs a method `reset`")
            methods = [of_function(method) for method in environment.tools().values()]
            environments.append({"tools": tools + methods, "has_reward": hasattr(environment.instance, "get_reward")})
            idle.append(environment)
        for agent in self.items["agent"]:
            try:
                inspect.signature(agent).bind({}, "", "")
            except TypeError:
                raise TypeError("an agent must take three arguments: row, base_url and api_key") from None
        return {"tools": tools, "environments": environments, "files": self.files}

    async def open(self, terms: Terms, kind: int) -> None:
        self.in_use[terms.episode] = await self._environment(terms, kind)

    async def reset(self, terms: Terms, row: str, is_picked: bool) -> Any:
        environment = self.in_use[terms.episode]
        columns, parameters = json.loads(row)["columns"], inspect.signature(environment.instance.reset).parameters
        takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
        # As in TRL, the column that picked the environment is not among the rest.
        given = {
            name: value
            for name, value in columns.items()
            if name in parameters or (takes_any and not (is_picked and name == "environment"))
        }

        def shown(observation: Any) -> dict[str, Any] | None:
            return None if observation is None else as_shown(observation)

        return value_of(await environment.run(terms, environment.instance.reset, given, shown))

    async def call(self, terms: Terms, name: str, arguments: str, most_chars: int) -> dict[str, Any] | None:
        """Nothing, if its time ran out."""
        given = json.loads(arguments)
        if tool := next((each for each in self.items["tools"] if each.__name__ == name), None):
            outcome = await self.scheduler.run(Call(terms, f"tool {name}", tool, given, as_shown))
        else:
            environment = self.in_use[terms.episode]
            outcome = await environment.run(terms, getattr(environment.instance, name), given, as_shown)
        if isinstance(outcome.error, Stopped):
            return None
        if outcome.error is None or isinstance(outcome.error, (NeedsMainThread, NotText)):
            shown: dict[str, Any] = value_of(outcome)
            return {**shown, "text": shown["text"][:most_chars]}
        return {"text": error_text(outcome.error)[:most_chars], "error": describe(outcome.error)[:300]}

    async def reward(self, terms: Terms) -> Any:
        environment = self.in_use[terms.episode]
        return value_of(await environment.run(terms, environment.instance.get_reward, {}, score_of))

    async def copy(self, terms: Terms, wanted: list[str]) -> Any:
        environment = self.in_use[terms.episode]
        return value_of(
            await environment.run(terms, copy_of, {"instance": environment.instance, "wanted": wanted}, str)
        )

    async def close(self, terms: Terms, is_finished: bool) -> None:
        """An instance whose episode failed may be in any state, so it is not used again."""
        self.scheduler.abandon(terms.episode)
        environment = self.in_use.pop(terms.episode, None)
        if environment is not None and is_finished:
            self.idle[environment.kind].append(environment)

    async def tasks(self, _: Terms) -> list[str]:
        return await asyncio.to_thread(self.taskset.rows) if self.taskset else []

    async def play(self, terms: Terms, row: str, base_url: str, api_key: str, tokenizer: str | None) -> Any:
        play = functools.partial(self.taskset.play, tokenizer) if self.taskset else self.items["agent"][0]
        agent = functools.partial(play, json.loads(row)["columns"], base_url, api_key)
        return value_of(await self.scheduler.run(Call(terms, "agent", agent, {}, score_of)))

    async def ping(self, _: Terms) -> None:
        await self.scheduler.sign_of_life()


async def answer(socket: int, host: Host, request: Any) -> None:
    number, given = request["id"], request["with"]
    # What other workers have found, so that no episode is played again for it a second time.
    host.scheduler.needs_main.update(request["terms"].pop("needs_main", []))
    terms = Terms(lambda news: send(socket, **{news: number}), **request["terms"])
    reply: dict[str, object]
    try:
        reply = {"value": [number, await getattr(host, request["kind"])(terms, **given)]}
    except Exception as caught:
        error = caught.error if isinstance(caught, Raised) else caught
        is_misplaced = isinstance(error, NeedsMainThread)
        reply = {"misplaced": [number, str(error)]} if is_misplaced else {"error": [number, describe(error)]}
    flush_output()
    send(socket, **reply)


async def answer_all(socket: int, host: Host) -> None:
    # The loop holds its tasks only weakly.
    tasks: set[asyncio.Task[None]] = set()
    loop, unread = asyncio.get_running_loop(), bytearray()

    def read() -> None:
        try:
            received = os.read(socket, 1 << 20)
        except ConnectionError:
            received = b""
        if not received:
            loop.remove_reader(socket)
        unread.extend(received)
        whole = unread.rfind(b"\n") + 1
        for line in unread[:whole].splitlines():
            task = loop.create_task(answer(socket, host, json.loads(line)))
            tasks.add(task)
            task.add_done_callback(tasks.discard)
        del unread[:whole]

    loop.add_reader(socket, read)
    await host.scheduler.keep_time()


def serve(socket: int) -> None:
    """The first request names the user's files, and no other comes before its answer."""
    # The chat endpoint is on loopback, and its keys and requests must not go to a proxy.
    bypassed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    os.environ["no_proxy"] = bypassed if bypassed == "*" else f"{bypassed},127.0.0.1".lstrip(",")
    with open(socket, "rb", closefd=False) as lines:
        first = json.loads(next(lines))
    try:
        host = Host(first["with"]["items"])
    except BaseException as error:
        return send(socket, error=[first["id"], describe(error)])
    send(socket, value=[first["id"], None])
    scheduler = host.scheduler
    threading.Thread(target=scheduler.loop.run_until_complete, args=[answer_all(socket, host)], daemon=True).start()
    try:
        scheduler.main.run_forever()
    finally:
        # A signal's handler has raised between two calls. An ordinary exit would wait for every other thread.
        print(describe(sys.exc_info()[1] or SystemExit()), file=sys.stderr)
        os._exit(1)


if __name__ == "__main__":
    run(serve)
