"""Runs the launch binary, or a peer, for the benchmarks and the GPU check."""

import json
import os
import re
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
LAUNCH = os.environ.get("LAUNCH", str(ROOT / "target/release/launch"))


@dataclass
class Result:
    stdout: str
    stderr: str
    # Of the largest single process.
    peak_gb: float

    def rows(self) -> list[Any]:
        return [json.loads(line) for line in self.stdout.splitlines()]


def run(command: Sequence[object], environment: dict[str, str] | None = None) -> Result:
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        words = [str(word) for word in command]
        child = subprocess.Popen(words, stdout=out, stderr=errors, env=os.environ | (environment or {}))
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
        out.seek(0)
        errors.seek(0)
        result = Result(out.read(), errors.read(), usage.ru_maxrss * 1024 / 1e9)
    if child.returncode != 0:
        raise RuntimeError(f"{' '.join(words)} ended with {child.returncode}: {result.stderr[-2000:]}")
    return result


def launch(flags: str, **values: object) -> Result:
    """Keywords become flags too, so that a path may hold spaces."""
    named = [word for name, value in values.items() for word in ("--" + name.replace("_", "-"), value)]
    return run([LAUNCH, *flags.split(), *named])


def records(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_prompts(path: Path, prompts: Sequence[str]) -> Path:
    path.write_text("".join(json.dumps({"prompt": prompt, "answer": "0"}) + "\n" for prompt in prompts))
    return path


def decode_rate(generated: Result) -> float:
    return float(re.findall(r"at ([0-9.]+) tokens/s", generated.stderr)[-1])
