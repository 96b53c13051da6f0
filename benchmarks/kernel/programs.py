"""nginx and Redis beside gzip, under each contender. Needs root and an otherwise idle machine.

Real programs cannot use the instruction clock: there, each CPU gets faster as others go idle, which
would flatter any fence. So this is an ordinary guest, with no more CPUs than the host has cores.
"""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import contenders
from guests import HERE, images
from scenarios import Pool, host

PACKAGES = ("nginx-light", "redis-server")
CPUS = len(os.sched_getaffinity(0))
SCENARIO = host(CPUS, Pool("nginx", 20), Pool("redis", 8), Pool("gzip", 1))
CONTENDERS = (*contenders.CONTROLS, "fence-1/2", "dra")
ROUNDS = 2


def unpack_programs(stage, downloads):
    (downloads / "partial").mkdir(parents=True)
    status = images.base() / "root/var/lib/dpkg/status"
    options = "-o", f"Dir::State::status={status}", "-o", f"Dir::Cache::archives={downloads}"
    images.call("apt-get", "-qq", *options, "install", "-d", "--no-install-recommends", *PACKAGES)
    for package in downloads.glob("*.deb"):
        images.call("dpkg-deb", "-x", package, stage)


def main():
    plan = [
        {
            "contender": contender,
            "seed": seed,
            "policy": contenders.policy(contender, SCENARIO),
            "properties": {
                pool.name: contenders.properties(contender, SCENARIO, pool)
                for pool in SCENARIO.pools
            },
        }
        for seed in range(ROUNDS)
        for contender in CONTENDERS
    ]
    with tempfile.TemporaryDirectory(prefix="dra-bench.") as name:
        stage, out = Path(name) / "stage", Path(name) / "out"
        images.copy_source(stage / "src")
        images.add_compiled_code(stage)
        unpack_programs(stage, Path(name) / "debs")
        (stage / "plan.json").write_text(json.dumps(plan))
        shutil.copy(HERE / "programs_inside.py", stage)
        command = [
            images.HERE / "guest.sh",
            "run",
            "-d",
            stage,
            "-o",
            out,
            "-t",
            1800,
            "-k",
            "6.12",
        ]
        command += ["-i", images.installed(), "-c", CPUS, "python3 -S /programs_inside.py"]
        variables = os.environ | {"GUEST_DIR": str(images.base())}
        subprocess.run([*map(str, command)], env=variables, check=True)
        results = json.loads((out / "results.json").read_text())
    print("| Contender | Cost, by round | nginx's mean, ms | nginx's p99, ms | gzip's CPUs |")
    print("|---|--:|--:|--:|--:|")
    for contender in CONTENDERS:
        rounds = [result for result in results if result["contender"] == contender]
        cells = (
            ", ".join(format(figure(result), style) for result in rounds)
            for figure, style in (
                (cost, ".1f"),
                (lambda result: result["mean_ms"], ".0f"),
                (lambda result: result["p99_ms"], ".0f"),
                (lambda result: result["used"]["gzip"], ".2f"),
            )
        )
        print(f"| {contender} | {' | '.join(cells)} |")


def cost(result):
    """Requests in flight, less those on a CPU, are waiting. gzip waits for the CPU it lacks."""
    used, *services, _ = result["used"], *SCENARIO.pools
    waiting = (
        pool.weight * (result["in_flight"][pool.name] - used[pool.name]) for pool in services
    )
    return sum(waiting) + CPUS - sum(used.values())


if __name__ == "__main__":
    main()
