"""Checks the GPU path against the CPU, and times a random-weight 1.5B model, within eight minutes.

`quantized_speed` and `offload` take a 7B model, and the second needs 128 GB of host memory. They come last, with the
time that is left, and `--only` gives them all of it.

The most telling checks come first. Each runs even if another fails, and prints a line of JSON. `--device cpu` rehearses
this script without a GPU.
"""

import argparse
import json
import re
import shutil
import socket
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

from benchmarks.gpu import REWARD, Workloads
from support.runner import FIXTURES, LAUNCH, Figures, Result, give_up_at, launch, records, run, write_prompts

BUDGET_S, CHECK_S = 470, 120
ON_7B = ("quantized_speed", "offload")
# A vision fixture holds the text model of another.
FAMILIES = ["llama", "qwen2", "qwen3"] + [
    f"families/{folder.name}" for folder in sorted(FIXTURES.glob("families/*")) if not folder.name.endswith("-vision")
]
# Those with experts or linear attention.
UNUSUAL = [name for name in FAMILIES if re.search("expert|linear_att", (FIXTURES / name / "config.json").read_text())]
GREEDY = "generate --temperature 0 --max-new-tokens 24 --json --threads 1 --set rollout.lanes=19"
FP8_SPEEDUP = 1.3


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


def together(jobs: list[Any]) -> list[Any]:
    """Runs functions side by side, since small runs spend their time in starting."""
    with ThreadPoolExecutor(len(jobs)) as pool:
        return [future.result() for future in [pool.submit(job) for job in jobs]]


@dataclass
class Harness:
    device: str
    scratch: Path
    large: Workloads

    def sized(self, on_gpu: int, rehearsal: int) -> int:
        return on_gpu if self.device == "cuda" else rehearsal

    def greedy(self, family: str, flags: str) -> list[Any]:
        task = self.small_task(family)
        data = Path(tempfile.mkdtemp(dir=self.scratch)) / "sums.jsonl"
        write_prompts(data, [f"{a} + {a * a} " * (1 + a % 5) for a in range(40)])
        return launch(f"{GREEDY} {flags}", model=task["model"], data=data).rows()

    def train(self, flags: str, **values: object) -> Path:
        out = Path(tempfile.mkdtemp(dir=self.scratch)) / "run"
        launch(f"{flags} --threads 1 --set eval.every=0 --set learner.timeout_s=60", out=out, **values)
        return out

    def sampling_gap(self, flags: str, **values: object) -> float:
        """The largest of a few steps' mean gaps between the sampler's log-probabilities and the learner's."""
        flags += " --staleness 0 --steps 4 --prompts-per-step 6 --set learner.skip_zero_advantage=false"
        steps = records(self.train(flags, **{"device": self.device} | values) / "metrics.jsonl")
        assert len(steps) == 4 and any(step["grad_norm"] > 0 for step in steps), (flags, steps)
        return float(max(step["logprob_gap_mean"] for step in steps))

    def sampler_formats(self) -> list[str]:
        """A CPU has no FP8."""
        return ["bf16", "int8", "fp8"] if self.device == "cuda" else ["bf16", "int8"]

    def all_differ(self, settings: list[str]) -> bool:
        """If one were ignored, it would give the very log-probabilities of another."""
        data = write_prompts(self.scratch / "tiny.jsonl", [f"{a}+{a * a}=" for a in range(10)])
        jobs = [partial(launch, f"{GREEDY} --precision bf16 {own}", data=data, device=self.device) for own in settings]
        return len({tuple(row["logprobs"][0] for row in result.rows()) for result in together(jobs)}) == len(settings)

    def seven_billion(self) -> Workloads:
        return Workloads("7b" if self.device == "cuda" else "sliver", self.device, self.scratch)

    def small_task(self, family: str) -> dict[str, object]:
        """The family's fixture with a tokenizer, prompts of many lengths, and a reward that tells samples apart."""
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        model = shutil.copytree(FIXTURES / family, folder / "model")
        for file in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
            if not (FIXTURES / family / "tokenizer.json").exists():
                shutil.copy(FIXTURES / "qwen2" / file, model)
        (folder / "reward.py").write_text(REWARD)
        data = write_prompts(folder / "prompts.jsonl", ["12 + 3 " * count for count in range(1, 7)])
        return {"model": model, "data": data, "reward": f"python:{folder}/reward.py:reward", "device": self.device}

    def as_two_ranks(self, *words: object) -> Result:
        """Both use the first GPU. NCCL allows that to ranks that it takes to be on different hosts."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1"}
        shared |= {"LOCAL_RANK": "0", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
        command = [LAUNCH, *words, "--device", self.device, "--threads", 1]
        ranks = [partial(run, command, shared | {"RANK": rank, "NCCL_HOSTID": f"host{rank}"}) for rank in "01"]
        first: Result = together(ranks)[0]
        return first


class Checks(Harness):
    """Each method is a check, and they run in this order."""

    def kernels(self) -> Figures:
        """Each kernel against libtorch, as a run checks them before it starts."""
        cases = {
            "large": ("--precision bf16", self.large.model()),
            "large, deterministic": ("--precision bf16 --deterministic", self.large.model()),
            "qwen3 bf16": ("--precision bf16", FIXTURES / "qwen3"),
            "qwen3 fp32": ("--precision fp32", FIXTURES / "qwen3"),
        }
        jobs = [partial(launch, f"doctor --json {f}", model=m, device=self.device) for f, m in cases.values()]
        reports = {name: result.rows()[0] for name, result in zip(cases, together(jobs), strict=True)}
        problems = {name: report["kernel_problem"] for name, report in reports.items() if report["kernel_problem"]}
        assert not problems, problems
        return {"checked": reports["large, deterministic"]["kernel_checks_passed"]}

    def every_family_agrees_with_its_learner(self) -> Figures:
        """As a run checks it at its start, then in a run. Its 48 sequences end one by one, through many graphs."""
        flags = "--single-node --staleness 0 --steps 2 --prompts-per-step 6 --max-new-tokens 40 --kernels fused"
        flags += " --set learner.skip_zero_advantage=false"

        def gaps_of(family: str) -> dict[str, float]:
            task, gaps = self.small_task(family), {}
            for precision, figure, limit in (("fp32", "logprob_gap_max", 2e-3), ("bf16", "logprob_gap_mean", 0.1)):
                doctor = launch("doctor --json", model=task["model"], device=self.device, precision=precision).rows()[0]
                assert "a whole model" in doctor["kernel_checks_passed"], (family, precision, doctor["kernel_problem"])
                steps = records(self.train(flags, precision=precision, **task) / "metrics.jsonl")
                gaps[precision] = max(step[figure] for step in steps)
                assert gaps[precision] < limit, (family, gaps)
            return gaps

        return dict(zip(FAMILIES, together([partial(gaps_of, family) for family in FAMILIES]), strict=True))

    def images(self) -> Figures:
        """Both families that see give transformers' greedy tokens, and their servers agree with their learners."""

        def gap_of(family: str) -> float:
            task = self.small_task("qwen2") | {
                "model": FIXTURES / "vision" / family,
                "data": FIXTURES / "vision/rows.jsonl",
            }
            flags = "generate --temperature 0 --max-new-tokens 6 --precision fp32 --json --threads 1"
            rows = launch(flags, model=task["model"], data=task["data"], device=self.device).rows()
            expected = json.loads((FIXTURES / "vision" / family / "expected.json").read_text())
            assert [row["completion_ids"] for row in rows] == expected["greedy"], (family, rows)
            return self.sampling_gap("--precision bf16", **task)

        families = ["gemma3", "qwen3.5"]
        gaps = dict(zip(families, together([partial(gap_of, family) for family in families]), strict=True))
        assert max(gaps.values()) < 0.1, gaps
        return {"gaps": gaps}

    def decoding_matches_the_cpu(self) -> Figures:
        forms = [("fused", "fp32", 1e-3), ("fused", "bf16", 0.3), ("portable", "bf16", 0.3)]
        gaps = {}
        for family in ("llama", "qwen2", "qwen3"):
            eager = f"--device {self.device} --set rollout.cuda_graphs=false"
            flags = ["--device cpu --precision fp32", *(f"{eager} --kernels {k} --precision {p}" for k, p, _ in forms)]
            cpu, *others = together([partial(self.greedy, family, own) for own in flags])
            for (kernels, precision, limit), ours in zip(forms, others, strict=True):
                gaps[f"{family} {kernels} {precision}"] = gap = largest_gap(ours, cpu)
                assert gap < limit, gaps
        return gaps

    def gradients_match_the_cpu(self) -> Figures:
        def norm(family: str, device: str, kernels: str, precision: str) -> float:
            flags = f"sft --steps 1 --single-node --device {device} --kernels {kernels} --precision {precision}"
            return float(records(self.train(flags, model=FIXTURES / family) / "metrics.jsonl")[0]["grad_norm"])

        forms = [("fused", "fp32", 1e-3), ("fused", "bf16", 5e-2), ("portable", "bf16", 5e-2)]
        errors = {}
        for family in ("qwen2", "qwen3"):
            jobs = [partial(norm, family, self.device, kernels, precision) for kernels, precision, _ in forms]
            cpu, *others = together([partial(norm, family, "cpu", "auto", "fp32"), *jobs])
            for (kernels, precision, limit), ours in zip(forms, others, strict=True):
                errors[f"{family} {kernels} {precision}"] = error = abs(ours / cpu - 1)
                assert error < limit, errors
        return errors

    def graphs_match_eager_decoding(self) -> Figures:
        gaps = {}
        for kernels in ("fused", "portable"):
            flags = f"--device {self.device} --kernels {kernels} --precision bf16 --set rollout.cuda_graphs="
            gaps[kernels] = largest_gap(
                *together([partial(self.greedy, "qwen3", flags + on) for on in ("true", "false")])
            )
        assert max(gaps.values()) < 0.1, gaps
        return gaps

    def speed(self) -> Figures:
        new = self.sized(512, 8)
        figures = {f"decode {n}": self.large.decode(n, new, "--kernels fused")["tokens_per_s"] for n in (8, 64, 256)}
        step = self.large.step(self.sized(32, 2), new)
        assert step["logprob_gap_mean"] < 0.05, step
        return figures | {"step": step}

    def deterministic_bytes(self) -> Figures:
        """Through another layout, other lanes, and a cache that overflows."""
        common = f"--deterministic --staleness 2 --steps 20 --precision bf16 --device {self.device}"
        common += " --set prompts.max_tokens=8"
        layouts = ["--single-node", "--rollouts 2 --set rollout.lanes=24", "--set rollout.cache_gb=0.00002"]
        runs = together([partial(self.train, f"{common} {layout}") for layout in layouts])
        log = (runs[2] / "logs/rollout-0.log").read_text()
        assert "the KV cache is full" in log and "kernels=portable" not in log, log
        assert len({(out / "model/model.safetensors").read_bytes() for out in runs}) == 1, "the weights differ"
        return {}

    def deterministic_experts_and_linear_attention(self) -> Figures:
        """The bytes stay, whether 48 sequences decode together or 9."""
        flags = "--deterministic --single-node --steps 3 --prompts-per-step 6 --max-new-tokens 24 --precision bf16"

        def check(family: str) -> None:
            task = self.small_task(family)
            jobs = [partial(self.train, f"{flags} --set rollout.lanes={lanes}", **task) for lanes in (48, 9)]
            assert len({(out / "model/model.safetensors").read_bytes() for out in together(jobs)}) == 1, family
            doctor = "doctor --json --deterministic --precision bf16"
            report = launch(doctor, model=task["model"], device=self.device).rows()[0]
            assert "batch invariance" in report["kernel_checks_passed"], (family, report["kernel_problem"])

        together([partial(check, family) for family in UNUSUAL])
        return {"families": UNUSUAL}

    def long_tail_decodes_at_once(self) -> Figures:
        figures = self.large.decode(self.sized(256, 16), self.sized(4096, 256), "--kernels fused", self.sized(512, 16))
        assert figures["all_at_once"], figures
        return figures

    def collective(self) -> Figures:
        report = self.as_two_ranks("doctor", "--json").rows()[0]
        assert (report["collective"], report["ranks"]) == ("nccl" if self.device == "cuda" else "gloo", 2), report
        return {key: report[key] for key in ("collective", "ranks", "collective_gb_per_s")}

    def two_ranks(self, shard: str = "optimizer", precision: str = "fp32") -> Figures:
        flags, out = f"--steps 5 --precision {precision} --kernels fused", self.scratch / f"{shard}-{precision}"
        self.as_two_ranks("learner", "--algo", "sft", *flags.split(), "--set", f"learner.shard={shard}", "--out", out)
        one = self.train(f"sft --single-node {flags}", device=self.device)
        pairs = zip(records(out / "metrics.jsonl"), records(one / "metrics.jsonl"), strict=True)
        gap = max(abs(ours["loss"] - expected["loss"]) for ours, expected in pairs)
        assert gap < (1e-3 if precision == "fp32" else 0.05), gap
        return {"loss_gap": gap}

    def two_sharded_ranks(self) -> Figures:
        return {precision: self.two_ranks("parameters", precision) for precision in ("fp32", "bf16")}

    def two_server_ranks_decode_as_one(self) -> Figures:
        """With one GPU in sight they share it, and the server itself tells NCCL that they are on different hosts."""

        def gap_of(family: str, precision: str) -> float:
            flags = f"--device {self.device} --precision {precision} --gpus-per-rollout"
            one, two = together([partial(self.greedy, family, f"{flags} {ranks}") for ranks in (1, 2)])
            if precision == "fp32":
                assert [row["completion_ids"] for row in one] == [row["completion_ids"] for row in two], family
            gap = largest_gap(two, one)
            # Two ranks add in another order, so no gap at all would mean that only one ran.
            assert 0 < gap < (1e-3 if precision == "fp32" else 0.3), (family, precision, gap)
            return gap

        cases = [("qwen3", "bf16"), *((family, "fp32") for family in ("qwen3", *UNUSUAL))]
        return dict(zip(map(" ".join, cases), together([partial(gap_of, *case) for case in cases]), strict=True))

    def two_server_ranks_follow_the_learner(self) -> Figures:
        """The rate is so high that a rank which kept its old weights would be far off."""
        flags = "--gpus-per-rollout 2 --precision fp32 --lr 1e-3"
        layouts = {"one learner": "", "sharded": "--learners 2 --set learner.shard=parameters", "LoRA": "--lora-rank 4"}
        gaps = together([partial(self.sampling_gap, f"{flags} {layout}") for layout in layouts.values()])
        assert max(gaps) < 1e-3, gaps
        return dict(zip(layouts, gaps, strict=True))

    def quantized_base(self) -> Figures:
        """Sampler and learner have the same rounded weights, so they must agree as closely as without rounding."""
        assert self.all_differ(["", "--base-precision int8", "--base-precision int4"]), "a base is not quantized"
        cases = {
            "bf16": ("--single-node --precision bf16", {}, 0.05),
            "fp32, two processes": ("--precision fp32", {}, 1e-3),
            "fp32, experts": (
                "--precision fp32 --single-node --max-new-tokens 24",
                self.small_task("families/qwen3-moe"),
                1e-3,
            ),
        }

        def gap_of(base: str, case: str) -> tuple[str, float]:
            flags, task, limit = cases[case]
            gap = self.sampling_gap(f"--lora-rank 4 --base-precision {base} {flags}", **task)
            assert gap < limit, (base, case, gap)
            return f"{base} under {case}", gap

        return dict(together([partial(gap_of, base, case) for base in ("int8", "int4") for case in cases]))

    def quantized_sampler(self) -> Figures:
        """On the built-in model, whose matrices are aligned as FP8 needs. A fixture's would be kept in int8."""
        limits, formats = {"bf16": 0.05, "int8": 0.05, "fp8": 0.15}, self.sampler_formats()
        settings = [f"--set rollout.precision={name}" for name in formats]
        assert self.all_differ(settings), "a sampler is not in its own format"
        jobs = [partial(self.sampling_gap, f"--precision bf16 --lr 1e-3 {setting}") for setting in settings]
        gaps = dict(zip(formats, together(jobs), strict=True))
        assert all(gap < limits[name] for name, gap in gaps.items()), gaps
        return gaps

    def learning(self) -> Figures:
        out = self.train("--rollouts 2 --learners 2 --steps 300 --precision bf16", device=self.device)
        steps = records(out / "metrics.jsonl")
        before, after = (mean(step["reward"] for step in part) for part in (steps[:5], steps[-20:]))
        assert after > before + 0.12 and all(step["lag_max"] <= step["staleness"] for step in steps), (before, after)
        return {"reward_before": before, "reward_after": after}

    def deterministic_speed(self) -> Figures:
        return self.large.step(self.sized(32, 2), self.sized(512, 8), "--single-node --staleness 0 --deterministic")

    def out_of_memory(self) -> Figures:
        flags = f"--single-node --steps 2 --max-new-tokens 200 --kernels fused --device {self.device}"
        out = self.scratch / "full"
        try:
            # A host would promise the memory, unless it is told not to.
            limit = ["prlimit", "--as=60000000000"] if self.device == "cpu" else []
            huge = f"{flags} --set rollout.cache_gb=inf --set rollout.lanes=1000000"
            run([*limit, LAUNCH, *huge.split(), "--out", out])
        except RuntimeError as error:
            assert "out of memory" in str(error) and "lower `rollout.cache_gb`" in str(error), error
        else:
            raise AssertionError("a cache of 240 GB was granted")
        launch("--resume --set rollout.cache_gb=0 --set rollout.lanes=0", out=out)
        return {}

    def quantized_speed(self) -> Figures:
        """Tokens a second for 64 sequences, where reading the weights takes most of a step."""
        decode = partial(self.seven_billion().decode, 64, self.sized(256, 8))
        flags = "--kernels fused --gpus-per-rollout 1 --set rollout.precision="
        rates = {name: decode(flags + name)["tokens_per_s"] for name in self.sampler_formats()}
        if "fp8" in rates:
            assert rates["fp8"] >= FP8_SPEEDUP * rates["bf16"], rates
        return {"tokens_per_s": rates, "speedup": {name: rate / rates["bf16"] for name, rate in rates.items()}}

    def offload(self) -> Figures:
        flags = "--single-node --staleness 0 --set learner.offload_optimizer=true"
        step = self.seven_billion().step(self.sized(8, 2), self.sized(128, 8), flags, steps=2)
        assert step["logprob_gap_mean"] < 0.05, step
        return step


def main() -> None:
    names = [name for name in vars(Checks) if not name.startswith("_")]
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    arguments, end, failed = parser.parse_args(), time.monotonic() + BUDGET_S, False
    with tempfile.TemporaryDirectory() as folder:
        large = Workloads("1.5b" if arguments.device == "cuda" else "sliver", arguments.device, Path(folder))
        for name in arguments.only:
            start = time.monotonic()
            give_up_at(end if name in ON_7B else min(start + CHECK_S, end))
            try:
                outcome = {"passed": True, **getattr(Checks(arguments.device, Path(folder), large), name)()}
            except Exception as error:
                outcome, failed = {"passed": False, "error": repr(error)}, True
            print(json.dumps({"check": name, "seconds": round(time.monotonic() - start), **outcome}), flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
