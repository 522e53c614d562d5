"""Rows with awkward cells, of the types that each family of formats can hold."""

import datetime as dt
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal
from random import Random
from typing import Any, Literal
from zoneinfo import ZoneInfo

import pyarrow as pa

Row = dict[str, Any]
Family = Literal["sheet", "json", "typed"]
Maker = Callable[[Random], Any]

# fmt: off
PIECES = [
    "Total", "of", "sum", "prompt", "answer", "a, b", "x;y", "tab\there", 'say "hi"', '"', "'", "two\nlines",
    "cr\r\nlf", "é", "e\u0301", "表", "👩\u200d🔬", "\u2028", "\x85", "\x0c", "\u00a0", "\\n", "\\", "NaN", "Infinity",
    "null", "#N/A", "=1+1", "[1]", "{x}", "(7)", "1.200", "007", "<b>", "//", "#", "```", "  ", "|", "\x1b[0m", "\x7f",
]
MATH = [
    "(7)", "(1, 2)", "(1,2)", "1,2", "[0, 1)", "-3", "2.50", "007", "1e3", "1,000", "50%", "None", "NA", "true",
    "2024-01-02",
]
# fmt: on


def text(random: Random) -> str:
    words = [*random.choices(PIECES, k=random.randint(0, 4)), f"w{random.randrange(999)}"]
    random.shuffle(words)
    return random.choice(["", "", "", " "]) + " ".join(words) + random.choice(["", "", "", " ", "\n"])


def one_of(*values: Any) -> Maker:
    return lambda random: random.choice(values)


def sometimes(make: Maker) -> Maker:
    return lambda random: make(random) if random.random() < 0.7 else None


def moment(zone: dt.tzinfo | None) -> Maker:
    start = dt.datetime(1969, 3, 1, tzinfo=dt.UTC).replace(tzinfo=zone)
    return lambda random: start + dt.timedelta(days=random.randrange(30_000), seconds=random.randrange(86_400))


def whole(random: Random) -> int:
    return random.randint(-2000, 2000)


def fraction(random: Random) -> float:
    return random.randint(-40_000, 40_000) / random.choice([2, 4, 10, 100])


def conversation(random: Random) -> list[Row]:
    roles = random.choice([["user"], ["system", "user"], ["user", "assistant", "user"]])
    return [{"role": role, "content": text(random)} for role in roles]


def parameters(random: Random) -> list[str]:
    return sorted(random.sample(["port", "day", "depth"], random.randint(1, 2)))


def tools(random: Random) -> list[Row]:
    def tool() -> Row:
        schema = {"type": "object", "properties": {name: {"type": "string"} for name in parameters(random)}}
        return {"type": "function", "function": {"name": f"f{random.randrange(9)}", "parameters": schema}}

    return [tool() for _ in range(random.randint(1, 2))]


def calling(random: Random) -> list[Row]:
    call = {"type": "function", "function": {"name": "f", "arguments": dict.fromkeys(parameters(random), "v")}}
    return [{"role": "user", "content": "Go."}, {"role": "assistant", "content": "", "tool_calls": [call]}]


ODD_FLOATS = one_of(0.1, -0.0, 1e21, 5e-324, 1 / 3, 2.0, math.inf, -math.inf, math.nan)
# Each column's maker, and its type where Arrow would guess another.
FLAT: dict[str, tuple[Maker, Any]] = {
    "note": (sometimes(text), pa.string()),
    "count": (sometimes(whole), pa.int64()),
    "weight": (sometimes(fraction), pa.float64()),
    "flag": (sometimes(one_of(True, False)), pa.bool_()),
    "code": (one_of("007", "NA", "1e3", "2024-01-02", "null", "+1", "0x1F"), pa.string()),
    "large": (one_of(2**53 + 1, -(2**63), 2**63 - 1, 0), pa.int64()),
    "größe (cm)": (whole, pa.int64()),
}
NESTED: dict[str, tuple[Maker, Any]] = {
    "odd": (ODD_FLOATS, pa.float64()),
    "nothing": (one_of(None), pa.null()),
    "tests": (sometimes(lambda random: [text(random) for _ in range(random.randrange(3))]), pa.list_(pa.string())),
    "grid": (one_of([[1, 2], []], [], [[3]], [[4], None]), pa.list_(pa.list_(pa.int64()))),
    "extra_info": (lambda random: {"index": whole(random), "hint": sometimes(text)(random), "list": [1.5]}, None),
    "tools": (tools, None),
    "history": (calling, None),
}
ONLY_JSON: dict[str, tuple[Maker, Any]] = {
    "mixed": (one_of(1, "one", [1], {"a": None}, 1.5, True), None),
    "uneven": (one_of({"a": 1}, {"b": None}, {"a": 2, "c": {"d": []}}), None),
}
ONLY_TYPED: dict[str, tuple[Maker, Any]] = {
    "small": (sometimes(one_of(-128, 127, 0)), pa.int8()),
    "unsigned": (one_of(2**64 - 1, 0), pa.uint64()),
    "unsigned32": (one_of(2**32 - 1, 0), pa.uint32()),
    "single": (sometimes(one_of(0.1, 3.0, 1e10, -math.inf, math.nan)), pa.float32()),
    "singles": (one_of([0.1, 0.7], [math.inf, 2.5]), pa.list_(pa.float32(), 2)),
    "price": (sometimes(one_of(Decimal("1.50"), Decimal("-0.05"), Decimal("123456.78"))), pa.decimal128(12, 2)),
    "share": (one_of(Decimal("0.5"), Decimal("-0.1")), pa.decimal128(1, 1)),
    "day": (sometimes(lambda random: moment(None)(random).date()), pa.date32()),
    "hour": (lambda random: moment(None)(random).time(), pa.time64("us")),
    "local": (sometimes(moment(None)), pa.timestamp("us")),
    "nanos": (sometimes(moment(None)), pa.timestamp("ns")),
    "utc": (sometimes(moment(dt.UTC)), pa.timestamp("ms", "UTC")),
    "zoned": (moment(dt.UTC), pa.timestamp("ns", ZoneInfo("Asia/Kolkata"))),
    "raw": (sometimes(lambda random: text(random).encode()), pa.binary()),
    "picture": (one_of(b"\x89PNG\xff\x00"), pa.large_binary()),
    "long": (sometimes(text), pa.large_string()),
    "longs": (one_of(["a"], []), pa.large_list(pa.large_string())),
    "level": (sometimes(one_of("easy", "hard")), pa.dictionary(pa.int8(), pa.string())),
}


@dataclass
class Columns:
    makers: dict[str, Maker]
    types: dict[str, Any] = field(default_factory=dict)

    def rows(self, random: Random, count: int) -> list[Row]:
        rows = [{name: make(random) for name, make in self.makers.items()} for _ in range(count)]
        # One answer in LaTeX makes a math set of the column, where `(7)` is an answer like any other.
        if isinstance(rows[0]["answer"], str):
            random.choice(rows)["answer"] = "\\frac{1}{2}"
        return rows

    def table(self, rows: list[Row]) -> Any:
        return pa.table({name: pa.array([row[name] for row in rows], self.types.get(name)) for name in self.makers})


def columns(random: Random, family: Family, case: str) -> Columns:
    """Each row names its `case`, so that many cases can be read at once."""
    others = FLAT | {"sheet": {}, "json": NESTED | ONLY_JSON, "typed": NESTED | ONLY_TYPED}[family]
    chosen = {name: others[name] for name in random.sample(sorted(others), random.randint(0, min(8, len(others))))}
    prompts: list[tuple[str, Maker]] = [("prompt", text), ("question", text), ("problem", text)]
    prompts += [] if family == "sheet" else [("prompt", conversation), ("messages", conversation)]
    answers: list[Maker] = [whole, fraction, text, one_of(*MATH)]
    makers = [random.choice(prompts), ("answer", random.choice(answers)), ("completion", text), ("case", one_of(case))]
    makers += [(name, make) for name, (make, _) in chosen.items()]
    random.shuffle(makers)
    return Columns(dict(makers), {name: kind for name, (_, kind) in chosen.items()})
