"""Starts a real Kubernetes control plane on loopback, for cluster.py, and stands in for the kubelet and the DNS."""

import base64
import contextlib
import json
import os
import re
import secrets
import shlex
import shutil
import signal
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from support.runner import LAUNCH, run, until

DAEMONS = {
    "etcd": "--listen-client-urls=http://127.0.0.1:2379 --advertise-client-urls=http://127.0.0.1:2379",
    # It refuses to advertise a loopback address, and nothing here dials the one that it does advertise.
    "kube-apiserver": """--etcd-servers=http://127.0.0.1:2379 --bind-address=127.0.0.1 --advertise-address=10.0.2.1
        --cert-dir=. --token-auth-file=tokens.csv --authorization-mode=RBAC --service-cluster-ip-range=10.96.0.0/24
        --service-account-issuer=check --service-account-key-file=key.pem --service-account-signing-key-file=key.pem""",
    "kube-controller-manager": """--kubeconfig=config --controllers=job,serviceaccount --leader-elect=false
        --secure-port=0""",
}


def kubectl(*words: object) -> str:
    return run(["kubectl", *words]).stdout


def get(*words: str) -> Any:
    return json.loads(kubectl("get", *words, "--output=json"))


@contextlib.contextmanager
def control_plane(folder: Path) -> Iterator[None]:
    """Its Job controller makes the pods, and no node takes them."""
    if not all(map(shutil.which, [*DAEMONS, "kubectl"])):
        raise SystemExit("cluster-check: this check needs micromamba on the PATH, to install etcd and Kubernetes")
    folder.mkdir()
    token = secrets.token_hex()
    (folder / "tokens.csv").write_text(f"{token},check,check,system:masters\n")
    run(["openssl", "genrsa", "-out", folder / "key.pem"])
    cluster = {"server": "https://127.0.0.1:6443", "certificate-authority": "apiserver.crt"}
    config = {
        "clusters": [{"name": "check", "cluster": cluster}],
        "users": [{"name": "check", "user": {"token": token}}],
        "contexts": [{"name": "check", "context": {"cluster": "check", "user": "check"}}],
        "current-context": "check",
    }
    (folder / "config").write_text(json.dumps(config))
    os.environ |= {"KUBECONFIG": str(folder / "config"), "KUBECACHEDIR": str(folder / "cache")}

    def answers(*words: str) -> bool:
        return subprocess.run(["kubectl", "get", *words], capture_output=True, input=b"").returncode == 0

    with contextlib.ExitStack() as stack:

        def start(name: str) -> None:
            log = stack.enter_context(open(folder / f"{name}.log", "w"))
            daemon = subprocess.Popen([name, *DAEMONS[name].split()], cwd=folder, stdout=log, stderr=log)
            stack.enter_context(daemon)
            stack.callback(daemon.kill)

        start("etcd")
        start("kube-apiserver")
        until("the API server", lambda: answers("--raw=/readyz"), pause_s=1)
        start("kube-controller-manager")
        until("the controllers", lambda: answers("serviceaccount", "default"), pause_s=1)
        yield


def expand(text: str, variables: dict[str, str]) -> str:
    """`$$` is one dollar, and `$(NAME)` stays as it is if there is no such variable."""
    return re.sub(
        r"\$\$|\$\(([^)]*)\)", lambda found: "$" if found[0] == "$$" else variables.get(found[1], found[0]), text
    )


def environment(pod: Any) -> dict[str, str]:
    variables: dict[str, str] = {}
    for entry in pod["spec"]["containers"][0]["env"]:
        if "valueFrom" in entry:
            section, key, _ = re.split(r"\['|'\]", entry["valueFrom"]["fieldRef"]["fieldPath"])
            variables[entry["name"]] = pod["metadata"][section.removeprefix("metadata.")][key]
        else:
            variables[entry["name"]] = expand(entry["value"], variables)
    return variables


def dns_names(pod: Any) -> list[str]:
    """A pod has them only through a headless Service that selects it, and is named as its subdomain."""
    service = get("service", pod["spec"]["subdomain"])["spec"]
    if service["clusterIP"] != "None" or not service["selector"].items() <= pod["metadata"]["labels"].items():
        return []
    name = "{hostname}.{subdomain}".format(**pod["spec"])
    return [f"{name}.default.svc.cluster.local", name]


@dataclass
class Kubelet:
    folder: Path
    # The folder behind each persistent volume claim.
    claims: dict[str, Path]
    # The DNS, as lines of /etc/hosts, and each pod's copy.
    records: str = "127.0.0.1 localhost\n"
    copies: list[Path] = field(default_factory=list)

    def volume(self, volume: Any, own: Path) -> Path:
        if "persistentVolumeClaim" in volume:
            return self.claims[volume["persistentVolumeClaim"]["claimName"]]
        folder = own / str(volume["name"])
        folder.mkdir()
        if "secret" in volume:
            for name, content in get("secret", volume["secret"]["secretName"])["data"].items():
                (folder / name).write_bytes(base64.b64decode(content))
        return folder

    def start(self, pod: Any, namespace: str, address: str) -> subprocess.Popen[bytes]:
        """Runs its command in that network namespace, with only the pod's variables. The others now find its name."""
        spec, own = pod["spec"], self.folder / pod["metadata"]["name"]
        (container,) = spec["containers"]
        (own / "bin").mkdir(parents=True)
        (own / "bin/launch").symlink_to(LAUNCH)

        record = " ".join([address, *dns_names(pod)])
        (own / "hosts").write_text(f"{self.records}{record} {spec['hostname']}\n")
        self.records += f"{record}\n"
        for copy in self.copies:
            with copy.open("a") as file:
                file.write(f"{record}\n")
        self.copies.append(own / "hosts")

        volumes = {volume["name"]: self.volume(volume, own) for volume in spec["volumes"]}
        steps = [["hostname", spec["hostname"]], ["mount", "--bind", own / "hosts", "/etc/hosts"]]
        for mount in container["volumeMounts"]:
            access = "ro" if mount.get("readOnly") else "rw"
            steps.append(["mount", "--bind", "-o", access, volumes[mount["name"]], mount["mountPath"]])
        variables = environment(pod)
        steps.append(["cd", container["workingDir"]])
        steps.append(["exec", *(expand(word, variables) for word in container["command"])])
        script = " && ".join(shlex.join(map(str, step)) for step in steps)

        image = {"PATH": f"{own}/bin:{os.environ['PATH']}", "HOME": str(own)}
        apart = f"ip netns exec {namespace} unshare --mount --uts --fork --kill-child"
        # The command is then process 1, which gets only the signals that it handles.
        apart += "" if spec.get("shareProcessNamespace") else " --pid --mount-proc"
        with open(own / "pod.log", "w") as log:
            return subprocess.Popen([*apart.split(), "sh", "-c", script], env=image | variables, stdout=log, stderr=log)


def report(pod: Any, status: dict[str, object]) -> None:
    kubectl("patch", "pod", pod["metadata"]["name"], "--subresource=status", "--patch", json.dumps({"status": status}))


def report_exit(pod: Any, code: int) -> None:
    """Tells the Job controller, as a kubelet would. Python gives a signal as a negative code."""
    code = code if code >= 0 else 128 - code
    container = {"name": pod["spec"]["containers"][0]["name"], "state": {"terminated": {"exitCode": code}}}
    report(pod, {"phase": "Failed" if code else "Succeeded", "containerStatuses": [container]})


def evict(pod: Any, process: subprocess.Popen[bytes]) -> None:
    """The pod must end well within its notice, since a kubelet would then kill it."""
    report(pod, {"conditions": [{"type": "DisruptionTarget", "status": "True"}]})
    # `unshare` passes no signal on to the command.
    os.kill(int(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text()), signal.SIGTERM)
    process.wait(pod["spec"]["terminationGracePeriodSeconds"] / 4)
