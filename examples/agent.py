"""An agent is your own program, on OpenAI's client or on any framework over it. scripts/setup brings that client.

launch --data calculator --agent python:examples/agent.py:solve
"""

import json
from typing import Any

from openai import AsyncOpenAI, DefaultAsyncHttpxClient
from tools import calculator

PARAMETERS = {"type": "object", "properties": {"expression": {"type": "string"}}, "required": ["expression"]}
TOOLS = [{"type": "function", "function": {"name": "calculator", "parameters": PARAMETERS}}]
# All episodes share these connections. Making a pool takes longer than one of this small model's episodes.
CONNECTIONS = DefaultAsyncHttpxClient()


async def solve(row: dict[str, Any], base_url: str, api_key: str) -> float:
    client = AsyncOpenAI(base_url=base_url, api_key=api_key, http_client=CONNECTIONS)
    messages: list[Any] = [{"role": "user", "content": row["question"]}]
    for _ in range(3):
        reply = await client.chat.completions.create(model="policy", messages=messages, tools=TOOLS)
        message = reply.choices[0].message
        if not message.tool_calls:
            return float(message.content == row["answer"])
        messages.append(message)
        for call in message.tool_calls:
            try:
                result = str(calculator(**json.loads(call.function.arguments)))
            except (TypeError, ValueError) as error:
                result = str(error)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return 0.0
