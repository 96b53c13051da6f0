"""The half of kernel.py that runs in the guest. It changes real units: never run it elsewhere."""

import json
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

from dra_daemon.backends.registry import open_backend
from dra_daemon.config.load import load
from dra_daemon.control.loop import Loop
from dra_sim.rules.table import rules

LEAD_S = 4.0
"""For the workers to start and the first split to be made."""


def systemctl(*words):
    subprocess.run(["systemctl", *words], check=True)


def serve(name, next_job, arrivals, job_s, responses):
    """Jobs are thread CPU time, which the guest counts truly however slow its host is."""
    os.setpriority(os.PRIO_PROCESS, 0, 0)
    Path(f"/sys/fs/cgroup/{name}.slice/{name}.service/cgroup.procs").write_text("0")
    while True:
        with next_job.get_lock():
            job = next_job.value
            next_job.value += 1
        if job >= len(arrivals):
            return
        time.sleep(max(arrivals[job] - time.monotonic(), 0))
        done_s = time.thread_time() + job_s
        while time.thread_time() < done_s:
            pass
        responses[job] = time.monotonic() - arrivals[job]


def start_workers(plan, start_s):
    workers, responses = [], {}
    for name, times in plan["arrivals"].items():
        responses[name] = multiprocessing.RawArray("d", len(times))
        arrivals = [start_s + time_s for time_s in times]
        work = name, multiprocessing.Value("i"), arrivals, plan["job_s"][name], responses[name]
        workers += [
            multiprocessing.Process(target=serve, args=work) for _ in range(plan["threads"])
        ]
    for worker in workers:
        worker.start()
    return workers, responses


def manage(plan, policy, workers, start_s):
    """Run a policy in the real loop, on the service's backend, and return its looks."""
    pools = {n: {"unit": f"{n}.slice", "weight": weight} for n, weight in plan["weights"].items()}
    if policy == "static":
        for name, cpus in plan["fixed"].items():
            pools[name]["cpus"] = {"min": cpus, "max": cpus}
    path = Path("/run/kernel-benchmark.yaml")
    path.write_text(json.dumps({"pools": pools}))
    config = load(path).config
    backend = open_backend("systemd", config.state_dir)
    failures, looks = [], []

    def watch(look):
        failures.extend(event.message for event in look.events if event.level == "error")
        sample = look.sample
        looks.append(
            {
                "time_s": sample.time_s - start_s,
                "elapsed_s": sample.elapsed_s,
                "busy": dict(zip(look.pools, sample.cpu_busy.tolist(), strict=True)),
                "live": [*map(sorted, sample.holdings.cpus)],
                "intended": [*map(sorted, look.allocation.cpus)],
            }
        )

    loop = Loop(backend, config, policy=rules()[policy].factory, observers=[watch])
    threading.Thread(target=lambda: (join(workers), loop.stop())).start()
    loop.run()
    backend.restore()
    backend.close()
    assert not failures, failures
    return looks


def join(workers):
    for worker in workers:
        worker.join()


def main(plan_path, output_path):
    plan, results = json.loads(Path(plan_path).read_text()), {}
    os.setpriority(os.PRIO_PROCESS, 0, -15)
    for name in plan["weights"]:
        holder = ["-q", "-u", name, f"--slice={name}.slice", "sleep", "infinity"]
        subprocess.run(["systemd-run", *holder], check=True)
    # The unsplit run leaves its settings behind, so it comes last.
    for policy in sorted(plan["policies"], key=lambda policy: policy == "shared"):
        print(policy, flush=True)
        if policy == "shared":
            for name, weight in plan["weights"].items():
                settings = "AllowedCPUs=1-7", f"CPUWeight={100 * weight}"
                systemctl("set-property", "--runtime", f"{name}.slice", *settings)
        start_s = time.monotonic() + LEAD_S
        workers, responses = start_workers(plan, start_s)
        looks = [] if policy == "shared" else manage(plan, policy, workers, start_s)
        join(workers)
        assert all(worker.exitcode == 0 for worker in workers)
        responses = {name: list(times) for name, times in responses.items()}
        results[policy] = {"responses": responses, "looks": looks}
    Path(output_path).write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
