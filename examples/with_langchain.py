"""An agent on LangChain. It needs `pip install langchain langchain-openai`.

launch --data calculator --agent python:examples/with_langchain.py:solve
"""

from typing import Any

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from openai import DefaultAsyncHttpxClient, DefaultHttpxClient
from tools import calculator

CONNECTIONS = {"http_client": DefaultHttpxClient(), "http_async_client": DefaultAsyncHttpxClient()}


async def solve(row: dict[str, Any], base_url: str, api_key: str) -> float:
    model = ChatOpenAI(model="policy", base_url=base_url, api_key=api_key, **CONNECTIONS)
    try:
        state = await create_agent(model, [calculator]).ainvoke({"messages": [("user", row["question"])]})
    except ValueError:
        # LangChain lets a tool's exception end the episode.
        return 0.0
    return float(state["messages"][-1].content == row["answer"])
