"""Lends a worker what scripts/setup installed, where the user's interpreter lacks it."""

from __future__ import annotations

import importlib.util
import json
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

# Holds the `sys.path` of the interpreter that a worker has moved from.
LEFT_BEHIND = "STAGGER_USERS_PATH"


def environment() -> Path | None:
    """The one that holds the PyTorch that Stagger runs on, in `lib/python3.N/site-packages/torch`."""
    folders = Path(os.environ.get("STAGGER_PYTORCH", "")).parents
    return folders[3] if len(folders) > 3 and (folders[3] / "bin/python3").exists() else None


def is_same_python(home: Path) -> bool:
    """Compiled packages work only with the version that they were installed for."""
    return (home / "lib/python{}.{}".format(*sys.version_info)).is_dir()


class Spares:
    """The last finder that `import` asks. Each spare package has a folder of its own, with those that it needs."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if path is not None or not (self.folder / name / name).is_dir():
            return None
        # It needs its own versions of those, and cannot have them once the user's are imported.
        if any(entry.stem in sys.modules for entry in (self.folder / name).iterdir()):
            return None
        sys.path.insert(0, str(self.folder / name))
        return PathFinder.find_spec(name)


def offer_spares() -> None:
    """For an agent, which needs a client."""
    if (home := environment()) and is_same_python(home):
        sys.meta_path.append(Spares(home / "spares"))


def move_to_pytorch() -> None:
    """If this interpreter has no PyTorch, the worker starts again in the one that has. That brings the versions that
    PyTorch needs of other packages, and the user's come after them."""
    if LEFT_BEHIND in os.environ:
        sys.path += [folder for folder in json.loads(os.environ.pop(LEFT_BEHIND)) if folder not in sys.path]
    elif importlib.util.find_spec("torch") is None and (home := environment()) and hasattr(sys, "orig_argv"):
        os.environ[LEFT_BEHIND] = json.dumps(sys.path if is_same_python(home) else [])
        os.execv(home / "bin/python3", [str(home / "bin/python3"), *sys.orig_argv[1:]])
