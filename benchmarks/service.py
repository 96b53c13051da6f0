"""What the service adds to the loop: time per look, memory, disk, and the commands' latency.

python benchmarks/service.py [--days 7]
"""

import io
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import click
import numpy as np
import psutil
import yaml

from dra_daemon.backends.registry import open_backend
from dra_daemon.config.load import load
from dra_daemon.control.look import Look
from dra_daemon.service.claim import Claim
from dra_daemon.service.daemon import Daemon, Launch
from dra_daemon.service.history.reader import read_history
from dra_daemon.service.logs import Log
from dra_daemon.units import MIB

DRA = [sys.executable, "-m", "dra_daemon"]
DAY_S = 86400


def write_policy(folder: Path, pools: int, duration_s: float, row_s: float, speed: int = 0) -> Path:
    """Each pool's demand changes every `row_s`, and fits its four CPUs."""
    folder.mkdir()
    random = np.random.default_rng(0)
    rows = (
        f"{time_s:.0f},p{pool},{random.uniform(0.5, 2):.3f}\n"
        for time_s in np.arange(0, duration_s + row_s, row_s)
        for pool in range(pools)
    )
    (folder / "demand.csv").write_text("time,pool,cpu\n" + "".join(rows))
    policy = {
        "backend": "simulated",
        "state_dir": "state",
        "runtime_dir": "run",
        "reserve": {"cpus": 0},
        "simulation": {"cpus": 4 * pools, "trace": "demand.csv", "speed": speed},
        "pools": {f"p{pool}": {"weight": 1 + pool % 4} for pool in range(pools)},
    }
    (folder / "dra.yaml").write_text(yaml.safe_dump(policy))
    return folder / "dra.yaml"


class TimedDaemon(Daemon):
    spent_s = 0.0

    def _after_look(self, look: Look) -> None:
        started_s = time.thread_time()
        super()._after_look(look)
        self.spent_s += time.thread_time() - started_s


def time_observers(config: Path, duration_s: float) -> str:
    state_dir = config.parent / "state"
    state_dir.mkdir()
    launch = Launch(config, "simulated", False, False, Claim(state_dir, None))
    backend = open_backend("simulated", state_dir)
    daemon = TimedDaemon(launch, load(config), backend, Log(io.StringIO()))
    daemon.start()
    loop_s, all_s = time.thread_time(), time.process_time()
    daemon.run(duration_s)
    loop_s, all_s = time.thread_time() - loop_s, time.process_time() - all_s
    looks = daemon.status().service.looks
    daemon.finish(crashed=False)
    return (
        f"{daemon.spent_s / looks * 1e6:.0f} µs a look on the loop's thread and "
        f"{(all_s - loop_s) / looks * 1e6:.0f} µs off it, of {all_s / looks * 1e6:.0f} µs in all"
    )


def median_ms(work: Callable[[], object], runs: int = 15) -> str:
    times_s = []
    for _ in range(runs):
        started_s = time.perf_counter()
        work()
        times_s.append(time.perf_counter() - started_s)
    return f"{statistics.median(times_s) * 1e3:.0f} ms"


def time_command(*command: str | Path) -> str:
    return median_ms(lambda: subprocess.run(command, stdout=subprocess.DEVNULL, check=True))


def disk_mib(config: Path) -> float:
    return sum(path.stat().st_size for path in (config.parent / "state").rglob("*")) / MIB


def time_commands(config: Path) -> None:
    with psutil.Popen([*DRA, "run", "--config", config], stderr=subprocess.PIPE) as daemon:
        daemon.stderr.readline()
        time.sleep(2)
        print("python -c pass:", time_command(sys.executable, "-c", "pass"))
        print("dra --help:", time_command(*DRA, "--help"))
        print("dra status, 32 pools:", time_command(*DRA, "status", "--config", config))
        print("dra explain, 32 pools:", time_command(*DRA, "explain", "--config", config))
        daemon.terminate()
        daemon.communicate()


def watch_footprint(config: Path) -> None:
    """Resident memory here includes the simulator."""
    readings = []
    with psutil.Popen([*DRA, "run", "--config", config], stderr=subprocess.DEVNULL) as daemon:
        time.sleep(3)
        while daemon.poll() is None:
            readings.append((daemon.memory_info().rss / MIB, daemon.num_fds()))
            time.sleep(0.5)
    for quarter, part in enumerate(np.array_split(np.array(readings), 4), 1):
        resident_mib, descriptors = np.median(part, axis=0)
        print(f"32 pools, quarter {quarter}: {resident_mib:.1f} MiB, {descriptors:.0f} descriptors")
    print(f"32 pools, state on disk: {disk_mib(config):.0f} MiB")


@click.command()
@click.option("--days", default=1.0, show_default=True, help="Simulated days to watch memory for.")
def main(days: float) -> None:
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed dra is compiled.
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        # A paced simulation answers only between steps, so keep the steps short.
        time_commands(write_policy(root / "commands", 32, 7200, 60, speed=50))
        for pools in (3, 32):
            config = write_policy(root / f"looks-{pools}", pools, 7200, 60)
            print(f"observers, {pools} pools:", time_observers(config, 7200))
        day = write_policy(root / "day", 8, DAY_S, 1)
        time_observers(day, DAY_S)
        reading = median_ms(lambda: read_history(day.parent / "state"), runs=3)
        print(f"history, a day of 8 pools: {disk_mib(day):.0f} MiB, read in {reading}")
        if days:
            watch_footprint(write_policy(root / "footprint", 32, days * DAY_S, 3600))


if __name__ == "__main__":
    main()
