"""Independent runs on all CPUs."""

import multiprocessing
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from dra_daemon.balance.affinity import current_cpus

Outcome = TypeVar("Outcome")

_jobs: list[Callable[[], Any]] = []


@contextmanager
def started(
    jobs: Sequence[Callable[[], Outcome]], processes: int | None = None
) -> Iterator[list[Future[Outcome]]]:
    """Workers are forked, so jobs may be closures and a long trace is not copied."""
    workers = max(1, min(len(jobs), processes or len(current_cpus())))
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
