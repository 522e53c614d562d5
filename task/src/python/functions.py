"""Calls the user's loss or advantage in PyTorch. Standard input is a socket, with a line of JSON each way."""

from __future__ import annotations

import base64
import inspect
import sys
import traceback
from typing import Any

from stagger_spares import move_to_pytorch
from stagger_worker import Code, answer_each, run

# What each kind of function may take. One that takes `**kwargs` gets the first list, and the second only by name.
ARGUMENTS = {
    "loss": (["logprobs", "old_logprobs", "advantages", "sequence"], ["sampler_logprobs", "reference_logprobs"]),
    "advantage": (["rewards", "lengths"], []),
}


class Function:
    def __init__(self, kind: str, code: Code, name: str) -> None:
        try:
            import torch
        except ImportError as error:
            raise ImportError(f"{sys.executable} has no PyTorch; install it, or set `rewards.python`") from error
        # The learner has the cores, and one thread repeats bit for bit.
        torch.set_num_threads(1)
        self.torch, self.kind, self.function = torch, kind, code.load(name)
        usual, by_name = ARGUMENTS[kind]
        self.takes: list[str] = []
        for each in inspect.signature(self.function).parameters.values():
            if each.kind == each.VAR_KEYWORD:
                self.takes += usual
            elif each.name in usual + by_name:
                self.takes.append(each.name)
            elif each.default is each.empty and each.kind != each.VAR_POSITIONAL:
                raise TypeError(f"it takes `{each.name}`, which is none of {', '.join(usual + by_name)}")

    def call(self, arguments: dict[str, Any], like: Any, each: str) -> Any:
        result = self.function(**{name: arguments[name] for name in self.takes})
        if not isinstance(result, self.torch.Tensor):
            raise TypeError(f"it must return a tensor, and returned {type(result).__name__}")
        if result.shape != like.shape:
            raise ValueError(
                f"it must return a number for each {each}, in the shape {list(like.shape)}, and returned "
                f"the shape {list(result.shape)}"
            )
        self.check_finite(result, "it returned", each)
        return result

    def check_finite(self, values: Any, what: str, each: str) -> None:
        if count := int((~values.isfinite()).sum()):
            raise ValueError(f"{what} NaN or infinity for {count} of {len(values)} {each}s")

    def loss(self, request: Any) -> tuple[float, str]:
        def tensor(name: str) -> Any:
            return self.torch.frombuffer(bytearray(base64.b64decode(request[name])), dtype=self.torch.float32)

        logprobs = tensor("logprobs").requires_grad_()
        arguments = {name: tensor(name) for name in self.takes}
        # A copy, which the function may change in place.
        arguments.update(logprobs=logprobs.clone(), sequence=tensor("sequence").long())
        total = (self.call(arguments, logprobs, "token") * tensor("weights")).sum()
        gradient = self.torch.autograd.grad(total, logprobs, allow_unused=True)[0] if total.requires_grad else None
        if gradient is None:
            raise ValueError("what it returned does not depend on `logprobs`, so nothing could be learned")
        self.check_finite(gradient, "its gradient is", "token")
        raw = bytearray(4 * len(gradient))
        self.torch.frombuffer(raw, dtype=self.torch.float32).copy_(gradient)
        return total.item(), base64.b64encode(raw).decode()

    def advantages(self, group: Any) -> Any:
        arguments = {name: self.torch.tensor(values, dtype=self.torch.float64) for name, values in group.items()}
        return self.call(arguments, arguments["rewards"], "sample").double().tolist()

    def answer(self, request: Any) -> object:
        try:
            if self.kind == "loss":
                return self.loss(request)
            return [self.advantages(group) for group in request["groups"]]
        except Exception:
            if not request.get("is_trial"):
                traceback.print_exc()
            raise


def start(request: Any, code: Code) -> tuple[Any, dict[str, object]]:
    function = Function(request["kind"], code, request["function"])
    return function.answer, {"takes": function.takes}


if __name__ == "__main__":
    move_to_pytorch()
    run(lambda socket: answer_each(socket, start))
