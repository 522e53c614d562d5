"""Checks the GPU path against the CPU, then times a random-weight 1.5B model beside transformers.

Every check runs even if another fails, and prints a line of JSON. `--device cpu` rehearses this script without a GPU.
"""

import argparse
import json
import shutil
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

from runner import ROOT, decode_rate, launch, records, write_prompts

FIXTURES = ROOT / "tests/fixtures/pytorch"
Figures = dict[str, Any]


def largest_gap(ours: list[Any], theirs: list[Any]) -> float:
    """Between log-probabilities, as far as each pair of completions agrees. Most first tokens must."""
    gaps, alike = [], 0
    for a, b in zip(ours, theirs, strict=True):
        pairs = list(zip(a["completion_ids"], b["completion_ids"], strict=False))
        shared = next((index for index, (x, y) in enumerate(pairs) if x != y), len(pairs))
        gaps += [abs(a["logprobs"][index] - b["logprobs"][index]) for index in range(shared)]
        alike += shared >= min(4, len(pairs))
    assert alike >= 0.7 * len(ours), f"only {alike} of {len(ours)} completions begin alike"
    return float(max(gaps))


@dataclass
class Checks:
    device: str
    scratch: Path

    def greedy(self, family: str, flags: str) -> list[Any]:
        data = write_prompts(self.scratch / "sums.jsonl", [f"{a} + {a * a} " * (1 + a % 5) for a in range(40)])
        common = "generate --temperature 0 --max-new-tokens 24 --json --set rollout.lanes=19"
        return launch(f"{common} {flags}", model=FIXTURES / family, data=data).rows()

    def train(self, flags: str, **values: object) -> list[Any]:
        out = self.scratch / "run"
        shutil.rmtree(out, ignore_errors=True)
        launch(f"{flags} --checkpoint-every 0 --set learner.timeout_s=60", out=out, **values)
        return records(out / "metrics.jsonl")

    def collective(self) -> Figures:
        report: Figures = launch("doctor --json", device=self.device).rows()[0]
        assert report["collective"] == ("nccl" if self.device == "cuda" else "gloo"), report
        return {key: report[key] for key in ("collective", "ranks", "collective_gb_per_s")}

    def decoding_matches_the_cpu(self) -> Figures:
        gaps = {}
        for family in ("llama", "qwen2", "qwen3"):
            cpu = self.greedy(family, "--device cpu --precision fp32")
            for precision, limit in (("fp32", 1e-3), ("bf16", 0.3)):
                ours = self.greedy(
                    family, f"--device {self.device} --precision {precision} --set rollout.cuda_graphs=false"
                )
                gaps[f"{family} {precision}"] = gap = largest_gap(ours, cpu)
                assert gap < limit, gaps
        return gaps

    def graphs_match_eager_decoding(self) -> Figures:
        flags = f"--device {self.device} --precision bf16 --set rollout.cuda_graphs="
        gap = largest_gap(self.greedy("qwen3", flags + "true"), self.greedy("qwen3", flags + "false"))
        assert gap < 0.1, gap
        return {"gap": gap}

    def gradients_match_the_cpu(self) -> Figures:
        def norm(device: str, precision: str) -> float:
            flags = f"sft --steps 1 --device {device} --precision {precision}"
            return float(self.train(flags, model=FIXTURES / "qwen3")[0]["grad_norm"])

        cpu = norm("cpu", "fp32")
        errors = {precision: abs(norm(self.device, precision) / cpu - 1) for precision in ("fp32", "bf16")}
        assert errors["fp32"] < 1e-3 and errors["bf16"] < 5e-2, errors
        return errors

    def learning(self) -> Figures:
        steps = self.train("--rollouts 2 --learners 2 --steps 300 --precision bf16", device=self.device)
        before, after = (mean(step["reward"] for step in part) for part in (steps[:5], steps[-20:]))
        assert after > before + 0.12 and max(step["lag_max"] for step in steps) <= 1, (before, after)
        return {"reward_before": before, "reward_after": after}

    def speed(self) -> Figures:
        import torch
        from transformers import AutoModelForCausalLM, Qwen2Config

        # Qwen2.5-1.5B's shape on a GPU. A rehearsal takes a sliver of it.
        layers, vocabulary, count, new = (28, 151936, 256, 256) if self.device == "cuda" else (1, 1024, 8, 8)
        shape = {"hidden_size": 1536, "intermediate_size": 8960, "num_attention_heads": 12, "num_key_value_heads": 2}
        config = Qwen2Config(num_hidden_layers=layers, vocab_size=vocabulary, tie_word_embeddings=True, **shape)
        with torch.device(self.device):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        folder = self.scratch / "large"
        model.save_pretrained(folder)
        shutil.copy(FIXTURES / "qwen2/tokenizer.json", folder)
        data = write_prompts(self.scratch / "long.jsonl", ["12 + 34 " * 12] * count)

        common = {"model": folder, "data": data, "max_new_tokens": new, "device": self.device, "precision": "bf16"}
        figures: Figures = {}
        for name, graphs in (("decode_graphs", "true"), ("decode_eager", "false")):
            result = launch(f"generate --json --set rollout.lanes={count} --set rollout.cuda_graphs={graphs}", **common)
            figures[name] = decode_rate(result)
        prompts = torch.tensor([row["prompt_ids"] for row in result.rows()], device=self.device)
        for tokens in (2, new):
            start = time.perf_counter()
            model.generate(prompts, do_sample=True, top_k=0, min_new_tokens=tokens, max_new_tokens=tokens).cpu()
            figures["decode_transformers"] = count * tokens / (time.perf_counter() - start)
        del model
        torch.cuda.empty_cache()

        flags = "--single-node --steps 3 --set learner.skip_zero_advantage=false --set learner.micro_batch_tokens=8192"
        steps = self.train(flags, prompts_per_step=count // 8, **common)
        figures["train"] = sum(step["completion_tokens"] for step in steps[1:]) / (
            steps[-1]["time_s"] - steps[0]["time_s"]
        )
        return {f"{name}_tokens_per_s": round(rate) for name, rate in figures.items()}


def main() -> None:
    names = [
        "collective",
        "decoding_matches_the_cpu",
        "graphs_match_eager_decoding",
        "gradients_match_the_cpu",
        "learning",
        "speed",
    ]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    arguments, failed = parser.parse_args(), False
    for name in arguments.only:
        start = time.perf_counter()
        with tempfile.TemporaryDirectory() as scratch:
            try:
                outcome = {"passed": True, **getattr(Checks(arguments.device, Path(scratch)), name)()}
            except (AssertionError, RuntimeError) as error:
                outcome, failed = {"passed": False, "error": str(error)}, True
        print(json.dumps({"check": name, "seconds": round(time.perf_counter() - start), **outcome}), flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
