"""A taskset for the `verifiers` package, with a tool. It needs `pip install verifiers==0.4.0`.

PYTHONPATH=examples launch --model tiny-calculator --env verifiers:sums-taskset
"""

import itertools
import random
from collections.abc import Iterator

import verifiers.v1 as vf
from tools import calculator

__all__ = ["Sums"]


class Calculator(vf.Toolset[vf.ToolsetConfig]):
    TOOL_PREFIX = None

    @vf.tool
    def calculator(self, expression: str) -> str:
        """Works out a sum of products, such as 738*915+26."""
        return str(calculator(expression))


class Sum(vf.TaskData):
    answer: str


class SumTask(vf.Task[Sum]):
    @vf.reward(weight=1.0)
    async def is_right(self, trace: vf.Trace) -> float:
        return float(trace.last_reply == self.data.answer)

    @vf.metric
    async def characters(self, trace: vf.Trace) -> float:
        return len(trace.last_reply)


class SumsConfig(vf.TasksetConfig):
    # For example: --set 'episodes.verifiers={"taskset": {"has_tool": false}}'
    has_tool: bool = True
    tools: vf.SharedToolsetConfig = vf.SharedToolsetConfig()


class Sums(vf.Taskset[SumTask, SumsConfig]):
    INFINITE = True

    def load(self) -> Iterator[SumTask]:
        draw = random.Random(0).randint
        for _ in itertools.count():
            asked = f"{draw(320, 999)}*{draw(320, 999)}+{draw(10, 99)}"
            yield SumTask(Sum(prompt=f"What is {asked}?", answer=str(calculator(asked))), self.config.task)

    @classmethod
    def toolsets(cls, config: SumsConfig) -> list[vf.Toolset]:
        return [Calculator(config.tools)] if config.has_tool else []


if __name__ == "__main__":
    Calculator.run()
