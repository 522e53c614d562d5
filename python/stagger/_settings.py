"""Turns keyword arguments into flags. Rows and functions become files, which the command's workers can read."""

from __future__ import annotations

import base64
import collections
import contextlib
import datetime
import functools
import hashlib
import importlib.util
import inspect
import io
import itertools
import json
import keyword
import os
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from stagger._launch import CHECKOUT, StaggerError

ROWS = ("data", "eval.data", "pretrain.data")
# Its name is taken from the function, so that rewards and tools are called what the user called them.
FUNCTION_FILE = """# A function from the program that started this run, with all that it refers to.
import base64, pickle, sys

sys.path += [folder for folder in {paths!r} if folder not in sys.path]
globals()[{name!r}] = pickle.loads(base64.b64decode({pickled!r}))
"""


class Inputs:
    """The files that a call's rows and functions are stored in. None is ever overwritten."""

    def __init__(self, run: Path) -> None:
        self.run = run
        self.created: list[Path] = []
        self.functions = 0

    @classmethod
    @contextlib.contextmanager
    def of_run(cls, out: str | os.PathLike[str] | None) -> Iterator[Inputs]:
        """A call that is refused leaves nothing behind."""
        now = f"runs/{datetime.datetime.now():%Y%m%d-%H%M%S}"
        names = itertools.chain([now], (f"{now}-{count}" for count in itertools.count(2)))
        inputs = cls(Path(out or next(name for name in names if not os.path.exists(name))).absolute())
        try:
            yield inputs
        except Exception as error:
            if not isinstance(error, StaggerError) or error.code == 2:
                for folder in inputs.created:
                    shutil.rmtree(folder)
                for folder in (inputs.run / "inputs", inputs.run) if inputs.created else ():
                    with contextlib.suppress(OSError):
                        folder.rmdir()
            raise

    def store(self, name: str, text: str, identity: str | None = None) -> Path:
        """A file that has the same `identity`, which is its text unless one is given, stays as it is."""
        digest = hashlib.sha256((name + (identity or text)).encode()).hexdigest()
        path = self.run / "inputs" / digest[:12] / name
        if not path.parent.exists():
            path.parent.mkdir(parents=True)
            self.created.append(path.parent)
        if not path.exists():
            path.with_suffix(".partial").write_bytes(text.encode())
            path.with_suffix(".partial").rename(path)
        elif path.read_bytes() != text.encode():
            print(f"warning: going on with {path}, and the values that it referred to then", file=sys.stderr)
        return path

    def function(self, function: Any, fallback: str) -> str:
        name = getattr(function, "__name__", fallback)
        name = name if name.isidentifier() and not keyword.iskeyword(name) else fallback
        pickled = base64.b64encode(pickle_of(function)).decode()
        text = FUNCTION_FILE.format(paths=[os.path.abspath(each) for each in sys.path], name=name, pickled=pickled)
        self.functions += 1
        # A resume must know whether it has changed, and one function may pickle differently in each process.
        identity = f"{self.functions} {name} {source_of(function)}"
        return f"python:{self.store('function.py', text, identity)}:{name}"

    def rows(self, rows: Any, name: str) -> str:
        if hasattr(rows, "to_dict") and hasattr(rows, "iloc"):
            rows = rows.to_dict("records")
        lines = []
        for row in rows:
            if not isinstance(row, Mapping):
                raise TypeError(f"each row of `{name}` must be a dict, such as {{'prompt': ...}}, and not {row!r}")
            lines.append(json.dumps(dict(row), default=as_json) + "\n")
        return str(self.store(f"{name.replace('/', '_')}.jsonl", "".join(lines)))


def pickle_of(function: Any) -> bytes:
    """The wheel depends on cloudpickle. In a checkout, an interpreter that lacks it gets the one of scripts/setup."""
    if CHECKOUT and importlib.util.find_spec("cloudpickle") is None:
        sys.path += [str(home / "spares/cloudpickle") for home in (CHECKOUT / ".libtorch").resolve().parents[3:4]]
    try:
        import cloudpickle
    except ModuleNotFoundError:
        raise StaggerError(f"passing a function needs `{sys.executable} -m pip install cloudpickle`", 2) from None
    return bytes(cloudpickle.dumps(function))


def source_of(function: Any) -> str:
    """Empty for a class in a notebook, whose source Python does not keep."""
    if isinstance(function, functools.partial):
        return source_of(function.func)
    try:
        return inspect.getsource(
            function if inspect.isroutine(function) or inspect.isclass(function) else type(function)
        )
    except (OSError, TypeError):
        return ""


def as_json(value: Any) -> Any:
    """For what NumPy, PyTorch and `datasets` put into rows."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if any(kind.__module__ == "PIL.Image" for kind in type(value).__mro__):
        file = io.BytesIO()
        # PNG has no inks.
        (value.convert("RGB") if value.mode in ("CMYK", "YCbCr") else value).save(file, "PNG", compress_level=1)
        return {"bytes": file.getvalue()}
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, datetime.date):
        return value.isoformat()
    raise TypeError(f"a row holds a {type(value).__name__}, which JSON cannot; leave that column out")


def is_path(value: Any) -> bool:
    return isinstance(value, (str, os.PathLike))


def sources(value: Any, name: str, inputs: Inputs) -> str:
    """A path or a Hub id, some rows, a share paired with one of those, or a list or a dict of sources."""
    if is_path(value):
        return str(os.fspath(value))
    if type(value).__name__.endswith("DatasetDict"):
        raise TypeError(f"`{name}` has the splits {list(value)}; give one of them, such as dataset['train']")
    if isinstance(value, Mapping):
        if any(isinstance(each, list) and each and not isinstance(each[0], Mapping) for each in value.values()):
            raise TypeError(f"`{name}` looks like columns; give a list of rows, each of them a dict")
        named = {own: sources(each, own, inputs) for own, each in value.items()}
        for own, source in named.items():
            if not Path(source.rpartition("*")[2]).name.startswith(own.replace("/", "_")):
                raise ValueError(f"{source} goes by its own name, and cannot be called `{own}`")
        return " + ".join(named.values())
    if isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], (int, float)):
        return f"{value[0]}*{sources(value[1], name, inputs)}"
    if isinstance(value, (list, tuple)) and value and not any(isinstance(each, Mapping) for each in value):
        return " + ".join(sources(each, f"{name}-{count}", inputs) for count, each in enumerate(value, 1))
    return inputs.rows(value, name)


def plain(key: str, value: Any, inputs: Inputs) -> str:
    """A value as it would be typed after `--set KEY=`."""
    if key in ROWS:
        return sources(value, key.removesuffix(".data"), inputs)
    if callable(value):
        return inputs.function(value, key.removesuffix(".function"))
    if key == "stop":
        return json.dumps([value] if isinstance(value, str) else list(value))
    if isinstance(value, Mapping) and key == "env":
        return " + ".join(f"{name}={plain(key, each, inputs)}" for name, each in value.items())
    if isinstance(value, Mapping):
        return json.dumps(value)
    if isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], (int, float)):
        return f"{value[0]}*{plain(key, value[1], inputs)}"
    if isinstance(value, (list, tuple)) and key == "reward":
        return " + ".join(reward_terms(value, inputs))
    if isinstance(value, (list, tuple)):
        return ("," if key == "lora.targets" else " + ").join(plain(key, each, inputs) for each in value)
    return str(os.fspath(value)) if is_path(value) else str(value)


def reward_terms(rewards: Sequence[Any], inputs: Inputs) -> Iterator[str]:
    """Functions of one name, as all lambdas are, get a number from the second on: `reward`, `reward_2`."""
    counts: collections.Counter[str] = collections.Counter()
    for reward in rewards:
        term = plain("reward", reward, inputs)
        if callable(reward[-1] if isinstance(reward, tuple) else reward):
            name = term.rpartition(":")[2]
            counts[name] += 1
            term = term if counts[name] == 1 else f"{name}_{counts[name]}={term}"
        yield term


def flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """`learner={"epochs": 2}` gives `learner.epochs`, and `from_` gives `from`, which Python keeps for itself."""
    for key, value in settings.items():
        key = prefix + key.removesuffix("_")
        if isinstance(value, Mapping) and not prefix and key not in (*ROWS, "env") and "." not in key:
            yield from flattened(value, f"{key}.")
        elif value is not None:
            yield key, value


def flags_for(settings: Mapping[str, Any], inputs: Inputs) -> list[str]:
    given = dict(flattened(settings))
    # The user's functions need this interpreter's packages. A bare resume keeps the one that it had.
    if given:
        given.setdefault("rewards.python", sys.executable)
    flags = [f"--config={given.pop('config')}"] if "config" in given else []
    return flags + [f"--set={key}={plain(key, value, inputs)}" for key, value in given.items()]
