"""What make_fixtures.py stores about episodes: training steps on rewritten histories, and the schemas of tools.

PyTorch computes each turn on its own here, from all the ids that the turn was given, as an inference server would.
"""

import json
import runpy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from reference_steps import CASES, TEMPERATURE, Episode, run
from torch import Tensor
from transformers.utils import get_json_schema

# These differ in how they average, in what they take for a sequence, or in having a critic.
CHOSEN = ("tis = 'seq-tis'", "recipe = ", "algo = 'ppo'\nkl", "tis = 'trust'")


@dataclass
class ManyTurns(Episode):
    turns: list[Episode] = field(default_factory=list)

    def outputs(self, model: Any, temperature: float = TEMPERATURE) -> tuple[Tensor, Tensor]:
        each = [turn.outputs(model, temperature) for turn in self.turns]
        return torch.cat([logprobs for logprobs, _ in each]), torch.cat([entropies for _, entropies in each])

    def values(self, scorer: Any) -> Tensor:
        return torch.cat([*(turn.values(scorer)[:-1] for turn in self.turns), torch.zeros(1)])


def play(model: Any, prompt: list[int], rewrites: int) -> list[dict[str, Any]]:
    """Turn `i` is given a rewritten history if bit `i` of `rewrites` is set."""
    turns: list[dict[str, Any]] = []
    seen = prompt
    for index in range(int(torch.randint(2, 5, ()))):
        observed, sampled = (torch.randint(272, (int(torch.randint(1, most, ())),)).tolist() for most in (9, 18))
        is_rewritten = index > 0 and rewrites >> index & 1 == 1
        given = (seen[: max(2, len(seen) // 3)] if is_rewritten else seen) + observed
        with torch.no_grad():
            exact = Episode(given, sampled, [], 0).outputs(model)[0]
        logprobs = (exact + 0.3 * torch.randn(len(sampled))).clamp(max=0).tolist()
        turns.append({"given": given, "sampled": sampled, "logprobs": logprobs, "is_rewritten": is_rewritten})
        seen = given + sampled
    return turns


def as_episode(played: dict[str, Any]) -> Episode:
    turns = [Episode(turn["given"], turn["sampled"], turn["logprobs"], 0) for turn in played["turns"]]
    tokens, logprobs = [id for turn in turns for id in turn.tokens], [p for turn in turns for p in turn.logprobs]
    return ManyTurns([], tokens, logprobs, played["reward"], turns=turns)


def make(folder: Path) -> None:
    torch.manual_seed(1)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "qwen2", dtype=torch.float32)
    prompts = [torch.randint(272, (length,)).tolist() for length in (12, 5, 20, 0)]
    batch = [
        [{"turns": play(model, prompt, 2 * index), "reward": float(torch.rand(()))} for index in range(4)]
        for prompt in prompts
    ]
    cases = [case for case in CASES if case.settings.startswith(CHOSEN)]
    results = [run(case, folder, [[as_episode(each) for each in group] for group in batch]) for case in cases]
    tools = runpy.run_path(str(folder.parent / "tools.py"))
    schemas = [get_json_schema(tools[name]) for name in tools["DESCRIBED"]]
    (folder / "episodes.json").write_text(json.dumps({"batch": batch, "cases": results, "schemas": schemas}))
