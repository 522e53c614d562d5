"""Has the client read back what it left in run/wandb, and compares that with the run's own records."""

import json
import subprocess
from pathlib import Path

records = []
for file in Path("run/wandb").glob("offline-run-*/*.wandb"):
    records += map(json.loads, subprocess.check_output(["wandb", "leet", "inspect", "--json", file]).splitlines())
rows = [record["history"]["item"] for record in records if record["type"] == "history"]
runs = [record["run"] for record in records if record["type"] == "run"]

for name, section in [("metrics", "train"), ("eval", "eval")]:
    own = [json.loads(line) for line in Path(f"run/{name}.jsonl").read_text().splitlines()]
    theirs = [(row[f"{section}/step"], row[f"{section}/reward"]) for row in rows if f"{section}/reward" in row]
    assert own and theirs == [(row["step"], row["reward"]) for row in own], (theirs, own)
assert all(row["_step"] == row["train/step"] for row in rows if "train/step" in row)
assert {run["run_id"] for run in runs} == {Path("run/wandb/id").read_text()}
assert runs[0]["config"]["update"]["lr"] == 3e-4
assert any(key.startswith("samples") for row in rows for key in row)
