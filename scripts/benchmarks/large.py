"""The benchmarks of what lets large models fit: quantized weights, and a model that no process holds whole."""

import json
import shutil
import subprocess
import time
from pathlib import Path
from statistics import mean, median

from support.runner import LAUNCH, decode_rate, launch, records, show, write_prompts

ON_CPU = "--device cpu --precision bf16"
ONE_STEP = "--checkpoint-every 0 --set eval.every=0 --set learner.skip_zero_advantage=false"


def decode(endless: Path, scratch: Path) -> None:
    """In turn, since the machine's speed drifts."""
    data = write_prompts(scratch / "prompts.jsonl", [" one" * 90] * 8)
    kinds = {"bf16": "", "int8": "--set rollout.precision=int8", "int4": "--base-precision int4"}
    rates: dict[str, list[float]] = {name: [] for name in kinds}
    for name in list(kinds) * 5:
        flags = f"generate {ON_CPU} --max-new-tokens 129 --json {kinds[name]}"
        rates[name].append(decode_rate(launch(flags, model=endless, data=data)))
    for name, own in rates.items():
        show(f"decode 8 in {name}", tokens_per_s=median(own), times_bf16=median(own) / median(rates["bf16"]))


def learning(model: Path, scratch: Path) -> None:
    for name, flags in [
        ("bf16 sampler", ""),
        ("int8 sampler", "--set rollout.precision=int8"),
        ("LoRA on bf16", "--lora-rank 16"),
        ("LoRA on int4", "--lora-rank 16 --base-precision int4"),
    ]:
        for seed in range(3):
            out = scratch / "run"
            launch(f"{ON_CPU} --single-node --checkpoint-every 0 {flags}", model=model, seed=seed, out=out)
            first, *_, last = records(out / "eval.jsonl")
            gap = mean(step["logprob_gap_mean"] or 0 for step in records(out / "metrics.jsonl"))
            show(f"{name}, seed {seed}", start=first["reward"], end=last["reward"], gap=gap)
            shutil.rmtree(out)


def peaks_below(pid: int) -> dict[int, tuple[str, float]]:
    """The command and the peak in GB of a process, and of all that it has started."""
    try:
        peak = Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]
        found = {pid: (Path(f"/proc/{pid}/cmdline").read_text().split("\0")[1], int(peak) * 1024 / 1e9)}
        lists = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")]
    except (OSError, IndexError):
        return {}
    for child in " ".join(lists).split():
        found |= peaks_below(int(child))
    return found


def peaks(name: str, flags: str, model: Path, scratch: Path) -> None:
    """Of each process through a whole run, with its checkpoint and its export, beside what the plan gives its role."""
    out, roles = scratch / "run", launch(f"plan --json {flags}", model=model).rows()[0]["roles"]
    found: dict[int, tuple[str, float]] = {}
    with subprocess.Popen([LAUNCH, *flags.split(), "--model", model, "--out", out], stdout=subprocess.DEVNULL) as run:
        while run.poll() is None:
            found |= peaks_below(run.pid)
            time.sleep(0.02)
    assert run.returncode == 0
    if "--single-node" in flags:
        show(name, peak_gb=found[run.pid][1], planned_gb=sum(role["total_gb"] for role in roles))
    else:
        workers = {worker["pid"]: worker["role"] for worker in json.loads((out / "workers.json").read_text())}
        learners = [peak for pid, (_, peak) in found.items() if workers.get(pid) == "learner"]
        ranks = [peak for pid, (command, peak) in found.items() if workers.get(pid) == "rollout" or command == "rank"]
        show(f"{name}, {len(learners)} learners", peak_gb=max(learners), planned_gb=roles[0]["total_gb"])
        show(f"{name}, {len(ranks)} ranks", peak_gb=max(ranks), planned_gb=roles[-1]["total_gb"])
        show(f"{name}, the launcher", peak_gb=found[run.pid][1])
    shutil.rmtree(out)


def divided(model: Path, scratch: Path) -> None:
    layout = "--learners 4 --set learner.shard=parameters --gpus-per-rollout 2 --threads 1"
    peaks("in parts", f"{ON_CPU} {ONE_STEP} {layout} --steps 4 --max-new-tokens 32", model, scratch)


def rounded(model: Path, scratch: Path) -> None:
    lora = "--single-node --lora-rank 16 --base-precision int4"
    peaks("LoRA on int4", f"{ON_CPU} {ONE_STEP} {lora} --steps 1 --max-new-tokens 32", model, scratch)
