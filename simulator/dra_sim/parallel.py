"""Independent runs on all CPUs."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

Outcome = TypeVar("Outcome")

_jobs: list[Callable[[], Any]] = []


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def started(
    jobs: Sequence[Callable[[], Outcome]], processes: int | None = None
) -> Iterator[list[Future[Outcome]]]:
    """Workers are forked, so jobs may be closures and a long trace is not copied."""
    workers = max(1, min(len(jobs), processes or usable_cpus()))
    executor = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _adopt, (jobs,))
    try:
        yield [executor.submit(_run, index) for index in range(len(jobs))]
    except BaseException:
        # Nobody wants the rest any more, and a run can take minutes.
        for worker in multiprocessing.active_children():
            worker.terminate()
        raise
    finally:
        executor.shutdown(cancel_futures=True)


def in_parallel(
    jobs: Sequence[Callable[[], Outcome]], processes: int | None = None
) -> list[Outcome]:
    if len(jobs) == 1 or processes == 1:
        return [job() for job in jobs]
    with started(jobs, processes) as futures:
        return [future.result() for future in futures]


def _adopt(jobs: Sequence[Callable[[], Any]]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _jobs[:] = jobs


def _run(index: int) -> Any:
    return _jobs[index]()
