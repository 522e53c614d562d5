"""Runs the `launch` command: shows its progress, raises its errors, and passes an interrupt on."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from importlib import metadata
from pathlib import Path
from typing import Any

INTERRUPTED = 130
# Where the package lies in `python/` of a checkout, if it does.
CHECKOUT = next((root for root in Path(__file__).resolve().parents[2:3] if (root / "scripts/setup").exists()), None)


class StaggerError(RuntimeError):
    """`launch` failed. Its `code` is 2 for bad input, which is found before any work, and otherwise 1."""

    def __init__(self, message: str, code: int = 1) -> None:
        super().__init__(message)
        self.code = code


def program() -> str:
    """The one that was installed with this package, or built in its checkout, whatever is on the PATH."""
    if named := os.environ.get("STAGGER_LAUNCHER"):
        return named
    if CHECKOUT:
        built = CHECKOUT / os.environ.get("CARGO_TARGET_DIR", "target") / "release/launch"
        if not built.exists():
            raise StaggerError(f"there is no {built}; build it with `{CHECKOUT}/scripts/run doctor`")
        return str(built)
    with contextlib.suppress(metadata.PackageNotFoundError, StopIteration):
        return next(str(file.locate()) for file in metadata.files("stagger") or [] if file.name == "launch")
    raise StaggerError("this copy of the package has no `launch`; install the wheel, or name one in STAGGER_LAUNCHER")


def launch(arguments: list[str]) -> Any:
    """Returns what the command prints as JSON."""
    # The command ends when this socket closes, so it cannot outlive a notebook's kernel.
    tether, theirs = socket.socketpair()
    with tether, tempfile.TemporaryFile() as stdout:
        with theirs:
            # In a session of its own, it gets each Ctrl-C once, from here.
            process = subprocess.Popen(
                [program(), *arguments, "--json", "--tethered"],
                stdin=theirs.fileno(),
                stdout=stdout,
                stderr=subprocess.PIPE,
                start_new_session=True,
                encoding="utf-8",
                errors="replace",
            )
        errors: list[str] = []
        relay = threading.Thread(target=show_progress, args=(process, errors), daemon=True)
        relay.start()
        was_interrupted = wait(process)
        # What the user's own code left running may hold the pipe open.
        relay.join(timeout=5)
        if was_interrupted or process.returncode == INTERRUPTED:
            raise KeyboardInterrupt
        if process.returncode != 0:
            message = errors[-1] if errors else f"launch ended with status {process.returncode}"
            raise StaggerError(message, 2 if process.returncode == 2 else 1)
        stdout.seek(0)
        return json.load(stdout)


def show_progress(process: subprocess.Popen[str], errors: list[str]) -> None:
    """Writes through `sys.stderr`, since a notebook does not show what a child process prints."""
    assert process.stderr is not None
    with process.stderr as lines:
        for line in lines:
            if line.startswith("error: "):
                errors.append(line.removeprefix("error: ").strip())
            print(line, end="", file=sys.stderr, flush=True)


def wait(process: subprocess.Popen[str]) -> bool:
    """A first interrupt has the run save a checkpoint, and a second ends it at once. Returns whether there was one."""
    was_interrupted = False
    while process.poll() is None:
        try:
            process.wait()
        except KeyboardInterrupt:
            was_interrupted = True
            process.send_signal(signal.SIGINT)
    return was_interrupted
