"""Trains across network namespaces, under torchrun, Slurm and Kubernetes, and reads a run with dashboards' tools.

scripts/cluster-check starts it in namespaces of its own. It prints a line of JSON for each check.
"""

import argparse
import contextlib
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from statistics import mean
from typing import Any

from checks import local_kubernetes, local_slurm
from checks.local_kubernetes import Kubelet, get, kubectl
from support.runner import LAUNCH, ROOT, Figures, launch, records, run, until

QUICK = "--device cpu --threads 1 --checkpoint-every 50"
IN_PARTS = "--learners 2 --set learner.shard=parameters --rollouts 1 --gpus-per-rollout 2"


def start(command: str, log: str, **variables: str) -> subprocess.Popen[bytes]:
    words = [LAUNCH if word == "launch" else word for word in command.split()]
    with open(log, "w") as out:
        return subprocess.Popen(words, env=os.environ | variables, stdout=out, stderr=out)


def steps_done() -> int:
    path = Path("run/metrics.jsonl")
    return path.read_text().count("\n") if path.exists() else 0


def learned(steps: int, processes: list[subprocess.Popen[bytes]]) -> Figures:
    codes = [process.wait(300) for process in processes]
    assert not any(codes), codes
    rows = records(Path("run/metrics.jsonl"))
    before, after = (mean(row["reward"] for row in part) for part in (rows[:5], rows[-20:]))
    assert [row["step"] for row in rows] == list(range(1, steps + 1))
    assert all(row["lag_max"] <= row["staleness"] for row in rows)
    assert after > before + 0.1 and Path("run/model/model.safetensors").exists(), (before, after)
    return {"reward_before": before, "reward_after": after}


@contextlib.contextmanager
def hosts(count: int) -> Iterator[None]:
    """Network namespaces h1, h2 and so on, at 10.0.0.1 and on. The link v1 joins h1 to the others."""
    run(["mount", "-t", "tmpfs", "tmpfs", "/run"])
    commands = ["link add hub up type bridge"]
    for host in range(1, count + 1):
        commands += [f"netns add h{host}", f"link add v{host} up master hub type veth peer name eth0 netns h{host}"]
        commands += [
            f"-n h{host} {rest}"
            for rest in (f"addr add 10.0.0.{host}/24 dev eth0", "link set eth0 up", "link set lo up")
        ]
    for command in commands:
        run(["ip", *command.split()])
    yield
    for link in ["hub", *(f"v{host}" for host in range(1, count + 1))]:
        run(["ip", "link", "delete", link])


@hosts(4)
def namespaces() -> Figures:
    """Two learners and two servers, on a host each, over TLS. The servers see none of the learners' files."""
    Path("private").mkdir()
    Path("run").mkdir()
    Path("private/reward.py").write_text(
        "def right(solution_str, ground_truth):\n    return solution_str == ground_truth\n"
    )
    Path("hide").write_text('mount -t tmpfs tmpfs private && mount -t tmpfs tmpfs run && exec "$@"')
    request = "-subj /CN=learner -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE"
    run(f"openssl req -x509 -newkey rsa:2048 -nodes -keyout private/key.pem -out cert.pem {request}".split())

    server = (
        "sh hide launch rollout --connect 10.0.0.1:50051 --token-file token --threads 1 --set tls.authority=cert.pem"
    )
    processes = [
        start(f"ip netns exec h{3 + rank} {server}", f"rollout-{rank}.log", RANK=str(rank), WORLD_SIZE="2")
        for rank in (0, 1)
    ]
    learner = f"launch learner {QUICK} --steps 400 --out run --token-file token --reward python:private/reward.py:right"
    learner += " --set tls.certificate=cert.pem --set tls.key=private/key.pem --set rollout.lease_timeout_s=2"
    for rank in (1, 0):
        time.sleep(2)
        place = {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": "10.0.0.1"}
        processes.append(start(f"ip netns exec h{1 + rank} {learner}", f"learner-{rank}.log", **place))
    until("step 50", lambda: steps_done() >= 50)
    run(["ip", "link", "set", "v4", "down"])
    until("steps without the second server", lambda: steps_done() >= 120)
    run(["ip", "link", "set", "v4", "up"])
    figures, spans = learned(400, processes), records(Path("run/timeline.jsonl"))
    ends = [row["time_s"] for row in records(Path("run/metrics.jsonl"))]
    worked = [span["start_s"] for span in spans if span["role"] == "rollout" and span["rank"] == 1]
    assert worked[0] < ends[50] and not any(ends[70] < at < ends[118] for at in worked) and worked[-1] > ends[350]
    return figures | {"back_after_s": min(at for at in worked if at > ends[118]) - ends[119]}


def torchrun() -> Figures:
    agent = f"{sys.executable} -m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --no-python"
    report = json.loads(run([*agent.split(), LAUNCH, "doctor", "--device", "cpu", "--json"]).stdout)
    assert (report["ranks"], report["status"]) == (2, "ok"), report
    # Each host's agent counts its own restarts, so ranks that belong together may be told different numbers.
    uneven = 'TORCHELASTIC_RESTART_COUNT=$RANK exec "$0" doctor --device cpu --json --set learner.timeout_s=20'
    assert json.loads(run([*agent.split(), "bash", "-c", uneven, LAUNCH]).stdout)["ranks"] == 2
    server = start("launch rollout --connect 127.0.0.1:50051 --token-file token --threads 1", "rollout.log")
    learners = start(f"{agent} launch learner {QUICK} --steps 250 --out run --token-file token", "learners.log")
    return learned(250, [learners, server])


def slurm() -> Figures:
    """A job of a higher priority pre-empts the run, which must save, wait its turn, and go on. Then a learner dies."""
    local_slurm.start(Path("slurm").absolute())
    flags = f"slurm {QUICK} --rollouts 2 --learners 2 --steps 500 --checkpoint-every 1000 --out run --submit --json"
    comment = 'my "first" #1'
    job = json.loads(run([LAUNCH, *flags.split(), f"--sbatch=--comment={comment}"]).stdout)["job"]

    def shows(text: str) -> bool:
        return text in run(["scontrol", "show", "job", job]).stdout

    def release(restarts: int) -> None:
        until("the job to be queued again", lambda: shows(f"Restarts={restarts}") and shows("JobState=PENDING"))
        # Slurm holds a requeued job back for two minutes.
        run(["scontrol", "update", f"jobid={job}", "starttime=now"])

    assert shows(f"Comment={comment}")
    until("step 60", lambda: steps_done() >= 60)
    run(["sbatch", "--partition=urgent", "--exclusive", "--output=/dev/null", "--wrap=sleep 1"])
    release(1)
    until("step 150", lambda: steps_done() >= 150)
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            command, variables = ((process / name).read_bytes().split(b"\0") for name in ("cmdline", "environ"))
            if b"learner" in command and b"RANK=1" in variables:
                os.kill(int(process.name), signal.SIGKILL)
    release(2)
    until("the job to end", lambda: shows("JobState=COMPLETED"))
    resumed = int(Path("run/slurm/job.log").read_text().split("resuming after step ")[1].split()[0])
    assert 60 <= resumed < 500, resumed
    return learned(500, []) | {"resumed_after_step": resumed}


def manifests(flags: str, out: str) -> Path:
    """Writes them, and applies them."""
    folder = Path(launch(f"kubernetes --image registry.example/stagger --json {flags}", out=out).rows()[0]["manifests"])
    kubectl("apply", "--validate=strict", "--warnings-as-errors", "--filename", folder)
    return folder


def waiting_pods(count: int) -> list[Any]:
    """Learner 0 comes first."""

    def waiting() -> list[Any]:
        return list(get("pods", "--field-selector=status.phase=Pending")["items"])

    until(f"{count} pods", lambda: len(waiting()) == count, pause_s=0.5)
    return sorted(waiting(), key=lambda pod: pod["spec"]["hostname"])


def manifests_for_gpus() -> Figures:
    """No pod runs. Once a learner has refused its input, the Job must not try again."""
    folder = manifests("--learners 8 --gpus-per-node 4 --rollouts 3 --gpus-per-rollout 2", "on-gpus")
    pods = waiting_pods(5)
    gpus = [int(pod["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]) for pod in pods]
    assert gpus == [4, 4, 2, 2, 2], gpus

    text = (folder / "learners.yaml").read_text().replace("-learner\n", "-broken\n")
    faults = [
        ("workingDir:", "workingFolder:", "unknown field"),
        ("restartPolicy: Never", "restartPolicy: Always", "is invalid"),
    ]
    for right, wrong, refusal in faults:
        Path("broken.yaml").write_text(text.replace(right, wrong))
        try:
            kubectl("apply", "--validate=strict", "--filename=broken.yaml")
        except RuntimeError as error:
            assert refusal in str(error), error
        else:
            raise AssertionError(f"a Job with `{wrong}` was accepted")

    local_kubernetes.report_exit(pods[0], 2)
    job = "job/" + pods[0]["metadata"]["labels"]["job-name"]
    kubectl("wait", "--for=condition=FailureTarget", job)
    assert get(job)["status"]["conditions"][0]["reason"] == "PodFailurePolicy"
    kubectl("delete", "--filename", folder)
    # No garbage collector runs.
    kubectl("delete", "pods", "--all", "--wait=false")
    return {"gpus_of_pods": gpus}


@hosts(3)
def kubernetes() -> Figures:
    """Two sharded learners and a server of two ranks, in the pods that Kubernetes makes of the manifests."""
    # Kubernetes would change this name in a command, if it were not escaped.
    volume = Path("volume $(RANK) $$").absolute()
    volume.mkdir()
    kubelet = Kubelet(Path("pods").absolute(), claims={"stagger": volume})
    with local_kubernetes.control_plane(Path("control").absolute()), contextlib.chdir(volume):
        figures = manifests_for_gpus()
        manifests(f"{QUICK} {IN_PARTS} --steps 250", "run")
        pods, processes = waiting_pods(3), []
        # Learner 0 comes last, so the others must wait for its name.
        for host in (3, 2, 1):
            processes.append(kubelet.start(pods[host - 1], f"h{host}", f"10.0.0.{host}"))
            time.sleep(3)
        figures |= learned(250, processes)
        for pod in pods:
            local_kubernetes.report_exit(pod, 0)
        kubectl("wait", "--for=condition=Complete", "jobs", "--all")
        _, learner, server = ((kubelet.folder / pod["metadata"]["name"] / "pod.log").read_text() for pod in pods)
        assert "serving its slices of the weights on 10.0.0.2:" in learner and "rank 1 of this server" in server
        return figures | {"kubernetes": json.loads(kubectl("get", "--raw=/version"))["gitVersion"]}


@hosts(3)
def evictions() -> Figures:
    """Kubernetes stops a server's pod, and later a learner's. Each must be replaced, and the run must go on."""
    kubelet = Kubelet(Path("pods").absolute(), claims={"stagger": Path.cwd()})
    with local_kubernetes.control_plane(Path("control").absolute()):
        manifests(f"{QUICK} {IN_PARTS} --steps 250", "run")
        names = [pod["spec"]["hostname"] for pod in waiting_pods(3)]
        running: dict[str, tuple[Any, subprocess.Popen[bytes]]] = {}

        def tend() -> int:
            """Reports the pods that have ended, starts the new ones, and returns how many run."""
            for name, (pod, process) in list(running.items()):
                if process.poll() is not None:
                    local_kubernetes.report_exit(pod, process.returncode)
                    del running[name]
            for pod in get("pods", "--field-selector=status.phase=Pending")["items"]:
                if (name := pod["spec"]["hostname"]) not in running:
                    host = names.index(name) + 1
                    running[name] = pod, kubelet.start(pod, f"h{host}", f"10.0.0.{host}")
            return len(running)

        def evict(name: str, step: int) -> None:
            until(f"step {step} with every pod", lambda: tend() == 3 and steps_done() >= step, pause_s=0.5)
            local_kubernetes.evict(*running[name])

        evict(names[2], 20)
        evict(names[1], 100)
        until("the run to go on and end", lambda: tend() == 0 and Path("run/model").exists(), pause_s=0.5)
        kubectl("wait", "--for=condition=Complete", "jobs", "--all")
        return learned(250, []) | {"pods": len(kubelet.copies)}


def dashboards() -> Figures:
    import grpc
    from grpc_health.v1 import health_pb2, health_pb2_grpc
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    flags = (
        "--learners 2 --steps 100000 --reward exact --reward 0*math --set eval.every=10 --token-file token --out run"
    )
    trainer = start(f"launch {QUICK} --listen 127.0.0.1:50051 {flags}", "launch.log")
    until("step 30", lambda: steps_done() >= 30)
    targets = [json.loads(path.read_text())[0]["targets"][0] for path in Path("run/prometheus").iterdir()]
    for target in targets:
        page = urllib.request.urlopen(f"http://{target}/metrics").read()
        assert b"_total{" in page and target.startswith("127.0.0.1:"), page
        subprocess.run(["promtool", "check", "metrics"], input=page, check=True)

    run(
        [
            sys.executable,
            "-m",
            "grpc_tools.protoc",
            f"-I{ROOT}/proto",
            "--python_out=.",
            "--grpc_python_out=.",
            "stagger.proto",
        ]
    )
    sys.path.append(os.getcwd())
    messages, stubs = map(importlib.import_module, ["stagger_pb2", "stagger_pb2_grpc"])
    channel, token = grpc.insecure_channel("127.0.0.1:50051"), Path("token").read_text()
    status = stubs.LearnerStub(channel).GetStatus(
        messages.StatusRequest(), metadata=[("authorization", f"Bearer {token}")]
    )
    health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service="stagger.v1.Learner"))
    assert status.step >= 30 and status.rollout_servers == 1 and status.metrics["reward"] > 0.3 and health.status == 1

    trainer.send_signal(signal.SIGTERM)
    assert trainer.wait(60) == 130
    events, rows = EventAccumulator("run/tensorboard").Reload(), records(Path("run/metrics.jsonl"))
    assert [(event.step, event.value) for event in events.Scalars("train/reward")] == [
        (row["step"], row["reward"]) for row in rows
    ]
    assert events.Scalars("eval/scores/math")[0].step == 0
    return {
        "prometheus_targets": len(targets),
        "tensorboard_tags": len(events.Tags()["scalars"]),
        "status_step": status.step,
    }


def main() -> None:
    checks = {check.__name__: check for check in (namespaces, torchrun, slurm, dashboards, kubernetes, evictions)}
    parser = argparse.ArgumentParser(prog="cluster-check", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=checks, default=list(checks))
    names = parser.parse_args().only
    assert os.getpid() == 1, "run scripts/cluster-check, which makes the namespaces"
    run(["ip", "link", "set", "lo", "up"])
    run(["hostname", "localhost"])
    for name in names:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            os.chdir(folder)
            try:
                print(json.dumps({"check": name, "passed": True, **checks[name]()}), flush=True)
            except Exception:
                for log in Path().rglob("*.log"):
                    print(f"--- {log}\n{log.read_text()[-1500:]}", file=sys.stderr)
                raise


if __name__ == "__main__":
    main()
