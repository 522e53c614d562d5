"""Tells calls that compute, themselves or in a process that they have started, from calls that wait."""

from __future__ import annotations

import os
import sys
import threading
import time

from stagger_worker import Status, process_ids

CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
# So many of the newest threads stand for all.
SAMPLE = 8


class Load:
    def __init__(self) -> None:
        self.wall_s, self.cpu_s = time.monotonic(), time.process_time()
        # For each process on the machine, whether it descends from this one.
        self.is_ours = {os.getpid(): True}

    def is_computing(self) -> bool:
        """Whether this process has used most of a core since it was last asked."""
        wall_s, cpu_s = time.monotonic(), time.process_time()
        share = (cpu_s - self.cpu_s) / (wall_s - self.wall_s)
        self.wall_s, self.cpu_s = wall_s, cpu_s
        return share > 0.5

    def demand(self, threads: list[threading.Thread | None]) -> float:
        """How many times over the calls on these threads want what they can get: one core for Python, and all for other
        processes. A call that is starting or ending has no thread."""
        if not threads:
            return 0
        # On a busy machine, a thread that computes gets a small share too.
        sample = threads[-SAMPLE:]
        ready = sum(each is None or Status.of(f"self/task/{each.native_id}").is_ready for each in sample)
        return ready * len(threads) / len(sample) + min(len(threads), self.ready_descendants() / CORES)

    def ready_descendants(self) -> int:
        present = process_ids()
        self.is_ours = {pid: self.is_ours[pid] for pid in [os.getpid(), *present] if pid in self.is_ours}
        for pid in present:
            if pid not in self.is_ours:
                self.is_ours[pid] = self.is_ours.get(Status.of(pid).parent, False)
        return sum(Status.of(pid).is_ready for pid in present if self.is_ours[pid] and pid != os.getpid())
