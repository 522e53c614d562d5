"""An OpenEnv environment, through OpenEnv's own client. The model's calls run in the server, and not with your rights.

python3 examples/openenv_server.py &
launch --data calculator --env python:examples/openenv_client.py:RemoteDesk
"""

from openenv.core import GenericEnvClient


class RemoteDesk:
    def __init__(self) -> None:
        self.client = GenericEnvClient(base_url="http://127.0.0.1:8765")

    async def reset(self, answer: str, **row: object) -> None:
        self.reward = 0.0
        await self.client.reset(answer=answer)

    async def calculator(self, expression: str) -> str:
        """Works out a sum of products.

        Args:
            expression: Whole numbers with * and + between them, such as 738*915+26.
        """
        result = await self.client.step({"expression": expression})
        self.reward = result.reward
        return str(result.observation["text"])

    def get_reward(self) -> float:
        return self.reward
