"""The public API, on real worker processes."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from dra_daemon import balance

EXAMPLES = Path(__file__).parents[2] / "examples"

two_cpus = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")


@pytest.fixture(autouse=True)
def no_worker_outlives_its_job():
    before = set(multiprocessing.active_children())
    yield
    assert set(multiprocessing.active_children()) <= before


@pytest.fixture
def cpus():
    """Confine the test to two CPUs."""
    original = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(original)[:2])
    yield sorted(original)[:2]
    os.sched_setaffinity(0, original)


def python(code):
    return subprocess.run(
        [sys.executable, "-c", code], cwd=EXAMPLES, capture_output=True, text=True, check=True
    ).stdout


def add(item, amount=1):
    return item + amount


def where(seconds):
    time.sleep(seconds)
    return tuple(os.sched_getaffinity(0))


def slow_on(item, cpu):
    return where(0.02 if os.sched_getaffinity(0) == {cpu} else 0.001)


def stall_once(item, log, cpu, seconds):
    with log.open("a") as file:
        file.write(f"{item}\n")
    if os.sched_getaffinity(0) == {cpu}:
        time.sleep(seconds)
    return item


class NeedsTwoArgumentsError(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def misbehave(how):
    match how:
        case "raise":
            raise KeyError("lost particle")
        case "raise oddly":
            raise NeedsTwoArgumentsError("this", "that")
        case "exit":
            sys.exit(3)
        case "die":
            os.kill(os.getpid(), signal.SIGKILL)
        case "return a lock":
            return threading.Lock()
    return how


@pytest.mark.parametrize("repeatable", [False, True])
@pytest.mark.parametrize(("count", "steps"), [(0, 3), (1, 3), (7, 0), (5000, 4)])
def test_results_are_complete_and_in_order(count, steps, repeatable):
    result = balance.run(add, iter(range(count)), steps, repeatable=repeatable)
    assert result == list(range(steps, count + steps))


def test_shared_value_is_fresh_at_every_step():
    assert balance.run(add, [1, 2, 3], 2, shared=sum) == [31, 32, 33]


def test_messages_may_exceed_the_pipe():
    items = [bytes([n]) * 2_000_000 for n in range(4)]
    with balance.Balancer(add) as balancer:
        assert balancer.step(items, items[0]) == [item + items[0] for item in items]


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="steps must be 0 or more"):
        balance.run(add, [1], -1)
    with pytest.raises(TypeError, match="function must be callable"):
        balance.run([1], add, 1)


@pytest.mark.parametrize("repeatable", [False, True])
@pytest.mark.parametrize(
    ("how", "error", "message"),
    [
        ("raise", KeyError, "(?s)lost particle.*in misbehave"),
        ("raise oddly", balance.WorkerError, "NeedsTwoArgumentsError: this and that"),
        ("exit", balance.WorkerError, "exited with status 3 while it held items"),
        ("die", balance.WorkerError, "died of signal 9"),
        ("return a lock", TypeError, "cannot pickle"),
    ],
)
def test_failure_reaches_the_caller_and_the_next_step_is_clean(how, error, message, repeatable):
    with balance.Balancer(misbehave, repeatable=repeatable) as balancer:
        with pytest.raises(error, match=message):
            balancer.step(["a", how, "b"])
        assert balancer.step("xyz") == ["x", "y", "z"]


def test_death_between_steps_reaches_the_caller():
    with balance.Balancer(lambda _: os.getpid()) as balancer:
        (pid,) = balancer.step([0])
        os.kill(pid, signal.SIGKILL)
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        with pytest.raises(balance.WorkerError, match="signal 9"):
            balancer.step(range(10))


@two_cpus
def test_slow_cpu_gets_fewer_items(cpus):
    with balance.Balancer(slow_on) as balancer:
        places = balancer.step(range(100), cpus[1])
    assert places.count((cpus[0],)) > 2 * places.count((cpus[1],)) > 0


@two_cpus
def test_follows_cpus_between_steps(cpus):
    with balance.Balancer(where) as balancer:
        for granted in (cpus, cpus[:1], cpus[1:], cpus):
            os.sched_setaffinity(0, granted)
            assert set(balancer.step([0] * 10)) == {(cpu,) for cpu in granted}
            assert len(multiprocessing.active_children()) == len(granted)


@two_cpus
def test_follows_cpus_within_a_step_and_starts_nothing_twice(cpus, tmp_path):
    log = tmp_path / "log"

    def move_the_job(item):
        stall_once(item, log, None, 0)
        if item == 0:
            os.sched_setaffinity(os.getppid(), cpus[1:])
            while os.sched_getaffinity(0) != {cpus[1]}:
                time.sleep(0.005)
        return where(0.01)

    os.sched_setaffinity(0, cpus[:1])
    assert balance.run(move_the_job, range(6), 1) == [(cpus[1],)] * 6
    assert sorted(log.read_text().split()) == list("012345")


@two_cpus
def test_stalled_work_is_not_repeated_by_default(cpus, tmp_path):
    log = tmp_path / "log"
    with balance.Balancer(stall_once) as balancer:
        assert balancer.step("abcd", log, cpus[1], 0.3) == list("abcd")
    assert sorted(log.read_text().split()) == list("abcd")


@two_cpus
def test_repeatable_work_is_rescued_from_a_stalled_cpu(cpus, tmp_path):
    with balance.Balancer(stall_once, repeatable=True) as balancer:
        for items in ("abcd", "efgh"):
            assert balancer.step(items, tmp_path / "log", cpus[1], 3600) == list(items)


@two_cpus
def test_a_worker_that_has_had_no_item_yet_can_rescue(cpus, tmp_path):
    with balance.Balancer(stall_once, repeatable=True) as balancer:
        assert balancer.step("a", tmp_path / "log", cpus[0], 3600) == ["a"]


@two_cpus
def test_late_results_never_enter_a_later_step(cpus, tmp_path):
    with balance.Balancer(stall_once, repeatable=True) as balancer:
        deadline, first = time.monotonic() + 0.5, 0
        while time.monotonic() < deadline:
            items = range(first := first + 4, first + 4)
            assert balancer.step(items, tmp_path / "log", cpus[1], 0.1) == list(items)


def test_workers_end_when_the_job_is_killed():
    code = (
        "import os, time; from dra_daemon import balance\n"
        "balance.run(lambda _: (print(flush=True), time.sleep(60)), range(64), 1)"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        assert psutil.Process(job.pid).children()
        job.kill()
        # The pipe closes only when the last worker has gone.
        job.communicate(timeout=20)


@pytest.mark.parametrize(
    "setup",
    [
        "import os; del os.sched_getaffinity, os.sched_setaffinity",
        "import multiprocessing; multiprocessing.set_start_method('spawn')",
        "import multiprocessing; multiprocessing.set_start_method('forkserver')",
    ],
)
def test_runs_on_other_platforms(setup):
    code = f"{setup}\nfrom dra_daemon import balance\nprint(balance.run(abs, [-1, 2, -3], 2))"
    assert python(code) == "[1, 2, 3]\n"


def test_example_equals_a_serial_run():
    code = """
import numpy as np, particles as p
start = serial = p.initial_blocks(120, 12)
for _ in range(3):
    serial = [p.advance(block, p.all_positions(serial)) for block in serial]
print(np.array_equal(p.simulate(start, 3), serial), np.array_equal(start, serial))
"""
    assert python(code) == "True False\n"
