"""Runs the launch binary, or a peer, for the benchmarks and the checks."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests/fixtures/pytorch"
DEADLINE_S = 120
LAUNCH = os.environ.get("LAUNCH") or str(ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release/launch")

Figures = dict[str, Any]


@dataclass
class Result:
    stdout: str
    stderr: str
    # Of the largest single process.
    peak_gb: float

    def rows(self) -> list[Any]:
        return [json.loads(line) for line in self.stdout.splitlines()]


# A child's peak memory starts from its parent's, so a parent that has none stands in between.
MEASURE = """import resource, subprocess, sys
code = subprocess.call(sys.argv[1:])
print(f"\\n{resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss}", file=sys.stderr)
sys.exit(code)"""


_end: float | None = None


def give_up_at(monotonic_s: float) -> None:
    """From now on, a command that is still running then is ended, and fails."""
    global _end
    _end = monotonic_s


def run(command: Sequence[object], environment: dict[str, str] | None = None) -> Result:
    if _end is not None:
        if _end <= time.monotonic():
            raise RuntimeError("no time is left")
        command = ["timeout", "--signal=KILL", _end - time.monotonic() + 0.01, *command]
    # Files, not pipes, which a daemon that the command starts would hold open.
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        words, variables = [str(word) for word in command], os.environ | (environment or {})
        code = subprocess.call([sys.executable, "-c", MEASURE, *words], stdout=out, stderr=errors, env=variables)
        out.seek(0)
        errors.seek(0)
        stdout, (stderr, _, peak) = out.read(), errors.read().rstrip().rpartition("\n")
    if code != 0:
        raise RuntimeError(f"{' '.join(words)} ended with {code}: {stderr[-2000:]}")
    # macOS counts in bytes, and Linux in KiB.
    return Result(stdout, stderr, int(peak) * (1 if sys.platform == "darwin" else 1024) / 1e9)


def until(what: str, check: Callable[[], object], pause_s: float = 0.05) -> None:
    deadline = time.monotonic() + DEADLINE_S
    while not check():
        assert time.monotonic() < deadline, f"hung while waiting for {what}"
        time.sleep(pause_s)


def launch(flags: str, **values: object) -> Result:
    """Keywords become flags too, so that a path may hold spaces."""
    named = [word for name, value in values.items() for word in ("--" + name.replace("_", "-"), value)]
    return run([LAUNCH, *flags.split(), *named])


def records(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def show(name: str, **figures: float) -> None:
    print(json.dumps({"name": name} | {key: float(f"{value:.4g}") for key, value in figures.items()}), flush=True)


def write_prompts(path: Path, prompts: Sequence[str]) -> Path:
    path.write_text("".join(json.dumps({"prompt": prompt, "answer": "0"}) + "\n" for prompt in prompts))
    return path


def decode_rate(generated: Result) -> float:
    return float(re.findall(r"at ([0-9.]+) tokens/s", generated.stderr)[-1])
