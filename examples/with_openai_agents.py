"""An agent on OpenAI's Agents SDK, which talks to `/v1/responses`. It needs `pip install openai-agents`.

launch --data calculator --agent python:examples/with_openai_agents.py:solve
"""

from typing import Any

from agents import Agent, OpenAIResponsesModel, Runner, function_tool, set_tracing_disabled
from agents.exceptions import AgentsException
from openai import AsyncOpenAI, DefaultAsyncHttpxClient
from tools import calculator

# The SDK would send each episode to OpenAI.
set_tracing_disabled(True)
TOOLS = [function_tool(calculator)]
CONNECTIONS = DefaultAsyncHttpxClient()


async def solve(row: dict[str, Any], base_url: str, api_key: str) -> float:
    model = OpenAIResponsesModel("policy", AsyncOpenAI(base_url=base_url, api_key=api_key, http_client=CONNECTIONS))
    try:
        result = await Runner.run(Agent(name="solver", model=model, tools=TOOLS), row["question"], max_turns=3)
    except AgentsException:
        # It called a tool that does not exist, or never stopped calling.
        return 0.0
    return float(result.final_output == row["answer"])
