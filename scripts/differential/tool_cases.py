"""Generates tools, environments and what a model says to them.

Where we mean to depart from TRL, a piece has two sources: the real one, and one under which TRL does what we promise.
"""

from __future__ import annotations

import json
import random
import textwrap
from dataclasses import dataclass, field
from typing import Any

TIMEOUT_S = 1
MOST_CHARS = 300
NO_ANSWER = f"no answer within {TIMEOUT_S} s"

HEAD = """
import argparse, asyncio, collections, contextlib, dataclasses, decimal, enum, io, json, math, os, signal, sqlite3
import subprocess, sys, threading, time
from typing import Any, Literal, Optional

DATABASE = sqlite3.connect(":memory:")
Point = collections.namedtuple("Point", "x y")
Colour = enum.Enum("Colour", "RED GREEN")

@dataclasses.dataclass
class Note:
    text: str
    marks: tuple = ()

class Unprintable(Exception):
    def __str__(self): raise RuntimeError("no text")

def ring(*_): raise TimeoutError("too slow")

@contextlib.contextmanager
def alarm(seconds):
    signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try: yield
    finally: signal.alarm(0)

def watch(prompts, completions, case, log_metric, log_extra, **others):
    desks = others.get("environments", [None] * len(case))
    for prompt, messages, number, desk in zip(prompts, completions, case, desks):
        state = desk and repr([desk.kept, desk.calls, desk.given, desk.count, desk._size(), type(desk).__name__])
        with open(os.environ["SEEN"], "a") as seen:
            seen.write(json.dumps({"case": number, "prompt": prompt, "messages": messages, "state": state}) + "\\n")
    log_extra("turns", [len(messages) for messages in completions])
    return [len(messages) / 4 for messages in completions]
"""

VALUES = [
    *["None", "True", "0", "-1.5", "10**30", "float('nan')", "''", "' padded\\n'", "'é😀\\u2028\\0'", "b'raw\\xff'"],
    *["(1, 'a')", "()", "{1: (2, 3), None: {4}}", "{'error': 'mine'}", "range(3)", "Point(1, 2)", "Colour.RED"],
    *["Note('n', (1,))", "decimal.Decimal('1.10')", "collections.Counter('aab')", "frozenset([7])", "1j"],
    *["collections.deque([1], 3)", "collections.OrderedDict(b=1, a=2)", "'\\'\"\\\\'", "ValueError('returned')"],
]
ERRORS = [
    "ValueError('bad \\'x\\'')",
    "KeyError('k')",
    "OSError(2, 'gone', 'f')",
    "Exception(1, 2)",
    "TimeoutError('é\\n')",
]
ARGUMENTS: dict[str, list[Any]] = {
    "int": [0, -7, 2**63, 10**25],
    "float": [1.0, 0.1, -2.5e-7, 1e-30],
    "bool": [True, False],
    "str": ["42", "null", "a\nb", 'q"\\', "é😀", "{x}", "True"],
    "Optional[str]": ["7", "word"],
    "list[int]": [[], [3, 1]],
    "dict[str, Any]": [{}, {"z": 1, "a": [None, 2.0]}],
    "Literal['up', 'down']": ["up"],
}
NAMES = ["x", "name", "function", "arguments", "thread", "call", "terms", "größe", "id", "kwargs"]


@dataclass(frozen=True)
class Body:
    ours: str
    theirs: str | None = None
    departure: str | None = None
    # Whether a coroutine can do it in TRL, whose loop is not on the main thread.
    suits_async: bool = True
    ends_process: bool = False


def told(text: str) -> str:
    return f"raise Exception({text!r})"


BASE = "what is no Exception is an error to read"
USUAL = [
    Body("return given"),
    Body("print(given); print('x', file=sys.stderr); return 'said'"),
    Body("time.sleep(0.06); return given"),
    Body("return sum(range(200_000))"),
    Body("return subprocess.run(['echo', 'hi'], capture_output=True, text=True).stdout"),
    Body("with alarm(5): return given", suits_async=False),
    Body("with alarm(0.02): time.sleep(30)", suits_async=False),
    Body("with alarm(0.02):\n    while True: pass", suits_async=False),
    Body("try:\n    with alarm(5): return 'set'\nexcept Exception: return 'swallowed'", suits_async=False),
    Body("return DATABASE.execute('select 1, 2').fetchone()", suits_async=False),
    Body("return asyncio.run(asyncio.sleep(0, 'ran'))", suits_async=False),
]
ODD = [
    Body("return [1, 'a']", "return str([1, 'a'])", "a list is shown as its text"),
    Body("return [{'type': 'text', 'text': 'a'}] * 2", "return 'aa'", "a list is shown as its text"),
    Body("return 'é' * 999", f"return 'é' * {MOST_CHARS} + '\\n[the rest is cut]'", "a long reply is cut"),
    Body("return '\\ud800'", "return '?'", "half a character becomes `?`"),
    Body("raise ValueError", told("ValueError"), "an error with no text is named"),
    Body("raise Unprintable", told("Unprintable"), "an error with no text is named"),
    Body("sys.exit(3)", told("SystemExit: 3"), BASE),
    Body("argparse.ArgumentParser().parse_args(['x'])", told("SystemExit: 2"), BASE),
    Body("raise KeyboardInterrupt", told("KeyboardInterrupt"), BASE),
    Body("raise asyncio.CancelledError", told("CancelledError"), BASE),
    Body("raise GeneratorExit('now')", told("GeneratorExit: now"), BASE),
]
HANGS = [Body(body, told(NO_ANSWER), "a call that hangs times out") for body in ("time.sleep(999)", "while True: pass")]
EXITS = Body("os._exit(3)", told("its process ended with status 3"), "a call ends its process", ends_process=True)


def body_of(rng: random.Random) -> Body:
    returns, raises = Body(f"return {rng.choice(VALUES)}"), Body(f"raise {rng.choice(ERRORS)}")
    kinds = [returns, raises, rng.choice(USUAL), rng.choice(ODD), rng.choice(HANGS), EXITS]
    return rng.choices(kinds, [30, 10, 45, 13, 1, 1])[0]


@dataclass
class Tool:
    name: str
    types: dict[str, str]
    body: Body
    is_async: bool
    is_method: bool

    @classmethod
    def of(cls, rng: random.Random, name: str, is_method: bool) -> Tool:
        types = {name: rng.choice(list(ARGUMENTS)) for name in rng.sample(NAMES, rng.randint(0, 3))}
        body = body_of(rng)
        return cls(name, types, body, body.suits_async and rng.random() < 0.25, is_method)

    def source(self, is_ours: bool) -> str:
        """TRL runs a turn's plain calls before its coroutines, and those all at once. So a method is plain there, since
        the order of calls shows in its environment."""
        parameters = ["self"] * self.is_method + [f"{name}: {kind}" for name, kind in self.types.items()]
        described = "".join(f"\n    {name}: Its {name}." for name in self.types)
        lines = [
            f'"""Does {self.name}.\n\nArgs:{described}\n"""' if described else f'"""Does {self.name}."""',
            f"given = ({''.join(f'{name}, ' for name in self.types)})",
            f"self.calls[len(self.calls)] = ({self.name!r}, given)" if self.is_method else "",
            self.body.ours if is_ours else self.body.theirs or self.body.ours,
        ]
        opening = "async def" if self.is_async and (is_ours or not self.is_method) else "def"
        return f"{opening} {self.name}({', '.join(parameters)}):\n" + textwrap.indent("\n".join(lines), "    ") + "\n"


@dataclass
class Case:
    seed: int
    row: dict[str, Any]
    turns: list[str] = field(default_factory=list)
    methods: list[Tool] = field(default_factory=list)
    rest_of_class: str = ""
    departures: set[str] = field(default_factory=set)
    # The process of its environment ends, and with it the episode.
    is_fatal: bool = False

    def source(self, is_ours: bool) -> str:
        members = self.rest_of_class + "".join(method.source(is_ours) for method in self.methods)
        return f"class Desk{self.seed}:\n{textwrap.indent(members, '    ')}\n"


def written(name: str, arguments: dict[str, Any], is_xml: bool) -> str:
    if not is_xml:
        return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"
    texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
    parameters = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def rest_of_class(rng: random.Random, observation: str | None) -> str:
    score = rng.choice(["len(self.calls)", "0.5", "True", "None", "-len(self.calls) / 8"])
    get_reward = rng.choice(
        [
            "",
            f"def get_reward(self): return {score}",
            f"async def get_reward(self): return {score}",
            f"def get_reward(self):\n    with alarm(5): return {score}",
            f"def get_reward(self):\n    try:\n        with alarm(5): return {score}\n    except Exception: return -9",
        ]
    )
    return f"""def __init__(self):
    self.lock, self.own = threading.Lock(), sqlite3.connect(":memory:")
def reset(self, **row):
    self.own.execute("select 1")
    self.calls, self.given, self.kept = {{}}, sorted(row), [{", ".join(rng.sample(VALUES, 3))}]
    return {observation!r}
@property
def count(self): return len(self.calls)
def _size(self): return len(self.kept)
{get_reward}
"""


def case_of(seed: int, shared: list[Tool], has_environment: bool, is_xml: bool) -> Case:
    """With `is_xml`, the model writes as Qwen3.5 does, and starts each turn within its thinking."""
    rng = random.Random(seed)
    system = [{"role": "system", "content": "Be brief."}] * (rng.random() < 0.3)
    case = Case(seed, {"prompt": [*system, {"role": "user", "content": f"Do #{seed}#."}], "case": seed})
    if has_environment:
        case.row["environment"] = f"Desk{seed}"
        case.methods = [Tool.of(rng, f"method{index}", True) for index in range(rng.randint(1, 3))]
        case.rest_of_class = rest_of_class(rng, rng.choice([None, "", " Your move.\n"]))

    def opening() -> str:
        thought = rng.choice(["", "hm", "a\n\nb", "maybe <tool_call>"])
        if is_xml:
            return f"{thought}\n</think>\n\n"
        return rng.choice(["", f"<think>\n{thought}\n</think>\n\n", f"<think>{thought}</think>"])

    for _ in range(rng.randint(0, 3)):
        tools = rng.choices(shared + case.methods * 4, k=rng.choice([1, 1, 2, 3]))
        if len({tool.is_async and not tool.is_method for tool in tools}) > 1:
            tools = tools[:1]
        calls = []
        for tool in tools:
            arguments = {name: rng.choice(ARGUMENTS[kind]) for name, kind in tool.types.items()}
            if rng.random() < 0.06 and len(tools) == 1:
                calls.append(written(tool.name, rng.choice([{**arguments, "unknown": "a"}, {"self": "a"}]), is_xml))
                continue
            calls.append(written(tool.name, arguments, is_xml))
            case.departures.update(filter(None, [tool.body.departure]))
            case.is_fatal |= tool.body.ends_process and has_environment
        if rng.random() < 0.03:
            calls = [written("absent", {}, is_xml)]
            case.departures, case.is_fatal = case.departures | {"an unknown tool's error lists the tools"}, False
            case.turns = []
        case.turns.append(opening() + rng.choice(["", "Let me see.\n"]) + "\n".join(calls))
    unfinished = ["never done"] if is_xml else ["<think>\nnever done"]
    case.turns.append(rng.choice([opening() + text for text in ("Done.", "It is <b>4</b>.", "a\n\nb")] + unfinished))
    return case
