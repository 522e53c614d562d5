"""The benchmarks of sharded learners, and of one learner that feeds many servers."""

import json
import shutil
from pathlib import Path

from support.runner import launch, records, show

SFT = "--algo sft --device cpu --precision bf16 --threads 1 --json"
TOKENS_A_ROW = 128


def write_rows(path: Path, count: int) -> Path:
    half = TOKENS_A_ROW // 2
    path.write_text((json.dumps({"prompt": " one" * half, "completion": " two" * (half - 1)}) + "\n") * count)
    return path


def flags_for(learners: int, shard: str, tokens: int) -> str:
    """Each learner has one micro-batch of so many tokens in a step."""
    return (
        f"{SFT} --learners {learners} --prompts-per-step {learners * tokens // TOKENS_A_ROW} --checkpoint-every 0 "
        f"--max-new-tokens {TOKENS_A_ROW // 2} --set learner.shard={shard} --set learner.micro_batch_tokens={tokens}"
    )


def memory(model: Path, scratch: Path) -> None:
    values, out = {"model": model, "data": write_rows(scratch / "rows.jsonl", 512)}, scratch / "run"
    for shard in ("parameters", "optimizer"):
        flags = flags_for(4, shard, 256)
        plan = launch(f"plan {flags}", **values).rows()[0]
        first = plan["roles"][0]
        peak_gb = launch(flags, steps=2, out=out, **values).peak_gb
        shutil.rmtree(out)
        planned = {"planned_gb": first["total_gb"], "planned_state_bytes": 1e9 * first["state_gb"] / plan["parameters"]}
        show(f"four learners, shard = {shard}", peak_gb=peak_gb, **planned)


def speed(model: Path, scratch: Path) -> None:
    """Blocks are computed again, or two learners' activations would not fit a laptop."""
    values, out, seconds = {"model": model, "data": write_rows(scratch / "rows.jsonl", 512)}, scratch / "run", {}
    for shard in ("optimizer", "parameters"):
        launch(f"{flags_for(2, shard, 8192)} --set learner.activation_checkpointing=true", steps=1, out=out, **values)
        seconds[shard] = records(out / "metrics.jsonl")[0]["time_s"]
        shutil.rmtree(out)
        show(f"two learners, shard = {shard}", step_s=seconds[shard], share=seconds["optimizer"] / seconds[shard])


def many_servers(scratch: Path) -> None:
    """In fp32 every weight of the built-in model changes in each step, so every transfer is whole."""
    flags = "--device cpu --threads 1 --steps 40 --prompts-per-step 128 --checkpoint-every 0 --set eval.every=0"
    for servers, fanout in ((2, 0), (32, 0), (32, 8), (32, 2)):
        out = scratch / f"servers-{servers}-{fanout}"
        launch(f"{flags} --set rollout.relay_fanout={fanout}", rollouts=servers, out=out)
        steps = records(out / "metrics.jsonl")[10:]
        sent = sum(step["sync_bytes"] for step in steps) / len(steps)
        step_s = (steps[-1]["time_s"] - steps[0]["time_s"]) / (len(steps) - 1)
        show(f"{servers} servers, fanout {fanout}", step_s=step_s, sync_bytes=sent)
