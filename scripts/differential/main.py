"""Runs the differential tests. Each kind is a module here, whose `check` yields one `Outcome` for each seed."""

import argparse
import importlib
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from differential.outcome import Outcome
from support.runner import LAUNCH

KINDS = ["conversations", "vocabularies", "checkpoints", "adapters", "tables", "tools"]


def passes(kind: str, seeds: range) -> bool:
    began, work = time.monotonic(), Path(tempfile.mkdtemp(prefix=f"stagger-{kind}-"))
    check = importlib.import_module(f"differential.{kind}").check
    outcomes: list[Outcome] = []
    for outcome in check(Path(LAUNCH).resolve(), work, seeds):
        outcomes.append(outcome)
        if outcome.verdict == "failed":
            print(f"{kind}, seed {outcome.seed}: {outcome.detail}", flush=True)
    assert sorted(outcome.seed for outcome in outcomes) == list(seeds), "each seed must have one outcome"

    verdicts = Counter(outcome.verdict for outcome in outcomes)
    counts = ", ".join(f"{count} {verdict}" for verdict, count in sorted(verdicts.items()))
    print(f"{kind}: {counts}, in {time.monotonic() - began:.0f} s")
    meant = Counter((each.verdict, each.detail) for each in outcomes if each.verdict in ("refused", "departed"))
    for (verdict, detail), count in sorted(meant.items()):
        print(f"  {count:4} {verdict}: {detail}")
    if verdicts["failed"]:
        print(f"  the inputs are kept in {work}")
    else:
        shutil.rmtree(work)
    return not verdicts["failed"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/differential-check", description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=f"some of {', '.join(KINDS)} [default: all]")
    parser.add_argument("--count", type=int, default=1000, help="how many inputs of each kind")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    arguments = parser.parse_args()
    for kind in set(arguments.kinds) - set(KINDS):
        parser.error(f"there is no kind `{kind}`")
    seeds = range(arguments.first, arguments.first + arguments.count)
    results = [passes(kind, seeds) for kind in arguments.kinds or KINDS]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
