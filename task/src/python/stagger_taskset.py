"""An installed taskset of the `verifiers` package, as an agent. That package runs its harness and scores it.

Its own command line rents a sandbox and uploads the results. Here episodes run in processes of this machine, and
nothing is uploaded.
"""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import itertools
import os
import statistics
import sys
import uuid
from typing import Any

# Of a taskset that has no end.
MOST_ROWS = 20_000


def package(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ImportError(f"{error}; install `verifiers` 0.4 for {sys.executable}, or set `rewards.python`") from None


class Taskset:
    def __init__(self, name: str, settings: dict[str, Any], model: str, max_turns: int, variables: Any) -> None:
        self.model, self.variables = model, variables
        self.vf, loaders = package("verifiers.v1"), package("verifiers.v1.utils.loaders")
        # A taskset may lie in the folder where the run was started.
        sys.path[:] = [*filter(None, sys.path), os.getcwd()]
        os.environ.setdefault("VF_RUN_ID", uuid.uuid4().hex)
        given = {"interception": {"type": "server"}, **settings, "taskset": {**settings.get("taskset", {}), "id": name}}
        config = loaders.resolve_env_config(given)
        seats = {role: seat for role, seat in config if isinstance(seat, self.vf.AgentConfig)}
        trained = [role for role, seat in seats.items() if seat.client is None]
        if len(trained) != 1:
            raise ValueError(
                f"the model must play one role, and would play {trained}; "
                "give each other role a `client` in `episodes.verifiers`"
            )
        self.role = trained[0]
        for role, seat in seats.items():
            ours: dict[str, Any] = {"max_turns": seat.max_turns or max_turns} if role == self.role else {}
            if seat.runtime.type == "prime" and "runtime" not in settings.get(role, {}):
                ours["runtime"] = self.vf.SubprocessConfig()
            # The usual harness would give the model a shell, which a subprocess does nothing to contain.
            is_contained = ours.get("runtime", seat.runtime).type != "subprocess"
            if seat.harness is None and loaders.default_harness_id(name) == "bash" and not is_contained:
                ours["harness"] = loaders.harness_config_type("null")(id="null")
            config = config.model_copy(update={role: seat.model_copy(update=ours)})
        self.env = loaders.load_environment(config)
        self.key_variables: dict[str, str] = {}
        self.serving = contextlib.AsyncExitStack()
        self.started: asyncio.Future[Any] | None = None

    def rows(self) -> list[str]:
        tasks = self.env.taskset
        return [task.data.model_dump_json() for task in itertools.islice(tasks, None if tasks.bounded else MOST_ROWS)]

    def client(self, tokenizer: str | None, base_url: str, api_key: str) -> Any:
        """Token ids, as the package trains, if it can write this model's prompts. Else we write them, from a chat."""
        renderers, configs = package("renderers"), package("verifiers.v1.configs.client")
        # The package takes a key only from a variable. It hides one with such a name from the programs that it starts.
        variable = self.key_variables.setdefault(api_key, f"STAGGER_API_KEY_{len(self.key_variables)}")
        os.environ[variable] = api_key
        reach = {"base_url": base_url, "api_key_var": variable}
        renderer = renderers.base.MODEL_RENDERER_MAP.get(self.model.partition("@")[0], "default")
        config, tasks = self.env.config, self.env.taskset
        has_tools = tasks.toolsets(config.taskset) or tasks.task_type().toolsets(config.taskset.task)
        if renderer == "default" and (has_tools or config.agent_harnesses()[self.role].id != "null"):
            return configs.EvalClientConfig(**reach)
        renderer = renderers.configs.config_from_name(renderer)
        return configs.TrainClientConfig(**reach, renderer=renderer, renderer_model_name=tokenizer)

    async def play(self, tokenizer: str | None, row: dict[str, Any], base_url: str, api_key: str) -> dict[str, Any]:
        self.started = self.started or asyncio.ensure_future(self.serving.enter_async_context(self.env.serving()))
        await asyncio.shield(self.started)
        kind = self.env.taskset.task_type()
        (slot,) = self.env.slots(kind(kind.data_type().model_validate(row), self.env.config.taskset.task))
        sampling = self.vf.SamplingConfig(**({"chat_template_kwargs": self.variables} if self.variables else {}))
        context = self.vf.ModelContext(self.model, self.client(tokenizer, base_url, api_key), sampling)
        episode = await self.env.run_slot(slot, context)
        if not episode.ok:
            errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
            raise RuntimeError("; ".join(f"{error.type}: {error.message}" for error in errors[-1:]))
        traces = [trace for trace in episode.traces if trace.agent.name in (self.role, None)]
        scores = {name: reward.score for name, reward in traces[0].rewards.items() if reward is not None}
        logged = {name: value for name, value in (traces[0].metrics | scores).items() if name != "reward"}
        return logged | {"score": statistics.fmean(trace.reward for trace in traces)}
