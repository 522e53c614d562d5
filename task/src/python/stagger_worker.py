"""What every worker shares: loading the user's file, answering the trainer, and leaving no process behind."""

from __future__ import annotations

import contextlib
import ctypes
import importlib.util
import inspect
import json
import math
import os
import select
import signal
import sys
import traceback
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, NoReturn

from stagger_spares import offer_spares

Function = Callable[..., Any]

# Linux's option for a process to adopt its descendants' orphans.
PR_SET_CHILD_SUBREAPER = 36
# And for it to get a signal when its parent ends.
PR_SET_PDEATHSIG = 1
# The characters of a logged value that are kept.
MOST_LOGGED = 20_000


def root_of(file: Path) -> Path:
    """The folder from which `import` would reach the file."""
    root = file.parent
    while (root / "__init__.py").exists() and root != root.parent:
        root = root.parent
    return Path.cwd() if root == file.parent and file.is_relative_to(Path.cwd()) else root


def module_name(file: Path) -> str:
    """The name under which the file imports, which relative imports and process pools need. Its packages are loaded."""
    for root in [root_of(file), file.parent]:
        parts = [part for part in file.relative_to(root).with_suffix("").parts if part != "__init__"]
        # A package around the file may need more than the file does.
        with contextlib.suppress(Exception):
            spec = importlib.util.find_spec(".".join(parts))
            if spec is not None and spec.origin is not None and file.samefile(spec.origin):
                return spec.name
    return f"stagger_file_{zlib.crc32(os.fsencode(file)):x}"


def run_file(file: Path, source: bytes) -> ModuleType:
    # The file may import its neighbours, but they must not hide the standard library.
    sys.path[:] = [*filter(None, sys.path), str(file.parent), str(root_of(file)), os.getcwd()]
    spec = importlib.util.spec_from_file_location(module_name(file), file)
    if spec is None:
        raise ImportError(f"{file} is not a .py file")
    module = sys.modules.get(spec.name)
    if module is None:
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        # Python's cached bytecode would miss an edit that keeps the file's size and the second of its time stamp.
        exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    return module


class Code:
    """The user's file or module, as a request names it. Only a file comes with its source."""

    def __init__(self, request: Any) -> None:
        self.is_agent = request.get("key") == "agent"
        self.source: str | None = request["source"]
        self.place: str = request["path"] if self.source is None else os.path.abspath(request["path"])

    def load(self, name: str, kind: str = "function") -> Function:
        if self.is_agent:
            offer_spares()
        if self.source is None:
            sys.path[:] = [*filter(None, sys.path), os.getcwd()]
            module = importlib.import_module(self.place)
        else:
            module = run_file(Path(self.place), self.source.encode("latin-1"))
        function: Function | None = getattr(module, name, None)
        if not callable(function):
            present = [key for key, own in vars(module).items() if inspect.isfunction(own) or inspect.isclass(own)]
            raise LookupError(f"{self.place} has no {kind} `{name}`; it has {present}")
        return function

    def files(self) -> list[str]:
        """Once it is loaded. A module may have none, as one from a zip archive."""
        file = getattr(sys.modules[self.place], "__file__", None) if self.source is None else self.place
        return own_files(Path(file)) if file and (self.source is not None or os.path.isfile(file)) else []


def own_files(file: Path) -> list[str]:
    """The file and the neighbours that it has imported, without any library that is installed among them."""
    root, found = root_of(file), {file}
    for module in list(sys.modules.values()):
        path = inspect.getattr_static(module, "__file__", None)
        if isinstance(path, str) and Path(path).is_relative_to(root) and os.path.isfile(path):
            found.add(Path(path))
    libraries = (os.path.dirname(os.__file__), "site-packages", "dist-packages")
    return sorted(str(path) for path in found if path == file or not any(each in str(path) for each in libraries))


def number(result: Any) -> float | None:
    if isinstance(result, (str, bytes)):
        raise TypeError(f"a score must be a number or None, not {result!r}")
    if result is not None and math.isinf(float(result)):
        raise ValueError("a score is infinite")
    return None if result is None or math.isnan(float(result)) else float(result)


def as_json(value: Any) -> Any:
    """What JSON cannot hold becomes its text, and NaN becomes null."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {as_json(str(key)): as_json(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return [as_json(each) for each in value]
    if value is None or isinstance(value, (int, float)):
        return value if value is not None and abs(value) <= sys.float_info.max else None
    return str(value).encode(errors="replace").decode()


def logged(name: object, value: Any, weight: float = 1.0) -> list[Any]:
    """A value for a sample's record, with its weight in the step's mean."""
    text = json.dumps(as_json(value))
    return [as_json(str(name)), text if len(text) <= MOST_LOGGED else json.dumps(text[:MOST_LOGGED] + "..."), weight]


def score_of(result: Any) -> dict[str, Any]:
    """As in verl, a dict has the `score`, and its other keys are logged."""
    if not isinstance(result, Mapping):
        return {"value": number(result), "logged": []}
    key = next((key for key in ("score", "reward") if key in result), None)
    if key is None:
        raise TypeError(f"a dict must have a `score`, and this one has {list(result)}")
    return {"value": number(result[key]), "logged": [logged(name, result[name]) for name in result if name != key]}


def describe(error: BaseException) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith("<")]
    frames = [frame for frame in frames if frame.filename != importlib.__file__]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    said = "(its text cannot be made)"
    with contextlib.suppress(Exception):
        said = str(error)
    if isinstance(error, ModuleNotFoundError):
        place += f"; install it for {sys.executable}, or set `rewards.python` to an interpreter that has it"
    return f"{type(error).__name__}: {said}{place}".encode(errors="replace").decode()


def flush_output() -> None:
    """The user's code may have closed its standard output, or put anything in its place."""
    with contextlib.suppress(Exception):
        sys.stdout.flush()


def end_if_forked(own: int, error: BaseException | None) -> None:
    """A child that the user's code has forked ends where it leaves that code."""
    if os.getpid() != own:
        flush_output()
        status = error.code if isinstance(error, SystemExit) else error
        os._exit(status if isinstance(status, int) else status is not None)


def send(socket: int, **reply: object) -> None:
    # Once the trainer has gone, this process is ended too.
    with contextlib.suppress(ConnectionError), open(socket, "w", closefd=False) as out:
        out.write(json.dumps(reply) + "\n")


def answer_each(socket: int, start: Callable[[Any, Code], tuple[Function, dict[str, object]]]) -> None:
    """The first request has `start` load the user's file, and give what answers each later one and what it found."""
    own, answer = os.getpid(), None
    with open(socket, "rb", closefd=False) as requests:
        for request in map(json.loads, requests):
            reply: dict[str, object]
            try:
                if answer is None:
                    code = Code(request)
                    answer, found = start(request, code)
                    reply = {"value": [request["id"], {**found, "files": code.files()}]}
                else:
                    reply = {"value": [request["id"], answer(request)]}
            except BaseException as error:
                end_if_forked(own, error)
                reply = {"error": [request["id"], describe(error)]}
            end_if_forked(own, None)
            # An alarm that was left set would go off in some other call.
            signal.alarm(0)
            flush_output()
            send(socket, **reply)


class Status(NamedTuple):
    """Of a process or a thread. One that has gone, like any outside Linux, waits and has no parent."""

    is_ready: bool
    parent: int

    @classmethod
    def of(cls, task: int | str) -> Status:
        with contextlib.suppress(OSError, ValueError):
            state, parent = Path(f"/proc/{task}/stat").read_bytes().rpartition(b")")[2].split()[:2]
            return cls(state == b"R", int(parent))
        return cls(False, 0)


def process_ids() -> list[int]:
    return sorted(int(name) for name in os.listdir("/proc") if name.isdigit()) if sys.platform == "linux" else []


def adopt_orphans() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def end_all(*_: object) -> None:
    """Each child's end makes orphans of its own children, even those that left the process group."""
    adopt_orphans()
    with contextlib.suppress(OSError):
        while children := [pid for pid in process_ids() if Status.of(pid).parent == os.getpid()]:
            for child in children:
                os.kill(child, signal.SIGKILL)
            for child in children:
                os.waitpid(child, 0)
    os.killpg(0, signal.SIGKILL)


def guard(socket: int, child: int) -> NoReturn:
    """Ends all that the function has started, once the trainer or the function is gone. A thread could not, as a
    function that hangs may hold the interpreter's lock."""
    hang_up = select.poll()
    hang_up.register(socket, select.POLLHUP)
    try:
        ended = 0
        while ended != child and not hang_up.poll(0 if ended else 50):
            ended, status = os.waitpid(-1, os.WNOHANG)
            if ended == child:
                send(socket, ended=f"ended with status {os.waitstatus_to_exitcode(status)}")
    finally:
        end_all()
    raise SystemExit


def run(serve: Callable[[int], None]) -> None:
    """Calls `serve` with the socket, in a process that is watched."""
    socket = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    adopt_orphans()
    if child := os.fork():
        guard(socket, child)
    if sys.platform == "linux":
        # Should the guard itself be killed, this process does its job.
        signal.signal(signal.SIGPWR, end_all)
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGPWR, 0, 0, 0)
    # A child that the user's code forks must neither read requests nor answer them.
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.register_at_fork(after_in_child=lambda: os.dup2(nowhere, socket, inheritable=False))
    serve(socket)
