"""`dra run` with a stopwatch on each layer. SIGUSR1 writes the times since the last to a file.

A profiler would cost more than a calm look does, and would hide that its code runs cold.
"""

import signal
import sys
import time
from collections import Counter
from pathlib import Path
from pkgutil import resolve_name

from dra_daemon.cli import main

LAYERS = """
control.loop:Loop._look
  backends.linux.base:CgroupV2Backend.sample
    backends.linux.sampler:Sampler.read_holdings
    backends.systemd.other:Other.read
    backends.systemd.backend:SystemdBackend._review
    backends.linux.sampler:Sampler.measure
      backends.linux.sampler:Sampler._waiting
      backends.linux.memory:MemoryMeter.measure
  control.controller:Controller.look
    control.memory:MemoryLedger.open
    policies.dra.splitting.trader:SplitTrader.propose
    policies.dra.sharing.trader:FenceTrader.propose
    policies.dra.memory:MemoryTrader.propose
  service.daemon:Daemon._after_look
    service.notify:Notifier.send
    service.observer:Observer.explanation
""".strip().splitlines()


class Stopwatch:
    def __init__(self, output):
        self._output, self._spent_s, self._calls = output, Counter(), Counter()
        self._since = time.monotonic(), time.process_time()

    def wrap(self, layer):
        path, method = f"dra_daemon.{layer.strip()}".rsplit(".", 1)
        owner = resolve_name(path)
        work = getattr(owner, method)

        def timed(*arguments, **keywords):
            began_s = time.perf_counter()
            result = work(*arguments, **keywords)
            self._spent_s[layer] += time.perf_counter() - began_s
            self._calls[layer] += 1
            return result

        setattr(owner, method, timed)

    def write(self, *_signal):
        before, self._since = self._since, (time.monotonic(), time.process_time())
        took_s, cpu_s = (now - then for now, then in zip(self._since, before, strict=True))
        lines = [f"{'CPU time of the process':40}{cpu_s / took_s * 1e3:7.2f} ms/s"]
        for layer in LAYERS:
            name = " " * (len(layer) - len(layer.lstrip())) + layer.split(":")[1]
            spent_ms, calls = self._spent_s[layer] * 1e3 / took_s, self._calls[layer] / took_s
            lines.append(f"{name:40}{spent_ms:7.3f} ms/s{calls:6.2f} calls/s")
        self._output.write_text("\n".join(lines))
        self._spent_s.clear()
        self._calls.clear()


if __name__ == "__main__":
    stopwatch = Stopwatch(Path(sys.argv[1]))
    for layer in LAYERS:
        stopwatch.wrap(layer)
    signal.signal(signal.SIGUSR1, stopwatch.write)
    sys.argv[1:] = ["run"]
    main()
