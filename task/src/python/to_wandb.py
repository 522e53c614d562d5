"""Follows a run's records, and copies them to Weights & Biases.

Standard input is a socket with three requests: is the client there, start on this folder, and finish.
"""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import secrets
import shutil
import sys
import threading
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from stagger_worker import run, send

POLL_S = 1.0
RETRY_S = 30.0
# A table is a file to upload, so one goes with only a few of the steps.
TABLES_A_RUN = 20
MOST_STEPS_BETWEEN_TABLES = 50
# The newest line of the metrics that has been read for sending.
SENT = "sent.json"
SAMPLE_COLUMNS = ["step", "prompt", "completion", "answer", "reward"]


class Tail:
    """The whole lines of a file, as they are added. When a run is wound back its file is replaced, and read afresh."""

    def __init__(self, path: Path) -> None:
        self.path, self.inode, self.offset = path, 0, 0

    def read(self) -> list[Any]:
        if not self.path.exists():
            return []
        with self.path.open("rb") as file:
            status = os.fstat(file.fileno())
            if status.st_ino != self.inode or status.st_size < self.offset:
                self.inode, self.offset = status.st_ino, 0
            file.seek(self.offset)
            lines = [line for line in file if line.endswith(b"\n")]
        self.offset += sum(map(len, lines))
        return [json.loads(line) for line in lines]


def numbers(record: dict[str, Any], prefix: str) -> dict[str, Any]:
    flat = {}
    for name, value in record.items():
        if isinstance(value, dict):
            flat.update(numbers(value, f"{prefix}{name}/"))
        elif isinstance(value, (int, float)):
            flat[prefix + name] = value
    return flat


def replace(path: Path, text: str) -> None:
    path.with_suffix(".partial").write_text(text)
    path.with_suffix(".partial").rename(path)


def is_wound_back(folder: Path) -> bool:
    sent = folder / "wandb" / SENT
    return sent.exists() and json.loads(sent.read_text()) not in Tail(folder / "metrics.jsonl").read()


class WoundBack(Exception):
    """The run has started again from a checkpoint, before steps that were sent."""


class Copier:
    def __init__(self, folder: Path, project: str, settings: dict[str, Any]) -> None:
        import wandb

        own = folder / "wandb"
        own.mkdir(exist_ok=True)
        self.folder = folder
        # W&B keeps the first figures that it gets for a step, so steps that are trained again need another run there.
        replaces = is_wound_back(folder)
        if replaces:
            (own / "id").unlink(missing_ok=True)
            (own / SENT).unlink()
        if not (own / "id").exists():
            replace(own / "id", secrets.token_hex(8))
        earlier, (entity, _, project) = list(own.glob("offline-run-*")), project.rpartition("/")
        self.table = wandb.Table
        self.run = wandb.init(
            entity=entity or None,
            project=project,
            name=os.environ.get("WANDB_NAME", folder.name),
            id=(own / "id").read_text(),
            resume="allow",
            dir=folder,
            config=settings,
            allow_val_change=True,
            settings=wandb.Settings(console="off", silent=True, save_code=False, disable_git=True),
        )
        # Offline, all is written anew from the records, so that each step is there once. Online, W&B says what it has.
        for stale in earlier if self.run.offline else []:
            if not Path(self.run.dir).resolve().is_relative_to(stale.resolve()):
                shutil.rmtree(stale)
        if not self.run.offline:
            why = ", a new run, since steps are trained again" if replaces else ""
            print(f"Weights & Biases: {self.run.url}{why}", file=sys.stderr)
        self.step: int = self.run.step - 1 if self.run.resumed else 0
        self.evaluated: int = self.run.summary.get("eval/step", -1) if self.run.resumed else -1
        # An evaluation ends some steps after the one that it is of.
        self.run.define_metric("eval/*", step_metric="eval/step")
        self.table_every = min(max(1, settings["steps"] // TABLES_A_RUN), MOST_STEPS_BETWEEN_TABLES)
        self.tails = [Tail(folder / f"{name}.jsonl") for name in ("metrics", "samples", "eval")]
        self.samples: dict[int, list[Any]] = {}
        self.evaluations: deque[Any] = deque()
        # The newest step stays open, for an evaluation that is yet to end.
        self.row: dict[str, Any] = {}

    def copy(self) -> None:
        inode = self.tails[0].inode
        steps, samples, evaluations = (tail.read() for tail in self.tails)
        if self.tails[0].inode != inode and is_wound_back(self.folder):
            self.run.tags = (*(self.run.tags or ()), "replaced")
            self.run.finish()
            raise WoundBack
        if steps:
            replace(self.folder / "wandb" / SENT, json.dumps(steps[-1]))
        for sample in samples:
            if sample["step"] > self.step and sample["step"] % self.table_every == 0:
                cells = [sample[name] for name in SAMPLE_COLUMNS] + [json.dumps(sample.get("logged", {}))]
                self.samples.setdefault(sample["step"], []).append(cells)
        self.evaluations += [evaluation for evaluation in evaluations if evaluation["prompts"]]
        for record in steps:
            if record["step"] > self.step:
                self.commit()
                self.step, self.row = record["step"], numbers(record, "train/")
                if rows := self.samples.pop(self.step, None):
                    self.row["samples"] = self.table(columns=[*SAMPLE_COLUMNS, "logged"], data=rows)

    def commit(self) -> None:
        while self.evaluations and self.evaluations[0]["step"] <= self.evaluated:
            self.evaluations.popleft()
        if self.row and self.evaluations and self.evaluations[0]["step"] <= self.step:
            self.evaluated = self.evaluations[0]["step"]
            self.row.update(numbers(self.evaluations.popleft(), "eval/"))
        if self.row:
            self.run.log(self.row, step=self.step, commit=True)
        self.row = {}

    def finish(self) -> None:
        self.copy()
        self.commit()
        # Those that found no step to go with.
        for evaluation in self.evaluations:
            if evaluation["step"] > self.evaluated:
                self.run.log(numbers(evaluation, "eval/"))
        self.run.finish()


def connect(request: Any, over: threading.Event) -> Copier:
    has_warned = False
    while True:
        try:
            return Copier(Path(request["folder"]), request["project"], request["settings"])
        except Exception as error:
            if not has_warned:
                print(f"warning: cannot reach Weights & Biases, and will try again: {error}", file=sys.stderr)
            has_warned = True
            if over.wait(RETRY_S):
                raise


def follow(request: Any, over: threading.Event) -> None:
    os.nice(10)
    while True:
        with contextlib.suppress(WoundBack):
            copier = connect(request, over)
            while not over.wait(POLL_S):
                copier.copy()
            return copier.finish()


def serve(socket: int) -> None:
    # A folder named `wandb`, which the client leaves in many projects, must not pass for the client.
    sys.path[:] = filter(None, sys.path)
    over = threading.Event()
    following: Future[None] | None = None
    with open(socket, "rb", closefd=False) as requests:
        for request in map(json.loads, requests):
            try:
                if following is None and importlib.util.find_spec("wandb") is None:
                    raise ImportError(f"{sys.executable} has no `wandb`; install it, or set `rewards.python`")
                if "folder" in request:
                    following = ThreadPoolExecutor(1).submit(follow, request, over)
                elif following is not None:
                    over.set()
                    following.result()
                send(socket, value=[request["id"], None])
            except Exception as error:
                send(socket, error=[request["id"], str(error)])


if __name__ == "__main__":
    run(serve)
