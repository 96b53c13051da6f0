"""Run the steps of a real job on one pinned worker process per CPU."""

import pickle
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from typing import Any, Generic, Self, TypeVar

from dra_daemon.balance.affinity import current_cpus
from dra_daemon.balance.split import chunk_size, worth_repeating
from dra_daemon.balance.worker import Worker

Result = TypeVar("Result")

LOOK_INTERVAL_SECONDS = 0.05


@dataclass
class _Step:
    number: int
    items: list[Any]
    shared: bytes
    handed_out: int = 0
    results_by_start: dict[int, list[Any]] = field(default_factory=dict)
    finished: int = 0


class Balancer(Generic[Result]):
    """Workers that apply `function` to the items of each step. Use it in a `with` block.

    With `repeatable`, items held up on a slow CPU may run a second time on an idle one,
    and the loser may be cut short. Otherwise no item is ever started twice.
    """

    def __init__(self, function: Callable[..., Result], *, repeatable: bool = False) -> None:
        if not callable(function):
            raise TypeError(f"function must be callable, not {type(function).__name__}")
        self._function = function
        self._repeatable = repeatable
        self._workers: list[Worker] = []
        self._steps_begun = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """End the workers. A later step starts new ones."""
        while self._workers:
            self._workers.pop().stop()

    def step(self, items: Iterable[Any], *shared: Any) -> list[Result]:
        """Return `[function(item, *shared) for item in items]`, computed in parallel."""
        self._steps_begun += 1
        step = _Step(self._steps_begun, list(items), pickle.dumps(shared))
        try:
            while step.finished < len(step.items):
                self._hand_out(step, self._follow_cpus())
                self._collect(step)
        except BaseException:
            self.close()
            raise
        return [result for _, chunk in sorted(step.results_by_start.items()) for result in chunk]

    def _follow_cpus(self) -> list[Worker]:
        """Match workers to the job's CPUs, and return those that may take more work."""
        cpus = current_cpus()
        for worker in [w for w in self._workers if w.cpu not in cpus and w.chunk is None]:
            self._workers.remove(worker)
            worker.stop()
        for cpu in sorted(cpus - {worker.cpu for worker in self._workers}):
            self._workers.append(Worker(self._function, cpu))
        return [worker for worker in self._workers if worker.cpu in cpus]

    def _hand_out(self, step: _Step, workers: list[Worker]) -> None:
        cpus = {worker.cpu for worker in workers}
        speeds = [worker.speed for worker in workers]
        idle = [worker for worker in workers if worker.chunk is None]
        for worker in sorted(idle, key=lambda worker: -worker.speed.items_per_second):
            if waiting := len(step.items) - step.handed_out:
                size = chunk_size(waiting, worker.speed, speeds)
                indices = range(step.handed_out, step.handed_out + size)
                step.handed_out += size
            elif not (self._repeatable and (indices := self._overdue(step, worker))):
                break
            # Each time, because a change of cpuset can undo a pin.
            worker.place(cpus)
            worker.send(step.number, indices, step.items, step.shared)
        for worker in self._workers:
            if worker.cpu not in cpus:
                worker.place(cpus)

    def _overdue(self, step: _Step, idle: Worker) -> range:
        """A late chunk that nobody is repeating yet, or an empty range."""
        running = [w.chunk for w in self._workers if w.chunk and w.chunk.step == step.number]
        now = time.monotonic()
        for chunk in running:
            if (
                chunk.indices.start not in step.results_by_start
                and worth_repeating(len(chunk.indices), now - chunk.sent_at_seconds, idle.speed)
                and sum(other.indices == chunk.indices for other in running) == 1
            ):
                return chunk.indices
        return range(0)

    def _collect(self, step: _Step) -> None:
        ready = wait([worker.connection for worker in self._workers], LOOK_INTERVAL_SECONDS)
        for worker in self._workers:
            if worker.connection in ready:
                chunk, outcome = worker.receive()
                if chunk.step != step.number or chunk.indices.start in step.results_by_start:
                    continue  # It lost a race against a repeat.
                if isinstance(outcome, Exception):
                    raise outcome
                step.results_by_start[chunk.indices.start] = outcome
                step.finished += len(outcome)
            elif not ready:
                worker.check_alive()


def run(
    function: Callable[..., Result],
    items: Iterable[Result],
    steps: int,
    *,
    shared: Callable[[list[Result]], Any] | None = None,
    repeatable: bool = False,
) -> list[Result]:
    """Replace every item by `function(item)`, `steps` times over, and return the last items.

    Where items interact, `shared(items)` is computed before each step and passed to every
    call as a second argument. For `repeatable`, see `Balancer`.
    """
    if steps < 0:
        raise ValueError(f"steps must be 0 or more, not {steps}")
    with Balancer(function, repeatable=repeatable) as balancer:
        current = list(items)
        for _ in range(steps):
            arguments = () if shared is None else (shared(current),)
            current = balancer.step(current, *arguments)
    return current
