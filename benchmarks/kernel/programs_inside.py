"""The half of programs.py that runs in the guest. It changes real units: never run it elsewhere."""

import json
import os
import random
import selectors
import shutil
import socket
import subprocess
import time
from pathlib import Path

CPUS = os.cpu_count()
SCORED_S, LEARNING_S = 18, 24
NGINX = f"""daemon off; user root; worker_processes {2 * CPUS}; pid /run/nginx.pid;
error_log stderr; events {{}}
http {{ access_log off; gzip on; gzip_types *; gzip_http_version 1.0;
       server {{ listen 127.0.0.1:8080 reuseport; root /srv; }} }}"""
PROGRAMS = {
    "nginx": "nginx -e stderr -c /run/nginx.conf",
    "redis": "redis-server --bind 127.0.0.1 --save ''",
    "gzip": f"for n in $(seq {2 * CPUS}); do gzip -9 </dev/urandom >/dev/null & done; wait",
}
REQUESTS = {
    "nginx": (8080, b"GET /page HTTP/1.0\r\nAccept-Encoding: gzip\r\n\r\n"),
    "redis": (
        6379,
        b'EVAL "local n = 0 for i = 1, 200000 do n = n + i end return n" 0\r\nQUIT\r\n',
    ),
}
LOAD = {"nginx": (0.15 * CPUS, 0.4 * CPUS), "redis": (0.2, 0.2)}
"""CPUs needed: the second figure for 2 s in every 6."""


def call(*words):
    subprocess.run(words, check=True)


def used_s(name):
    return int(Path(f"/sys/fs/cgroup/{name}.slice/cpu.stat").read_text().split()[1]) / 1e6


def send(requests):
    """Open loop: `requests` are (time, pool). Returns (time, pool, response time) for each."""
    waiting, answered, requests = selectors.SelectSelector(), [], sorted(requests, reverse=True)
    while requests or waiting.get_map():
        while requests and requests[-1][0] <= time.monotonic():
            port, text = REQUESTS[requests[-1][1]]
            connection = socket.socket()
            connection.connect(("127.0.0.1", port))
            connection.sendall(text)
            waiting.register(connection, selectors.EVENT_READ, requests.pop())
        for key, _ in waiting.select(requests[-1][0] - time.monotonic() if requests else 1):
            if not key.fileobj.recv(1 << 20):
                answered.append((*key.data, time.monotonic() - key.data[0]))
                waiting.unregister(key.fileobj)
                key.fileobj.close()
    return answered


def arrivals(seconds, seed, job_s):
    rng, start_s = random.Random(seed), time.monotonic()
    for name, (low, high) in LOAD.items():
        at_s = 0.0
        while (at_s := at_s + rng.expovariate(high / job_s[name])) < seconds:
            if at_s % 6 < 2 or rng.random() < low / high:
                yield start_s + at_s, name


def start(name):
    script = PROGRAMS[name].replace("$", "$$")
    call("systemd-run", "-q", f"--unit={name}-run", f"--slice={name}.slice", "sh", "-c", script)


def job_length_s(name):
    for _ in range(2):  # The emulator translates the code in the first round.
        before_s = used_s(name)
        for _ in range(20):
            send([(0, name)])
    return (used_s(name) - before_s) / 20


def contend(run, job_s):
    for name, properties in run["properties"].items():
        if properties:
            call("systemctl", "set-property", "--runtime", f"{name}.slice", *properties)
    if run["policy"]:
        Path("/etc/dra").mkdir(exist_ok=True)
        Path("/etc/dra/dra.yaml").write_text(json.dumps(run["policy"]))
        call("systemctl", "start", "dra")
    start("gzip")
    send(arrivals(LEARNING_S if run["policy"] else 1, -1, job_s))
    before_s, start_s = {name: used_s(name) for name in PROGRAMS}, time.monotonic()
    answered = send(arrivals(SCORED_S, run["seed"], job_s))
    elapsed_s = time.monotonic() - start_s
    used = {name: (used_s(name) - before_s[name]) / elapsed_s for name in PROGRAMS}
    call("systemctl", "stop", "gzip-run", "dra")
    for folder in ("/run/systemd/system.control", "/var/lib/dra"):
        shutil.rmtree(folder, ignore_errors=True)
    call("systemctl", "stop", "gzip.slice")
    call("systemctl", "daemon-reload")
    call("systemctl", "start", "gzip.slice")
    times_s = {name: sorted(took for _, pool, took in answered if pool == name) for name in LOAD}
    nginx_s = times_s["nginx"]
    return {
        "contender": run["contender"],
        "used": used,
        "in_flight": {name: sum(times_s[name]) / elapsed_s for name in LOAD},
        "mean_ms": 1000 * sum(nginx_s) / len(nginx_s),
        "p99_ms": 1000 * nginx_s[len(nginx_s) * 99 // 100],
    }


def main():
    # The client must not queue with the programs that it times.
    os.sched_setscheduler(0, os.SCHED_FIFO | os.SCHED_RESET_ON_FORK, os.sched_param(1))
    Path("/run/nginx.conf").write_text(NGINX)
    Path("/var/lib/nginx").mkdir(exist_ok=True)
    Path("/srv/page").write_bytes(Path(subprocess.__file__).read_bytes())
    call("systemctl", "start", "gzip.slice")
    for name in LOAD:
        start(name)
    time.sleep(5)
    job_s = {name: job_length_s(name) for name in LOAD}
    print("Seconds of CPU a request:", job_s, flush=True)
    results = [contend(run, job_s) for run in json.loads(Path("/plan.json").read_text())]
    Path("/out/results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
