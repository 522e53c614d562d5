"""An agent on smolagents, which demands a tool call in every turn. It needs `pip install smolagents openai`.

launch --model HuggingFaceTB/SmolLM2-135M-Instruct --data calculator --max-new-tokens 64 \\
    --agent python:examples/with_smolagents.py:solve
"""

from typing import Any

from openai import DefaultHttpxClient
from smolagents import OpenAIModel, ToolCallingAgent, tool
from tools import calculator

TOOLS = [tool(calculator)]
CONNECTIONS = {"http_client": DefaultHttpxClient()}


def solve(row: dict[str, Any], base_url: str, api_key: str) -> float:
    model = OpenAIModel("policy", api_base=base_url, api_key=api_key, client_kwargs=CONNECTIONS)
    agent = ToolCallingAgent(tools=TOOLS, model=model, max_steps=2, verbosity_level=-1)
    return float(row["answer"] in str(agent.run(row["question"])))
