"""Tables, against `datasets`: the rows that a reward is given, from files as programs and people save them."""

import base64
import datetime as dt
import json
import math
import struct
import subprocess
import sys
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

import datasets

from differential.outcome import Outcome
from differential.tables.cases import Case, generate
from differential.tables.rows import Row

BATCH = 50
# Where the library does not give the rows that were saved, and we do.
DEPARTURES = {
    "sheet": "a CSV's cells stay text",
    "json": "JSON's values keep their types, and tools only their own fields",
    "typed": "a table's tools keep only their own fields",
}
NOT_COLUMNS = ["completion_ids", "trainer_state", "log_metric", "log_extra"]
# Its score is the number of the line that it wrote, which tells the rows' order.
ECHO = f"""import json
seen = []
def echo(prompts, completions, **columns):
    row = {{name: cells[0] for name, cells in columns.items() if name not in {NOT_COLUMNS}}}
    text = completions[0] if isinstance(completions[0], str) else completions[0][0]["content"]
    seen.append(row | {{"prompt": prompts[0], "completion": text}})
    with open("seen.jsonl", "a") as file:
        print(json.dumps(seen[-1]), file=file)
    return [len(seen) - 1]
"""


def our_rows(launch: Path, work: Path, cases: list[Case]) -> list[Row] | str:
    """The rows of all the cases, or the refusal."""
    seen = work / "seen.jsonl"
    seen.unlink(missing_ok=True)
    command = [str(launch), "score", "--json", "--threads=1", "--reward=python:echo.py:echo"]
    command += [f"--set=rewards.python={sys.executable}", "--set=rewards.python_workers=1"]
    command += [f"--data={case.data}" for case in cases]
    ended = subprocess.run(command, cwd=work, capture_output=True, text=True, check=False)
    if ended.returncode != 0:
        return f"exit {ended.returncode}: {ended.stderr.strip()}"
    rows = [json.loads(line) for line in seen.read_bytes().splitlines()]
    return [rows[int(json.loads(line)["reward"])] for line in ended.stdout.splitlines()]


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def same(ours: Any, theirs: Any, path: tuple[str, ...], is_sheet: bool) -> bool:
    """Whether `ours`, which came through JSON, is the value `theirs`."""
    if is_missing(theirs) or ours is None:
        return ours is None and is_missing(theirs)
    if isinstance(theirs, dict):
        # Only in tools and calls does it matter whether a field is null or absent.
        is_exact = path[:1] == ("tools",) or "tool_calls" in path
        if not isinstance(ours, dict) or (is_exact and ours.keys() != theirs.keys()):
            return False
        return all(same(ours.get(name), theirs.get(name), (*path, name), is_sheet) for name in {*ours, *theirs})
    if isinstance(theirs, list):
        is_as_long = isinstance(ours, list) and len(ours) == len(theirs)
        return is_as_long and all(same(a, b, path, is_sheet) for a, b in zip(ours, theirs, strict=True))
    try:
        return same_scalar(ours, theirs, is_sheet, is_single=path[-1].startswith("single"))
    except (ValueError, TypeError, ArithmeticError):
        return False


def same_scalar(ours: Any, theirs: Any, is_sheet: bool, is_single: bool) -> bool:
    if isinstance(theirs, dt.datetime):
        read = dt.datetime.fromisoformat(ours.replace(" +", "+"))
        return read.replace(tzinfo=read.tzinfo or dt.UTC) == theirs.replace(tzinfo=theirs.tzinfo or dt.UTC)
    if isinstance(theirs, dt.date | dt.time):
        return type(theirs).fromisoformat(ours) == theirs
    if isinstance(theirs, Decimal):
        return Decimal(str(ours)) == theirs
    if isinstance(theirs, bytes):
        return bool(ours.encode() == theirs or base64.b64decode(ours) == theirs)
    if is_single:
        return struct.pack("f", ours) == struct.pack("f", theirs)
    if is_sheet and isinstance(theirs, str):
        return bool(ours == theirs.replace("\r\n", "\n"))
    if is_sheet:
        return bool(ours == str(theirs) or Decimal(ours) == Decimal(str(theirs)))
    return bool(ours == theirs and isinstance(ours, bool) == isinstance(theirs, bool))


def difference(ours: list[Row], theirs: list[Row], is_sheet: bool) -> str:
    if len(ours) != len(theirs):
        return f"{len(ours)} rows for {len(theirs)}"
    for number, (own, other) in enumerate(zip(ours, theirs, strict=True), 1):
        # Whichever column asks, it reaches a reward as `prompt` too.
        asked = next((other[name] for name in ("prompt", "messages", "question", "problem") if name in other), None)
        for name in sorted({*own, *other}):
            value = asked if name == "prompt" else other.get(name)
            if not same(own.get(name), value, (name,), is_sheet):
                return f"row {number}, `{name}`: {own.get(name)!r} for {value!r}"
    return ""


def is_padded(value: Any, within: bool = False) -> bool:
    if isinstance(value, dict):
        return any(
            (within and field is None) or is_padded(field, within or name in ("tools", "tool_calls"))
            for name, field in value.items()
        )
    return isinstance(value, list) and any(is_padded(item, within) for item in value)


def judge(case: Case, ours: list[Row] | str) -> Outcome:
    if isinstance(ours, str):
        is_meant = case.refusal and case.refusal in ours and ours.startswith("exit 2") and f"case-{case.seed}" in ours
        return Outcome(case.seed, "refused", case.refusal) if is_meant else Outcome(case.seed, "failed", ours)
    if case.refusal or is_padded(ours):
        return Outcome(case.seed, "failed", f"{case.data} was read, with {case.refusal or 'nulls in its tools'}")
    is_sheet = case.family == "sheet"
    departure = "a spreadsheet's file reads as the clean one" if case.is_twin else DEPARTURES[case.family]
    try:
        differs = difference(ours, case.load().to_list(), is_sheet)
    except (datasets.exceptions.DatasetsError, ValueError, TypeError) as error:
        differs, departure = repr(error), "we read a file that the library refuses"
    if not differs and not case.is_twin:
        return Outcome(case.seed, "agreed")
    if differs and (wrong := difference(ours, case.written, is_sheet)):
        return Outcome(case.seed, "failed", f"{case.data}: {differs}; and against what was saved, {wrong}")
    return Outcome(case.seed, "departed", departure)


def check(launch: Path, work: Path, seeds: range) -> Iterator[Outcome]:
    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    datasets.config.HF_DATASETS_CACHE = work / "cache"
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    (work / "echo.py").write_text(ECHO)
    for start in range(0, len(seeds), BATCH):
        cases = [generate(seed, work) for seed in seeds[start : start + BATCH]]
        together = [case for case in cases if not case.refusal]
        yield from (judge(case, our_rows(launch, work, [case])) for case in cases if case.refusal)
        yield from judge_together(launch, work, together)


def judge_together(launch: Path, work: Path, cases: list[Case]) -> Iterator[Outcome]:
    """Halves the cases until a refusal, or a row that names no case, is one's own."""
    if not cases:
        return
    rows = our_rows(launch, work, cases)
    if len(cases) == 1:
        yield judge(cases[0], rows)
    elif isinstance(rows, str) or not {row.get("case") for row in rows} <= {f"case-{case.seed}" for case in cases}:
        yield from judge_together(launch, work, cases[: len(cases) // 2])
        yield from judge_together(launch, work, cases[len(cases) // 2 :])
    else:
        yield from (judge(case, [row for row in rows if row["case"] == f"case-{case.seed}"]) for case in cases)
