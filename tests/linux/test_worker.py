import threading
import time
from contextlib import closing

from dra_daemon.backends.interface import Change, SetCpus, SetMemoryLimit, ShrinkMemory, Wake
from dra_daemon.backends.worker import Worker, one_by_one
from dra_daemon.errors import DraError


def test_a_failure_drops_the_rest_of_its_change_only():
    applied = []

    def apply(write):
        if write.pool == "bad":
            raise DraError("refused")
        applied.append(write.pool)

    with closing(Worker(one_by_one(apply), threaded=False)) as worker:
        for pools in (("first", "bad", "dropped"), ("later",)):
            worker.submit(Change(tuple(SetCpus(pool, frozenset({0})) for pool in pools)))
        assert worker.progress().writing
        while worker.write_lane.step():
            pass
        assert worker.wait(time.monotonic() + 60) is Wake.CHANGE
        progress = worker.progress()
    assert applied == ["first", "later"]
    assert not progress.writing
    assert [(f.write.pool, f.cause) for f in progress.failures] == [("bad", "refused")]


def test_a_raise_overtakes_a_slow_shrink_and_cancels_it():
    applied, reclaiming, release = [], threading.Event(), threading.Event()

    def reclaim(shrink, cancelled):
        reclaiming.set()
        release.wait(60)

    with closing(Worker(one_by_one(applied.append), reclaim)) as worker:
        worker.submit(Change(shrinks=(ShrinkMemory("db", 1), ShrinkMemory("web", 1))))
        assert reclaiming.wait(60)
        worker.submit(Change((SetMemoryLimit("db", 9),)))
        worker.finish(lambda: None)
        assert worker.progress().shrinking == {"web"}
        release.set()
        assert worker.wait(time.monotonic() + 60) is Wake.CHANGE
        assert not worker.progress().shrinking
    assert applied == [SetMemoryLimit("db", 9), ShrinkMemory("web", 1)]


def test_an_interrupt_ends_the_next_wait_once():
    with closing(Worker(one_by_one(print))) as worker:
        worker.interrupt()
        assert worker.wait(time.monotonic() + 60) is Wake.INTERRUPT
        assert worker.wait(time.monotonic() + 0.01) is Wake.TIMER
        threading.Timer(0.01, worker.interrupt).start()
        assert worker.wait(time.monotonic() + 60) is Wake.INTERRUPT
