"""Stagger from Python. Each function runs the `launch` command of its name, and takes any setting by keyword.

run = stagger.train(model="HuggingFaceTB/SmolLM2-135M-Instruct", data=rows, reward=function, steps=10)
"""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stagger._launch import StaggerError, launch
from stagger._settings import Inputs, flags_for, plain

__all__ = ["Run", "StaggerError", "evaluate", "sweep", "train"]

Folder = str | os.PathLike[str]


@dataclass(frozen=True)
class Run:
    """A finished run."""

    out: Path
    summary: dict[str, Any]

    @property
    def model(self) -> str:
        """The folder of the final model, which transformers loads."""
        return str(self.out / "model")

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """A row for each step, as in metrics.jsonl."""
        return self._rows("metrics.jsonl")

    @property
    def evaluations(self) -> list[dict[str, Any]]:
        """A row for each held-out evaluation, as in eval.jsonl."""
        return self._rows("eval.jsonl")

    def __fspath__(self) -> str:
        return str(self.out)

    def _rows(self, name: str) -> list[dict[str, Any]]:
        path = self.out / name
        return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []


def train(*, out: Folder | None = None, resume: bool = False, **settings: Any) -> Run:
    """Trains a model. Rows and functions are stored in `out`, so that `launch --resume` works without this program."""
    with Inputs.of_run(out) as inputs:
        flags = [f"--out={inputs.run}", *["--resume"] * resume, *flags_for(settings, inputs)]
        return Run(inputs.run, launch(flags))


def sweep(
    *,
    grid: Mapping[str, Iterable[Any]] | None = None,
    seeds: Iterable[int] = (),
    parallel: int = 1,
    out: Folder | None = None,
    resume: bool = False,
    **settings: Any,
) -> list[dict[str, Any]]:
    """Trains once for each point of `grid` and each seed. Returns a row for each run, as in results.csv."""
    with Inputs.of_run(out) as inputs:
        flags = ["sweep", f"--out={inputs.run}", f"--parallel={parallel}", *["--resume"] * resume]
        for key, values in (grid or {}).items():
            texts = [plain(key, value, inputs) for value in values]
            if any("," in text for text in texts):
                raise ValueError(f"a value of `{key}` in a grid cannot have a comma: {texts}")
            flags.append(f"--grid={key}={','.join(texts)}")
        flags += [f"--seeds={seed}" for seed in seeds]
        rows: list[dict[str, Any]] = launch([*flags, *flags_for(settings, inputs)])
        return rows


def evaluate(
    *,
    base: Folder | None = None,
    rows: int | None = None,
    samples: int | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    completions: Folder | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Measures a model on `data`, with intervals, and against a `base`. Returns what `launch eval --json` prints."""
    own = {"base": base, "rows": rows, "samples": samples, "top-p": top_p, "top-k": top_k, "completions": completions}
    with tempfile.TemporaryDirectory() as folder:
        inputs = Inputs(Path(folder))
        flags = [f"--{name}={plain(name, value, inputs)}" for name, value in own.items() if value is not None]
        result: dict[str, Any] = launch(["eval", *flags, *flags_for(settings, inputs)])
        return result
