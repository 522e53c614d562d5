"""Two training steps of each algorithm in plain PyTorch, one completion at a time, for make_fixtures.py.

Each case pairs Stagger's settings with the same choices spelled out for this file, which never reads them.
"""

import copy
import json
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch import Tensor

LONGEST, TEMPERATURE = 70, 0.7
LORA_MODULES = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


@dataclass
class Case:
    settings: str
    algo: str = "grpo"
    tis: str = "token-tis"
    mask: bool = False
    radius: float = 0.0
    baseline: str = "mean"
    by_std: bool = True
    whiten: bool = False
    gamma: float = 1.0
    overlong: float = 0.0
    surrogate: str = "ppo"
    clip: tuple[float, float] = (0.2, 0.2)
    dual_clip: float = 1e9
    aggregation: str = "token"
    beta: float = 0.0
    kl_in_reward: bool = False
    estimator: str = "k3"
    entropy: float = 0.0
    pretrain: float = 0.0
    lora: bool = False
    steps: int = 2


RETURNS: dict[str, Any] = {"baseline": "none", "whiten": True, "kl_in_reward": True, "estimator": "k1"}
CASES = [
    *(Case(f"tis = '{tis}'", tis=tis) for tis in ["none", "token", "token-tis", "seq-tis"]),
    # A second step on the same batch would overflow an uncapped product.
    Case("tis = 'seq'", tis="seq", steps=1),
    Case("loss = {tis_mask = true, dual_clip = 1.05, entropy_bonus = 0.1}", mask=True, dual_clip=1.05, entropy=0.1),
    *(Case(f"kl_beta = 0.3\nkl.estimator = '{k}'", beta=0.3, estimator=k) for k in ["k1", "k2"]),
    *(
        Case(f"kl_beta = 0.3\nkl = {{estimator = '{k}', place = 'reward'}}", beta=0.3, estimator=k, kl_in_reward=True)
        for k in ["k2", "k3"]
    ),
    Case("recipe = 'grpo'", aggregation="sequence", beta=0.04),
    Case("recipe = 'dr-grpo'", aggregation="constant", by_std=False),
    Case("recipe = 'dapo'", clip=(0.2, 0.28), overlong=14),
    Case("recipe = 'rloo'", baseline="others", aggregation="constant", beta=0.05, kl_in_reward=True, estimator="k1"),
    Case("recipe = 'reinforce++'\nadvantage.gamma = 0.9", beta=0.01, gamma=0.9, **RETURNS),
    Case("recipe = 'gspo'", surrogate="gspo", clip=(3e-4, 4e-4), aggregation="sequence"),
    Case("recipe = 'cispo'\nloss.clip_high = 0.1", surrogate="cispo", clip=(1.0, 0.1)),
    Case("algo = 'ppo'\nkl_beta = 0.2\nadvantage.gamma = 0.9", algo="ppo", beta=0.2, gamma=0.9, **RETURNS),
    Case("algo = 'ppo'\npretrain = {data = 'given', weight = 0.5}", algo="ppo", pretrain=0.5, **RETURNS),
    Case("lora_rank = 3\nlora.alpha = 6\nkl_beta = 0.3", lora=True, beta=0.3),
    Case("algo = 'sft'", algo="sft"),
    Case("algo = 'reward-model'", algo="reward-model"),
    # The model's probabilities are small, and so must the radius be to mask some of them.
    Case("tis = 'trust'\nloss.trust_radius = 0.002", radius=0.002),
    Case("tis = 'trust'\nloss.trust_radius = 0.002\nalgo = 'ppo'", radius=0.002, algo="ppo", **RETURNS),
]


@dataclass
class Episode:
    prompt: list[int]
    tokens: list[int]
    logprobs: list[float]
    reward: float
    known: dict[str, Tensor] = field(default_factory=dict)

    def outputs(self, model: Any, temperature: float = TEMPERATURE) -> tuple[Tensor, Tensor]:
        """Each token's log-probability, and its distribution's entropy."""
        logits = model(torch.tensor([self.prompt + self.tokens])).logits[0, len(self.prompt) - 1 : -1]
        choices = torch.distributions.Categorical(logits=logits / temperature)
        return choices.log_prob(torch.tensor(self.tokens)), choices.entropy()

    def values(self, scorer: Any) -> Tensor:
        """Before each token, and after the last."""
        hidden = scorer.model(torch.tensor([self.prompt + self.tokens])).last_hidden_state
        return scorer.score(hidden)[0, len(self.prompt) - 1 :, 0]


def divergence(case: Case, ours: Tensor, reference: Tensor) -> Tensor:
    ratio = (reference - ours).exp()
    return {"k1": -ratio.log(), "k2": ratio.log() ** 2 / 2, "k3": ratio - 1 - ratio.log()}[case.estimator]


def estimate(case: Case, groups: list[list[Episode]]) -> None:
    for group in groups:
        for episode in group:
            known, length = episode.known, len(episode.tokens)
            rewards = -case.beta * case.kl_in_reward * divergence(case, known["old"], known["reference"]).double()
            rewards[-1] += episode.reward
            if case.overlong:
                rewards[-1] += min(0, (LONGEST - case.overlong - length) / case.overlong)
            values = torch.cat([known["values"], torch.zeros(1)])
            errors, decay = rewards + case.gamma * values[1:] - values[:-1], case.gamma
            decay *= 0.95 if case.algo == "ppo" else 1
            ahead = [(errors[at:] * decay ** torch.arange(length - at)).sum() for at in range(length)]
            known["total"], known["advantage"] = rewards.sum(), torch.stack(ahead)
            known["returns"] = known["advantage"] + values[:-1]
        totals = torch.stack([episode.known["total"] for episode in group])
        for episode, own in zip(group, totals, strict=True):
            if case.baseline == "others":
                episode.known["advantage"] = own - (totals.sum() - own) / (len(group) - 1)
            elif case.baseline == "mean":
                episode.known["advantage"] = (own - totals.mean()) / (totals.std() + 1e-6 if case.by_std else 1)
    if case.whiten:
        episodes = [episode.known for group in groups for episode in group]
        every = torch.cat([known["advantage"] for known in episodes])
        for known in episodes:
            known["advantage"] = (known["advantage"] - every.mean()) / (every.var() + 1e-8).sqrt()


def is_outside(case: Case, episode: Episode) -> Tensor:
    now, drawn = episode.known["old"].exp(), torch.tensor(episode.logprobs).exp()
    advantage = episode.known["advantage"]
    return ((advantage > 0) & (now > drawn + case.radius)) | ((advantage < 0) & (now < drawn - case.radius))


def policy_loss(case: Case, model: Any, episode: Episode) -> Tensor:
    (ours, entropy), old, advantage = episode.outputs(model), episode.known["old"], episode.known["advantage"]
    rho = (old - torch.tensor(episode.logprobs)).exp()
    weight = {"none": torch.ones(1), "token": rho, "seq": rho.prod()}[case.tis.removesuffix("-tis")]
    if case.tis.endswith("-tis"):
        weight = weight * (weight <= 1.5) if case.mask else weight.clamp(max=1.5)
    if case.radius:
        weight = torch.where(advantage > 0, weight.clamp(min=1), weight) * ~is_outside(case, episode)
    ratio = (ours - old).mean().exp() if case.surrogate == "gspo" else (ours - old).exp()
    clipped = ratio.clamp(1 - case.clip[0], 1 + case.clip[1])
    gain = torch.minimum(ratio * advantage, clipped * advantage)
    gain = torch.where(advantage < 0, torch.maximum(gain, case.dual_clip * advantage), gain)
    if case.surrogate == "cispo":
        gain = clipped.detach() * advantage * ours
    penalty = case.beta * (not case.kl_in_reward) * divergence(case, ours, episode.known["reference"])
    return (penalty - weight * gain - case.entropy * entropy).sum()


def value_loss(critic: Any, episode: Episode) -> Tensor:
    values, old, returns = episode.values(critic)[:-1], episode.known["values"], episode.known["returns"]
    clipped = torch.minimum(torch.maximum(values, old - 0.05), old + 0.05)
    return torch.maximum((values - returns) ** 2, (clipped - returns) ** 2).sum() / 2


def imitation_loss(model: Any, episodes: list[Episode]) -> Tensor:
    return -torch.cat([episode.outputs(model, 1.0)[0] for episode in episodes]).mean()


class Learner:
    def __init__(self, model: Any, lr: float) -> None:
        self.model, self.trained = model, {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.optimizer = torch.optim.AdamW(self.trained.values(), lr=lr, eps=0.01, weight_decay=0.1)

    def update(self, loss: Tensor, scale: float = 1.0) -> float:
        self.optimizer.param_groups[0]["lr"] = scale * self.optimizer.defaults["lr"]
        self.optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(self.trained.values(), 1.0)
        self.optimizer.step()
        return float(norm)

    def digest(self) -> dict[str, float]:
        """One number for each tensor, which an error in any weight would move."""
        names = {name: name.removeprefix("base_model.model.").replace(".default", "") for name in self.trained}
        return {names[name]: float(p.detach().double().view(-1) @ wave(p)) for name, p in self.trained.items()}


def wave(like: Tensor) -> Tensor:
    return torch.arange(like.numel(), dtype=torch.float64).cos()


def reinforce(case: Case, policy: Learner, critic: Learner, start: Any, groups: list[list[Episode]]) -> list[Any]:
    """Two epochs of two minibatches."""
    with torch.no_grad():
        for episode in (episode for group in groups for episode in group):
            episode.known = {"old": episode.outputs(policy.model)[0], "reference": episode.outputs(start)[0]}
            episode.known["values"] = episode.values(critic.model)[:-1]
    estimate(case, groups)
    updates = []
    for episodes in [groups[0] + groups[1], groups[2] + groups[3]] * 2:
        tokens = sum(len(episode.tokens) for episode in episodes)
        counts = [{"token": tokens, "sequence": 8 * len(e.tokens), "constant": 8 * LONGEST} for e in episodes]
        shares = 1 / torch.tensor([count[case.aggregation] for count in counts])
        loss = (torch.stack([policy_loss(case, policy.model, episode) for episode in episodes]) * shares).sum()
        whole = loss + case.pretrain * imitation_loss(policy.model, episodes) if case.pretrain else loss
        scale = 1.0
        if case.radius:
            masked = torch.cat([is_outside(case, e)[e.known["advantage"].expand(len(e.tokens)) != 0] for e in episodes])
            assert 0 < masked.sum() < len(masked)
            scale = 0.01 / (0.01 + masked.double().mean().item())
        updates.append({"loss": loss.item(), "grad_norm": policy.update(whole, scale)})
        if case.radius:
            updates[-1]["trust_step_scale"] = scale
        if case.algo == "ppo":
            loss = (torch.stack([value_loss(critic.model, episode) for episode in episodes]) * shares).sum()
            updates[-1]["value_loss"] = loss.item()
            critic.update(loss)
    return updates


def supervise(case: Case, learner: Learner, groups: list[list[Episode]]) -> list[Any]:
    """Each group is a ranking too, in the order that it has."""
    if case.algo == "sft":
        loss = imitation_loss(learner.model, [episode for group in groups for episode in group])
    else:
        scores = [[episode.values(learner.model)[-1] for episode in group] for group in groups]
        margins = [better - worse for ranking in scores for better, worse in combinations(ranking, 2)]
        loss = -torch.stack(margins).sigmoid().log().mean()
    return [{"loss": loss.item(), "grad_norm": learner.update(loss)}]


def run(case: Case, folder: Path, groups: list[list[Episode]]) -> dict[str, Any]:
    options: dict[str, Any] = {"dtype": torch.float32, "attn_implementation": "eager"}
    start = transformers.AutoModelForCausalLM.from_pretrained(folder / "qwen2", **options)
    scorer = transformers.AutoModelForSequenceClassification.from_pretrained(folder / "qwen2", num_labels=1, **options)
    scorer.score.weight.data.zero_()
    model = scorer if case.algo == "reward-model" else copy.deepcopy(start)
    if case.lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=3, lora_alpha=6, target_modules=LORA_MODULES))
        for name, parameter in model.named_parameters():
            if "lora_A" in name:
                parameter.data.copy_(0.2 * wave(parameter).view_as(parameter))
    policy, critic = Learner(model, 0.005), Learner(scorer, 0.01)
    steps = []
    for _ in range(case.steps):
        supervised = case.algo in ("sft", "reward-model")
        updates = supervise(case, policy, groups) if supervised else reinforce(case, policy, critic, start, groups)
        steps.append({key: sum(update[key] for update in updates) / len(updates) for key in updates[0]})
    models = [policy, critic] if case.algo == "ppo" else [policy]
    return {"settings": case.settings, "steps": steps, "models": [each.digest() for each in models]}


def make(folder: Path) -> None:
    batch = json.loads((folder / "batch.json").read_text())
    groups = [[Episode(prompt, **sample) for sample in samples] for prompt, samples in batch]
    (folder / "steps.json").write_text(json.dumps([run(case, folder, groups) for case in CASES]))
