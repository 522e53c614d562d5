#!/usr/bin/env python3
"""Runs seeded fault schedules against real processes, and checks that every run still keeps its promises.

Linux only. The runs live on a small tmpfs, in a mount namespace of this script's own, so that it can fill their disk.
"""

import argparse
import contextlib
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from support.runner import DEADLINE_S, LAUNCH, until

STEPS, BATCH, GROUP, STALENESS, MAX_STALENESS = 120, 4, 8, 2, 8
COMMON = (
    f"--device cpu --threads 1 --learners 2 --steps {STEPS} --prompts-per-step {BATCH} --checkpoint-every 10 "
    f"--set learner.logged_samples={BATCH * GROUP} --set rollout.lease_timeout_s=1.5 --set eval.prompts=16"
)
# It scores as `exact` does. Its children raise, and leave others behind in sessions of their own.
# Now and then it is slow, which moves the bound of `auto`.
FORKING_REWARD = """
import os, subprocess, time

children = os.environ["CHILDREN"]

def score(completions, answer, **_):
    if len(answer[0]) == 2 and answer[0].endswith("7") and os.fork() == 0:
        if answer[0] == "77":
            with open(children, "a") as file:
                print(subprocess.Popen(["sleep", "600"], start_new_session=True).pid, file=file)
        raise ValueError("a child fails")
    time.sleep(0.1 if answer[0] in ("99", "100") else 0)
    return [float(text.strip() == truth) for text, truth in zip(completions, answer)]
"""
DETERMINISTIC = f"--staleness {STALENESS} --deterministic"
BOUNDS = [f"--staleness {STALENESS}", f"--staleness auto --max-staleness {MAX_STALENESS}"]
MODES = [DETERMINISTIC, *(f"{bound} --late {late}" for bound in BOUNDS for late in ("wait", "drop"))]


def is_alive(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


class Run:
    def __init__(self, launch: Path, out: Path, flags: str) -> None:
        self.out, self.log = out, tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.command = [str(launch), *COMMON.split(), *flags.split()]
        self.children = tempfile.NamedTemporaryFile("w+")  # noqa: SIM115
        self.start()

    def start(self, *more: str) -> None:
        command = [self.command[0], "--out", str(self.out), *more] if more else [*self.command, "--out", str(self.out)]
        variables = os.environ | {"CHILDREN": self.children.name}
        self.process = subprocess.Popen(command, stdout=self.log, stderr=self.log, env=variables)

    def lines(self, name: str) -> list[str]:
        path = self.out / name
        return path.read_text().split("\n")[:-1] if path.exists() else []

    def workers(self, role: str = "") -> list[int]:
        return [w["pid"] for w in json.loads((self.out / "workers.json").read_text()) if role in w["role"]]

    def checkpoints(self) -> list[Path]:
        return sorted((self.out / "checkpoints").glob("step-????????"))

    def wait(self) -> int:
        code = self.process.wait(DEADLINE_S)
        until("the workers to end", lambda: not any(map(is_alive, self.workers())))
        children = [int(pid) for pid in Path(self.children.name).read_text().split()]
        until("the reward's children to end", lambda: not any(map(is_alive, children)))
        return code

    def kill_everything(self) -> None:
        workers = self.workers()
        self.process.kill()
        for pid in workers:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.wait()

    def output(self) -> str:
        self.log.seek(0)
        return self.log.read()


class Proxy:
    """Stands between the learner and the next server to start, and stalls part of the way into the first weights."""

    def __init__(self, run: Run) -> None:
        assignment = Path(f"/proc/{run.workers('learner')[0]}/cmdline").read_text().split("\0")[2]
        address = Path(json.loads(assignment)["private"]) / "address"
        self.target = ("127.0.0.1", int(address.read_text().split(":")[1]))
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.stalled, self.released = threading.Event(), threading.Event()
        address.write_text(f"127.0.0.1:{self.listener.getsockname()[1]}")
        threading.Thread(target=self.accept, daemon=True).start()
        for server in run.workers("rollout"):
            os.kill(server, signal.SIGKILL)
        assert self.stalled.wait(DEADLINE_S), "no weights came through the proxy"

    def accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                near, far = self.listener.accept()[0], socket.create_connection(self.target)
                for ends in [(near, far), (far, near)]:
                    threading.Thread(target=self.forward, args=ends, daemon=True).start()

    def forward(self, source: socket.socket, sink: socket.socket) -> None:
        passed = 0
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(65536):
                passed += len(data)
                # The tiny model's weights have 337 kB.
                if passed > 100_000:
                    self.stalled.set()
                if self.stalled.is_set():
                    self.released.wait()
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


def signal_one(role: str, how: signal.Signals) -> Callable[[Run, random.Random], None]:
    return lambda run, rng: os.kill(rng.choice(run.workers(role)), how)


def kill_the_launcher(run: Run, rng: random.Random) -> None:
    run.process.send_signal(rng.choice([signal.SIGKILL, signal.SIGTERM]))
    run.wait()
    run.start("--resume")


def hang_up(run: Run, _: random.Random) -> None:
    run.process.send_signal(signal.SIGHUP)
    run.wait()
    assert run.checkpoints()[-1].name == f"step-{len(run.lines('metrics.jsonl')):08}", "a hang-up lost steps"
    run.start("--resume")


def move_the_folders(run: Run, _: random.Random) -> None:
    run.kill_everything()
    run.out = run.out.parent.rename(run.out.parent.with_name("moved")) / run.out.name
    run.start("--resume")


def kill_during_a_checkpoint(run: Run, rng: random.Random) -> None:
    learner = rng.choice(run.workers("learner"))
    until("a checkpoint to begin", (run.out / "checkpoints/partial").exists, pause_s=0.0005)
    os.kill(learner, signal.SIGKILL)


def kill_during_a_transfer(run: Run, rng: random.Random) -> None:
    before = run.workers("rollout")
    proxy = Proxy(run)
    os.kill(rng.choice([pid for pid in run.workers() if pid not in before]), signal.SIGKILL)
    proxy.released.set()


def stall_the_network(run: Run, rng: random.Random) -> None:
    proxy = Proxy(run)
    time.sleep(rng.uniform(0.5, 3))
    proxy.released.set()


def fill_the_disk(run: Run, _: random.Random) -> None:
    filler = run.out.parent / "filler"
    with filler.open("wb", buffering=0) as file:
        while run.process.poll() is None:
            with contextlib.suppress(OSError):
                file.write(bytes(1 << 20))
    filler.unlink()
    assert run.wait() == 1, "a full disk did not fail the run"
    run.start("--resume")


def truncate_a_checkpoint(run: Run, rng: random.Random) -> None:
    run.kill_everything()
    victim = rng.choice(sorted(run.checkpoints()[-1].iterdir()))
    os.truncate(victim, rng.randrange(victim.stat().st_size))
    run.start("--resume")


FAULTS = {
    "kill a server": signal_one("rollout", signal.SIGKILL),
    "stop a server": signal_one("rollout", signal.SIGSTOP),
    "kill a learner": signal_one("learner", signal.SIGKILL),
    "stop a learner": signal_one("learner", signal.SIGSTOP),
    "kill the launcher": kill_the_launcher,
    "kill during a checkpoint": kill_during_a_checkpoint,
    "kill during a transfer": kill_during_a_transfer,
    "stall the network": stall_the_network,
    "fill the disk": fill_the_disk,
    "truncate a checkpoint": truncate_a_checkpoint,
    "hang up": hang_up,
    "move the folders": move_the_folders,
    "kill a server whose reward forks": signal_one("rollout", signal.SIGKILL),
}
WITH_PYTHON = ["move the folders", "kill a server whose reward forks"]


def schedule(launch: Path, flags: str, project: Path, seed: int, fault: str, calm_weights: bytes) -> str:
    """Returns the range of the steps' bounds, in words."""
    rng = random.Random(seed)
    mode, step = rng.choice(MODES), rng.randrange(22, 60)
    project.mkdir()
    (project / "reward.py").write_text(FORKING_REWARD)
    reward = f"python:{project}/reward.py:score" if fault in WITH_PYTHON or "auto" in mode else "exact"
    run = Run(launch, project / "run", f"{flags} {mode} --rollouts {rng.choice([1, 2, 3])} --reward {reward}")
    try:
        until("the fault's step", lambda: len(run.lines("metrics.jsonl")) >= step, pause_s=0.001)
        # A step is committed once a whole checkpoint holds it.
        newest = run.checkpoints()[-2 if fault == "truncate a checkpoint" else -1]
        committed = run.lines("metrics.jsonl")[: int(newest.name.removeprefix("step-"))]
        FAULTS[fault](run, rng)
        assert run.wait() == 0, "the run did not finish"

        assert run.lines("metrics.jsonl")[: len(committed)] == committed, "a committed step was lost"
        metrics: list[Any] = [json.loads(line) for line in run.lines("metrics.jsonl")]
        assert [row["step"] for row in metrics] == list(range(1, STEPS + 1)), "a step is missing or repeated"
        bounds = {row["staleness"] for row in metrics}
        assert bounds <= (set(range(MAX_STALENESS + 1)) if "auto" in mode else {STALENESS}), "a bound was not allowed"
        assert all(row["lag_max"] <= row["staleness"] for row in metrics), "the bound was broken"
        samples: list[Any] = [json.loads(line) for line in run.lines("samples.jsonl")]
        is_right = [one["reward"] == (one["completion"].strip() == one["answer"]) for one in samples]
        assert all(is_right), "a sample got another's reward"
        slots = sorted(one["slot"] for one in samples)
        assert slots == sorted([*range(STEPS * BATCH)] * GROUP), "a slot was trained twice, or never"
        same = (run.out / "model/model.safetensors").read_bytes() == calm_weights
        assert same or mode != DETERMINISTIC, "a deterministic run changed"
    except (AssertionError, subprocess.TimeoutExpired):
        print(f"seed {seed}, {fault}, {mode}:\n{run.output()}", file=sys.stderr)
        raise
    finally:
        run.process.kill()
        run.wait()
    shutil.rmtree(run.out.parent)
    return f"bounds {min(bounds)} to {max(bounds)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launch", type=Path, default=LAUNCH)
    parser.add_argument("--schedules", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--shard", choices=["optimizer", "parameters"], default="optimizer")
    parser.add_argument("--disk", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    # Under nohup the runs would ignore their hang-ups.
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    if arguments.disk is None:
        with tempfile.TemporaryDirectory() as disk:
            inside = ["unshare", "--map-root-user", "--mount", sys.executable, *sys.argv, "--disk", disk]
            sys.exit(subprocess.run(inside).returncode)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=24m", "tmpfs", arguments.disk], check=True)

    flags = f"--set learner.shard={arguments.shard}"
    calm = Run(arguments.launch, arguments.disk / "calm", f"{flags} {DETERMINISTIC}")
    assert calm.wait() == 0, calm.output()
    calm_weights, passed = (calm.out / "model/model.safetensors").read_bytes(), Counter[str]()
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.schedules):
        fault, start = list(FAULTS)[seed % len(FAULTS)], time.monotonic()
        bounds = schedule(arguments.launch, flags, arguments.disk / "project", seed, fault, calm_weights)
        passed[fault] += 1
        print(f"seed {seed}: {fault}: passed in {time.monotonic() - start:.1f} s, with {bounds}", file=sys.stderr)
    print(json.dumps(passed))


if __name__ == "__main__":
    main()
