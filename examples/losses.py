"""A loss and an advantage of your own.

launch --loss python:examples/losses.py:sapo --advantage python:examples/losses.py:above_median
"""

import torch


def sapo(logprobs: torch.Tensor, old_logprobs: torch.Tensor, advantages: torch.Tensor) -> torch.Tensor:
    """Soft Adaptive Policy Optimization (Gao et al., 2025, arXiv:2511.20347).

    A smooth gate takes the place of PPO's clip. At a ratio of 1 its slope is 1, and it flattens out to either side, a
    little sooner under a negative advantage. The paper averages by sequence: `--set loss.aggregation=sequence`.
    """
    temperature = torch.where(advantages > 0, 1.0, 1.05)
    ratio = (logprobs - old_logprobs).exp()
    return -torch.sigmoid(temperature * (ratio - 1)) * 4 / temperature * advantages


def grpo(logprobs: torch.Tensor, old_logprobs: torch.Tensor, advantages: torch.Tensor) -> torch.Tensor:
    """The built-in loss, to start from."""
    ratio = (logprobs - old_logprobs).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)


def above_median(rewards: torch.Tensor) -> torch.Tensor:
    """A baseline that one outlier in the group does not move."""
    return rewards - rewards.quantile(0.5)
