"""Decides when, and on which thread, each call of the user's code runs, and stops those that take too long.

Plain calls take turns on the main thread, as in TRL. Only while those under way merely wait do more start, on other
threads. Coroutines share one event loop, which the main thread runs between its plain calls.
"""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import inspect
import math
import os
import queue
import re
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NoReturn

from stagger_load import Load
from stagger_worker import Function, end_if_forked

TICK_S = 0.02
# A call that has the main thread so long after its interruption is taken to keep it for ever.
LAST_CHANCE_S = 2.0
INTERRUPT = signal.SIGURG
# What Python, SQLite, asyncio and greenlet say when they are used from the wrong thread.
WRONG_THREAD = re.compile(
    "only works in main thread|can only be used in that same thread|no current event loop in thread"
    "|cannot switch to a different thread"
)

# Its `call` is the plain call that the thread is running.
current = threading.local()


class Stopped(BaseException):
    """Raised within a call whose time is up. No `except Exception` catches it."""


class NeedsMainThread(BaseException):
    """The call did what only the main thread can, and must be made again there. Its argument is the call's owner."""


class MainThread:
    """Runs the user's event loop, and leaves it for each plain call, which may then run a loop of its own."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        asyncio.set_event_loop(self.loop)

    def submit(self, job: Callable[[], None]) -> None:
        def leave_loop() -> None:
            self.jobs.put(job)
            self.loop.stop()

        self.loop.call_soon_threadsafe(leave_loop)

    def run_forever(self) -> NoReturn:
        # What a plain call gets from `asyncio.get_event_loop`, and may close.
        spare = asyncio.new_event_loop()
        while True:
            # A task that raises one of these also ends the loop, though whoever awaits it gets it too.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                self.loop.run_forever()
            while not self.jobs.empty():
                spare = asyncio.new_event_loop() if spare.is_closed() else spare
                asyncio.set_event_loop(spare)
                self.jobs.get()()
            asyncio.set_event_loop(self.loop)


Thread = MainThread | ThreadPoolExecutor


@dataclass
class Terms:
    """What the trainer asks of a call."""

    # Tells the trainer that the call has `begun`, or is `stuck`.
    tell: Callable[[str], None]
    episode: int = -1
    # It is suspected of ending the process, so nothing may run beside it.
    is_alone: bool = False
    limit_s: float | None = None


@dataclass
class Outcome:
    value: Any = None
    error: BaseException | None = None


class Call:
    """`function(**arguments)`, and `then` on its result. `owner` is what is remembered to need the main thread."""

    def __init__(self, terms: Terms, owner: str, function: Function, arguments: Any, then: Function) -> None:
        self.terms, self.owner, self.function, self.arguments, self.then = terms, owner, function, arguments, then
        self.is_plain = not inspect.iscoroutinefunction(function)
        # Where it must run or, once it has started, where it does.
        self.thread: Thread | None = None
        self.outcome: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        self.used_s = 0.0
        self.interrupted_at: float | None = None
        self.uses_signals = False
        # Its instance had to leave its thread to a call that hangs, so an error about threads is no news.
        self.has_lost_thread = False
        self.thread_id = 0
        # Each is set only while the user's code runs, and so may be interrupted.
        self.inside: threading.Thread | None = None
        self.task: asyncio.Task[Any] | None = None
        self.lock = threading.Lock()

    def begin(self) -> Any:
        if self.interrupted_at is not None:
            raise Stopped
        return self.function(**self.arguments)

    def run(self) -> Outcome:
        try:
            try:
                self.thread_id = threading.get_ident()
                current.call, self.inside = self, threading.current_thread()
                result = self.begin()
                return Outcome(result if inspect.isawaitable(result) else self.then(result))
            finally:
                with self.lock:
                    current.call = self.inside = None
                if self.uses_signals and isinstance(self.thread, MainThread):
                    # An alarm that was left set would go off in some other call.
                    signal.alarm(0)
        except BaseException as error:
            return Outcome(error=error)

    async def run_async(self, awaitable: Any) -> Outcome:
        try:
            try:
                self.task = asyncio.current_task()
                return Outcome(self.then(await (self.begin() if awaitable is None else awaitable)))
            finally:
                self.task = None
        except BaseException as error:
            return Outcome(error=error)

    def was_misplaced(self, outcome: Outcome) -> bool:
        """The user's code may have caught SQLite's error and returned its text, which names this very thread. Any other
        result that reads like such an error may be a page about one."""
        if not self.is_plain or isinstance(self.thread, MainThread):
            return False
        raised = any(isinstance(text, str) and WRONG_THREAD.search(text) for text in getattr(outcome.error, "args", ()))
        returned = isinstance(outcome.value, str) and f"this is thread id {self.thread_id}" in outcome.value
        return self.uses_signals or ((raised or returned) and not self.has_lost_thread)


def watch_signals() -> None:
    """Python refuses a handler from another thread, and code that catches that would give a wrong result in silence. So
    the attempt itself is noted. Many libraries try for SIGINT and SIGTERM, and do as well without."""

    def watched(original: Function, is_optional: Callable[[Any], bool]) -> Function:
        def stand_in(first: Any, /, *rest: Any) -> Any:
            call = getattr(current, "call", None)
            if call is not None and not is_optional(first):
                call.uses_signals = True
                if threading.current_thread() is not threading.main_thread():
                    raise NeedsMainThread
            return original(first, *rest)

        return stand_in

    signal.signal = watched(signal.signal, lambda number: number in (signal.SIGINT, signal.SIGTERM))
    signal.alarm = watched(signal.alarm, lambda _: False)
    signal.setitimer = watched(signal.setitimer, lambda _: False)


class Scheduler:
    """It is made on the main thread, and then used only from `loop`, which has a thread of its own."""

    def __init__(self, all_at_once: bool) -> None:
        self.loop, self.main, self.pool = asyncio.new_event_loop(), MainThread(), ThreadPoolExecutor(16_384)
        self.pid, self.all_at_once = os.getpid(), all_at_once
        self.queued: list[Call] = []
        self.running: list[Call] = []
        self.needs_main: set[str] = set()
        # How many plain calls may run at once.
        self.width = 1
        # Counts the signs that the main thread has not hung.
        self.beats = 0
        # The user's loop has gone round since it was last asked.
        self.has_turned = True
        signal.signal(INTERRUPT, self.on_interrupt)
        watch_signals()

    async def run(self, call: Call) -> Outcome:
        self.queued.append(call)
        self.admit()
        return await call.outcome

    def on_main(self) -> Call | None:
        """The call that has the main thread at this moment."""
        task, main = asyncio.current_task(self.main.loop), threading.main_thread()
        has_it = (each for each in tuple(self.running) if each.inside is main or (task and each.task is task))
        return next(has_it, None)

    def admit(self) -> None:
        plain = sum(call.is_plain for call in self.running)
        is_main_free = all(call.thread is not self.main for call in self.running)
        for call in list(self.queued):
            if self.running and (call.terms.is_alone or self.running[0].terms.is_alone):
                return
            if call.is_plain:
                if plain >= self.width and not self.all_at_once:
                    continue
                # Coroutines stand still during a plain call on the main thread.
                suits_main = call.owner in self.needs_main or (is_main_free and plain == len(self.running))
                thread = call.thread or (self.main if suits_main else self.pool)
                if thread is self.main and not is_main_free:
                    continue
                call.thread, plain, is_main_free = thread, plain + 1, is_main_free and thread is not self.main
            self.queued.remove(call)
            self.running.append(call)
            # After the answer of the call that has just made room.
            self.loop.call_soon(self.start, call)

    def start(self, call: Call) -> None:
        call.terms.tell("begun")
        if call.thread is not None and call.is_plain:
            call.thread.submit(lambda: self.hand_back(call, call.run()))
        else:
            self.start_async(call, None)

    def start_async(self, call: Call, awaitable: Any) -> None:
        async def run() -> None:
            self.hand_back(call, await call.run_async(awaitable))

        call.is_plain, call.thread = False, None
        asyncio.run_coroutine_threadsafe(run(), self.main.loop)

    def hand_back(self, call: Call, outcome: Outcome) -> None:
        end_if_forked(self.pid, outcome.error)
        self.beats += threading.current_thread() is threading.main_thread()
        self.loop.call_soon_threadsafe(self.end, call, outcome)

    def end(self, call: Call, outcome: Outcome) -> None:
        if call not in self.running:
            return
        is_misplaced = call.was_misplaced(outcome)
        if is_misplaced or call.uses_signals:
            self.needs_main.add(call.owner)
        if call.interrupted_at is not None:
            outcome = Outcome(error=Stopped())
        elif is_misplaced:
            outcome = Outcome(error=NeedsMainThread(call.owner))
        elif call.is_plain and inspect.isawaitable(outcome.value):
            self.start_async(call, outcome.value)
            return self.admit()
        self.running.remove(call)
        call.outcome.set_result(outcome)
        self.admit()

    def abandon(self, episode: int) -> None:
        for call in [each for each in self.queued if each.terms.episode == episode]:
            self.queued.remove(call)
            call.outcome.set_result(Outcome(error=Stopped()))
        for call in self.running:
            if call.terms.episode == episode:
                call.used_s = math.inf

    def interrupt(self, call: Call) -> None:
        """A call that has the main thread is waited for. Any other may never end, and is left behind."""
        if call is self.on_main():
            if call.interrupted_at is None:
                call.interrupted_at = time.monotonic()
                signal.pthread_kill(threading.main_thread().ident or 0, INTERRUPT)
            elif time.monotonic() - call.interrupted_at > LAST_CHANCE_S:
                call.terms.tell("stuck")
                os._exit(1)
            return
        call.interrupted_at = time.monotonic()
        if task := call.task:
            self.main.loop.call_soon_threadsafe(task.cancel)
        with call.lock:
            if call.inside is not None:
                thread = ctypes.c_ulong(call.inside.ident or 0)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(Stopped))
        self.end(call, Outcome())

    def on_interrupt(self, *_: object) -> None:
        call = self.on_main()
        if call is not None and call.interrupted_at is not None:
            raise Stopped

    def turn(self) -> None:
        self.beats, self.has_turned = self.beats + 1, True

    async def sign_of_life(self) -> None:
        """Returns once the main thread is seen to move on, or to be in a plain call, which has a limit of its own."""
        before = self.beats
        while self.beats == before and all(call.inside is not threading.main_thread() for call in self.running):
            await asyncio.sleep(TICK_S)

    async def keep_time(self) -> NoReturn:
        """A call is charged only for time in which it could run, and for its share of any that it had to share."""
        load, was_waiting = Load(), False
        while True:
            if self.has_turned:
                self.has_turned = False
                self.main.loop.call_soon_threadsafe(self.turn)
            began = time.monotonic()
            await asyncio.sleep(TICK_S)
            elapsed_s, holder = time.monotonic() - began, self.on_main()
            threads = [call.inside for call in self.running if call.is_plain]
            demand = len(self.running) if load.is_computing() else load.demand(threads)
            is_waiting = bool(threads) and demand < 1
            wider = 4 * len(threads) if self.queued else len(threads) + 1
            self.width, was_waiting = wider if is_waiting and was_waiting else 1, is_waiting
            for call in list(self.running):
                if call.inside or (call.task and self.has_turned):
                    call.used_s += elapsed_s / max(1, demand)
                elif call is holder:
                    call.used_s += elapsed_s
                if call.used_s >= (call.terms.limit_s or math.inf):
                    self.interrupt(call)
            self.admit()
