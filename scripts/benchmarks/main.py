"""Times Stagger beside its peers and beside this machine's limits. Prints a line of JSON for each figure.

`train` needs GSM8K's training set, or any JSONL file of `question` and `answer`. `dpo` needs one of pairs.
`experts` needs such a `--model`. `gpu` needs no network, and all other parts run on the CPU.
STAGGER_MAX_ISA caps the instructions of the peers as well.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import dpo, episodes, gpu, large, peers, replies, shards
from support.runner import ROOT, decode_rate, launch, records, show, write_prompts

WORKLOAD = "--device cpu --prompts-per-step 4 --max-new-tokens 128 --lr 1e-6 --checkpoint-every 0 --json"
NO_SKIPPING = "--set learner.skip_zero_advantage=false"
PROMPT_TOKENS, NEW_TOKENS = 90, 128
PARTS = ["train", "decode", "experts", "sync", "loss", "scale", "episodes", "replies", "shards", "servers", "gpu"]
PARTS += ["quantized", "learning", "divided", "rounded", "dpo"]


@dataclass
class Bench:
    model: Path
    data: Path
    steps: int
    scratch: Path
    has_bf16: bool
    # The instructions that both sides are held to, if STAGGER_MAX_ISA is set.
    cap: str | None

    def parameters(self) -> float:
        return float(launch("plan --json", model=self.model).rows()[0]["parameters"])

    def run(self, flags: str, **values: object) -> tuple[dict[str, float], Path]:
        out = self.scratch / "run"
        shutil.rmtree(out, ignore_errors=True)
        result = launch(f"{flags} --set eval.every=0", out=out, **values)
        return {"tokens_per_s": result.rows()[0]["tokens_per_s"], "peak_gb": result.peak_gb}, out

    def workload(self, flags: str) -> tuple[dict[str, float], Path]:
        return self.run(f"{WORKLOAD} {flags}", model=self.model, data=self.data, steps=self.steps)

    def train(self) -> None:
        limit = peers.limits(self.has_bf16)
        # A processor that has bf16 arithmetic may still be faster in fp32.
        tried = []
        for precision in ["fp32"] + ["bf16"] * self.has_bf16:
            tried.append(peers.trl(self.model, self.data, self.steps, precision))
            show(f"TRL in {precision}", **tried[-1])
        theirs = max(tried, key=lambda figures: figures["tokens_per_s"])
        for name, flags in [
            ("one process, no sample skipped", f"--single-node --staleness 0 {NO_SKIPPING}"),
            ("the same in fp32", f"--single-node --staleness 0 {NO_SKIPPING} --precision fp32"),
            ("one process, defaults", "--single-node"),
            ("4 servers and 2 learners, defaults", "--rollouts 4 --learners 2"),
        ]:
            ours, out = self.workload(flags)
            steps = records(out / "metrics.jsonl")
            sampled, computed = (sum(step[key] for step in steps) for key in ("completion_tokens", "computed_tokens"))
            if "--staleness 0" not in flags:
                # Sampling runs ahead, so leaving out the first step would leave out some of the second's work too.
                ours["tokens_per_s"] = sampled / steps[-1]["time_s"]
            # Two operations for each parameter and token in sampling, and six in training.
            most = limit["flop_per_s"] / (self.parameters() * (2 + 6 * computed / sampled))
            show(name, **ours, times_trl=ours["tokens_per_s"] / theirs["tokens_per_s"], limit=most)

    def endless(self, name: str, **changes: object) -> Path:
        """The model with no stop token, so that every sequence runs to its end, as the peers' do."""
        folder = self.scratch / name
        folder.mkdir()
        for file in ("model.safetensors", "tokenizer.json"):
            (folder / file).symlink_to(self.model / file)
        config = json.loads((self.model / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": None} | changes))
        return folder

    def experts(self) -> None:
        """The same weights with half, as many and twice as many active experts show what the cost follows."""
        new, config = 32, json.loads((self.model / "config.json").read_text())
        data = write_prompts(self.scratch / "prompts.jsonl", [f"{row + 100} is a number that" for row in range(32)])
        for active in (config["num_experts_per_tok"] * halves // 2 for halves in (1, 4, 2)):
            model = self.endless(f"active-{active}", num_experts_per_tok=active)
            result = launch("generate --device cpu --json", model=model, data=data, max_new_tokens=new + 1)
            show(f"decode 32, {active} active experts", tokens_per_s=decode_rate(result))
        theirs = peers.transformers_decode(self.model, [row["prompt_ids"] for row in result.rows()], new, self.has_bf16)
        show("transformers", tokens_per_s=theirs, stagger_times_that=decode_rate(result) / theirs)

    def decode(self) -> None:
        limit, parameters = peers.limits(self.has_bf16), self.parameters()
        program = peers.build_llama_cpp(self.cap)
        theirs = peers.llama_cpp(program, self.model, [8, 32], PROMPT_TOKENS, NEW_TOKENS, self.scratch)
        endless = self.endless("endless")
        for count, peer in theirs.items():
            data = write_prompts(self.scratch / "prompts.jsonl", [" one" * PROMPT_TOKENS] * count)
            result = launch("generate --device cpu --json", model=endless, data=data, max_new_tokens=NEW_TOKENS + 1)
            assert {len(row["prompt_ids"]) for row in result.rows()} == {PROMPT_TOKENS}
            most = min(limit["flop_per_s"], count * limit["bytes_per_s"]) / (2 * parameters)
            ours = decode_rate(result)
            show(f"decode {count}", tokens_per_s=ours, llama_cpp=peer, limit=most, peak_gb=result.peak_gb)

    def sync(self) -> None:
        # On sums, nearly every step has a gradient. A step without one would flatter the deltas.
        figures, out = self.run(f"{WORKLOAD} --precision bf16 --max-new-tokens 16 --steps 20", model=self.model)
        steps = records(out / "metrics.jsonl")
        shares = [step["sync_bytes"] / (2 * self.parameters()) for step in steps[2:] if step["sync_bytes"]]
        swaps = sum(span.get("swap_s", 0.0) for span in records(out / "timeline.jsonl"))
        show("sync", first=shares[0], mean=sum(shares) / len(shares), paused=swaps / steps[-1]["time_s"], **figures)

    def loss(self) -> None:
        """The same steps with GRPO built in and in Python, in turn, since the machine's speed drifts."""
        own = f"--loss python:{ROOT / 'examples/losses.py'}:grpo"
        flags = f"{WORKLOAD} --single-node --deterministic --staleness 0 --max-new-tokens 16 --steps 6"
        seconds: dict[str, list[float]] = {"": [], own: []}
        for loss in ["", own, own, ""] * 2:
            _, out = self.run(f"{flags} {loss}", model=self.model)
            steps = records(out / "metrics.jsonl")
            seconds[loss].append((steps[-1]["time_s"] - steps[0]["time_s"]) / (len(steps) - 1))
        built_in, in_python = (median(each) for each in seconds.values())
        show("a step", built_in_s=built_in, python_s=in_python, cost=in_python / built_in - 1)

    def shards(self) -> None:
        shards.memory(self.model, self.scratch)
        shards.speed(self.model, self.scratch)

    def dpo(self) -> None:
        dpo.measure(self.model, self.data, self.has_bf16, self.scratch)

    def quantized(self) -> None:
        large.decode(self.endless("endless"), self.scratch)

    def learning(self) -> None:
        large.learning(self.model, self.scratch)

    def divided(self) -> None:
        large.divided(self.model, self.scratch)

    def rounded(self) -> None:
        large.rounded(self.model, self.scratch)

    def scale(self) -> None:
        """With the built-in model, whose own memory hides nothing."""
        tiny = f"--single-node --device cpu --checkpoint-every 0 --json {NO_SKIPPING}"
        for batch in (320, 3200):
            show(f"batch {batch}", **self.run(tiny, steps=5, prompts_per_step=batch)[0])
        for rows in (100_000, 1_000_000):
            data = write_prompts(self.scratch / "rows.jsonl", [f"{row % 97}+{row % 89}=" for row in range(rows)])
            start = time.perf_counter()
            self.run(tiny, steps=2, data=data)
            show(f"{rows} rows", seconds=time.perf_counter() - start)
        for steps in (500, 5000):
            show(f"{steps} steps", **self.run(tiny, steps=steps)[0])


def find(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model).resolve()
    from huggingface_hub import snapshot_download

    return Path(
        snapshot_download(model, allow_patterns=["*.json", "*.jinja", "model*.safetensors"], ignore_patterns="*/*")
    )


def on_cpu(arguments: argparse.Namespace, scratch: Path) -> Bench:
    machine = launch("doctor --device cpu --json").rows()[0]
    cap = machine["cpu_instructions"] if os.environ.get("STAGGER_MAX_ISA") else None
    if cap in peers.CAPS:
        peers.hold_to(cap)
    elif cap:
        sys.exit(f"benchmark: the peers cannot be held to {cap}, only to {', '.join(peers.CAPS)}")
    # On ARM, libtorch may multiply bf16 where Stagger widens it.
    has_bf16 = machine["cpu_has_bf16"] or (machine["cpu_instructions"] == "neon" and peers.has_arm_bf16())
    return Bench(find(arguments.model), arguments.data, arguments.steps, scratch, has_bf16, cap)


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmark", description=__doc__)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub id or a folder")
    parser.add_argument("--shape", choices=gpu.SHAPES, default="1.5b", help="for gpu; the sliver rehearses it on a CPU")
    arguments: Any = parser.parse_args()
    if arguments.data is None and {"train", "dpo"} & set(arguments.parts):
        parser.error("train and dpo need --data")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        for part in arguments.parts:
            print(f"benchmark: {part}", file=sys.stderr)
            if part == "gpu":
                gpu.measure(gpu.Workloads(arguments.shape, "cpu" if arguments.shape == "sliver" else "cuda", scratch))
            elif part == "episodes":
                episodes.measure(scratch)
            elif part == "replies":
                replies.measure(arguments.model, scratch)
            elif part == "servers":
                shards.many_servers(scratch)
            else:
                getattr(on_cpu(arguments, scratch), part)()


if __name__ == "__main__":
    main()
