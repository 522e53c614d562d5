"""DPO beside TRL's `DPOTrainer`. Every step of both takes the same pairs, so that their order does not matter.

Run as a program, it trains with TRL in a process of its own, so that its peak memory is its own.
"""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.peers import TRL_ENVIRONMENT
from support.runner import launch, records, run, show

PAIRS, STEPS = 4, 3


def measure(model: Path, data: Path, has_bf16: bool, scratch: Path) -> None:
    """`data` has a `prompt`, a `chosen` and a `rejected` in each row, as text."""
    every = records(data)
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    rows = [{key: [{"role": role, "content": row[key]}] for key, role in roles.items()} for row in every]
    pairs = scratch / "pairs.jsonl"
    pairs.write_text("".join(json.dumps(row) + "\n" for row in rows[:: len(rows) // PAIRS][:PAIRS]))
    tried = []
    # TRL pads a batch to its longest text, so one pair at a time may be fastest. By default it batches and recomputes.
    for precision, batch, recomputes in [("fp32", 1, False), *[("bf16", 1, False), ("bf16", PAIRS, True)] * has_bf16]:
        result = run([sys.executable, __file__, model, pairs, precision, batch, recomputes], TRL_ENVIRONMENT)
        tried.append({"step_s": float(result.stdout.splitlines()[-1]), "peak_gb": result.peak_gb})
        show(f"TRL in {precision}, {batch} at a time", **tried[-1])
    flags = f"dpo --device cpu --prompts-per-step {PAIRS} --steps {STEPS} --checkpoint-every 0 --set eval.every=0"
    result = launch(flags, model=model, data=pairs, out=scratch / "dpo")
    steps = records(scratch / "dpo/metrics.jsonl")
    step_s = (steps[-1]["time_s"] - steps[0]["time_s"]) / (STEPS - 1)
    least = {key: min(own[key] for own in tried) for key in ("step_s", "peak_gb")}
    ratios = {"times_trl": least["step_s"] / step_s, "of_trl_s_memory": result.peak_gb / least["peak_gb"]}
    show("dpo", step_s=step_s, peak_gb=result.peak_gb, **ratios)


def train_with_trl(model: str, data: str, precision: str, batch: str, recomputes: str) -> float:
    """Seconds for each step after the first."""
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    ends: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        settings = DPOConfig(
            folder,
            use_cpu=True,
            bf16=precision == "bf16",
            model_init_kwargs={"dtype": "bfloat16" if precision == "bf16" else "float32"},
            max_steps=STEPS,
            max_length=None,
            per_device_train_batch_size=int(batch),
            gradient_accumulation_steps=PAIRS // int(batch),
            gradient_checkpointing=recomputes == "True",
            logging_steps=1,
            save_strategy="no",
            report_to=[],
        )
        trainer: Any = DPOTrainer(model, args=settings, train_dataset=Dataset.from_json(data))
        trainer.log = lambda *_, **__: ends.append(time.perf_counter())
        trainer.train()
    return (ends[STEPS - 1] - ends[0]) / (STEPS - 1)


if __name__ == "__main__":
    print(train_with_trl(*sys.argv[1:]))
