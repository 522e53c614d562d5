"""An OpenEnv server for openenv_client.py to play against. It needs `pip install openenv`.

python3 examples/openenv_server.py
"""

from typing import Any

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from tools import calculator


class Keys(Action):
    expression: str


class Display(Observation):
    text: str = ""


class Desk(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed: int | None = None, episode_id: str | None = None, **row: Any) -> Display:
        self.answer = row.get("answer")
        return Display()

    def step(self, action: Keys, timeout_s: float | None = None, **_: Any) -> Display:
        text = str(calculator(action.expression))
        return Display(text=text, reward=float(text == self.answer))

    @property
    def state(self) -> State:
        return State()


if __name__ == "__main__":
    # Each episode in flight has a session of its own.
    app = create_fastapi_app(Desk, Keys, Display, max_concurrent_envs=4096)
    uvicorn.run(app, host="127.0.0.1", port=8765, log_level="warning")
