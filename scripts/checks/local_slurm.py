"""Starts a Slurm of one node on loopback, for cluster.py, whose namespaces end it."""

import os
import subprocess
from pathlib import Path

from support.runner import run, until

SETTINGS = """ClusterName=check
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
ProctrackType=proctrack/linuxproc
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
# More cores than the machine may have, so that every task gets one.
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4 RealMemory=8000
PartitionName=usual Nodes=ALL Default=YES PriorityTier=1 GraceTime=30
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


def start(folder: Path) -> None:
    # Slurm resolves no name on a host whose only address is 127.0.0.1.
    run(["ip", "addr", "add", "10.0.1.1/32", "dev", "lo"])
    folder.mkdir()
    (folder / "slurm.conf").write_text(SETTINGS.format(folder=folder))
    # Version 2 would need systemd, and nothing here uses a control group.
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "log", "pid", "seed")]
    run(["munged", "--force", f"--socket={folder}/munge.socket", *files])
    for daemon in ("slurmctld", "slurmd"):
        subprocess.Popen([daemon, "-D"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    until("an idle node", lambda: b"idle\n" in subprocess.run(["sinfo", "-ho%t"], capture_output=True).stdout)
